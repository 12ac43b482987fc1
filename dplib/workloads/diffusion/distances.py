"""The AdaLN-Zero paper's further metrics. It gives no formulas, so docs/reference/adaln.md fixes them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.features import masked_mean
from dplib.workloads.diffusion.results import DISTANCES

NAMES = [metric.key for metric in DISTANCES]

_BINS = 50
_MAPE_FLOOR = 0.1  # of a channel's deviation, since a reading may be 0
_MOST_IN_MMD = 400

Values = NDArray[np.float64]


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


def _mmd(said: Values, true: Values) -> float:
    """Squared, with a Gaussian kernel as wide as the truth's deviation, on even quantiles."""
    count = min(len(true), _MOST_IN_MMD)
    x, y = (np.quantile(each, (np.arange(count) + 0.5) / count) for each in (said, true))

    def kernel(a: Values, b: Values) -> float:
        return np.exp(-np.square(a[:, None] - b) / (2 * true.var())).mean()

    return kernel(x, x) + kernel(y, y) - 2 * kernel(x, y)


def _spectra(hidden: Tensor, batch: Batch) -> Tensor:
    """The power spectrum of each channel of each completed window, as shares of its variance."""
    index = batch["positions"][:, None].expand_as(hidden)
    whole = (
        batch["values"].double().scatter_add(2, index, hidden.double().where(batch["wanted"], 0))
    )
    read = batch["observed"].double().scatter_add(2, index, batch["wanted"].double())
    # A missing reading counts as the mean; as 0, it would outweigh a channel that is far from 0.
    power = torch.fft.rfft((whole - masked_mean(whole, read, 2)) * read).abs().square()[..., 1:]
    return power / power.sum(2, keepdim=True).clamp(min=1e-12)
