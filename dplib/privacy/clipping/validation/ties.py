"""Finds the calls that choose among a row's positions, where its padding is one of the choices.

How they break a tie depends on the amount of padding, which the other rows decide. The loss stays
the same, and made-up rows may have no ties, so the calls are found by their shapes alone.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from dplib.privacy.clipping.batches import Batch, count_rows
from dplib.privacy.clipping.fast.recording import Call, Signature, name_of, record
from dplib.privacy.clipping.fast.routes import Route, Unsupported
from dplib.privacy.clipping.row_loss import RowLoss

_REDUCING = {"amax", "amin", "aminmax", "topk", "kthvalue"}  # whose results show by how much
_SHARING_A_GRADIENT = {"amax", "amin", "aminmax", "quantile", "nanquantile"}
_SHARING_A_GRADIENT |= {"scatter_reduce", "index_reduce"}
_PICKING_ANY = {"topk", "kthvalue", "sort", "argsort", "msort", "cummax", "cummin"}
_FLIPS = {"flip", "fliplr", "flipud"}  # `max` picks the first tie, which is then the padding
_WATCHED = _SHARING_A_GRADIENT | _PICKING_ANY | _FLIPS


def check_ties_leave_out_padding(row_loss: RowLoss, route: Route, example_batch: Batch) -> None:
    """Raise `Unsupported` if such a call has fewer choices once a row is cut to its length."""
    if _WATCHED.isdisjoint(_name(step.signature) for step in route.steps):
        return
    rows = torch.arange(count_rows(example_batch))
    padded = [*_choices(replace(row_loss, ragged={}), example_batch, rows)]
    for row in rows:  # repeated, so that only the padding changes a size
        bare = [count for _, count in _choices(row_loss, example_batch, row.repeat(len(rows)))]
        for place, (call, count) in enumerate(padded):
            if bare[place : place + 1] != [count]:
                why = f"{_name(call.signature)} may break ties by the amount of padding"
                raise Unsupported(why, call)


def _choices(row_loss: RowLoss, batch: Batch, rows: torch.Tensor) -> Iterator[tuple[Call, float]]:
    """Each call that may break ties, and how many values compete for one of its results."""
    seen = record(row_loss, row_loss.take(batch, rows))
    for call in seen.calls:
        if (name := _name(call.signature)) not in _WATCHED:
            continue
        output = seen.values[call.outputs[0]]
        sizes = [seen.values[n].shape.numel() for n in call.inputs]
        if name in _SHARING_A_GRADIENT and not output.needs_gradient:  # it gives no indices
            continue
        if call.mixed_dims:
            yield call, math.prod(output.shape[dim] for dim in call.mixed_dims)
        elif name in _REDUCING and max(sizes) > output.shape.numel() > 0:
            yield call, max(sizes) / output.shape.numel()
        else:  # along a dimension that is not known, so any padded one counts
            yield call, sum(sizes)


def _name(signature: Signature) -> str:
    """Without an overload, as in `torch.ops.aten.amax.default`, or the mark of in-place."""
    return name_of(signature.function).partition(".")[0].removesuffix("_")
