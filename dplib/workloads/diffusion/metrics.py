"""Errors of predictions, reading by reading."""

import math

import torch
from torch import Tensor

from dplib.workloads.diffusion.config import FEWEST_FOR_INTERVAL


def quantile(samples: Tensor, level: float) -> Tensor:
    """The quantile over the last dimension, taking the k-th of n samples to lie at k / (n + 1).

    With that rule a 90% interval holds a new draw 90% of the time. torch.quantile's rule gives
    81% from 20 samples.
    """
    count = samples.shape[-1]
    rank = min(max(level * (count + 1) - 1, 0), count - 1)
    ordered = samples.sort(-1).values
    return ordered[..., math.floor(rank)].lerp(ordered[..., math.ceil(rank)], rank % 1)


def crps(samples: Tensor, truth: Tensor, fair: bool) -> Tensor:
    """E|X - y| - E|X - X'| / 2. NaN samples are left out.

    The `fair` estimator (Ferro 2014) scores the distribution that the samples were drawn from,
    which suits a model that can draw any number. Otherwise the samples are the distribution.
    """
    ordered = samples.sort(-1).values  # NaN sorts last
    count = ordered.isfinite().sum(-1, keepdim=True)
    pairs = (count * (count - 1 if fair else count)).clamp(min=1)
    # In a sorted sample, the k-th value is the larger of k pairs and the smaller of the rest.
    weights = 2 * torch.arange(samples.shape[-1]) - (count - 1)
    return (samples - truth[..., None]).abs().nanmean(-1) - (ordered * weights / pairs).nansum(-1)


def point_errors(point: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each metric's term for a single guess, whose CRPS is its absolute error."""
    error = point - truth
    return {"rmse": error.square(), "mae": error.abs(), "crps": error.abs()}


def sample_errors(mean: Tensor, samples: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each metric's term for a distribution: RMSE scores its mean, and MAE its median."""
    covered = (quantile(samples, 0.05) <= truth) & (truth <= quantile(samples, 0.95))
    errors = {
        "rmse": (mean - truth).square(),
        "mae": (quantile(samples, 0.5) - truth).abs(),
        "crps": crps(samples, truth, fair=True),
    }
    has_interval = samples.shape[-1] >= FEWEST_FOR_INTERVAL
    return errors | {"coverage": covered.to(truth.dtype) * (1 if has_interval else math.nan)}
