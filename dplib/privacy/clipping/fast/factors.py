"""A weight's gradient as a sum of outer products, measured without being formed.

Shapes: U units, T positions in a unit, and a weight of M rows and N columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.fast.products import add_outer_products, matmul_into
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
            left, right = wide.left_gram(), _gram(wide.right, wide.right)
            lengths = torch.stack([left.diagonal(0, 1, 2), right.diagonal(0, 1, 2)])
            self._own_terms = right.mul_(left).sum(2), lengths
        return self._own_terms

    def left_gram(self) -> Tensor:
        return _left_gram(self, self)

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
        table.index_add_(0, (self.left + offsets).flatten(), self.right.flatten(0, 1))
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


def ghost_is_cheaper(positions: int, height: int, width: int, one_hot: bool) -> bool:
    """Whether two T x T Gram matrices cost less time and memory than an M x N gradient."""
    size = height * width
    if one_hot:
        return 2 * positions < height and positions**2 < size
    # How many of a Gram matrix's products cost as much as one formed value. Long ones run faster.
    price = min(max(positions / 2, 16), 32)
    is_large = size > 2**18 and 2 * positions**2 < size
    return is_large or positions**2 * (height + width) < price * size


def _gram(first: Tensor, second: Tensor) -> Tensor:
    return torch.bmm(first, second.mT)


def _left_gram(first: Factors, second: Factors) -> Tensor:
    """Return the Gram matrix of the left factors. If one of two is one-hot, it is the second."""
    if first.one_hot:
        return (first.left[:, :, None] == second.left[:, None]).to(first.right.dtype)
    if second.one_hot:
        return first.left.gather(2, second.left[:, None].expand(-1, first.left.shape[1], -1))
    return _gram(first.left, second.left)


# How many values of patches to hold at once: a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26


class Convolution:
    """A convolution is a linear layer on the patches that its kernel sees."""

    def __init__(self, call: dict[str, Any]) -> None:
        self._input: Tensor = call["input"]
        self._weight: Tensor = call["weight"]
        self._groups: int = call.get("groups", 1)
        kernel = self._weight.shape[2:]

        def per_axis(setting: int | Sequence[int]) -> list[int]:
            settings = [setting] if isinstance(setting, int) else list(setting)
            return settings * (len(kernel) // len(settings))

        self._strides = per_axis(call.get("stride", 1))
        self._dilations = per_axis(call.get("dilation", 1))
        self._spans = [(k - 1) * step + 1 for k, step in zip(kernel, self._dilations, strict=True)]
        padding = call.get("padding", 0)
        if padding == "same":
            margins = [((span - 1) // 2, span // 2) for span in self._spans]
        else:
            margins = [(side, side) for side in per_axis(0 if padding == "valid" else padding)]
        self._sides = [side for pair in reversed(margins) for side in pair]

    def kernel_gradients(self, grad: Tensor, units: int) -> Piece:
        height, width = len(self._weight), self._weight[0].numel()
        self._places = grad.shape[2:]
        positions = grad.numel() // (units * height)
        if self._groups == 1 and ghost_is_cheaper(positions, height, width, one_hot=False):
            left = grad.movedim(1, -1).reshape(units, positions, height)
            return Factors(left, self._patches(self._input).view(units, positions, width), height)

        form = partial(self._form, grad, units, positions)
        # Waiting until the backward pass has freed its activations lowers the peak.
        return form if units * height * width > self._input.numel() + grad.numel() else form()

    def _form(self, grad: Tensor, units: int, positions: int) -> Tensor:
        groups, width, dtype = self._groups, self._weight[0].numel(), working_dtype(self._weight)
        formed = grad.new_empty(units, groups, len(self._weight) // groups, width, dtype=dtype)
        step = max(1, (_CPU_CHUNK if grad.is_cpu else _GPU_CHUNK) // (positions * groups * width))
        chunks = (x.unflatten(0, (units, -1)).split(step) for x in (self._input, grad))
        for inputs, grads, out in zip(*chunks, formed.split(step), strict=True):
            left = grads.transpose(1, 2).reshape(len(out), groups, -1, positions)
            right = self._patches(inputs.flatten(0, 1)).view(len(out), positions, groups, width)
            matmul_into(out, left.to(dtype), right.transpose(1, 2).to(dtype))
        return formed

    def _patches(self, inputs: Tensor) -> Tensor:
        """(rows, places * channels * kernel). Indexing is faster than copying a strided view."""
        padded = F.pad(inputs, self._sides) if any(self._sides) else inputs
        return padded.flatten(1).index_select(1, self._patch_index)

    @cached_property
    def _patch_index(self) -> Tensor:
        shape = F.pad(self._input[0], self._sides).shape
        index = torch.arange(shape.numel(), device=self._input.device).view(shape)
        for axis, span in enumerate(self._spans):
            index = index.unfold(1 + axis, span, self._strides[axis])[..., :: self._dilations[axis]]
            # A transposed convolution's output padding may leave room for more places.
            index = index.narrow(1 + axis, 0, self._places[axis])
        return index.movedim(0, len(self._spans)).flatten()
