"""The model of the DP-aware AdaLN-Zero paper, as `model: {preset: paper}`."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.data.series.panel import Panel
from dplib.privacy.clipping import Batch
from dplib.training.objective import Statistic
from dplib.workloads.common.series.layers import FinalAdaLN, mlp, sinusoids, zeroed
from dplib.workloads.diffusion.config import PaperModel, Scaling
from dplib.workloads.diffusion.features import interpolate, masked_mean, neighbours
from dplib.workloads.diffusion.forecaster import Prediction
from dplib.workloads.diffusion.model import Block
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.windows import WindowShape

STATISTIC = "the mean and the deviation of each channel"

_LEAST_DEVIATION = 0.02  # of half the declared range; noise can make a variance negative


class Scaler(nn.Module):
    """(values - mean) / deviation, for (rows, channels, steps) values."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int, settings: Scaling) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("mean", _column(settings.mean or (0.0,) * channels).float())
        self.register_buffer("deviation", _column(settings.deviation or (1.0,) * channels).float())

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation

    def undo(self, scaled: Tensor) -> Tensor:
        """Back in the data's units."""
        return self.mean + self.deviation * scaled

    def fit_public(self, panel: Panel) -> None:
        """Take the exact figures of public or simulated series."""
        self.mean.copy_(_column(np.nan_to_num(np.nanmean(panel.values, 0))))
        self.deviation.copy_(_column(np.nan_to_num(np.nanstd(panel.values, 0))).clamp(min=1e-6))

    def statistics(self, records: WindowRecords) -> dict[str, Statistic]:
        """What must be paid for, if anything. Each unit counts alike, however long its series."""
        if not (self.settings.low and self.settings.high):
            return {}
        low, high = _column(self.settings.low), _column(self.settings.high)
        centre, radius = (low + high) / 2, (high - low) / 2

        def by_unit() -> Tensor:
            moments = []
            for readings in records.each_units_readings():
                share = ((readings - centre) / radius).clamp(-1, 1)
                moments.append(torch.cat([share * 0 + 1, share, share.square()]).nanmean(1))
            return torch.stack(moments).nan_to_num() / math.sqrt(3 * len(centre))

        def take(total: Tensor) -> None:
            count, first, second = total.view(3, -1, 1) * math.sqrt(3 * len(centre))
            mean = (first / count.clamp(min=1)).clamp(-1, 1)
            variance = (second / count.clamp(min=1) - mean**2).clamp(_LEAST_DEVIATION**2, 1)
            self.mean.copy_(centre + radius * mean)
            self.deviation.copy_(radius * variance.sqrt())

        return {STATISTIC: Statistic(by_unit, take)}


def _column(values: tuple[float, ...] | np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)[:, None]


_STATISTICS = 6
_SLOWEST = 1e-4  # the frequency at which the sinusoids end, as in DiT


class Shown(NamedTuple):
    """What the network is shown of a window's observed steps, which is the same at every level."""

    planes: Tensor  # (B, C or 3 C, T) the centred values, which are 0 where hidden, and any guides
    observed: Tensor  # (B, C, T)
    statistics: Tensor  # (B, C, 6)
    centre: Tensor  # (B, C, 1)


