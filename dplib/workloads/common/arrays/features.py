"""What a classifier's fixed encoder makes of a table's records."""

import torch
from torch import Tensor

from dplib.workloads.common.arrays.classifier import Classifier

_ROWS_AT_ONCE = 32  # as quick as more on a CPU, and small enough for a backbone


@torch.no_grad()
def encode(model: Classifier, inputs: Tensor) -> Tensor:
    """What the head reads. The encoder runs on the head's device, and its output is on the CPU."""
    if model.encoder is None:
        return inputs
    encoder = model.encoder.to(model.device)
    return torch.cat([encoder(some.to(model.device)).cpu() for some in inputs.split(_ROWS_AT_ONCE)])


class Features:
    """Each record's features, computed when it is first drawn, and then kept in memory."""

    def __init__(self, inputs: Tensor, made_up: Tensor) -> None:
        self.inputs, self.made_up = inputs, made_up  # the second, as features
        self._values = made_up.new_empty(len(inputs), *made_up.shape[1:])
        self._known = torch.zeros(len(inputs), dtype=torch.bool)

    def of(self, model: Classifier, rows: Tensor) -> Tensor:
        """The features of those rows."""
        if model.encoder is None:
            return self.inputs.index_select(0, rows)
        if len(new := rows[~self._known[rows]]):
            self._values[new], self._known[new] = encode(model, self.inputs[new]), True
        return self._values.index_select(0, rows)
