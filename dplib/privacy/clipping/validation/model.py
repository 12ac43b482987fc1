"""Refuses a model or chooses its path, before any private row is seen.

The fast path is chosen only if it agrees with the reference path on the example batch.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping.batches import (
    LEAST_WIDTH,
    ROWS,
    Batch,
    check_ragged,
    count_rows,
    pack,
    stand_in_like,
)
from dplib.privacy.clipping.bound.gradients import Measured
from dplib.privacy.clipping.bound.reference import mean_gradient, measure_alone, python_backward
from dplib.privacy.clipping.bound.spectral import fixed_spectral_norms
from dplib.privacy.clipping.bound.state import describe, forgetting, has_backward_hooks, unchanged
from dplib.privacy.clipping.fast.backward import Probe, measure_together
from dplib.privacy.clipping.fast.recording import carries_rows_over, record
from dplib.privacy.clipping.fast.routes import Route, Unsupported, is_unanimous, plan_route
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype
from dplib.privacy.clipping.validation.dry_run import DeterministicMode, Generators, perturbed
from dplib.privacy.clipping.validation.explanation import explain
from dplib.privacy.clipping.validation.ties import check_ties_leave_out_padding

# Rows of the example batch. All three sets hold the same rows, so they take the same branches.
_FEW, _MORE, _OTHER_ROWS = [0, 1, 2], [0, 1, 2, 0], [0, 2, 2, 1]
_UNMOVED = [0, 2]  # the positions at which the last two sets agree
_SHARED_ROUNDING = "{}, where a row's rounding would depend on the rows beside it"
# A gradient that is zero in theory, like a key's bias, is all rounding; judge it by the others.
_FLOOR = 0.01
_FATAL = (InputError, torch.OutOfMemoryError)  # no other path or example batch would mend these


@dataclass(frozen=True)
class ValidationResult:
    routes: list[Route]  # empty for the loop
    reason: str | None  # why the model needs the loop
    keeps_rows: bool  # whether the loss was seen to return one value per row
    failure: str | None = None  # the error that even the loop gives on the example batch


def validate_model(row_loss: RowLoss, example_batch: Batch) -> ValidationResult:
    """Check a model on made-up rows. The model and torch's generators are left as they were."""
    if count_rows(example_batch) == 0:
        raise InputError(
            "The stand-in has no rows; pass three that differ, or stand_in_like(batch)."
        )
    check_ragged(example_batch, row_loss.ragged)
    with _dry_run(row_loss):
        if row_loss.ragged:
            _check_padding_is_ignored(row_loss, example_batch)
        keeps_rows = False
        try:
            example_batch = _working(row_loss, example_batch)
            keeps_rows = True
            row_loss = replace(row_loss, keeps_rows=True)
            example_batch = _with_masks_the_right_way(row_loss, example_batch)
            routes = [_checked_route(row_loss, example_batch)]
        except _FATAL:
            raise
        except Exception as error:  # the loop shows a model one unit at a time, checked or not
            reason = explain(row_loss, error, example_batch)
            failure = _loop_failure(row_loss, example_batch) if keeps_rows else _summary(error)
            return ValidationResult([], reason, keeps_rows, failure)

        if routes[0].unanimous_branches:
            routes += _other_branch(row_loss, example_batch, routes[0])
    return ValidationResult(routes, None, keeps_rows)


@contextmanager
def _dry_run(row_loss: RowLoss) -> Iterator[None]:
    generators = Generators(row_loss.device)
    try:
        generators.seed(0)
        with (
            perturbed(row_loss.parameters.values()),
            fixed_spectral_norms(row_loss.model, dry_run=True),
            unchanged(row_loss.model),
            full_precision(),
            torch.enable_grad(),
            torch.autocast(row_loss.device.type, enabled=False),
            DeterministicMode(row_loss.device),
        ):
            yield
    finally:
        generators.restore()


def _working(row_loss: RowLoss, example_batch: Batch) -> Batch:
    """Return the example batch, or a copy with all integers set to 1 if the model fails on it.

    A length of 0 is the usual cause of such a failure. A model that keeps state is refused.
    """
    row_loss = replace(row_loss, may_fail=True)
    try:
        _refuse_state(row_loss, example_batch)
    except _FATAL:
        raise
    except Exception:
        example_batch = {
            k: torch.ones_like(x) if _is_integral(x) else x for k, x in example_batch.items()
        }
        _refuse_state(row_loss, example_batch)
    return example_batch


