"""Units' gradients as both paths hand them over, and norms that do not overflow or drift.

The device computes the norms without a branch, and marks with NaN those that it cannot vouch for.
The host reads them all at once, and has only the marked ones measured again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

from dplib.privacy.transfers import grouped, to_device, to_host

# One long float32 sum stops growing once its terms are small beside it, which underestimates.
_BLOCK = 1024
# Up to this many values, widening to float64 is cheaper than looking out for overflow.
_FEW_ON_CPU, _FEW_ON_GPU = 2**14, 2**20
MOST_STACKED = 32  # small tensors that are handled as one, which bounds their copy

Kept = Tensor | slice | None  # some units, as a mask on the host or as a run; None is all of them


def row_norms(values: Tensor) -> Tensor:
    """The norm of each row of a matrix, in float64. It is finite if the row's values are."""
    norms = _estimated_norms(values, _has_few(values))
    if (doubtful := norms.isnan()).any():
        norms[doubtful] = scaled_norms(values[doubtful])
    return norms


def scaled_norms(values: Tensor) -> Tensor:
    """The same as `row_norms`, with more arithmetic and no wait."""
    scale = largest(values).clamp(min=torch.finfo(values.dtype).tiny)
    return scale * _blockwise_norms(values / scale[:, None])


def largest(values: Tensor) -> Tensor:
    """The greatest absolute value in each row, or NaN if the row has one."""
    dims = tuple(range(1, values.dim()))
    return torch.maximum(values.amax(dims), -values.amin(dims))


def _has_few(values: Tensor, stacked: int = 1) -> bool:
    return values.numel() <= stacked * (_FEW_ON_CPU if values.is_cpu else _FEW_ON_GPU)


def _estimated_norms(values: Tensor, widen: bool) -> Tensor:
    """The norm of each row, or NaN where its squares may have overflowed or underflowed."""
    if not values.shape[1] or (widen and values.dtype != torch.float64):
        return vector_norm(values, dim=1, dtype=torch.float64)
    norms = _blockwise_norms(values)
    limits = torch.finfo(values.dtype)
    least = (values.shape[1] * limits.tiny / limits.eps) ** 0.5
    return norms.masked_fill_(norms.clamp(least, limits.max) != norms, torch.nan)


def _blockwise_norms(values: Tensor) -> Tensor:
    rows, width = values.shape
    if width <= _BLOCK:
        return vector_norm(values, dim=1).double()
    blocks = width // _BLOCK
    whole, rest = values.split([blocks * _BLOCK, width % _BLOCK], dim=1)
    partial = [
        vector_norm(whole.reshape(rows, blocks, _BLOCK), dim=2),
        vector_norm(rest, dim=1, keepdim=True),
    ]
    return vector_norm(torch.cat(partial, dim=1), dim=1, dtype=torch.float64)


class UnitGradients(Protocol):
    """The gradients of one or more parameters, for each of several units.

    No method makes the host wait. Masks are on the host, and all other tensors on the device.

    Attributes:
        names: The parameters, which share a dtype.
        estimates: (parameters, units) norms in float64, with NaN where one must be measured again.
            A norm is never below that of what `add_to` adds with a weight of one.
    """

    names: list[str]
    estimates: Tensor

    def are_zero(self) -> Tensor:
        """(parameters, units): whether each gradient is known to be exactly zero."""

    def remeasure(self, doubtful: Tensor, wanted: Tensor) -> list[Tensor]:
        """Return the `wanted` norms, in order and in pieces.

        Of the `doubtful` gradients, `add_to` may then leave out all but these.
        """

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, kept: Kept) -> None:
        """Add weight * gradient to each parameter's total, over all units or the `kept` ones."""


class Instantiated:
    """Gradients held in full, shaped (parameters, units, values)."""

    def __init__(self, names: list[str], values: Tensor) -> None:
        self.names, self._values = names, values
        estimates = _estimated_norms(values.flatten(0, 1), _has_few(values, len(names)))
        self.estimates = estimates.view(values.shape[:2])

    def are_zero(self) -> Tensor:
        return (largest(self._values.flatten(0, 1)) == 0).view(self.estimates.shape)

    def remeasure(self, doubtful: Tensor, wanted: Tensor) -> list[Tensor]:
        rows = self._values.flatten(0, 1)
        return [scaled_norms(rows[indices_of(wanted, rows.device)])] if wanted.any() else []

    def add_to(self, totals: Sequence[Tensor], weights: Tensor, kept: Kept) -> None:
        values = self._values
        if kept is not None:
            units = kept if isinstance(kept, slice) else indices_of(kept, values.device)
            values, weights = values[:, units], weights[:, units]
        if len(totals) == 1:
            totals[0].view(-1).addmv_(values[0].T, weights[0])
        else:
            sums = torch.bmm(weights.unsqueeze(1), values).view(len(totals), *totals[0].shape)
            torch._foreach_add_(list(totals), sums.unbind())


