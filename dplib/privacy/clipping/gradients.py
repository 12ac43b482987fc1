"""What both paths hand over: one parameter's gradient for each of several units."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dplib.privacy.clipping.norms import row_norms


class UnitGradients(Protocol):
    @property
    def norms(self) -> Tensor:
        """(units,) in float64; never below the norm of what `add_to` adds with a weight of one."""

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """total += sum of weight * gradient. A zero weight drops its unit, even a NaN one."""


@dataclass(frozen=True)
class Measured:
    """Some units' losses and gradients. A parameter that they did not use is left out."""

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
