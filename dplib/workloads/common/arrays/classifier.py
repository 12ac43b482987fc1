"""A classifier in two parts: one that is fixed, and one that is trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.privacy.clipping import Batch

BIAS_INPUT = 0.1  # an input of 1 would take half of every clipped gradient


class Classifier(nn.Module):
    """logits = head(encoder(inputs)), differentiable from the inputs.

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
    """logits = weight @ features + 0.1 * bias, from a start of zero, for features of norm 1."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        return BIAS_INPUT * super().forward(features / BIAS_INPUT)


def to_unit_norm(features: Tensor) -> Tensor:
    """Centre and scale each row by its own figures, since those of the data would be private."""
    return F.normalize(features - features.mean(1, keepdim=True))


def label_nll(head: nn.Module, batch: Batch) -> Tensor:
    """Each row's cross-entropy."""
    return F.cross_entropy(head(batch["features"]), batch["label"], reduction="none")