def instantiated(gradients: Mapping[str, Tensor]) -> list[UnitGradients]:
    """Wrap (units, *parameter.shape) tensors. Small ones of a shape, like biases, go together."""

    def kind(name: str) -> object:
        values = gradients[name]
        return (values.shape, values.dtype) if _has_few(values) else name

    wrapped: list[UnitGradients] = []
    for alike in grouped(gradients, kind):
        for first in range(0, len(alike), MOST_STACKED):
            names = alike[first : first + MOST_STACKED]
            parts = [gradients[name] for name in names]
            values = torch.stack(parts) if len(parts) > 1 else parts[0]
            wrapped.append(Instantiated(names, values.reshape(len(parts), parts[0].shape[0], -1)))
    return wrapped


def indices_of(mask: Tensor, device: torch.device) -> Tensor:
    """Where a flattened mask of the host is true. A device would make the host wait for this."""
    return to_device(mask.flatten().nonzero()[:, 0], device)


def mask_of(kept: Kept, units: int) -> Tensor:
    """The `kept` ones among so many units, as a mask on the host."""
    mask = torch.zeros(units, dtype=torch.bool, device="cpu")
    mask[slice(None) if kept is None else kept] = True
    return mask


class Unmeasured(NamedTuple):
    """Some units' losses and gradients. A parameter that the units did not use is left out."""

    units: Tensor
    losses: Tensor
    gradients: list[UnitGradients]


@dataclass(frozen=True)
class Measured:
    """The same, with the losses and the (parameters, units) norms on the host, in float64."""

    units: Tensor
    losses: Tensor
    gradients: list[UnitGradients]
    names: list[str]  # of all the `gradients`, in order
    norms: Tensor


def measure(sets: Sequence[Unmeasured]) -> list[Measured]:
    """Read the norms of one micro-batch. The host waits once, and twice more at most."""
    tables = to_host(
        [
            torch.cat([each.losses.double()[None], *(own.estimates for own in each.gradients)])
            for each in sets
        ]
    )
    measured, in_doubt = [], []
    for (units, _, gradients), table in zip(sets, tables, strict=True):
        losses, norms = table[0], table[1:]
        names = [name for own in gradients for name in own.names]
        measured.append(Measured(units, losses, gradients, names, norms))
        if norms.isnan().any():
            parts = zip(gradients, norms.split([len(own.names) for own in gradients]), strict=True)
            in_doubt += [(own, part) for own, part in parts if part.isnan().any()]
    if in_doubt:
        _settle(in_doubt)
    return measured


def tensor_norms(tensors: Mapping[str, Tensor]) -> Tensor:
    """The norm of each of one device's tensors, in order, as a float64 vector on the host."""
    gradients = instantiated({name: x[None] for name, x in tensors.items()})
    loss = gradients[0].estimates.new_zeros(1)
    [measured] = measure([Unmeasured(torch.arange(1), loss, gradients)])
    rows = {name: row for row, name in enumerate(measured.names)}
    return measured.norms[[rows[name] for name in tensors], 0]


def _settle(in_doubt: list[tuple[UnitGradients, Tensor]]) -> None:
    """Replace each NaN among the norms, in place. It stays if the gradient is not finite."""
    # Zero-initialised gates make exact zeros, which look like underflow but need no work.
    zeros = to_host([gradients.are_zero() for gradients, _ in in_doubt])
    places, remeasured = [], []
    for (gradients, norms), zero in zip(in_doubt, zeros, strict=True):
        doubtful = norms.isnan()
        norms.masked_fill_(doubtful & zero, 0)
        if pieces := gradients.remeasure(doubtful, wanted := doubtful & ~zero):
            places.append((norms, wanted))
            remeasured.append(torch.cat(pieces))
    for (norms, wanted), values in zip(places, to_host(remeasured), strict=True):
        norms[wanted] = values


def round_down(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast towards zero: rounding a huge gradient's tiny weight to nearest could double it."""
    nearest = weights.to(dtype)
    return torch.where(nearest > weights, nearest.nextafter(torch.zeros_like(nearest)), nearest)
