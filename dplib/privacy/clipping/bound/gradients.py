"""Units' gradients as both paths hand them over, and norms that do not overflow or drift."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

# One long float32 sum stops growing once its terms are small beside it, which underestimates.
_BLOCK = 1024
# Below this many values, widening to float64 is cheaper than looking out for overflow.
_FEW = 2**14


def row_norms(values: Tensor) -> Tensor:
    """The norm of each row of a matrix, in float64. It is finite if the row's values are."""
    if values.dtype != torch.float64 and values.numel() <= _FEW:
        return vector_norm(values, dim=1, dtype=torch.float64)
    norms = _blockwise_norms(values)
    limits = torch.finfo(values.dtype)
    least = (values.shape[1] * limits.tiny / limits.eps) ** 0.5
    out_of_range = norms.clamp(least, limits.max) != norms
    if out_of_range.any():
        extreme = values[out_of_range]
        scale = extreme.abs().amax(1).clamp(min=limits.tiny)
        norms[out_of_range] = scale * _blockwise_norms(extreme.div_(scale[:, None]))
    return norms


def _blockwise_norms(values: Tensor) -> Tensor:
    rows, width = values.shape
    if width <= _BLOCK:
        return vector_norm(values, dim=1).double()
    blocks = width // _BLOCK
    whole, rest = values.split([blocks * _BLOCK, width % _BLOCK], dim=1)
    partial = [
        vector_norm(whole.reshape(rows, blocks, _BLOCK), dim=2),
        vector_norm(rest, dim=1, keepdim=True),
    ]
    return vector_norm(torch.cat(partial, dim=1), dim=1, dtype=torch.float64)


class UnitGradients(Protocol):
    """One parameter's gradient for each of several units."""

    @property
    def norms(self) -> Tensor:
        """(units,) in float64; never below the norm of what `add_to` adds with a weight of one."""

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """total += sum of weight * gradient. A zero weight drops its unit, even a NaN one."""


@dataclass(frozen=True)
class Measured:
    """Some units' losses and gradients. A parameter that the units did not use is left out."""

    units: Tensor
    losses: Tensor
    gradients: dict[str, UnitGradients]


class Instantiated:
    """Gradients held in full, shaped (units, *parameter.shape)."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.reshape(len(values), -1)
        self.norms = row_norms(self._values)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        values = self._values
        if not weights.all():
            values, weights = values[weights > 0], weights[weights > 0]
        total.view(-1).addmv_(values.T, weights)


def round_down(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast towards zero: rounding a huge gradient's tiny weight to nearest could double it."""
    nearest = weights.to(dtype)
    return torch.where(nearest > weights, nearest.nextafter(torch.zeros_like(nearest)), nearest)
