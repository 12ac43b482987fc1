"""A head that starts from what an encoder makes of the names of the classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.workloads.common.head import StandardizedHead

_SHARPNESS = 10.0  # logits for a cosine of 1, before any training
_GAIN = 3.0  # the names' weight learns this many times as fast as a row's, squared


def name_directions(head: StandardizedHead, names: Tensor) -> Tensor:
    """(classes, width): each name's standardised state at a norm of 1, less the mean of these."""
    directions = F.normalize(head.standardized(names))
    return directions - directions.mean(0)


def zero_shot_logits(head: StandardizedHead, names: Tensor, states: Tensor) -> Tensor:
    """The logits of `states` by their likeness to the names' states, with nothing trained."""
    return _SHARPNESS * head.standardized(states) @ name_directions(head, names).T


class NamedHead(StandardizedHead):
    """Adds the zero-shot logits, with one weight for them that is trained like any other.

    All units inform that one weight, so it is learnt from few. It grows where the names describe
    the texts, and falls to zero where they mislead.
    """

    names: Tensor

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        self.register_buffer("names", torch.zeros(classes, width))
        self.trust = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.trust.weight, _SHARPNESS / _GAIN)

    def start_from(self, names: Tensor) -> None:
        """Take the states of the classes' names, once the head is standardised."""
        self.names.copy_(_GAIN * name_directions(self, names))

    def forward(self, states: Tensor) -> Tensor:
        likeness = self.standardized(states) @ self.names.T
        return super().forward(states) + self.trust(likeness[:, :, None])[:, :, 0]

    @torch.no_grad()
    def merged(self) -> StandardizedHead:
        """A plain head with the same logits, for a release."""
        plain = StandardizedHead(self.in_features, self.out_features)
        plain.load_state_dict(self.state_dict(), strict=False)
        plain.weight += (self.trust.weight * self.names).cpu()
        return plain
