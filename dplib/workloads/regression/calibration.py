"""Set the ends of a regression's interval after training, from a noised histogram of its errors.

Clipping shrinks the gradients of the rows with the largest errors most. Where many gradients are
clipped, as in a deep network, ends that are learnt by gradient descent hold far too few labels.
"""

import math

import torch
from torch import Tensor, nn

from dplib.workloads.regression.model import LEVELS

ERRORS = "the histogram of the errors"  # the statistic, as the statement names it
SHARES = {ERRORS: 0.04}  # of the budget

# In spreads, on either side of the mean. Each further bin adds its noise to the count of a tail.
_EDGES = torch.tensor([0, 0.1, 0.25, 0.5, 0.9, 1.4, 2, 2.8, 4, 6, 10], dtype=torch.float64)
_TAILS = (LEVELS[0], 1 - LEVELS[1])
# A model errs less on its training records, so a share of each tail is held in reserve: the first
# over the number of units, and at most the second. With 3,200 units the gap was 2 points of 90.
_OPTIMISM, _MOST_OPTIMISM = 600, 0.2
_THINNEST = 0.1  # of the wanted tail; the least that a noised one is taken for


class MeasuredEnds(nn.Module):
    """Takes the place of a head's trained `quantiles`."""

    ends: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ends", torch.tensor([-2.0, 2.0]))

    def forward(self, ones: Tensor) -> Tensor:
        return ones * self.ends

    def take(self, total: Tensor) -> None:
        """Follow the noised sum of the units' `error_histograms`."""
        self.ends.copy_(interval_ends(total))


def error_histograms(errors: Tensor, units: Tensor) -> Tensor:
    """Each unit's shares of its records in each bin, which have a norm of at most 1.

    Args:
        errors: Each record's label less its predicted mean, in its predicted spreads.
        units: Each record's unit, numbered from 0.
    """
    sizes = errors.double().abs().nan_to_num(nan=math.inf)
    bins = torch.bucketize(sizes, _EDGES, right=True) - 1 + len(_EDGES) * (errors > 0)
    counts = torch.zeros(int(units.max()) + 1, 2 * len(_EDGES), dtype=torch.float64)
    counts.index_put_((units, bins), torch.ones_like(sizes), accumulate=True)
    return counts / counts.sum(1, keepdim=True)


def interval_ends(total: Tensor) -> Tensor:
    """The errors at `LEVELS`, in spreads, from the noised sum of the units' histograms."""
    units = max(float(total.sum()), 1.0)
    (below, above), kept = total.view(2, -1) / units, 1 - min(_OPTIMISM / units, _MOST_OPTIMISM)
    return torch.tensor([-_reach(below, kept * _TAILS[0]), _reach(above, kept * _TAILS[1])])


def _reach(shares: Tensor, tail: float) -> float:
    """The distance beyond which a `tail` of the errors lie. Within a bin, it decays evenly."""
    beyond, edges = shares.flip(0).cumsum(0).flip(0).tolist(), _EDGES.tolist()
    end = next((at for at, share in enumerate(beyond) if share <= tail), None)
    if not end:
        return edges[-1] if end is None else 0.0
    inner, outer = beyond[end - 1], max(beyond[end], _THINNEST * tail)
    part = math.log(inner / tail) / math.log(inner / outer)
    return edges[end - 1] + part * (edges[end] - edges[end - 1])
