"""Compares the fast path with the reference path on the example batch."""

import math

import torch
from torch import Tensor

from dplib.privacy.clipping.batches import Batch
from dplib.privacy.clipping.bound.gradients import Measured
from dplib.privacy.clipping.bound.reference import measure_alone
from dplib.privacy.clipping.fast.backward import Probe, measure_together
from dplib.privacy.clipping.fast.routes import Route, Unsupported
from dplib.privacy.clipping.microbatches import pack
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype

# A gradient that is zero in theory, like a key's bias, is all rounding; judge it by the others.
_FLOOR = 0.01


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
        for name, gradients in measured.gradients.items():
            if gradients.norms[torch.arange(4) != row].any():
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
        weights = 1 / (1 + measured.units.double())
        for column, (name, parameter) in enumerate(self._parameters.items()):
            if gradients := measured.gradients.get(name):
                self.norms[measured.units, column] = gradients.norms.cpu()
                total = parameter.new_zeros(parameter.shape, dtype=working_dtype(parameter))
                with full_precision():
                    gradients.add_to(total, weights.to(total))
                    self.sketches[name] = self.sketches[name] + _project(total).cpu()


def _project(values: Tensor) -> Tensor:
    """Return a random projection of `values`, which has about the same norm."""
    if values.dim() < 2:
        return values
    matrix = values.flatten(1)
    angles = torch.arange(matrix.shape[1], dtype=torch.float64).square()
    return matrix @ angles.cos().sign().to(matrix)