def _with_masks_the_right_way(row_loss: RowLoss, example_batch: Batch) -> Batch:
    """Invert the boolean masks, or one of them, if that is what makes the loss finite.

    torch's attention takes masks that are true at the padding, so a row of trues has no keys.
    """
    masks = {k: ~x for k, x in example_batch.items() if x.dtype == torch.bool and x.dim() > 1}
    if not masks:
        return example_batch
    for inverted in ({}, masks, *({key: x} for key, x in masks.items())):
        with suppress(Exception):
            variant = example_batch | inverted
            if _losses(replace(row_loss, may_fail=True), variant, _FEW).isfinite().all():
                return variant
    return example_batch


def _loop_failure(row_loss: RowLoss, example_batch: Batch) -> str | None:
    """Return the error of one row's forward and backward pass, if there is one."""
    try:
        with forgetting(row_loss.model):
            mean_gradient(row_loss, example_batch, torch.tensor([0]), None)
    except _FATAL:
        raise
    except Exception as error:
        return _summary(error)
    return None


def _refuse_state(row_loss: RowLoss, example_batch: Batch) -> None:
    with unchanged(row_loss.model):  # which names the buffer, if it is one
        batches = (_rows(row_loss, example_batch, rows) for rows in (_FEW[:2], _FEW))
        carries = carries_rows_over(row_loss, *batches)
    if carries:
        raise InputError(
            "The model or loss_fn keeps a tensor from one batch and uses it on the next, so one "
            "unit changes the others' gradients. Remove that state."
        )


