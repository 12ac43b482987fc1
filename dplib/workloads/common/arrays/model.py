"""A model in two parts: an encoder that is fixed, and a head that is trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.training.devices import sized_for

BIAS_INPUT = 0.1  # an input of 1 would take half of every clipped gradient


class ArrayModel(nn.Module):
    """outputs = head(encoder(inputs)), differentiable from the inputs.

    The `encoder` is fixed, so a training runs it once for each record, and its steps see the head.
    """

    def __init__(self, head: nn.Module, encoder: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    @property
    def module(self) -> nn.Module:
        return self

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(inputs if self.encoder is None else self.encoder(inputs))


class LinearHead(nn.Linear):
    """outputs = weight @ features + 0.1 * bias, from a start of zero, for features of norm 1."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return BIAS_INPUT * super().forward(features / BIAS_INPUT)


def to_unit_norm(features: Tensor) -> Tensor:
    """Centre and scale each row by its own figures, since those of the data would be private."""
    return F.normalize(features - features.mean(1, keepdim=True))


_ROWS_AT_ONCE = 32  # as quick as more on a CPU, and small enough for a backbone


@torch.no_grad()
def encode(model: ArrayModel, inputs: Tensor) -> Tensor:
    """What the head reads. The encoder runs on the head's device, and its output is on the CPU."""
    if model.encoder is None:
        return inputs
    encoder = model.encoder.to(model.device)
    pieces = inputs.split(sized_for(model.device, _ROWS_AT_ONCE))
    return torch.cat([encoder(some.to(model.device)).cpu() for some in pieces])


class Features:
    """Each record's features, computed when it is first drawn, and then kept in memory."""

    def __init__(self, inputs: Tensor, made_up: Tensor) -> None:
        self.inputs, self.made_up = inputs, made_up  # the second, as features
        self._values = made_up.new_empty(len(inputs), *made_up.shape[1:])
        self._known = torch.zeros(len(inputs), dtype=torch.bool)

    def of(self, model: ArrayModel, rows: Tensor) -> Tensor:
        """The features of those rows."""
        if model.encoder is None:
            return self.inputs.index_select(0, rows)
        if len(new := rows[~self._known[rows]]):
            self._values[new], self._known[new] = encode(model, self.inputs[new]), True
        return self._values.index_select(0, rows)
