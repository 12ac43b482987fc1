"""The example batch of a model that packs its sequences, which needs rows of several lengths."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dplib.errors import InputError
from dplib.privacy.clipping.batches import Batch, check_ragged, count_rows
from dplib.privacy.clipping.bound.state import forgetting
from dplib.privacy.clipping.fast.routes import Unsupported
from dplib.privacy.clipping.row_loss import RowLoss
from dplib.privacy.clipping.validation.explanation import explain
from dplib.privacy.clipping.validation.model import (
    _MORE,
    ValidationResult,
    _dry_run,
    _rows,
    validate_model,
)

_READS_PADDING = "a row's loss changes with the lengths of the rows that are packed with it"
_NO_SHORT_ROW = "no row that the model packs on the stand-in is shorter than the batch's width"
_BAD_LENGTHS = "the stand-in's lengths cannot be packed"
_UNSORTED = "pack_padded_sequence is told that the rows are sorted by length"


def validate_with_packing(row_loss: RowLoss, example_batch: Batch) -> ValidationResult:
    """`validate_model`, with proper lengths if the model packs sequences.

    The fast path pads a packed sequence to the batch's width, and the loop to a unit's own length.
    Only a short row can show that the loss ignores the difference.
    """
    if not (row_loss._is_recurrent and count_rows(example_batch)):
        return validate_model(row_loss, example_batch)
    check_ragged(example_batch, row_loss.ragged)
    with _dry_run(row_loss):
        lengths = _made_up_lengths(row_loss, example_batch)
        packs = _packs(row_loss, example_batch | lengths)
    try:
        result = validate_model(row_loss, example_batch | lengths)
    except InputError:
        if not lengths:
            raise
        # If the lengths are all that mixes the rows, the loop is still exact.
        result, why = validate_model(row_loss, example_batch), _READS_PADDING
    else:
        why = next(filter(None, (each.fault() for each in packs)), "")
    return replace(result, routes=[], reason=explain(row_loss, Unsupported(why))) if why else result


class _Pack(NamedTuple):
    lengths: list[int]
    width: int

    def fault(self) -> str:
        if min(self.lengths) < 1 or max(self.lengths) > self.width:
            return _BAD_LENGTHS
        if min(self.lengths) == self.width:
            return _NO_SHORT_ROW
        return "" if self.lengths == sorted(self.lengths, reverse=True) else _UNSORTED


class _Watching(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.packs: list[_Pack] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            inputs, lengths, batch_first = args
            self.packs.append(_Pack(lengths.tolist(), inputs.shape[int(batch_first)]))
            if max(self.packs[-1].lengths) > self.packs[-1].width:
                raise IndexError(_BAD_LENGTHS)  # which torch does not check
        return func(*args, **(kwargs or {}))


def _packs(row_loss: RowLoss, example_batch: Batch) -> list[_Pack]:
    """What the model packs, up to its first error, which `validate_model` deals with."""
    watching = _Watching()
    with suppress(Exception), forgetting(row_loss.model), watching:
        replace(row_loss, may_fail=True).losses(_rows(row_loss, example_batch, _MORE))
    return watching.packs


def _made_up_lengths(row_loss: RowLoss, example_batch: Batch) -> dict[str, Tensor]:
    """Return lengths for the keys that the model packs by, if they hold only zeros and ones."""
    ones = {
        key: torch.ones_like(x)
        for key, x in example_batch.items()
        if x.numel() == len(x) and x.dtype in (torch.int64, torch.int32, torch.int16)
        if key not in row_loss.ragged.values() and x.max() <= 1
    }
    lengths, before = {}, _packs(row_loss, example_batch | ones) if ones else []
    for key, values in ones.items() if before else ():
        after = _packs(row_loss, example_batch | ones | {key: 2 * values})
        if widths := [new.width for old, new in zip(before, after, strict=False) if old != new]:
            three = torch.tensor([min(widths), min(widths) - 1, min(widths) // 2]).clamp(min=1)
            lengths[key] = three[torch.arange(len(values)) % 3].to(values).view_as(values)
    return lengths
