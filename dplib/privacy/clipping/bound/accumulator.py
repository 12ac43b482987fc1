"""How each unit's gradient is scaled to the bound, and the running sum of the results."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.privacy.clipping.bound.blocks import Blocks
from dplib.privacy.clipping.bound.gradients import Measured, round_down, row_norms
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype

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
    """The running sum of clip(scale * gradient)."""

    def __init__(self, row_loss: RowLoss, bound: Bound, units: int, scale: float = 1.0) -> None:
        self._parameters, self._bound, self._scale = row_loss.parameters, bound, scale
        self._dtypes = {working_dtype(parameter) for parameter in self._parameters.values()}
        self._sums: dict[str, Tensor] = {}
        self._carried: dict[str, Tensor] = {}
        self._units_in_sums = 0
        shape = (units, len(self._parameters))
        self._norms = torch.zeros(shape, dtype=torch.float64, device=row_loss.device)
        self._losses = self._norms.new_zeros(units)

    def add(self, measured: Measured) -> None:
        """Add some units. This empties `measured.gradients`, so that their memory is reused."""
        gradients, unused = measured.gradients, self._norms.new_zeros(len(measured.units))
        columns = [gradients[n].norms if n in gradients else unused for n in self._parameters]
        norms = self._scale * torch.stack(columns, 1)
        norms.masked_fill_(~measured.losses.isfinite()[:, None], math.nan)
        self._norms[measured.units] = norms
        self._losses[measured.units] = measured.losses.double()

        if self._units_in_sums >= _MOST_UNITS:
            self._carry_over()
        self._units_in_sums += len(measured.units)
        exact = (self._scale * self._bound.weights(norms)).T.contiguous()
        weights = {dtype: round_down(exact, dtype).unbind() for dtype in self._dtypes}
        with full_precision():
            for column, name in enumerate(self._parameters):
                if name in gradients:
                    total = self._sum(name)
                    gradients.pop(name).add_to(total, weights[total.dtype][column])

    def result(self) -> ClippedSum:
        sums = {name: self._sum(name) for name in self._parameters}
        while self._carried:
            name, carried = self._carried.popitem()
            sums[name].copy_(carried.add_(sums[name]))
        return ClippedSum(sums, self._norms, self._losses, self._bound.weights(self._norms))

    def _carry_over(self) -> None:
        for name, total in self._sums.items():
            if name not in self._carried:
                self._carried[name] = torch.zeros_like(total, dtype=torch.float64)
            self._carried[name] += total
            total.zero_()
        self._units_in_sums = 0

    def _sum(self, name: str) -> Tensor:
        if name not in self._sums:
            parameter = self._parameters[name]
            self._sums[name] = parameter.new_zeros(parameter.shape, dtype=working_dtype(parameter))
        return self._sums[name]
