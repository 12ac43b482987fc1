"""The sum over units of clipped gradients."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping.batches import (
    Batch,
    Batches,
    Microbatch,
    Ragged,
    count_rows,
    pack_batches,
    stand_in_like,
)
from dplib.privacy.clipping.bound.accumulator import Bound, ClippedSum, ClippedSumAccumulator, Style
from dplib.privacy.clipping.bound.blocks import Blocks
from dplib.privacy.clipping.bound.gradients import Measured
from dplib.privacy.clipping.bound.reference import Client, Update, as_measured, measure_alone
from dplib.privacy.clipping.bound.spectral import fixed_spectral_norms, power_iterate
from dplib.privacy.clipping.bound.state import forgetting, refuse_leaky_layers, unchanged
from dplib.privacy.clipping.fast.backward import measure_together
from dplib.privacy.clipping.fast.growth import are_doubtful, has_large_values
from dplib.privacy.clipping.fast.routes import Unsupported
from dplib.privacy.clipping.precision import Float32Copies, full_precision, widened
from dplib.privacy.clipping.row_loss import LossFn, RowLoss
from dplib.privacy.clipping.validation.explanation import explain
from dplib.privacy.clipping.validation.packing import validate_with_packing

logger = logging.getLogger(__name__)
_WARNED = WeakKeyDictionary[nn.Module, str]()  # so that a loop over `clipped_sum` warns once


class Clipper:
    """Sums clipped gradients: adding or removing a unit moves the sum by at most `clip_norm` in L2.

    The model is checked once, here. One that mixes rows or stores what it sees raises `InputError`.

    Args:
        model: Any module. It runs in full float32, on copies of any half-precision weights.
        loss_fn: `loss_fn(model, batch)` returns one loss for each row.
        stand_in: An example batch of made-up or public rows, on which the model is checked.
        clip_norm: The bound on each unit's gradient.
        style: "flat", "per_matrix" (each of K `blocks` to `clip_norm / sqrt(K)`) or "automatic"
            (every unit is scaled by `clip_norm / (norm + 0.01)`).
        autocast: Run in bfloat16, and so one unit at a time, since a unit's rounding would
            otherwise depend on the other units.
        ragged: Maps each key that is right-padded along dimension 1 to the key with its lengths.
            Micro-batches are then cut to their longest row, so the loss must ignore the padding.

    Attributes:
        path: "fast" or "loop". Both are exact.
        reason: Which layer keeps the model off the fast path, why, and the remedy; or None.
        failure: The error that the model gave on the example batch even in the loop, or None.

    Example:
        >>> batch = {"x": torch.tensor([[3.0, 4.0], [0.0, 0.5]])}
        >>> model, loss_fn = nn.Linear(2, 1, bias=False), lambda model, batch: model(batch["x"])
        >>> clipper = Clipper(model, loss_fn, stand_in_like(batch), clip_norm=1.0)
        >>> clipper.path, clipper(batch).gradients
        ('fast', {'weight': tensor([[0.6000, 1.3000]])})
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
        row_loss = replace(_row_loss(model, loss_fn, autocast), ragged=dict(ragged or {}))
        count_rows(stand_in)
        self.blocks = Blocks.of(model)
        self._bound = Bound(clip_norm, style, self.blocks)
        copies = Float32Copies(model)
        row_loss = replace(row_loss, half=bool(copies))
        with copies.in_use():
            stand_in = {key: widened(x) for key, x in stand_in.items()}
            validation = validate_with_packing(row_loss, stand_in)
        self.row_loss = replace(row_loss, keeps_rows=validation.keeps_rows)
        self._routes, self._trainable = validation.routes, [*row_loss.parameters.values()]
        self._recurs = row_loss._is_recurrent or any(
            step.recurs for route in self._routes for step in route.steps
        )
        self._warnings: set[str] = set()  # shared with the copies of `bounded_by`
        self.path: str = "fast" if validation.routes else "loop"
        self.reason: str | None = validation.reason
        self.failure: str | None = validation.failure
        if self.reason and _WARNED.get(model) != self.reason:
            _WARNED[model] = self.reason
            logger.warning("Clipping one unit at a time, which is exact but slow. %s", self.reason)

    def bounded_by(self, clip_norm: float, live: dict[str, Tensor] | None = None) -> Self:
        """Return this clipper with another clip norm, without checking the model again.

        Where a parameter's mask in `live` is false, each gradient is zeroed before it is measured.
        """
        other = copy(self)
        other.row_loss = replace(self.row_loss, live=live or {})
        other._bound = replace(self._bound, clip_norm=clip_norm)
        return other

    def __call__(
        self,
        batch: Batches,
        units: Tensor | None = None,
        microbatch_size: int | None = None,
        scale: float = 1.0,
    ) -> ClippedSum:
        """Average each unit's rows, clip, and sum. A non-finite loss or gradient counts as zero.

        Args:
            batch: A dict of tensors with one leading dimension, or a list of such dicts whose
                shapes differ. All of a unit's rows must be in one of them.
            units: An integer id for each row. Without it, each row is a unit.
            microbatch_size: The most rows that the model sees at once. The result is the same.
            scale: Multiplies the gradients before they are clipped, as a step of SGD would.
        """
        with self._packed(batch, units, microbatch_size) as microbatches:
            count = sum(len(each.sizes) for _, _, each in microbatches)
            accumulator = ClippedSumAccumulator(self.row_loss, self._bound, count, scale)
            batches = {id(rows): rows for rows, _, _ in microbatches}.values()
            is_large = bool(self._routes) and any(map(has_large_values, batches))
            for rows, _, microbatch in microbatches:
                for measured in self._measure(rows, microbatch, microbatch_size, is_large):
                    accumulator.add(measured)
        return accumulator.result()

    def sum_updates(
        self,
        batch: Batches,
        units: Tensor,
        microbatch_size: int | None,
        train: Callable[[Client], Update],
    ) -> ClippedSum:
        """Clip and sum the update that `train` returns for each unit, holding one at a time."""
        with self._packed(batch, units, 1) as microbatches:
            accumulator = ClippedSumAccumulator(self.row_loss, self._bound, len(microbatches))
            for rows, owners, unit in microbatches:
                update = train(self._client(rows, owners, unit, microbatch_size))
                accumulator.add(as_measured(unit.units, *update))
        return accumulator.result()

    def ask(
        self,
        batch: Batches,
        units: Tensor,
        microbatch_size: int | None,
        question: Callable[[Client], float],
    ) -> list[float]:
        """Return what `question` gives for each unit, in no set order. The caller bounds it."""
        with self._packed(batch, units, 1) as microbatches:
            return [question(self._client(*each, microbatch_size)) for each in microbatches]

    def _client(
        self, batch: Batch, units: Tensor, unit: Microbatch, microbatch_size: int | None
    ) -> Client:
        return Client(self.row_loss, batch, unit.rows, int(units[unit.rows[0]]), microbatch_size)

    @contextmanager
    def _packed(
        self, batch: Batches, units: Tensor | None, microbatch_size: int | None
    ) -> Iterator[list[tuple[Batch, Tensor, Microbatch]]]:
        """Pack the batch into micro-batches, and refuse a model that changes inside the block."""
        row_loss = self.row_loss
        refuse_leaky_layers(row_loss.model)  # `train()` may have been called since
        trainable = [id(p) for p in row_loss.model.parameters() if p.requires_grad]
        if trainable != [*map(id, self._trainable)]:
            raise InputError("The model's trainable parameters have changed; make a new Clipper.")
        microbatches = pack_batches(batch, units, microbatch_size, row_loss.ragged)
        with (
            fixed_spectral_norms(row_loss.model),
            Float32Copies(row_loss.model).in_use(),
            unchanged(row_loss.model, is_private=True),
            full_precision(),
            torch.enable_grad(),
            torch.autocast(row_loss.device.type, enabled=False),
        ):
            yield microbatches

    def _measure(
        self, batch: Batch, microbatch: Microbatch, microbatch_size: int | None, is_large: bool
    ) -> Iterator[Measured]:
        alone = microbatch.one_by_one()
        if self._routes and len(microbatch.sizes) > 1:
            try:
                with forgetting(self.row_loss.model):
                    size_groups = measure_together(
                        self.row_loss, self._routes, batch, microbatch, watches_inputs=is_large
                    )
                doubtful: set[int] = set()  # alone, no other unit sways their rounding
                for each in size_groups:
                    is_doubtful = are_doubtful(each, self._recurs or bool(self.row_loss.ragged))
                    doubtful.update(each.units[is_doubtful].tolist())
                    yield replace(each, losses=each.losses.masked_fill(is_doubtful, math.nan))
                if not doubtful:
                    return
                alone = (unit for unit in microbatch.one_by_one() if int(unit.units) in doubtful)
            except Unsupported as why:
                # The loop gives the same sum up to rounding; an error would reveal the rows.
                if not self._warnings:
                    reason = explain(self.row_loss, why)
                    logger.warning("Clipping some batches one unit at a time. %s", reason)
                    self._warnings.add(str(why))
        for unit in alone:
            with forgetting(self.row_loss.model):
                measured = measure_alone(self.row_loss, batch, unit, microbatch_size)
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
    """Return the sum over units of clipped gradients, by parameter name, with no noise.

    Adding or removing one unit moves the sum by at most `clip_norm` in L2. Every call checks the
    model, which costs several times the sum itself, so keep one `Clipper` in a training loop.

    Args:
        model, loss_fn, clip_norm, style: As for `Clipper`.
        batch: A dict of tensors with one leading dimension.
        units: An integer id for each row. A unit's rows are averaged before clipping.
        microbatch_size: The most rows that the model sees at once.
        stand_in: The example batch for the checks. By default it is `stand_in_like(batch)`.

    Example:
        >>> model = nn.Linear(3, 1, bias=False)
        >>> batch = {"x": torch.tensor([[3.0, 4.0, 0.0], [0.0, 0.0, 0.5]])}
        >>> clipped_sum(model, lambda model, batch: model(batch["x"]), batch, clip_norm=1.0)
        {'weight': tensor([[0.6000, 0.8000, 0.5000]])}
    """
    if math.isinf(clip_norm):
        raise InputError(f"clip_norm is {clip_norm}, which bounds nothing; pick a positive number.")
    if count_rows(batch) == 0:
        row_loss, bound = _row_loss(model, loss_fn), Bound(clip_norm, style, Blocks.of(model))
        power_iterate(model)  # or its buffers would show that the batch was empty
        return ClippedSumAccumulator(row_loss, bound, 0).result().gradients
    stand_in = stand_in_like(batch) if stand_in is None else stand_in
    clipper = Clipper(model, loss_fn, stand_in, clip_norm=clip_norm, style=style)
    return clipper(batch, units, microbatch_size).gradients


def _row_loss(model: nn.Module, loss_fn: LossFn, autocast: bool = False) -> RowLoss:
    """Pair the model with its loss, after the checks that do not need to run it."""
    refuse_leaky_layers(model)
    row_loss = RowLoss(model, loss_fn, autocast)
    if not row_loss.parameters:
        raise InputError("The model has no trainable parameter; set requires_grad on some.")
    for name, parameter in row_loss.parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name} has no shape yet; run the model once on made-up rows.")
        if parameter.is_complex():
            raise InputError(f"{name} is complex; store it as real and imaginary parts.")
        if parameter.device != row_loss.device:
            raise InputError(f"{name} is on another device; keep the whole model on one.")
    return row_loss
