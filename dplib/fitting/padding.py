"""Pads a unit's rows to a round length, so that units of like lengths go through a model together.

Padding to a batch's longest row would let one unit change the others' losses. Here the length
follows from the unit's own rows, and all else from the model and from made-up rows. So the
guarantee holds even for a loss that reads padding. The checks only keep the loss what it was.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor, nn

from dplib.privacy.clipping import Batch, LossFn, Ragged, stand_in_like
from dplib.privacy.clipping.batches import count_rows
from dplib.privacy.clipping.bound.state import forgetting, refuse_leaky_layers, unchanged
from dplib.privacy.clipping.precision import full_precision, in_float32
from dplib.privacy.clipping.row_loss import RowLoss

_TOKENS = ("input_ids", "decoder_input_ids")
_MASKS = ("attention_mask", "decoder_attention_mask", "token_type_ids")
_NO_LABEL = -100
_TRIED, _TOLERANCE = 6, 1e-4  # the length of the made-up rows, and how far their losses may move


def round_length(length: int) -> int:
    """The first of 8, 16, 24, 32, 48, 64, 96 and so on that holds `length`."""
    sizes = (size << doublings for doublings in count() for size in (16, 24))
    return 8 if length <= 8 else next(size for size in sizes if size >= length)


class Padding:
    """Pads the keys of `fills` on the right of dimension 1. `like` gives the other keys' shapes."""

    def __init__(self, row_loss: RowLoss, like: Batch, fills: Mapping[str, int]) -> None:
        self._row_loss, self._like, self._fills = row_loss, like, fills
        self._runs: dict[tuple[int, ...], bool] = {}

    @classmethod
    def of(cls, model: nn.Module, loss_fn: LossFn, like: Batch, ragged: Ragged) -> Self | None:
        """Pad the `ragged` keys, or else all sequences, if that leaves the loss as it is."""
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            return None  # it would take its shape from the made-up rows, and is refused anyway
        refuse_leaky_layers(model)  # before a pass changes one
        zeros = dict.fromkeys(ragged or [key for key in like if like[key].dim() > 1], 0)
        fills = zeros if ragged else _tokenizer_fills(model, like) or zeros
        padding = cls(RowLoss(model, loss_fn, may_fail=True), like, fills)
        return padding if fills and padding._is_ignored() else None

    def __call__(self, rows: Batch) -> Batch:
        """Pad one unit's rows, unless they would then be longer than the model can take."""
        lengths = tuple(round_length(rows[key].shape[1]) for key in self._fills)
        if lengths not in self._runs:
            made_up = {key: values[:1] for key, values in self._made_up(lengths).items()}
            self._runs[lengths] = self._losses(made_up, is_private=True) is not None
        return self._resized(rows, lengths) if self._runs[lengths] else rows

    def _resized(self, rows: Batch, lengths: tuple[int, ...]) -> Batch:
        resized = dict(rows)
        for (key, fill), length in zip(self._fills.items(), lengths, strict=True):
            values = rows[key][:, :length]
            resized[key] = values.new_full((len(values), length, *values.shape[2:]), fill)
            resized[key][:, : values.shape[1]] = values
        return resized

    def _made_up(self, lengths: tuple[int, ...]) -> Batch:
        """Integers are 1, which is a token, a length, a class or a mask, and is no zero."""
        rows = stand_in_like(self._resized(self._like, lengths))
        return {key: x if x.is_floating_point() else torch.ones_like(x) for key, x in rows.items()}

    def _is_ignored(self) -> bool:
        rows = self._made_up((_TRIED,) * len(self._fills))
        padded = self._resized(rows, (round_length(_TRIED),) * len(self._fills))
        before, after = self._losses(rows), self._losses(padded)
        if before is None or after is None:
            return False
        return bool((after - before).abs().max() <= _TOLERANCE * before.abs().max())

    def _losses(self, rows: Batch, is_private: bool = False) -> Tensor | None:
        """None if the model fails. A unit's length `is_private`, so the model must not keep it."""
        row_loss, model = self._row_loss, self._row_loss.model
        with _evaluating(model), in_float32(model), full_precision(), unchanged(model):
            try:
                # This one puts the buffers back, and the one above refuses what is left changed.
                with unchanged(model, is_private=is_private), forgetting(model):
                    return row_loss.losses(row_loss.take(rows, torch.arange(count_rows(rows))))
            except torch.OutOfMemoryError:
                raise
            except Exception:  # such as a length past the model's last position
                return None


def _tokenizer_fills(model: nn.Module, like: Batch) -> dict[str, int]:
    """How transformers pads each key, if a batch has no other sequences than a tokenizer's."""
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    token = next((each.pad_token_id for each in configs if hasattr(each, "pad_token_id")), None)
    known = dict.fromkeys(_TOKENS, token or 0) | dict.fromkeys(_MASKS, 0) | {"labels": _NO_LABEL}
    names = {key: key.rpartition("/")[2] for key, values in like.items() if values.dim() > 1}
    # Labels in floating point are those of several classes, and no sequence.
    names = {k: n for k, n in names.items() if not (n == "labels" and like[k].is_floating_point())}
    if "attention_mask" not in names.values() or not {*names.values()} <= known.keys():
        return {}
    return {key: known[name] for key, name in names.items()}


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Put each module back into the mode, training or evaluation, that it has now."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with keeping_modes(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for module in model.modules():  # not `eval`, with which some layers merge their weights
            module.training = False
        yield
