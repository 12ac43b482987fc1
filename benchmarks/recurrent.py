"""The time of a private step on recurrent models, beside plain PyTorch and Opacus.

python -m benchmarks.recurrent [--models NAME ...] [--rounds 9] [--device cuda]
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from opacus.layers import DPGRU, DPRNN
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
    batch = {"x": torch.randint(_VOCABULARY, (rows, steps)), "y": torch.randint(_CLASSES, (rows,))}
    if packed:
        batch["length"] = torch.randint(steps // 2, steps + 1, (rows,))
    return Workload(_Classifier(kind(width, width, batch_first=True, **options)), _loss, batch)


# Opacus has layers of its own for these two, but its `fix` puts in only the one for an LSTM.
@register_module_validator([nn.GRU, nn.RNN])
def _needs_replacing(_: nn.RNNBase) -> list[ShouldReplaceModuleError]:
    return [ShouldReplaceModuleError("Use DPGRU or DPRNN.")]


@register_module_fixer([nn.GRU, nn.RNN])
def _replaced(rnn: nn.RNNBase) -> nn.Module:
    kind = DPGRU if isinstance(rnn, nn.GRU) else DPRNN
    own = kind(rnn.input_size, rnn.hidden_size, rnn.num_layers, batch_first=rnn.batch_first)
    own.load_state_dict(rnn.state_dict())
    return own.to(next(rnn.parameters()).device)


MODELS = {
    "lstm": partial(_workload, nn.LSTM),
    "lstm-long": partial(_workload, nn.LSTM, rows=32, steps=128),
    "lstm-narrow": partial(_workload, nn.LSTM, width=64),
    "lstm-deep": partial(_workload, nn.LSTM, rows=32, num_layers=2, bidirectional=True),
    "lstm-packed": partial(_workload, nn.LSTM, packed=True),
    "lstm-projected": partial(_workload, nn.LSTM, proj_size=128),
    "gru": partial(_workload, nn.GRU),
    "rnn": partial(_workload, nn.RNN),
}

if __name__ == "__main__":
    compare(MODELS)
