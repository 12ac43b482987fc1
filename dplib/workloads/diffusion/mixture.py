"""The default forecaster: a learnt mixture of quantiles for each step, and diffusion for paths.

The mixture gives each hidden step's distribution. The denoiser then has only to learn how the
steps move together, so it works on their normal scores.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.workloads.common.series.config import Bounds
from dplib.workloads.common.series.layers import AdaLNZero, mlp, noise_levels, zeroed
from dplib.workloads.diffusion.config import DiffusionModel
from dplib.workloads.diffusion.covariates import ANOMALIES
from dplib.workloads.diffusion.features import Context, binned, masked_mean, whole_periods
from dplib.workloads.diffusion.forecaster import Prediction
from dplib.workloads.diffusion.history import (
    LEVEL_FEATURES,
    OTHER_FEATURES,
    SETS,
    STATISTICS,
    History,
    read_history,
)
from dplib.workloads.diffusion.marginals import LEVELS, SCORES, Marginals
from dplib.workloads.diffusion.model import Denoiser, repeat_rows
from dplib.workloads.diffusion.windows import WindowShape

_WIDTH, _CONDITION_WIDTH = 48, 12
_MEDIAN, _GAPS = LEVELS.index(0.5), len(LEVELS) - 1
_OUTPUTS = (SETS, SETS, 2, 3, _GAPS)
_PATH_FEATURES = 6  # the first of the history's `others`

_LARGEST_TARGET = 30.0  # in deviations; a home that stood empty and then fills is thousands away
_SQUARED_UP_TO = 6.0  # deviations; a lower limit would pull the mean down to the median
_LARGEST_SCORE = 3.5
_MEAN_WEIGHT, _PATH_WEIGHT = 0.3, 0.05  # in the loss, beside the pinball's 1


class QuantileMixture(nn.Module):
    """Weighs the history's sets of quantiles, and shifts and widens the result."""

    def __init__(self, covariates: int, bounds: Bounds | None) -> None:
        super().__init__()
        self.condition = nn.Linear(STATISTICS, _CONDITION_WIDTH)
        self.to_steps = nn.Linear(LEVEL_FEATURES + OTHER_FEATURES + STATISTICS, _WIDTH)
        self.adaln = AdaLNZero(_WIDTH, _CONDITION_WIDTH, bounds)
        self.mlp = mlp(_WIDTH, _WIDTH, _WIDTH)
        self.from_steps = zeroed(nn.Linear(_WIDTH, sum(_OUTPUTS)))
        self.skip = zeroed(nn.Linear(LEVEL_FEATURES, 2))
        if covariates:
            self.from_covariates = nn.Linear(covariates * ANOMALIES, 1, bias=False)
            nn.init.zeros_(self.from_covariates.weight)

    def forward(self, history: History) -> Marginals:
        """In standard deviations of each window."""
        spread, steps = history.spread[..., None], history.spread.shape[1:]
        statistics = history.statistics[:, :, None].expand(-1, *steps, -1)
        x = self.to_steps(torch.cat([history.levels, history.others, statistics], 3).flatten(1, 2))
        x = self.adaln(x, F.silu(self.condition(history.statistics.mean(1))), self.mlp)
        outputs = self.from_steps(F.silu(x)).unflatten(1, steps).to(spread.dtype)
        of_means, of_quantiles, shifts, widths, extra = outputs.split(_OUTPUTS, 3)
        shifts = spread * (shifts + self.skip(history.levels.flatten(1, 2)).unflatten(1, steps))
        shifts = shifts * history.varies[..., None]  # a constant is forecast as that constant

        mean = (of_means.softmax(3) * history.means).sum(3) + shifts[..., 0]
        mixed = (of_quantiles.softmax(3)[..., None] * history.quantiles).sum(3)
        scores = SCORES.to(mixed)
        middles = (scores[1:] + scores[:-1]) / 2
        stretch = widths[..., :1] + widths[..., 1:2] * middles + widths[..., 2:] * middles.abs()
        gaps = mixed.diff(dim=3) * F.softplus(stretch + 0.5)
        gaps = gaps + spread * scores.diff() * F.softplus(extra - 2)
        rising = F.pad(gaps.cumsum(3), (1, 0))
        median = slice(_MEDIAN, _MEDIAN + 1)
        quantiles = mixed[..., median] + shifts[..., 1:] + rising - rising[..., median]
        if history.anomalies.shape[3]:
            effect = self.from_covariates(history.anomalies.flatten(1, 2)).unflatten(1, steps)
            mean, quantiles = mean + effect[..., 0], quantiles + effect
        return Marginals(mean, quantiles)


