"""A linear head on pooled states that are centred, and scaled to a mean norm of 1."""

import torch
from torch import Tensor

from dplib.workloads.common.arrays.model import LinearHead


class Head(LinearHead):
    """logits = weight @ ((state - centre) * scale) + 0.1 * bias, from a start of zero.

    Pooled states share one large component, which would use up the clip norm and tell nothing.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    def standardize_on(self, states: Tensor) -> None:
        """Take the centre and the scale from the states of public or made-up records."""
        self.centre.copy_(centre := states.mean(0))
        self.scale.copy_(1 / (states - centre).norm(dim=1).mean())

    def forward(self, states: Tensor) -> Tensor:
        return super().forward((states - self.centre) * self.scale)