class StepDenoiser(nn.Module):
    """Untrained, it predicts 0."""

    def __init__(self, channels: int, settings: PaperModel) -> None:
        super().__init__()
        self.width = width = settings.width
        self.time_condition = mlp(width, width, width)
        self.data_condition = mlp(channels * _STATISTICS, width, width)
        self.to_tokens = nn.Linear((5 if settings.profile else 3) * channels, width)
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, width, settings.active_bounds)
            for _ in range(settings.depth)
        )
        self.final_adaln = FinalAdaLN(width, width, settings.active_bounds)
        self.from_tokens = zeroed(nn.Linear(width, channels))

    def forward(self, shown: Shown, noisy: Tensor, t: Tensor) -> Tensor:
        """(B, C, T) noise, or v. `noisy` is 0 wherever a step is not hidden."""
        condition = self.time_condition(self._code(t.to(noisy.dtype)))
        condition = condition + self.data_condition(shown.statistics.flatten(1))
        planes = torch.cat([shown.planes, noisy, shown.observed.to(noisy.dtype)], 1)
        x = self.to_tokens(planes.mT) + self._code(torch.arange(noisy.shape[2]).to(noisy))
        for block in self.blocks:
            x = block(x, condition)
        return self.final_adaln(x, condition, self.from_tokens).mT

    def _code(self, position: Tensor) -> Tensor:
        count = -(-self.width // 2)
        return sinusoids(position, count, _SLOWEST ** (1 / count))[:, : self.width]


def _statistics(known: Tensor, observed: Tensor) -> Tensor:
    """(B, C, 6) of the observed steps. An outlier among them is what gives the condition a tail."""
    mean = masked_mean(known, observed, 2)
    deviation = (masked_mean((known - mean).square(), observed, 2) + 1e-12).sqrt()
    filled = known.where(observed, mean)
    latest = (observed * torch.arange(known.shape[2], device=known.device)).argmax(2, keepdim=True)
    extremes = [filled.amin(2, keepdim=True), filled.amax(2, keepdim=True)]
    share = observed.to(known.dtype).mean(2, keepdim=True)
    return torch.cat([mean, deviation, *extremes, known.gather(2, latest), share], 2)


_FADE = 0.25  # of a period, over which what a reading says of the steps beside it falls by e


def guides(known: Tensor, observed: Tensor, period: int) -> list[Tensor]:
    """Each step's profile, and how far the nearest observed steps lie from their own.

    The profile is the mean of the observed steps at that time of day, or else of them all.
    With a token for each step, attention takes thousands of training steps to find either.
    """
    length = known.shape[2]
    sums, counts = (
        F.pad(each, (0, -length % period)).unflatten(2, (-1, period)).sum(2)
        for each in (known, observed.to(known.dtype))
    )
    steps = torch.arange(length, device=known.device)
    sums, counts = sums[..., steps % period] - known, counts[..., steps % period] - 1 * observed
    profile = (sums / counts.clamp(min=1)).where(counts > 0, masked_mean(known, observed, 2))
    residuals = (known - profile) * observed
    before, after, since, until = neighbours(known, observed, steps.expand_as(known))
    line = interpolate(residuals.gather(2, before), residuals.gather(2, after), since, until)
    return [profile, line * (-torch.minimum(since, until) / (_FADE * period)).exp()]


_LEVELS = 1000
# In deviations. Near pure noise, an error in the noise is 157 times as large in the clean value.
_LARGEST_VALUE = 5.0


class StepDiffusion(nn.Module):
    """x_t = sqrt(abar_t) x_0 + sqrt(1 - abar_t) e, over the hidden steps of a window."""

    abar: Tensor

    def __init__(self, shape: WindowShape, settings: PaperModel) -> None:
        super().__init__()
        self.settings, self.period = settings, shape.period
        self.scaler = Scaler(shape.channels, settings.scaling)
        self.denoiser = StepDenoiser(shape.channels, settings)
        abar = (1 - torch.linspace(1e-4, 0.02, _LEVELS, dtype=torch.float64)).cumprod(0)
        self.register_buffer("abar", abar.float(), persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        """(rows,) mean squared error of the noise or of v, over each row's own hidden readings."""
        t = (batch["time"] * _LEVELS).long().clamp(max=_LEVELS - 1)
        abar, shown, e = self.abar[t][:, None, None], self._show(batch), batch["noise"]
        clean = self.scaler(batch["target"]) - shown.centre
        noisy = abar.sqrt() * clean + (1 - abar).sqrt() * e
        v = abar.sqrt() * e - (1 - abar).sqrt() * clean
        errors = self._ask(noisy, t, shown, batch) - (v if self.settings.prediction == "v" else e)
        return masked_mean(errors.square().flatten(1), batch["wanted"].flatten(1), 1)[:, 0]

    def predict(self, batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
        """DDIM samples from (rows, channels, hidden, samples) normal draws, and their mean.

        A model of v gives the mean itself in one step from pure noise, with no sampling error.
        """
        rows, samples = len(noise), noise.shape[3]
        repeated = {key: tensor.repeat_interleave(samples, 0) for key, tensor in batch.items()}
        x, shown = noise.movedim(3, 1).flatten(0, 1), self._show(repeated)
        levels = torch.linspace(_LEVELS - 1, -1, min(sampling_steps, _LEVELS) + 1)  # -1 is clean
        for now, then in pairwise(levels.round().long().to(x.device)):
            abar, later = self.abar[now], self.abar[then].where(then >= 0, 1.0)
            clean = self._clean(x, now, shown, repeated)
            e = (x - abar.sqrt() * clean) / (1 - abar).sqrt()
            x = later.sqrt() * clean + (1 - later).sqrt() * e
        values = self.scaler.undo(x + shown.centre).unflatten(0, (rows, samples)).movedim(1, 3)
        if self.settings.prediction == "noise":
            return Prediction(values.mean(3), values)
        shown, top = self._show(batch), torch.tensor(_LEVELS - 1, device=x.device)
        mean = self._clean(torch.zeros_like(noise[..., 0]), top, shown, batch)
        return Prediction(self.scaler.undo(mean + shown.centre), values)

    def _show(self, batch: Batch) -> Shown:
        observed = batch["observed"]
        known = self.scaler(batch["values"]) * observed
        statistics = _statistics(known, observed)  # before centring, so the condition has the level
        centre = statistics[..., :1] if self.settings.centred else torch.zeros_like(known[..., :1])
        planes = [(known - centre) * observed]
        if self.settings.profile:
            planes += guides(planes[0], observed, self.period)
        return Shown(torch.cat(planes, 1), observed, statistics, centre)

    def _clean(self, x: Tensor, level: Tensor, shown: Shown, batch: Batch) -> Tensor:
        abar, answer = self.abar[level], self._ask(x, level.expand(len(x)), shown, batch)
        if self.settings.prediction == "v":
            clean = abar.sqrt() * x - (1 - abar).sqrt() * answer
        else:
            clean = (x - (1 - abar).sqrt() * answer) / abar.sqrt()
        return clean.clamp(-_LARGEST_VALUE, _LARGEST_VALUE)

    def _ask(self, noisy: Tensor, t: Tensor, shown: Shown, batch: Batch) -> Tensor:
        index = batch["positions"][:, None].expand_as(noisy)
        blank = torch.zeros_like(shown.observed, dtype=noisy.dtype)
        placed = blank.scatter_add(2, index, noisy * batch["wanted"])
        return self.denoiser(shown, placed, t).gather(2, index)
