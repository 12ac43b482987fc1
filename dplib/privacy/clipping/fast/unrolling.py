"""Stands in for torch's recurrent layers and packed sequences during a fast pass.

Packing sorts the rows by length and interleaves them, which the fast path could not follow. So here
a packed sequence keeps its rows in their order and at their full width, with the lengths beside it.

Shapes: B rows and T steps.
"""

import math
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.weak import WeakIdKeyDictionary

from dplib.privacy.clipping.batches import is_padding
from dplib.privacy.clipping.fast.cells import CELLS, SINGLE_STEPS, Cell, State
from dplib.privacy.clipping.fast.frames import running_layer
from dplib.privacy.clipping.fast.growth import Growth
from dplib.privacy.clipping.fast.recurrent import Affine, unrolled
from dplib.privacy.clipping.recomputation import RecomputedMode
from dplib.privacy.clipping.row_loss import RowLoss
from dplib.privacy.transfers import to_device


def unrolling(row_loss: RowLoss) -> AbstractContextManager[object]:
    """Enter this after the mode that records or taps, which then sees the unrolled calls."""
    return _Unrolling(row_loss.model) if row_loss._is_recurrent else nullcontext()


class _Unrolling(RecomputedMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._layers = set(model.modules())
        self._growths = defaultdict[object, Growth](Growth)  # by the module and its number of rows
        self._lengths = WeakIdKeyDictionary()  # of each packed sequence, by its `batch_sizes`

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.follow_checkpoint()
        if func is torch.sort and _is_packing():
            return args[0], torch.arange(len(args[0]))
        if func is torch._pack_padded_sequence:
            return self._pack(*args)
        if func is torch._pad_packed_sequence and args[1] in self._lengths:
            return self._pad(*args)
        if func in CELLS and not kwargs:
            if isinstance(args[3], bool):
                tensors = [args[0], *_parts(args[1]), *args[2]]
                if any(each.requires_grad for each in tensors):
                    return _padded_layers(CELLS[func], *args)
            elif args[1] in self._lengths:
                return self._packed_layers(CELLS[func], *args)
        if func in SINGLE_STEPS and not kwargs and torch.is_grad_enabled():
            return self._step(SINGLE_STEPS[func], *args)
        return func(*args, **(kwargs or {}))

    def _step(
        self, cell: Cell, inputs: Tensor, state: Tensor | Sequence[Tensor], *weights: Tensor
    ) -> Tensor | tuple[Tensor, ...]:
        layer = running_layer(traceback.walk_stack(None), self._layers)
        [maps] = _maps(weights, 1, has_biases=len(weights) == 4)
        growth = self._growths[layer, len(inputs)]
        parts = [x[:, 0] for x in unrolled(cell, inputs[:, None], _parts(state), maps, growth)]
        return parts[0] if isinstance(state, Tensor) else tuple(parts)

    def _pack(self, inputs: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        inputs = inputs if batch_first else inputs.transpose(0, 1)
        batch_sizes = torch.full((inputs.shape[1],), len(inputs), device="cpu")
        self._lengths[batch_sizes] = lengths
        return _filled(inputs, to_device(lengths, inputs.device), 0).flatten(0, 1), batch_sizes

    def _unpack(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
        lengths = to_device(self._lengths[batch_sizes], data.device)
        return data.unflatten(0, (-1, len(batch_sizes))), lengths

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, width: int
    ) -> tuple[Tensor, Tensor]:
        rows, lengths = self._unpack(data, batch_sizes)
        sides = [0, 0] * (rows.dim() - 2) + [0, width - rows.shape[1]]
        rows = _filled(F.pad(rows, sides), lengths, value)
        return rows if batch_first else rows.transpose(0, 1), self._lengths[batch_sizes].clone()

    def _packed_layers(
        self, cell: Cell, data: Tensor, batch_sizes: Tensor, *settings: Any
    ) -> tuple[Tensor, ...]:
        inputs, lengths = self._unpack(data, batch_sizes)
        # A row that torch would not pack gets NaN, and so is left to the loop.
        possible = lengths.clamp(1, inputs.shape[1])
        inputs = inputs.masked_fill((lengths != possible)[:, None, None], math.nan)
        outputs, *last = _layers(cell, _filled(inputs, possible, 0), possible, *settings)
        return outputs.flatten(0, 1), *last


def _is_packing() -> bool:
    """Whether `pack_padded_sequence` is running. A mode sees only the calls that it makes."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code is pack_padded_sequence.__code__ for frame, _ in frames)


def _padded_layers(cell: Cell, inputs: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    *shared, batch_first = settings
    if batch_first:
        return _layers(cell, inputs, None, *shared)
    outputs, *last = _layers(cell, inputs.transpose(0, 1), None, *shared)
    return outputs.transpose(0, 1).contiguous(), *last


def _layers(
    cell: Cell,
    inputs: Tensor,
    lengths: Tensor | None,
    start: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Return the (B, T, width) outputs, and then each part of the last states as torch does."""
    directions = 1 + bidirectional
    starts = zip(*(part.unbind() for part in _parts(start)), strict=True)
    passes = zip(starts, _maps(weights, layers * directions, has_biases), strict=True)
    last_states: list[State] = []
    for layer in range(layers):
        inputs = F.dropout(inputs, p=dropout, training=training) if layer else inputs
        outputs = []
        for backwards in (False, True)[:directions]:
            steps = _reversed(inputs, lengths) if backwards else inputs
            states = unrolled(cell, steps, *next(passes))
            last_states.append(tuple(_last(part, lengths) for part in states))
            outputs.append(_reversed(states[0], lengths) if backwards else states[0])
        inputs = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return inputs, *(torch.stack(parts) for parts in zip(*last_states, strict=True))


def _parts(state: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [state] if isinstance(state, Tensor) else state


def _maps(weights: Sequence[Tensor], passes: int, has_biases: bool) -> Iterator[list[Affine]]:
    """Each pass has its two weights, then their biases if any, and then its projection if any."""
    each = len(weights) // passes
    for first in range(0, len(weights), each):
        of_input, of_state, *rest = weights[first : first + each]
        biases, projection = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)
        yield [*map(Affine, (of_input, of_state), biases), *map(Affine, projection)]


def _filled(rows: Tensor, lengths: Tensor, value: float) -> Tensor:
    """Replace whatever lies past each row's length."""
    mask = is_padding(rows, lengths).view(*rows.shape[:2], *[1] * (rows.dim() - 2))
    return rows.masked_fill(mask, value)


def _reversed(rows: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each row within its length, so that its padding still comes last."""
    if lengths is None:
        return rows.flip(1)
    steps = torch.arange(rows.shape[1], device=rows.device)
    order = (lengths[:, None] - 1 - steps) % rows.shape[1]
    return rows.gather(1, order[:, :, None].expand_as(rows))


def _last(rows: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return rows[:, -1]
    return rows.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, rows.shape[2]))[:, 0]
