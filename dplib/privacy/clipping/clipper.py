"""The sum over units of clipped gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dplib.privacy.clipping.gradients import full_precision
from dplib.privacy.clipping.loop import measure_alone
from dplib.privacy.clipping.objective import Batch, LossFn, Objective, count_rows, working_dtype
from dplib.privacy.clipping.stand_in import stand_in_like
from dplib.privacy.clipping.state import refuse_leaky_layers, unchanged
from dplib.privacy.clipping.styles import Bound, Style
from dplib.privacy.clipping.units import pack


@dataclass(frozen=True)
class ClippedSum:
    gradients: dict[str, Tensor]
    norms: Tensor
    losses: Tensor


class Clipper:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        stand_in: Batch,
        *,
        clip_norm: float,
        style: Style = "flat",
        autocast: bool = False,
    ) -> None:
        self._bound = Bound(clip_norm, style)
        self._objective = Objective(model, loss_fn, autocast)
        refuse_leaky_layers(model)
        self.path = "loop"
        self.reason: str | None = None

    def __call__(
        self, batch: Batch, units: Tensor | None = None, microbatch_size: int | None = None
    ) -> ClippedSum:
        objective = self._objective
        microbatches = pack(units, count_rows(batch), microbatch_size)
        count = sum(len(microbatch.sizes) for microbatch in microbatches)
        parameters = objective.parameters
        norms = torch.zeros(count, len(parameters), dtype=torch.float64, device=objective.device)
        losses = norms.new_zeros(count)
        sums = {
            name: torch.zeros(p.shape, dtype=working_dtype(p), device=p.device)
            for name, p in parameters.items()
        }
        with unchanged(objective.model), torch.enable_grad():
            for microbatch in microbatches:
                for unit in microbatch.one_by_one():
                    measured = measure_alone(objective, batch, unit, microbatch_size)
                    own = norms.new_zeros(1, len(parameters))
                    for column, name in enumerate(parameters):
                        if name in measured.gradients:
                            own[:, column] = measured.gradients[name].norms
                    own[~measured.losses.isfinite()] = math.nan
                    with full_precision():
                        for name, weights in zip(
                            parameters, self._bound.weights(own).T, strict=True
                        ):
                            if name in measured.gradients:
                                measured.gradients[name].add_to(sums[name], weights)
                    norms[unit.units], losses[unit.units] = own, measured.losses.double()
        return ClippedSum(sums, norms, losses)


def clipped_sum(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Batch,
    clip_norm: float = 1.0,
    units: Tensor | None = None,
    *,
    style: Style = "flat",
    microbatch_size: int | None = None,
    stand_in: Batch | None = None,
) -> dict[str, Tensor]:
    clipper = Clipper(
        model, loss_fn, stand_in or stand_in_like(batch), clip_norm=clip_norm, style=style
    )
    return clipper(batch, units, microbatch_size).gradients
