"""How each unit's gradient is scaled to the bound, and the running sum of the results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.clipping.bound.blocks import Blocks
from dplib.privacy.clipping.bound.gradients import Kept, Measured, mask_of, round_down, row_norms
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype
from dplib.privacy.transfers import grouped, to_device

Style = Literal["flat", "per_matrix", "automatic"]

# The stability constant of Bu et al., "Automatic Clipping" (NeurIPS 2023).
_AUTOMATIC_STABILITY = 0.01


@dataclass(frozen=True)
class Bound:
    """In every style, a unit's weighted gradients have a joint L2 norm of at most `clip_norm`."""

    clip_norm: float
    style: Style
    blocks: Blocks

    def __post_init__(self) -> None:
        if self.style not in get_args(Style):
            raise InputError(f"style is {self.style!r}; pick one of {', '.join(get_args(Style))}.")
        if not self.clip_norm > 0:
            raise InputError(f"clip_norm is {self.clip_norm}; pick a positive number.")
        if math.isinf(self.clip_norm) and self.style != "flat":
            raise InputError(f"clip_norm is inf; {self.style} clipping needs a finite one.")

    def weights(self, norms: Tensor) -> Tensor:
        """Return a weight for each of the (units, parameters) norms. Non-finite units get 0."""
        joint = row_norms(norms)[:, None]
        if self.style == "flat":
            weights = (self.clip_norm / joint).clamp(max=1)
        elif self.style == "per_matrix":
            share = self.clip_norm / math.sqrt(len(self.blocks.names))
            weights = (share / self.blocks.norms(norms)).clamp(max=1)[:, self.blocks.of_parameter]
        else:
            weights = self.clip_norm / (joint + _AUTOMATIC_STABILITY)
        return torch.where(joint.isfinite(), weights, 0).expand_as(norms)


# A float32 sum of like gradients drifts with the square of their number, and one unit can change
# the order of the others. So after this many units, the sum is carried over into float64.
_MOST_UNITS = 256


@dataclass(frozen=True)
class ClippedSum:
    """What a `Clipper` returns. It is private, since nothing in it has noise yet.

    The gradients are on the model's device, and the rest is on the CPU.

    Attributes:
        gradients: The sum for every trainable parameter, in float32 or float64.
        norms: (units, parameters), before clipping. They are not finite where a unit counted as 0.
        losses: (units,), the mean over each unit's rows. Units are sorted by their ids.
        weights: (units, parameters), the factor by which clipping multiplied each gradient.
    """

    gradients: dict[str, Tensor]
    norms: Tensor
    losses: Tensor
    weights: Tensor


class ClippedSumAccumulator:
    """The running sum of clip(scale * gradient). Its weights are decided on the host."""

    def __init__(self, row_loss: RowLoss, bound: Bound, units: int, scale: float = 1.0) -> None:
        self._row_loss, self._bound, self._scale = row_loss, bound, scale
        self._columns = {name: column for column, name in enumerate(row_loss.parameters)}
        self._units_in_sums = 0
        self._norms = torch.zeros(units, len(self._columns), dtype=torch.float64, device="cpu")
        self._losses = self._norms.new_zeros(units)

    @cached_property
    def _sums(self) -> "_Sums":
        """The sums are made on first use, after a backward pass has freed its activations."""
        return _Sums(self._row_loss.parameters)

    def add(self, measured: Measured) -> None:
        """Add some units. This empties `measured.gradients`, so that their memory is reused."""
        columns = torch.from_numpy(np.array([self._columns[n] for n in measured.names], np.int64))
        norms = self._norms.new_zeros(len(measured.units), len(self._columns))
        norms[:, columns] = self._scale * measured.norms.T
        norms.masked_fill_(~measured.losses.isfinite()[:, None], math.nan)
        self._norms[measured.units] = norms
        self._losses[measured.units] = measured.losses

        exact = (self._scale * self._bound.weights(norms)).T[columns].contiguous()
        sizes, device = [len(each.names) for each in measured.gradients], self._row_loss.device
        weights = {
            dtype: to_device(round_down(exact, dtype), device).split(sizes)
            for dtype in self._sums.dtypes
        }
        runs = _runs(norms.isfinite().all(1))
        with full_precision():
            while runs:
                count, kept = runs.pop(0)
                if self._units_in_sums >= _MOST_UNITS:
                    self._sums.carry_over()
                    self._units_in_sums = 0
                self._units_in_sums += count
                waiting = measured.gradients.copy() if runs else measured.gradients
                while waiting:
                    gradients = waiting.pop()
                    totals = [self._sums.by_name[name] for name in gradients.names]
                    gradients.add_to(totals, weights[totals[0].dtype][len(waiting)], kept)

    def result(self) -> ClippedSum:
        sums = self._sums.finish()
        return ClippedSum(sums, self._norms, self._losses, self._bound.weights(self._norms))


def _runs(finite: Tensor) -> list[tuple[int, Kept]]:
    """Cut a micro-batch into runs that float32 can sum, each as its length and its finite units.

    A weight of zero would not drop a unit whose values are not finite.
    """
    units, are_finite = len(finite), bool(finite.all())
    if units <= _MOST_UNITS:
        return [(units, None if are_finite else finite)]
    runs = [slice(at, min(at + _MOST_UNITS, units)) for at in range(0, units, _MOST_UNITS)]
    return [
        (run.stop - run.start, run if are_finite else finite & mask_of(run, units)) for run in runs
    ]


_ALIGNMENT = 16  # values; a GPU's fastest products need aligned outputs
# Values carried over at once. A CPU first copies them to float64, which should stay in its cache.
_PIECE_ON_CPU, _PIECE_ON_GPU = 2**16, 2**22


class _Sums:
    """A sum for each parameter. Those of one dtype are views of one flat buffer."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.dtypes: list[torch.dtype] = []
        self._pieces: list[Tensor] = []
        self._carried: list[Tensor] = []
        views = {}
        for names in grouped(parameters, lambda name: working_dtype(parameters[name])):
            alike = [parameters[name] for name in names]
            sizes = [-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in alike]
            flat = alike[0].new_zeros(sum(sizes), dtype=working_dtype(alike[0]))
            self.dtypes.append(flat.dtype)
            self._pieces += flat.split(_PIECE_ON_CPU if flat.is_cpu else _PIECE_ON_GPU)
            for name, parameter, part in zip(names, alike, flat.split(sizes), strict=True):
                views[name] = part[: parameter.numel()].view(parameter.shape)
        self.by_name = {name: views[name] for name in parameters}

    def carry_over(self) -> None:
        if not self._carried:
            self._carried = [torch.zeros_like(each, dtype=torch.float64) for each in self._pieces]
        for carried, piece in zip(self._carried, self._pieces, strict=True):
            carried.add_(piece)
        torch._foreach_zero_(self._pieces)

    def finish(self) -> dict[str, Tensor]:
        for carried, piece in zip(self._carried, self._pieces, strict=False):
            piece.copy_(carried.add_(piece))
        self._carried = []
        return self.by_name
