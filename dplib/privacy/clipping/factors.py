"""A weight's gradient as a sum of outer products, measured without being formed.

Shapes: U units, T positions in a unit, and a weight of M rows and N columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dplib.privacy.clipping.gradients import round_down
from dplib.privacy.clipping.norms import row_norms

# A squared ghost norm below 1/16 of its diagonal terms has lost too many digits to be trusted.
_MOST_CANCELLATION = 16
# How many values of doubtful gradients to form at once.
_CHUNK = 2**22


@dataclass(frozen=True)
class Factors:
    """gradient[u] = sum over t of outer(left[u, t], right[u, t])."""

    left: Tensor  # (U, T, M), or (U, T) integers that stand for one-hot vectors
    right: Tensor  # (U, T, N)
    height: int  # M

    @property
    def one_hot(self) -> bool:
        return not self.left.is_floating_point()

    def __getitem__(self, units: Tensor) -> "Factors":
        return Factors(self.left[units], self.right[units], self.height)

    def to(self, dtype: torch.dtype) -> "Factors":
        left = self.left if self.one_hot else self.left.to(dtype)
        return Factors(left, self.right.to(dtype), self.height)

    def instantiate(self) -> Tensor:
        """(U, M, N)."""
        if not self.one_hot:
            return self.left.mT @ self.right
        units, _, width = self.right.shape
        offsets = self.height * torch.arange(units, device=self.left.device)[:, None]
        table = self.right.new_zeros(units * self.height, width)
        table.index_add_(0, (self.left + offsets).flatten(), self.right.flatten(0, 1))
        return table.view(units, self.height, width)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        left, right, weights = self.left, self.right, weights[:, None, None]
        if self.one_hot:
            total.index_add_(0, left.flatten(), (weights * right).flatten(0, 1))
            return
        if self.height < right.shape[2]:
            left = weights * left
        else:
            right = weights * right
        total.view(self.height, -1).addmm_(left.flatten(0, 1).T, right.flatten(0, 1))


def ghost_is_cheaper(positions: int, height: int, width: int, one_hot: bool) -> bool:
    """Whether two T x T Gram matrices cost less time and memory than an M x N gradient."""
    size = height * width
    if one_hot:
        return 2 * positions < height and positions**2 < size
    return positions**2 * (height + width) < 16 * size or (size > 2**18 and 2 * positions**2 < size)


class Ghost:
    """Gradients kept as factors: |G|^2 = sum over s, t of <left_s, left_t> <right_s, right_t>.

    That sum can cancel, overflow or underflow where the gradient does not. Wherever it may have,
    the unit's gradient is formed in float64, and what is added is the very tensor that was measured.
    """

    def __init__(self, uses: list[Factors], dtype: torch.dtype) -> None:
        self._uses, self._dtype = uses, dtype
        self.norms, trusted = _ghost_norms([use.to(dtype) for use in uses])
        self._doubtful = ~trusted
        if self._doubtful.any():
            # Zero-initialised gates make exact zeros, which look like underflow but need no work.
            self._doubtful &= ~torch.stack([_is_zero(use) for use in uses]).all(0)
            self.norms[~trusted] = 0
            for units in self._doubtful_chunks():
                self.norms[units] = row_norms(self._formed(units))

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        weights = round_down(weights, self._dtype)
        factored = (weights > 0) & (self.norms > 0) & ~self._doubtful
        if factored.all():
            for use in self._uses:
                use.to(self._dtype).add_to(total, weights)
            return
        for use in self._uses:
            use[factored].to(self._dtype).add_to(total, weights[factored])
        for units in self._doubtful_chunks():
            kept = weights[units] > 0
            total.view(1, -1).addmm_(weights[units][None, kept], self._formed(units)[kept])

    def _doubtful_chunks(self) -> list[Tensor]:
        size = self._uses[0].height * self._uses[0].right.shape[2]
        chunks = self._doubtful.nonzero()[:, 0].split(max(1, _CHUNK // size))
        return [units for units in chunks if len(units)]

    def _formed(self, units: Tensor) -> Tensor:
        first, *others = self._uses
        gradients = first[units].to(torch.float64).instantiate()
        for use in others:
            gradients += use[units].to(torch.float64).instantiate()
        return gradients.flatten(1).to(self._dtype)


def _ghost_norms(uses: list[Factors]) -> tuple[Tensor, Tensor]:
    """Each unit's norm, rounded up by its likely error, and whether that can be trusted."""
    limits = torch.finfo(uses[0].right.dtype)
    squared = torch.zeros((), dtype=torch.float64)
    left_diagonals, right_diagonals = [], []
    for index, use in enumerate(uses):
        left, right = _left_gram(use, use), _gram(use.right, use.right)
        left_diagonals.append(left.diagonal(dim1=1, dim2=2).double().clone())
        right_diagonals.append(right.diagonal(dim1=1, dim2=2).double().clone())
        squared = squared + _inner(left, right)
        for other in uses[:index]:
            squared = squared + 2 * _inner(_left_gram(use, other), _gram(use.right, other.right))

    left, right = torch.cat(left_diagonals, 1), torch.cat(right_diagonals, 1)  # (U, T)
    diagonal = left * right
    rounding = 2 * limits.eps * diagonal.sqrt().sum(1).square()
    # Each product inside a Gram entry may have lost up to `tiny`, times the other side's entry.
    terms = left.shape[1] * (uses[0].height + uses[0].right.shape[2])
    underflow = terms * limits.tiny * (left + right + 1).sum(1)
    trusted = (
        (squared + rounding).isfinite()
        & (squared * _MOST_CANCELLATION >= diagonal.sum(1))
        & (squared * limits.eps >= underflow)
    )
    return (squared + rounding).sqrt(), trusted


def _gram(first: Tensor, second: Tensor) -> Tensor:
    return first @ second.mT


def _left_gram(first: Factors, second: Factors) -> Tensor:
    if first.one_hot and second.one_hot:
        return (first.left[:, :, None] == second.left[:, None]).to(first.right.dtype)
    if first.one_hot:
        return _left_gram(second, first).mT
    if second.one_hot:
        return first.left.gather(2, second.left[:, None].expand(-1, first.left.shape[1], -1))
    return _gram(first.left, second.left)


def _inner(left_gram: Tensor, right_gram: Tensor) -> Tensor:
    return right_gram.mul_(left_gram).sum(2).sum(1, dtype=torch.float64)


def _is_zero(use: Factors) -> Tensor:
    """Whether a unit's gradient is exactly zero: one factor is, and the other is finite."""
    left, right = _largest(use.left) + use.one_hot, _largest(use.right)
    return ((left == 0) & right.isfinite()) | ((right == 0) & left.isfinite())


def _largest(values: Tensor) -> Tensor:
    dims = tuple(range(1, values.dim()))
    return torch.maximum(values.amax(dims), -values.amin(dims))
