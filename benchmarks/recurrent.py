"""The time of a private step on recurrent layers, and on layers that have no rule of their own.

python -m benchmarks.recurrent [--models NAME ...] [--rounds 9] [--device cuda]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from opacus.layers import DPGRU, DPRNN
from opacus.layers.dp_rnn import DPLSTMCell
from opacus.validators.errors import ShouldReplaceModuleError
from opacus.validators.utils import register_module_fixer, register_module_validator
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.layers import compare
from benchmarks.workloads import Workload
from dplib.privacy.clipping import Batch

_VOCABULARY, _CLASSES = 2048, 10


class _Classifier(nn.Module):
    """Embeds the tokens, and classifies the top layer's last states."""

    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.embed, self.rnn = nn.Embedding(_VOCABULARY, rnn.input_size), rnn
        self.directions = 1 + rnn.bidirectional
        self.head = nn.Linear(self.directions * (rnn.proj_size or rnn.hidden_size), _CLASSES)

    def forward(self, ids: Tensor, lengths: Tensor | None) -> Tensor:
        x = self.embed(ids)
        if lengths is not None:
            x = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, last = self.rnn(x)
        hidden = last[0] if isinstance(last, tuple) else last
        return self.head(torch.cat(hidden[-self.directions :].unbind(), 1))


class _Stepwise(nn.Module):
    """The same with a cell, which the model calls once for each token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(_VOCABULARY, width), nn.LSTMCell(width, width)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, ids: Tensor, _: None) -> Tensor:
        first, *others = self.embed(ids).unbind(1)
        state = self.cell(first)
        for step in others:
            state = self.cell(step, state)
        return self.head(state[0])


class _Custom(nn.Module):
    """Uses a parameter of its own in the given way."""

    def __init__(self, use: Callable[[Tensor, Tensor], Tensor], *shape: int) -> None:
        super().__init__()
        self.use, self.weight = use, nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.use(x, self.weight)


class _Around(nn.Module):
    """Embeds the tokens, runs an MLP with a custom layer in its middle, and classifies the mean."""

    def __init__(self, custom: _Custom, width: int = 256) -> None:
        super().__init__()
        before = nn.Embedding(_VOCABULARY, width), nn.Linear(width, width), nn.ReLU()
        self.body = nn.Sequential(*before, custom, nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, ids: Tensor, _: None) -> Tensor:
        return self.head(self.body(ids).mean(1))


def _batch(rows: int = 64, steps: int = 32) -> Batch:
    return {"x": torch.randint(_VOCABULARY, (rows, steps)), "y": torch.randint(_CLASSES, (rows,))}


def _custom(use: Callable[[Tensor, Tensor], Tensor], *shape: int) -> Workload:
    return Workload(_Around(_Custom(use, *shape)), _loss, _batch())


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["x"], batch.get("length")), batch["y"], reduction="none")


def _workload(
    kind: Any,
    width: int = 256,
    rows: int = 64,
    steps: int = 32,
    packed: bool = False,
    **options: Any,
) -> Workload:
    batch = _batch(rows, steps)
    if packed:
        batch["length"] = torch.randint(steps // 2, steps + 1, (rows,))
    return Workload(_Classifier(kind(width, width, batch_first=True, **options)), _loss, batch)


# Opacus has layers of its own for these, but its `fix` puts in only the one for an LSTM.
@register_module_validator([nn.GRU, nn.RNN, nn.LSTMCell])
def _needs_replacing(_: nn.Module) -> list[ShouldReplaceModuleError]:
    return [ShouldReplaceModuleError("Use Opacus's own layer.")]


@register_module_fixer([nn.GRU, nn.RNN])
def _replaced(rnn: nn.RNNBase) -> nn.Module:
    kind = DPGRU if isinstance(rnn, nn.GRU) else DPRNN
    own = kind(rnn.input_size, rnn.hidden_size, rnn.num_layers, batch_first=rnn.batch_first)
    own.load_state_dict(rnn.state_dict())
    return own.to(next(rnn.parameters()).device)


@register_module_fixer(nn.LSTMCell)
def _replaced_cell(cell: nn.LSTMCell) -> nn.Module:
    own = DPLSTMCell(cell.input_size, cell.hidden_size, bias=True)
    own.ih.weight, own.ih.bias = cell.weight_ih, cell.bias_ih
    own.hh.weight, own.hh.bias = cell.weight_hh, cell.bias_hh
    return own


MODELS: dict[str, Callable[[], Workload]] = {
    "lstm": partial(_workload, nn.LSTM),
    "lstm-long": partial(_workload, nn.LSTM, rows=32, steps=128),
    "lstm-narrow": partial(_workload, nn.LSTM, width=64),
    "lstm-deep": partial(_workload, nn.LSTM, rows=32, num_layers=2, bidirectional=True),
    "lstm-packed": partial(_workload, nn.LSTM, packed=True),
    "lstm-projected": partial(_workload, nn.LSTM, proj_size=128),
    "gru": partial(_workload, nn.GRU),
    "rnn": partial(_workload, nn.RNN),
    "lstm-cell": lambda: Workload(_Stepwise(256), _loss, _batch()),
    "lstm-cell-narrow": lambda: Workload(_Stepwise(64), _loss, _batch()),
    "einsum": partial(_custom, partial(torch.einsum, "btn,mn->btm"), 256, 256),
    "distances": partial(_custom, lambda x, centres: torch.cdist(x, centres).neg().exp(), 256, 256),
    "learnt-power": partial(_custom, lambda x, power: (1 + x) ** power, 256),
}

if __name__ == "__main__":
    compare(MODELS, with_loop=True)
