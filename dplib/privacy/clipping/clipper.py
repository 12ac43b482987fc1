"""The sum over units of clipped gradients."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping.blocks import Blocks
from dplib.privacy.clipping.checks import Verdict, examine
from dplib.privacy.clipping.fast import measure_together
from dplib.privacy.clipping.gradients import Measured, full_precision, round_down
from dplib.privacy.clipping.loop import measure_alone
from dplib.privacy.clipping.memo import recall, remember
from dplib.privacy.clipping.objective import Batch, LossFn, Objective, count_rows, working_dtype
from dplib.privacy.clipping.ragged import Ragged, check_ragged, lengths_of
from dplib.privacy.clipping.routes import Unsupported
from dplib.privacy.clipping.stand_in import stand_in_like
from dplib.privacy.clipping.state import forgetting, refuse_leaky_layers, unchanged
from dplib.privacy.clipping.styles import Bound, Style
from dplib.privacy.clipping.units import Microbatch, pack

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClippedSum:
    """Nothing here has noise yet. Units are in the order of their sorted ids."""

    gradients: dict[str, Tensor]  # for every trainable parameter; float32 or float64
    norms: Tensor  # (units, parameters), before clipping; not finite where a unit counted as zero
    losses: Tensor  # (units,), the mean over a unit's rows
    weights: Tensor  # (units, parameters), what clipping multiplied each gradient by


class Clipper:
    """Sums clipped gradients: adding or removing a unit moves the sum by at most `clip_norm` in L2.

    The model is checked once, on `stand_in`: made-up or public rows laid out like a batch. `path`
    is then "fast" or "loop", and `reason` says why not the fast one. Both are exact. A model that
    mixes rows or stores what it sees raises `InputError`.

    `style` is "flat", "per_matrix" (each of K `blocks` to `clip_norm / sqrt(K)`) or "automatic"
    (every unit scaled by `clip_norm / (norm + 0.01)`). `autocast` runs the model in bfloat16.

    `ragged` maps each key that is right-padded along dimension 1 to the key with its rows' lengths.
    Micro-batches then hold units of like length, and are cut to their longest row. The loss must
    ignore what lies past a row's length; that is checked on the stand-in.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        stand_in: Batch,
        *,
        clip_norm: float,
        style: Style = "flat",
        autocast: bool = False,
        ragged: Ragged | None = None,
    ) -> None:
        objective = replace(_objective(model, loss_fn, autocast), ragged=dict(ragged or {}))
        self.blocks = Blocks.of(model)
        self._bound = Bound(clip_norm, style, self.blocks)
        verdict = _verdict(objective, stand_in)
        self._objective = replace(objective, keeps_rows=verdict.keeps_rows)
        self._routes = verdict.routes
        self._warned = False
        self.path: str = "fast" if verdict.routes else "loop"
        self.reason: str | None = verdict.reason

    def __call__(
        self, batch: Batch, units: Tensor | None = None, microbatch_size: int | None = None
    ) -> ClippedSum:
        """Average each unit's rows, clip, and sum. A non-finite loss or gradient counts as zero.

        `units` has an integer id for each row; without it, each row is a unit. The model sees at
        most `microbatch_size` rows at a time, which changes memory and speed but not the result.
        """
        objective = self._objective
        refuse_leaky_layers(objective.model)  # `train()` may have been called since
        trainable = [id(p) for p in objective.model.parameters() if p.requires_grad]
        if trainable != [id(p) for p in objective.parameters.values()]:
            raise InputError("The model's trainable parameters have changed; make a new Clipper.")
        rows = count_rows(batch)
        check_ragged(batch, objective.ragged)
        microbatches = pack(units, rows, microbatch_size, lengths_of(batch, objective.ragged))
        tally = _Tally(objective, self._bound, sum(len(m.sizes) for m in microbatches))
        with (
            unchanged(objective.model),
            torch.enable_grad(),
            torch.autocast(objective.device.type, enabled=False),
        ):
            for microbatch in microbatches:
                for measured in self._measure(batch, microbatch, microbatch_size):
                    tally.add(measured)
        return tally.result()

    def _measure(
        self, batch: Batch, microbatch: Microbatch, limit: int | None
    ) -> Iterator[Measured]:
        if self._routes and len(microbatch.sizes) > 1:
            try:
                with forgetting(self._objective.model):
                    cohorts = measure_together(self._objective, self._routes, batch, microbatch)
                yield from cohorts
                return
            except Unsupported as why:
                # The loop gives the same sum up to rounding; an error would reveal the rows.
                if not self._warned:
                    logger.warning("Clipping some batches one unit at a time: %s.", why)
                    self._warned = True
        for unit in microbatch.one_by_one():
            with forgetting(self._objective.model):
                measured = measure_alone(self._objective, batch, unit, limit)
            yield measured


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
    """The sum over units of clipped gradients, by parameter name, with no noise.

    Adding or removing one unit moves it by at most `clip_norm` in L2. `batch` is a dict of tensors
    with one leading dimension, `loss_fn(model, batch)` returns one loss per row, and `units` gives
    each row's unit, whose rows are averaged before clipping. See `Clipper` for the rest.

    >>> model = nn.Linear(3, 1, bias=False)
    >>> batch = {"x": torch.tensor([[3.0, 4.0, 0.0], [0.0, 0.0, 0.5]])}
    >>> clipped_sum(model, lambda model, batch: model(batch["x"]), batch, clip_norm=1.0)
    {'weight': tensor([[0.6000, 0.8000, 0.5000]])}
    """
    if math.isinf(clip_norm):
        raise InputError(f"clip_norm is {clip_norm}, which bounds nothing; pick a positive number.")
    if count_rows(batch) == 0:
        objective = _objective(model, loss_fn)
        return _Tally(objective, Bound(clip_norm, style, Blocks.of(model)), 0).result().gradients
    stand_in = stand_in_like(batch) if stand_in is None else stand_in
    clipper = Clipper(model, loss_fn, stand_in, clip_norm=clip_norm, style=style)
    return clipper(batch, units, microbatch_size).gradients


