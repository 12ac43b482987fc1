"""Finds a starting value from one histogram: each unit votes for one bin of a public grid."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dplib.privacy.clipping import Client
from dplib.privacy.stream import SecretStream

BINS = 2.0 ** torch.arange(-10, 11, dtype=torch.float64)

_CANDIDATES = (1.0, 0.5, 0.25)  # shares of a client's own norm; a tie goes to the first


def histogram_counts(values: Tensor) -> Tensor:
    """Count each unit's vote for the nearest bin in log scale, so a unit moves the counts by 1.

    A value that is not finite and positive says nothing of the scale, and casts no vote.
    """
    voting = values[(values > 0) & values.isfinite()].cpu().double()
    nearest = (voting / BINS[0]).log2().round().clamp(0, len(BINS) - 1).long()
    return nearest.bincount(minlength=len(BINS)).double()


def preferred_threshold(
    client: Client, descent: Mapping[str, Tensor], relative_noise: float, stream: SecretStream
) -> float:
    """Return the candidate c at which W - clip(descent, c) + noise has the lowest local loss.

    The noise has deviation c z / m, where `relative_noise` is z / m. One draw serves every c.
    """
    norm = math.hypot(*(float(values.double().norm()) for values in descent.values()))
    if not 0 < norm < math.inf:
        return math.nan
    noised = {}
    for name, weight in client.row_loss.parameters.items():
        noised[name] = (descent.get(name, 0) + torch.zeros_like(weight)).contiguous()
        stream.child(name).add_noise(noised[name], norm * relative_noise)

    def local_loss(share: float) -> float:
        loss = client.loss({name: share * values for name, values in noised.items()})
        return math.inf if math.isnan(loss) else loss

    return norm * min(_CANDIDATES, key=local_loss)
