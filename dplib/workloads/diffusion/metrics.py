"""Errors of predictions, reading by reading, and distances between their distributions."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dplib.evaluation.bootstrap import Floats
from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.config import FEWEST_FOR_INTERVAL
from dplib.workloads.diffusion.features import masked_mean
from dplib.workloads.diffusion.results import DISTANCES

SCORED_LEVELS = tuple(step / 20 for step in range(1, 20))
DECILES = SCORED_LEVELS[1::2]


def quantile(samples: Tensor, level: float) -> Tensor:
    """The quantile over the last dimension, taking the k-th of n samples to lie at k / (n + 1).

    With that rule a 90% interval holds a new draw 90% of the time. torch.quantile's rule gives
    81% from 20 samples.
    """
    count = samples.shape[-1]
    rank = min(max(level * (count + 1) - 1, 0), count - 1)
    ordered = samples.sort(-1).values
    return ordered[..., math.floor(rank)].lerp(ordered[..., math.ceil(rank)], rank % 1)


def empirical_quantiles(samples: Tensor, levels: Sequence[float]) -> Tensor:
    """Like `quantile` at each of the levels, without the NaN samples. The last axis is theirs."""
    ordered = torch.from_numpy(np.sort(samples.numpy()))  # far faster than torch's; NaN sorts last
    count = ordered.isfinite().sum(-1, keepdim=True)
    ranks = ((count + 1) * torch.tensor(levels) - 1).minimum(count - 1).clamp(min=0)
    low, high = (ordered.gather(-1, each.long()) for each in (ranks.floor(), ranks.ceil()))
    return low.lerp(high, (ranks % 1).to(low))


def pinball(quantiles: Tensor, truth: Tensor, levels: Sequence[float]) -> Tensor:
    """The pinball loss, as a mean over the levels."""
    errors, weights = truth[..., None] - quantiles, torch.tensor(levels)
    return torch.maximum(weights * errors, (weights - 1) * errors).mean(-1)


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
    absolute = error.abs()
    return {"rmse": error.square(), "mae": absolute, "crps": absolute, "pinball": absolute / 2}


def quantile_errors(mean: Tensor, quantiles: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each metric's term for a distribution that is given by its quantiles at `SCORED_LEVELS`."""
    low, median, high = (quantiles[..., SCORED_LEVELS.index(each)] for each in (0.05, 0.5, 0.95))
    count = len(SCORED_LEVELS)
    return {
        "rmse": (mean - truth).square(),
        "mae": (median - truth).abs(),
        # Twice the pinball loss's integral over the levels, by the trapezoid rule.
        "crps": 2 * pinball(quantiles, truth, SCORED_LEVELS) * count / (count + 1),
        "pinball": pinball(quantiles[..., 1::2], truth, DECILES),
        "coverage": ((low <= truth) & (truth <= high)).to(truth.dtype),
    }


def sample_errors(mean: Tensor, samples: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each metric's term for a distribution: RMSE scores its mean, and MAE its median."""
    samples = samples.where(samples.isfinite().all(-1, keepdim=True), math.nan)  # it diverged
    quantiles = empirical_quantiles(samples, SCORED_LEVELS)
    errors = quantile_errors(mean, quantiles, truth) | {"crps": crps(samples, truth, fair=True)}
    if samples.shape[-1] < FEWEST_FOR_INTERVAL:
        return errors | {"coverage": math.nan * errors["coverage"]}
    # The deciles of 20 samples lose about 4% to the distribution's own, and those of each half lose
    # twice as much. Taking off the difference lets samples be compared with exact quantiles.
    halves = (empirical_quantiles(each, DECILES) for each in samples.chunk(2, -1))
    return errors | {
        "pinball": 2 * errors["pinball"] - sum(pinball(h, truth, DECILES) for h in halves) / 2
    }


NAMES = [metric.key for metric in DISTANCES]

_BINS = 50
_MAPE_FLOOR = 0.1  # of a channel's deviation, since a reading may be 0
_MOST_IN_MMD = 400


def distances(point: Tensor, batch: Batch, scale: Tensor) -> dict[str, float | None]:
    """How a prediction of the hidden steps differs from the truth, in units of `scale`."""
    from scipy import stats
    from scipy.spatial.distance import jensenshannon

    wanted, target = batch["wanted"], batch["target"].double()
    if not point[wanted].isfinite().all():
        return dict.fromkeys(NAMES)
    by_channel = target.where(wanted, torch.nan).transpose(0, 1).flatten(1)
    centre = by_channel.nanmean(1, keepdim=True)
    deviation = (by_channel - centre).square().nanmean(1, keepdim=True).sqrt()
    relative = (point - target).abs() / target.abs().maximum(_MAPE_FLOOR * deviation)
    said, true = (((each - centre) / scale)[wanted].numpy() for each in (point, target))
    edges = np.histogram_bin_edges(np.append(said, true), _BINS)
    q, p = (np.histogram(each, edges)[0] for each in (said, true))
    with np.errstate(divide="ignore", invalid="ignore"):  # where the truth never varies
        figures = {
            "mape": 100 * relative[wanted].mean(),
            "r2": 1 - np.square(said - true).mean() / true.var(),
            "kl": stats.entropy(p + 0.5, q + 0.5),  # half a count keeps an empty bin finite
            "js": jensenshannon(p, q, base=2),
            "wasserstein": stats.wasserstein_distance(said, true),
            "ks": stats.ks_2samp(said, true, method="asymp").statistic,
            "mmd": _mmd(said, true),
            "spectral": (_spectra(point, batch) - _spectra(target, batch)).square().mean(),
        }
    return {
        name: float(each) if np.isfinite(float(each)) else None for name, each in figures.items()
    }


def _mmd(said: Floats, true: Floats) -> float:
    """Squared, with a Gaussian kernel as wide as the truth's deviation, on even quantiles."""
    count = min(len(true), _MOST_IN_MMD)
    x, y = (np.quantile(each, (np.arange(count) + 0.5) / count) for each in (said, true))

    def kernel(a: Floats, b: Floats) -> float:
        return np.exp(-np.square(a[:, None] - b) / (2 * true.var())).mean()

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


def _spectra(hidden: Tensor, batch: Batch) -> Tensor:
    """The power spectrum of each channel of each completed window, as shares of its variance."""
    index = batch["positions"][:, None].expand_as(hidden)
    filled = hidden.double().where(batch["wanted"], 0)
    whole = batch["values"].double().scatter_add(2, index, filled)
    read = batch["observed"].double().scatter_add(2, index, batch["wanted"].double())
    # A missing reading counts as the mean; as 0, it would outweigh a channel that is far from 0.
    power = torch.fft.rfft((whole - masked_mean(whole, read, 2)) * read).abs().square()[..., 1:]
    return power / power.sum(2, keepdim=True).clamp(min=1e-12)
