"""Finds the rows whose steps magnify small changes, as those of a chaotic recurrence do.

Such steps magnify rounding too, and how a row is rounded depends on the rows beside it. They show
in a gradient that grows on its way back. That row gets a NaN, and the clipper then measures its
unit again, alone. So it does with any unit whose gradient dwarfs its loss, and with one
whose values reach a layer unscaled.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from dplib.privacy.clipping.batches import Batch
from dplib.privacy.clipping.bound.gradients import Measured, largest, row_norms

MOST_GROWTH = 32  # of a row's gradient, on its way back through the steps
_MOST_GAIN = 2**11  # of a gradient's norm over the loss, where float32 has four digits left
_FIRST_STEPS = 3  # several, since one step's gradient may be small by chance
# Attention and normalisation multiply inputs together, and the products of larger ones lose the
# spread of the ordinary values beside them.
_LARGEST_INPUT = 2**10
_LARGEST_ID = 2**20  # above the tokens of any vocabulary
# Over a row's range. A normalisation's gradient is rounded by the square of this ratio, which its
# eps keeps small for values up to 1.
_MOST_OFFSET = 2**4
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # which have no reductions
UNSCALED = -math.inf  # the loss that marks a unit with such an input


def are_doubtful(measured: Measured, doubts_nan: bool) -> Tensor:
    """Mark the units whose gradients may depend on the pass that they were in.

    Where rounding the weights would move the loss noticeably, the layers magnify rounding, whether
    or not they share a weight. Set `doubts_nan` where a NaN may be the mark of grown steps, or may
    come from padding that another row caused.
    """
    norms, losses = row_norms(measured.norms.T), measured.losses.abs()
    # A loss of zero gives no scale, and a small gradient only shows that a loss is near its least.
    is_steep = ~(norms <= 1 + _MOST_GAIN * losses) & (losses > 0) & losses.isfinite()
    is_broken = ~(norms.isfinite() & losses.isfinite())
    return is_steep | (measured.losses == UNSCALED) | (is_broken & doubts_nan)


def has_large_values(batch: Batch) -> bool:
    """Whether the layers' inputs are worth watching. The model may yet scale these values."""
    return any(_has_unscaled_row(x) for x in batch.values() if x.numel())


def _has_unscaled_row(values: Tensor) -> bool:
    rows = len(values)
    if values.dtype == torch.bool:
        return False
    if values.is_complex():
        return any(map(_has_unscaled_row, (values.real, values.resolve_conj().imag, values.abs())))
    if values.is_quantized:
        return _has_unscaled_row(values.dequantize())
    if not values.is_floating_point():
        values = values.float() if values.dtype in _WIDE_UNSIGNED else values
        return bool(are_unscaled(values, rows, _LARGEST_ID).any())
    values = values.detach().reshape(rows, -1)
    values = values.float() if values.itemsize == 1 else values  # float8 has no reductions
    if values.sum().isnan():  # a gap, which the model may fill, must not hide the rest of its row
        values = values.where(~values.isnan(), values.nanmedian(1, keepdim=True).values)
    return bool(are_unscaled(values, rows).any())


def are_unscaled(inputs: Tensor, rows: int, limit: int = _LARGEST_INPUT) -> Tensor:
    """Mark the rows of a layer's input that are large, or whose offset dwarfs their spread."""
    values = inputs.detach().reshape(rows, -1)
    low, high = values.amin(1).float(), values.amax(1).float()
    size = torch.maximum(high, -low)
    is_level = (size > 1) & (size > _MOST_OFFSET * (high - low)) & (values.shape[1] > 1)
    return (size > limit) | is_level


class Growth:
    """Follows each row's gradient back through steps that the model calls one by one.

    The model's code lies between the steps, and hides how much gradient enters there. So a step's
    gradient is compared with the first that reached the row.
    """

    def __init__(self) -> None:
        self._reached: Tensor | int = 0  # the number of steps, for each row
        self._first: Tensor | None = None

    def has_grown(self, grad: Tensor) -> Tensor:
        """Take in the next step's gradient, which has the rows first, and judge each row."""
        size = largest(grad)
        self._reached = self._reached + (size > 0)
        early = size.where(self._reached <= _FIRST_STEPS, 0)
        self._first = early if self._first is None else self._first.maximum(early)
        return size > MOST_GROWTH * self._first


class Recurrences:
    """The growth at each weight that the model's own loop uses step after step."""

    def __init__(self, rows: int) -> None:
        self._rows, self._growths = rows, defaultdict[str, Growth](Growth)
        self.grown: Tensor | None = None  # a mask of the rows, once there is such a weight

    def note(self, weight: str, grad: Tensor) -> None:
        grown = self._growths[weight].has_grown(grad.reshape(self._rows, -1))
        self.grown = grown if self.grown is None else self.grown | grown
