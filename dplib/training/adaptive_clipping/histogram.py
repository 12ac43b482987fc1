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
    return _nearest_bins(voting).bincount(minlength=len(BINS)).double()


def _nearest_bins(values: Tensor) -> Tensor:
    return (values / BINS[0]).log2().round().clamp(0, len(BINS) - 1).long()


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


def bearable_threshold(
    client: Client, preferred: float, run_noise: float, most_loss: float, stream: SecretStream
) -> float:
    """Return the highest bin c, up to that of `preferred`, whose noise keeps the loss in bounds.

    A client's own step nearly always lowers its own loss, so `preferred` follows the local rate
    however large that is. Here the client takes no step, and meets the noise of all the rounds,
    of deviation c `run_noise`. It tries both signs of one draw, so that the slope cancels.
    """
    if not (0 < preferred < math.inf and 0 < most_loss < math.inf):
        return preferred
    noise = {}
    for name, weight in client.row_loss.parameters.items():
        noise[name] = torch.zeros_like(weight).contiguous()
        stream.child(name).add_noise(noise[name], run_noise)

    def is_bearable(c: float) -> bool:
        moves = ({name: sign * c * values for name, values in noise.items()} for sign in (1, -1))
        return sum(map(client.loss, moves)) / 2 <= most_loss  # false for NaN

    highest = int(_nearest_bins(torch.tensor(preferred, dtype=torch.float64)))
    return next(filter(is_bearable, BINS[1 : highest + 1].flip(0).tolist()), float(BINS[0]))
