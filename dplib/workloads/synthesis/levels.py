"""The distribution of a week's level, from a few noised moments of it.

A level is the week's mean reading. Here it is the logarithm of that over the typical level, so the
same wide prior serves any population, in any unit of measure.
"""

import math

import torch
from torch import Tensor

GRID = torch.linspace(-6, 5, 551, dtype=torch.float64)

_PRIOR_DEVIATION = 0.8
_COSINES = 6
_LARGEST = 12.0  # typical levels; the moment that holds the mean stops growing here
_NEWTON_STEPS = 20


def moments(log_levels: Tensor) -> Tensor:
    """(weeks, moments) of norm at most 1: cosines of a rank, and the level itself."""
    orders = torch.arange(1, _COSINES + 1).to(log_levels)
    rank = torch.sigmoid((log_levels[:, None] - 0.4) / 0.6)
    cosines = torch.cos(math.pi * orders * rank) / orders.sqrt()
    level = (log_levels.exp().clamp(max=_LARGEST)[:, None] - 1) / 4
    rows = torch.cat([cosines, level], 1) / 1.4
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=1)


def prior() -> Tensor:
    """The chance of each point of GRID: log-normal, with a long tail of homes that stand empty."""
    chances = torch.exp(-0.5 * (GRID / _PRIOR_DEVIATION) ** 2)
    chances += 0.01 * torch.exp(0.5 * GRID) * (GRID < 0)
    return chances / chances.sum()


def tilted(means: Tensor, ridge: float) -> Tensor:
    """The chances nearest to the prior whose moments are near `means`: the more so, the less ridge.

    They are prior * exp(moments @ tilt), where the tilt minimises the convex dual.
    """
    rows, log_prior, means = moments(GRID), prior().log(), means.clamp(-1, 1)
    tilt, identity = torch.zeros_like(means), torch.eye(len(means)).to(means)
    lengths = 0.5 ** torch.arange(20).to(means)[:, None]
    for _ in range(_NEWTON_STEPS):
        chances = (log_prior + rows @ tilt).softmax(0)
        centred = rows - chances @ rows
        curvature = centred.T @ (chances[:, None] * centred) + ridge * identity
        step = torch.linalg.solve(curvature, chances @ rows - means + ridge * tilt)
        tried = tilt - lengths * step
        duals = (log_prior + tried @ rows.T).logsumexp(1) - tried @ means
        tilt = tried[(duals + ridge / 2 * tried.square().sum(1)).argmin()]
    return (log_prior + rows @ tilt).softmax(0)


def quantiles(chances: Tensor, shares: Tensor) -> Tensor:
    """The log level below which each share of the weeks lies."""
    places = torch.searchsorted(chances.cumsum(0), shares.to(chances).contiguous())
    return GRID[places.clamp(max=len(GRID) - 1)]