def _is_integral(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


def _check_padding_is_ignored(row_loss: RowLoss, example_batch: Batch) -> None:
    """Refuse a loss that reads padding, since other units' lengths decide how much there is."""
    precise = replace(row_loss, autocast=False, keeps_rows=True, may_fail=True)
    alone = [_rows(precise, example_batch, [row]) for row in range(count_rows(example_batch))]
    for key in row_loss.ragged:
        width = example_batch[key].shape[1]
        if width > LEAST_WIDTH and all(row[key].shape[1] == width for row in alone):
            raise InputError(f"No row of the stand-in is padded in {key!r}; make one shorter.")
    try:
        padded = _losses(replace(precise, ragged={}), example_batch, [*range(len(alone))])
        bare = torch.cat([precise.losses(row).detach() for row in alone])
    except _FATAL:
        raise
    except Exception as error:
        raise InputError(
            f"The model fails on the stand-in, whole or cut to its lengths ({_summary(error)}). "
            "Pass a more realistic stand_in, or leave ragged out."
        ) from error
    if not (bare - padded).abs().max() <= tolerance(precise) * padded.abs().max():
        raise InputError(
            "On the stand-in, a row's loss changes with its padding or is not finite. Mask the "
            "padding and divide by the row's own length, pass a stand_in that is padded like the "
            "data, or leave ragged out."
        )


def _other_branch(row_loss: RowLoss, example_batch: Batch, known: Route) -> list[Route]:
    """Check the second route of a model that branches on whether any row is padded."""
    padded = stand_in_like(example_batch, row_loss.ragged)
    masks = [key for key, values in padded.items() if _is_integral(values)]
    masks.sort(key=lambda key: "mask" not in key)  # any of them may be it
    unpadded = [padded | {key: torch.ones_like(padded[key])} for key in masks]
    if row_loss.ragged:  # rows of one length, which sorting makes common
        whole = {length: padded[length][:1].expand(ROWS) for length in row_loss.ragged.values()}
        unpadded = [padded | whole, *(variant | whole for variant in unpadded)]
    for variant in [padded] if all(known.unanimous_branches) else unpadded:
        with suppress(Exception):  # a branch that is not checked goes to the loop
            calls = record(replace(row_loss, may_fail=True), _rows(row_loss, variant, _FEW)).calls
            if [call.signature for call in calls] != [step.signature for step in known.steps[:-1]]:
                return [_checked_route(row_loss, variant)]
    return []


def _checked_route(row_loss: RowLoss, example_batch: Batch) -> Route:
    precise = replace(row_loss, autocast=False)  # bfloat16's rounding would hide errors
    own_backward = python_backward(precise.losses(_rows(precise, example_batch, _FEW)))
    _check_rows_are_independent(precise, example_batch)
    if row_loss.autocast:
        raise Unsupported(_SHARED_ROUNDING.format("autocast computes in bfloat16"))
    if own_backward and not has_backward_hooks(row_loss.model):  # those are named further on
        raise Unsupported(f"{own_backward} is written in Python, and could mix the rows")
    route = _route(precise, example_batch)
    for key in row_loss.ragged:
        if example_batch[key].shape[1] <= LEAST_WIDTH:  # never cut, though real rows may be wider
            raise Unsupported(f"the stand-in's {key!r} is too narrow to be padded")
    if row_loss.ragged:
        check_ties_leave_out_padding(precise, route, example_batch)
    # Where the rows disagree on a branch, some would take the other branch if they were alone.
    # That branch is known to give the same loss only if a row of the example batch has taken it.
    lone_rows = (record(precise, _rows(precise, example_batch, [row])) for row in _FEW)
    if not all(route.unanimous_branches) and not any(map(is_unanimous, lone_rows)):
        raise Unsupported(
            "the model branches on the whole batch, and a row alone may go another way"
        )
    check_fast_path(precise, route, _rows(row_loss, example_batch, _MORE))
    return route


def _route(row_loss: RowLoss, example_batch: Batch) -> Route:
    few, more = (record(row_loss, _rows(row_loss, example_batch, rows)) for rows in (_FEW, _MORE))
    if any(few.values[n].coarse for call in few.calls for n in call.outputs):
        raise Unsupported(_SHARED_ROUNDING.format("the model casts to half precision"))
    return plan_route(few, more, example_batch)


def _rows(row_loss: RowLoss, example_batch: Batch, rows: list[int]) -> Batch:
    return row_loss.take(example_batch, torch.tensor(rows) % count_rows(example_batch))


def _losses(row_loss: RowLoss, example_batch: Batch, rows: list[int]) -> Tensor:
    return row_loss.losses(_rows(row_loss, example_batch, rows)).detach()


def _check_rows_are_independent(row_loss: RowLoss, example_batch: Batch) -> None:
    generators, foreign = Generators(row_loss.device), _foreign_generators()
    together = _losses(row_loss, example_batch, _MORE)
    if _foreign_generators() != foreign:
        raise InputError(
            "The model or loss_fn draws from a generator other than torch's, which is not secret. "
            "Draw with torch, or pass the draws in the batch."
        )
    still_random = generators.moved()
    if not together.isfinite().all():
        raise Unsupported("the loss is not finite on the stand-in; pass a more realistic one")
    scale = float(together.abs().max())
    limit, rounding = scale * tolerance(row_loss), scale * 32 * torch.finfo(together.dtype).eps

    generators.restore()
    drift = (_losses(row_loss, example_batch, _OTHER_ROWS) - together)[_UNMOVED].abs().max()
    if not drift <= rounding:
        generators.restore()
        if not (_losses(row_loss, example_batch, _MORE) - together).abs().max() <= rounding:
            raise InputError(
                "The same rows gave different losses twice, so the model or loss_fn keeps state "
                "between calls or draws from a generator other than torch's. Remove the state, "
                "and draw with torch or pass the draws in the batch."
            )
    if not drift <= limit:
        raise _coupling(row_loss, example_batch)
    if still_random:
        raise Unsupported("the loss draws random numbers in a way that the checks cannot fix")

    try:
        alone = torch.cat([_losses(row_loss, example_batch, [row]) for row in _FEW])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"The model or loss_fn fails on a batch of one row ({_summary(error)}). A unit's "
            "gradient must not need other rows; a bare .squeeze() is the usual cause."
        ) from error
    if not (alone - together[: len(_FEW)]).abs().max() <= limit:
        raise _coupling(row_loss, example_batch)
    if drift > rounding:
        raise Unsupported("a row's loss changes slightly with the other rows")
    if len(together.unique()) < 2:
        raise Unsupported("the stand-in's rows all have the same loss; pass rows that differ")


def _coupling(row_loss: RowLoss, example_batch: Batch) -> InputError:
    return InputError(
        "One row's loss depends on the rest of the batch, through "
        f"{_culprit(row_loss, example_batch)}. Compute each loss from its own row: no statistics, "
        "negatives or mixing across the batch, and no division by its size."
    )