def _objective(model: nn.Module, loss_fn: LossFn, autocast: bool = False) -> Objective:
    """Refuses what can be refused without running the model."""
    refuse_leaky_layers(model)
    objective = Objective(model, loss_fn, autocast)
    if not objective.parameters:
        raise InputError("The model has no trainable parameter; set requires_grad on some.")
    for name, parameter in objective.parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name} has no shape yet; run the model once on made-up rows.")
        if parameter.is_complex():
            raise InputError(f"{name} is complex; store it as real and imaginary parts.")
        if parameter.device != objective.device:
            raise InputError(f"{name} is on another device; keep the whole model on one.")
    return objective


def _verdict(objective: Objective, stand_in: Batch) -> Verdict:
    if verdict := recall(objective, stand_in):
        return verdict
    verdict = examine(objective, stand_in)
    remember(objective, stand_in, verdict)
    if verdict.reason:
        logger.warning("Clipping one unit at a time, which is exact but slow: %s.", verdict.reason)
    return verdict


class _Tally:
    """The running sum of one call."""

    def __init__(self, objective: Objective, bound: Bound, units: int) -> None:
        self._parameters, self._bound = objective.parameters, bound
        self._dtypes = {working_dtype(parameter) for parameter in self._parameters.values()}
        self._sums: dict[str, Tensor] = {}
        shape = (units, len(self._parameters))
        self._norms = torch.zeros(shape, dtype=torch.float64, device=objective.device)
        self._losses = self._norms.new_zeros(units)

    def add(self, measured: Measured) -> None:
        """Empties `measured.gradients` as it goes, so that each sum can reuse their memory."""
        gradients, unused = measured.gradients, self._norms.new_zeros(len(measured.units))
        columns = [gradients[n].norms if n in gradients else unused for n in self._parameters]
        norms = torch.stack(columns, 1).masked_fill_(~measured.losses.isfinite()[:, None], math.nan)
        self._norms[measured.units] = norms
        self._losses[measured.units] = measured.losses.double()

        exact = self._bound.weights(norms).T.contiguous()
        weights = {dtype: round_down(exact, dtype).unbind() for dtype in self._dtypes}
        with full_precision():
            for column, name in enumerate(self._parameters):
                if name in gradients:
                    total = self._sum(name)
                    gradients.pop(name).add_to(total, weights[total.dtype][column])

    def result(self) -> ClippedSum:
        sums = {name: self._sum(name) for name in self._parameters}
        return ClippedSum(sums, self._norms, self._losses, self._bound.weights(self._norms))

    def _sum(self, name: str) -> Tensor:
        if name not in self._sums:
            parameter = self._parameters[name]
            self._sums[name] = parameter.new_zeros(parameter.shape, dtype=working_dtype(parameter))
        return self._sums[name]
