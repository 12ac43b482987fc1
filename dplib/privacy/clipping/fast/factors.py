"""A weight's gradient as a sum of outer products, measured without being formed.

Shapes: U units, T positions in a unit, and a weight of M rows and N columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.fast.products import add_outer_products
from dplib.privacy.clipping.row_loss import working_dtype


@dataclass
class Factors:
    """gradient[u] = sum over t of outer(left[u, t], right[u, t])."""

    left: Tensor  # (U, T, M), or (U, T) integers that stand for one-hot vectors
    right: Tensor  # (U, T, N)
    height: int  # M
    start: int = 0  # a dense `left` may be narrower than M, and then covers the rows from here on
    _own_terms: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    @property
    def one_hot(self) -> bool:
        return not self.left.is_floating_point()

    @property
    def width(self) -> int:
        return self.right.shape[2]

    def __getitem__(self, units: Tensor | slice) -> "Factors":
        return replace(self, left=self.left[units], right=self.right[units])

    @property
    def span(self) -> tuple[int, int]:
        """The first of the weight's rows that may have a gradient, and their number."""
        return self.start, self.height if self.one_hot else self.left.shape[2]

    def within(self, start: int, height: int) -> "Factors":
        """The same gradients, as the rows from `start` on of a taller weight."""
        if self.one_hot:
            return replace(self, left=self.left + start, height=height)
        return replace(self, height=height, start=start)

    def plain(self) -> "Factors":
        """The same gradients in the form that can be joined with any other use of the weight."""
        start, rows = self.span
        if rows == self.height:
            return self
        left = F.pad(self.left, (start, self.height - start - rows))
        return Factors(left, self.right, self.height)

    def to(self, dtype: torch.dtype) -> "Factors":
        if self.right.dtype == dtype and (self.one_hot or self.left.dtype == dtype):
            return self
        left = self.left if self.one_hot else self.left.to(dtype)
        return replace(self, left=left, right=self.right.to(dtype))

    def own_terms(self) -> tuple[Tensor, Tensor]:
        """The (U, T) terms of the squared norm, and both sides' (2, U, T) squared lengths."""
        if self._own_terms is None:
            wide = self.to(working_dtype(self.right))
            left, right = wide.left_gram(), wide.right_gram()
            lengths = torch.stack([left.diagonal(0, 1, 2), right.diagonal(0, 1, 2)])
            self._own_terms = right.mul_(left).sum(2), lengths
        return self._own_terms

    def left_gram(self) -> Tensor:
        return _left_gram(self, self)

    def right_gram(self) -> Tensor:
        return _gram(self.right, self.right)

    def cross_terms(self, other: "Factors") -> Tensor:
        """The (U, T) terms of the inner product of two uses. Only `other` may be one-hot."""
        return _gram(self.right, other.right).mul_(_left_gram(self, other)).sum(2)

    def instantiate(self) -> Tensor:
        """Return the gradients in full, shaped (U, M, N)."""
        if not self.one_hot:
            formed, (start, rows) = torch.bmm(self.left.mT, self.right), self.span
            below = self.height - start - rows
            return F.pad(formed, (0, 0, start, below)) if rows < self.height else formed
        units, _, width = self.right.shape
        offsets = self.height * torch.arange(units, device=self.left.device)[:, None]
        table = self.right.new_zeros(units * self.height, width)
        ids, vectors = (self.left + offsets).flatten(), self.right.flatten(0, 1)
        if vectors.dtype == torch.float64:
            # A doubtful gradient is formed twice, and CUDA's `index_add_` sums in any order.
            table.index_put_((ids,), vectors, accumulate=True)
        else:
            table.index_add_(0, ids, vectors)
        return table.view(units, self.height, width)

    def weighted(self, weights: Tensor) -> "Factors":
        """Multiply each unit's gradient by its weight, through the narrower factor."""
        weights = weights.reshape(-1, 1, 1)
        if not self.one_hot and self.left.shape[2] < self.right.shape[2]:
            return replace(self, left=weights * self.left)
        return replace(self, right=weights * self.right)

    def regrouped(self, units: int) -> "Factors":
        """Join runs of dense units into this many, whose gradients are then the runs' sums."""
        left, right = (x.reshape(units, -1, x.shape[2]) for x in (self.left, self.right))
        return Factors(left, right, self.height)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        weighted = self.weighted(weights)
        left, right = weighted.left.flatten(0, 1), weighted.right.flatten(0, 1)
        if self.one_hot:
            total.index_add_(0, left, right)
        else:
            total, (start, rows) = total.view(self.height, -1), self.span
            add_outer_products(
                total[start : start + rows] if rows < self.height else total, left, right
            )


def joined(uses: Sequence[Factors]) -> list[Factors]:
    """Join the dense uses, and then the one-hot ones: two uses are one with twice the positions."""
    kinds = ([use.plain() for use in uses if use.one_hot == kind] for kind in (False, True))
    return [_concatenate(alike) for alike in kinds if alike]


def _concatenate(uses: list[Factors]) -> Factors:
    if len(uses) == 1:
        return uses[0]
    left, right = [use.left for use in uses], [use.right for use in uses]
    return Factors(torch.cat(left, 1), torch.cat(right, 1), uses[0].height)


def are_disjoint(uses: Sequence[Factors]) -> bool:
    """Whether no two uses share a row of the weight, so that their gradients are orthogonal."""
    spans = sorted(use.span for use in uses)
    return all(start + rows <= later for (start, rows), (later, _) in pairwise(spans))


# One use of an operand. A tensor holds (units, *operand.shape) values; a function forms them later.
Piece = Tensor | Factors | Callable[[], Tensor]


def ghost_is_cheaper(
    positions: int, height: int, width: int, one_hot: bool, depth: float | None = None
) -> bool:
    """Whether two T x T Gram matrices cost less time and memory than an M x N gradient.

    An entry of the right one takes N products, or `depth` if that is given.
    """
    size = height * width
    if one_hot:
        return 2 * positions < height and positions**2 < size
    # How many of a Gram matrix's products cost as much as one formed value. Long ones run faster.
    price = min(max(positions / 2, 16), 32)
    is_large = size > 2**18 and 2 * positions**2 < size
    return is_large or positions**2 * (height + (depth or width)) < price * size


def _gram(first: Tensor, second: Tensor) -> Tensor:
    return torch.bmm(first, second.mT)


def _left_gram(first: Factors, second: Factors) -> Tensor:
    """Return the Gram matrix of the left factors. If one of two is one-hot, it is the second."""
    if first.one_hot:
        return (first.left[:, :, None] == second.left[:, None]).to(first.right.dtype)
    if second.one_hot:
        return first.left.gather(2, second.left[:, None].expand(-1, first.left.shape[1], -1))
    return _gram(first.left, second.left)