@dataclass(frozen=True)
class Example:
    """All that the loss reads of a batch, apart from its random draws. No weight changes it."""

    history: History
    context: Context
    target: Tensor  # (B, C, H) in standard deviations of each window


class MixtureDiffusion(nn.Module):
    """One model for forecasting and imputation: both ask for hidden steps, given observed ones."""

    def __init__(self, shape: WindowShape, settings: DiffusionModel) -> None:
        super().__init__()
        self.shape = shape
        self.mixture = QuantileMixture(shape.covariates, settings.active_bounds)
        self.denoiser = Denoiser(shape, settings, _PATH_FEATURES, STATISTICS, pools=True)

    def example(self, batch: Batch) -> Example:
        """The part of the loss that pre-training computes only once."""
        history = read_history(batch, self.shape.period)
        target = (batch["target"] - history.mean) / history.deviation
        target = target.clamp(-_LARGEST_TARGET, _LARGEST_TARGET)
        return Example(history, self._context(batch, history), target)

    def loss(self, batch: Batch) -> Tensor:
        """(rows,) over each row's own hidden readings."""
        return self.loss_of(self.example(batch), batch["time"], batch["noise"])

    def loss_of(self, example: Example, time: Tensor, noise: Tensor) -> Tensor:
        """The pinball loss of the quantiles, and the squared errors of the mean and of v."""
        target, marginals = example.target, self.mixture(example.history)
        above = target[..., None] - marginals.quantiles
        errors = (above * (above.new_tensor(LEVELS) - (above < 0).to(above.dtype))).mean(3)
        errors = errors + _MEAN_WEIGHT * F.huber_loss(
            marginals.mean, target, "none", _SQUARED_UP_TO
        )

        fixed = Marginals(*(each.detach() for each in marginals))
        clean = fixed.scores_of(target[..., None])[..., 0].clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
        signal, sigma = (level[:, None, None] for level in noise_levels(time))
        noisy, v = signal * clean + sigma * noise, signal * noise - sigma * clean
        errors = errors + _PATH_WEIGHT * (self._v(noisy, time, example.context) - v).square()
        return masked_mean(errors.flatten(1), example.context.wanted.flatten(1), 1)[:, 0]

    def marginals(self, batch: Batch) -> Marginals:
        """Each hidden step's mean and quantiles, in the data's units."""
        return self._marginals(read_history(batch, self.shape.period))

    def predict(self, batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
        """Turn (rows, channels, horizon, samples) normal draws into paths.

        The steps follow the diffusion's ODE. DDIM's would leave the scores 7% too narrow.
        """
        history = read_history(batch, self.shape.period)
        marginals, (rows, _, _, samples) = self._marginals(history), noise.shape
        x = noise.movedim(3, 1).flatten(0, 1)
        if sampling_steps and not self.denoiser.is_blank():
            context = repeat_rows(self._context(batch, history), samples)
            for step in range(sampling_steps):
                time = x.new_full((len(x),), 1 - (step + 0.5) / sampling_steps)
                x = x - math.pi / 2 / sampling_steps * self._v(x, time, context)
        scores = x.unflatten(0, (rows, samples)).movedim(1, 3)
        return Prediction(marginals.mean, marginals.values_of(scores))

    def _v(self, noisy: Tensor, time: Tensor, context: Context) -> Tensor:
        """Scores that are standard normal have a v of 0 at either end, whatever their links."""
        signal, sigma = noise_levels(time)
        return (2 * sigma * signal.sqrt())[:, None, None] * self.denoiser(noisy, time, context)

    def _marginals(self, history: History) -> Marginals:
        mean, quantiles = self.mixture(history)
        centre, deviation = history.mean, history.deviation
        return Marginals(
            centre + deviation * mean, centre[..., None] + deviation[..., None] * quantiles
        )

    def _context(self, batch: Batch, history: History) -> Context:
        period = self.shape.period
        _, observed, positions = whole_periods(batch, period)
        return Context(
            base=history.mean,
            spread=history.deviation,
            features=history.others[..., :_PATH_FEATURES],
            binned_residuals=binned(history.residuals, period),
            binned_observed=binned(observed.to(history.mean.dtype), period),
            statistics=history.statistics.mean(1, keepdim=True),
            positions=positions,
            wanted=batch["wanted"],
        )