def _culprit(row_loss: RowLoss, example_batch: Batch) -> str:
    """Name the first layer whose output for a row depends on the other rows."""
    outputs: list[tuple[str, Tensor]] = []
    names = {module: describe(name, module) for name, module in row_loss.model.named_modules()}

    def keep(module: nn.Module, _: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.is_floating_point() and output.dim():
            outputs.append((names[module], output.detach().clone()))

    hooks = [module.register_forward_hook(keep) for module in names]
    try:
        with suppress(Exception):
            _losses(row_loss, example_batch, _FEW)
            together, outputs = outputs, []
            _losses(row_loss, example_batch, _FEW[-1:])
            for (name, among), (_, alone) in zip(together, outputs, strict=False):
                if among.shape == (len(_FEW) * len(alone), *alone.shape[1:]):
                    gap = (among[-len(alone) :] - alone).abs().max()
                    if not gap <= tolerance(row_loss) * among.abs().max():
                        return name
    finally:
        for hook in hooks:
            hook.remove()
    return "loss_fn"


def _foreign_generators() -> tuple[object, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), *position


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def tolerance(row_loss: RowLoss) -> float:
    """Half the digits of the least precise parameter; float64 models often pass through float32."""
    dtypes = {p.dtype for p in row_loss.model.parameters() if p.is_floating_point()}
    return max(1e-6, *(math.sqrt(torch.finfo(dtype).eps) for dtype in dtypes))


def check_fast_path(row_loss: RowLoss, route: Route, batch: Batch) -> None:
    """Raise `Unsupported` unless four rows get the same gradients together as unit by unit."""
    _check_gradients_stay_in_their_row(row_loss, route, batch)

    [microbatch] = pack(torch.tensor([0, 1, 2, 2]), 4, None)
    fast, slow = _Digest(row_loss), _Digest(row_loss)
    for measured in measure_together(row_loss, [route], batch, microbatch):
        fast.add(measured)
    del measured
    for unit in microbatch.one_by_one():
        slow.add(measure_alone(row_loss, batch, unit))

    if not (slow.norms.isfinite().all() and slow.norms.any()):
        raise Unsupported("the stand-in gives no usable gradient; pass a more realistic one")
    limits = 3 * tolerance(row_loss) * (slow.norms.sum(0) + _FLOOR * slow.norms.norm())
    for column, name in enumerate(row_loss.parameters):
        norm_gap = (fast.norms - slow.norms)[:, column].abs().max()
        sum_gap = (fast.sketches[name] - slow.sketches[name]).norm()
        if not (norm_gap <= limits[column] and sum_gap <= limits[column]):
            raise Unsupported(f"the fast path and the loop disagree on the gradient of {name}")


def _check_gradients_stay_in_their_row(row_loss: RowLoss, route: Route, batch: Batch) -> None:
    """One row's loss must give the other rows exact zeros, which shows even the faintest leak."""
    [microbatch] = pack(None, 4, None)
    moved: dict[int, bool] = {}
    # In a wrong layout one row can land in its own place by chance, but not both 1 and 3.
    for row in (1, 3, 2):
        [measured] = measure_together(row_loss, [route], batch, microbatch, Probe(row, moved))
        for name, norms in zip(measured.names, measured.norms, strict=True):
            if norms[torch.arange(4) != row].any():
                raise Unsupported(f"one row's gradient of {name} is not kept apart from the rest")
        del measured
        if row != 1 and all(moved.values()):
            return
    # Zeros agree under any layout, so a layer without a gradient has not been checked at all.
    raise Unsupported("the stand-in gives part of the model no gradient; pass a more realistic one")


class _Digest:
    """Three units' norms, and a random projection of their weighted sum, which saves memory."""

    def __init__(self, row_loss: RowLoss) -> None:
        self._parameters = row_loss.parameters
        self.norms = torch.zeros(3, len(self._parameters), dtype=torch.float64)
        self.sketches = {name: torch.zeros((), dtype=torch.float64) for name in self._parameters}

    def add(self, measured: Measured) -> None:
        columns = {name: column for column, name in enumerate(self._parameters)}
        for name, norms in zip(measured.names, measured.norms, strict=True):
            self.norms[measured.units, columns[name]] = norms
        weights = 1 / (1 + measured.units.double())
        for gradients in measured.gradients:
            parameters = [self._parameters[name] for name in gradients.names]
            totals = [each.new_zeros(each.shape, dtype=working_dtype(each)) for each in parameters]
            with full_precision():
                gradients.add_to(totals, weights.to(totals[0]).repeat(len(totals), 1), None)
                for name, total in zip(gradients.names, totals, strict=True):
                    self.sketches[name] = self.sketches[name] + _project(total).cpu()


def _project(values: Tensor) -> Tensor:
    """Return a random projection of `values`, which has about the same norm."""
    if values.dim() < 2:
        return values
    matrix = values.flatten(1)
    angles = torch.arange(matrix.shape[1], dtype=torch.float64).square()
    return matrix @ angles.cos().sign().to(matrix)
