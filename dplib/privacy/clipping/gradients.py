"""What both paths hand over: one parameter's gradient for each of several units."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast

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


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep TF32 and bfloat16, which a user may have switched on, out of float32 products."""
    cuda, cudnn, mkldnn = cast(
        Any, (torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn)
    )
    backends = (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)
    reduced = [(b, b.fp32_precision) for b in backends if b.fp32_precision in ("tf32", "bf16")]
    for backend, _ in reduced:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in reduced:
            backend.fp32_precision = precision
