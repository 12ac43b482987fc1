"""What a window's observed steps say about its hidden ones, before any learning.

Everything here is computed within one window, so no scaler is fitted and none is paid for. The
model diffuses only the residual from `base`, in units of `spread`: under privacy noise, a few
thousand weights cannot also learn what a daily profile is.

Shapes: B rows, C channels, T steps of a window, D periods in it, P steps of a period, H hidden.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping import Batch

STEP_FEATURES = 16
STATISTICS = 6
# A token sees its day in at most this many bins, so finer data adds no weights to be noised.
MOST_BINS = 24

_BLEND_HOURS = 1.5  # how fast the base turns from interpolation into the profile
_LEAST_SPREAD = 0.15  # in standard deviations of the window
_NEAR_NARROWING = 0.4  # a step beside an observed one is this much less uncertain


@dataclass(frozen=True)
class Context:
    """A window's summary. `base` and `spread` are in the data's units, and the rest has none."""

    base: Tensor  # (B, C, H) the expected value of each hidden step
    spread: Tensor  # (B, C, H) how far from it the truth is likely to be
    features: Tensor  # (B, C, H, STEP_FEATURES), each in units of `spread` or bounded
    binned_residuals: Tensor  # (B, C, D * bins) observed steps less the profile, else 0
    binned_observed: Tensor  # (B, C, D * bins)
    statistics: Tensor  # (B, C, STATISTICS), for the condition
    positions: Tensor  # (B, C, H) the hidden steps, as indices into D * P
    wanted: Tensor  # (B, C, H)


def whole_periods(batch: Batch, period: int) -> tuple[Tensor, Tensor, Tensor]:
    """Values, the observed mask and hidden positions, padded on the left to whole periods."""
    padding = -batch["values"].shape[2] % period
    positions = (batch["positions"] + padding)[:, None].expand(-1, batch["values"].shape[1], -1)
    return F.pad(batch["values"], (padding, 0)), F.pad(batch["observed"], (padding, 0)), positions


def neighbours(values: Tensor, observed: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
    """The nearest observed step before and after each position: indices, then distances.

    A side with none is infinitely far away.
    """
    length = observed.shape[2]
    steps = torch.arange(length, device=observed.device)
    before = steps.where(observed, -1).cummax(2).values.gather(2, positions)
    after = steps.where(observed, length).flip(2).cummin(2).values.flip(2).gather(2, positions)
    since = (positions - before).to(values.dtype).where(before >= 0, math.inf).clamp(min=1)
    until = (after - positions).to(values.dtype).where(after < length, math.inf).clamp(min=1)
    return before.clamp(min=0), after.clamp(max=length - 1), since, until


def interpolate(left: Tensor, right: Tensor, since: Tensor, until: Tensor) -> Tensor:
    """The straight line between two neighbours, or the one neighbour that there is."""
    return (left / since + right / until) / (1 / since + 1 / until).clamp(min=1e-12)


def masked_mean(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """The mean of the entries in `mask`, or 0 where there are none. It keeps `dim`."""
    return (values * mask).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1)


def window_scale(values: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, C, 1) mean and standard deviation of each window's observed steps."""
    mean = masked_mean(values, observed, 2)
    deviation = masked_mean((values - mean).square(), observed, 2).sqrt()
    return mean, deviation + 0.01 * mean.abs() + 1e-6  # a flat history still has a scale


def summarize(batch: Batch, period: int) -> Context:
    """Summarise each window from its observed steps alone."""
    values, observed, positions = whole_periods(batch, period)
    hour = max(period // 24, 1)  # in steps; time constants keep their length at any frequency

    mean, deviation = window_scale(values, observed)
    z = (values - mean) / deviation * observed

    by_day, seen = z.unflatten(2, (-1, period)), observed.unflatten(2, (-1, period))
    profile = masked_mean(by_day, seen, 2)  # (B, C, 1, P)
    residuals = (by_day - profile) * seen
    variation = smooth(masked_mean(residuals.square(), seen, 2)[:, :, 0].sqrt(), hour)
    median = by_day.where(seen, math.nan).nanmedian(2).values.nan_to_num()
    profile, residuals, daily_level = profile[:, :, 0], residuals.flatten(2), residuals.mean(3)

    phase = positions % period
    usual = profile.gather(2, phase)
    before, after, since, until = neighbours(values, observed, positions)
    line = interpolate(z.gather(2, before), z.gather(2, after), since, until)
    nearness = torch.exp(-(torch.minimum(since, until) - 1) / (_BLEND_HOURS * hour))
    base = usual + nearness * (line - usual)
    spread = (variation.gather(2, phase) + _LEAST_SPREAD) * (1 - _NEAR_NARROWING * nearness)

    def lagged(periods: int) -> Tensor:
        steps = positions - periods * period
        inside = (steps >= 0) & (steps < residuals.shape[2])
        return residuals.gather(2, steps.where(inside, 0)) * inside

    def carried(hours: float) -> Tensor:
        earlier = residuals.gather(2, before) * torch.exp(-(since - 1) / (hours * hour))
        return earlier + residuals.gather(2, after) * torch.exp(-(until - 1) / (hours * hour))

    levels = [
        usual,
        base - usual,
        median.gather(2, phase) - usual,
        smooth(profile, hour).gather(2, phase) - usual,
        lagged(1) + lagged(-1),
        lagged(2) + lagged(-2),
        lagged(7) + lagged(-7),
        carried(1.5),
        carried(8),
        local_mean(residuals, observed, before, after, 6 * hour),
        local_mean(residuals, observed, before, after, period),
        variation.gather(2, phase),
    ]
    clock = (batch["start"][:, None] + batch["positions"]) % period
    angle = (2 * math.pi / period * clock.to(z.dtype))[:, None].expand_as(base)
    features = [level / spread for level in levels]
    features += [nearness, spread.log(), angle.sin(), angle.cos()]
    statistics = [
        (mean / deviation).asinh(),
        z.amin(2, keepdim=True),
        z.amax(2, keepdim=True),
        daily_level.square().mean(2, keepdim=True).sqrt(),
        variation.mean(2, keepdim=True),
        observed.to(z.dtype).mean(2, keepdim=True),
    ]
    return Context(
        base=mean + deviation * base,
        spread=deviation * spread,
        features=torch.stack(features, 3),
        binned_residuals=binned(residuals, period),
        binned_observed=binned(observed.to(z.dtype), period),
        statistics=torch.cat(statistics, 2),
        positions=positions,
        wanted=batch["wanted"],
    )


def binned(series: Tensor, period: int) -> Tensor:
    if period <= MOST_BINS:
        return series
    return F.adaptive_avg_pool1d(series, series.shape[2] // period * MOST_BINS)


def smooth(profile: Tensor, reach: int) -> Tensor:
    """The moving average of a (B, C, P) profile, which wraps round at midnight."""
    wrapped = torch.cat([profile[..., -reach:], profile, profile[..., :reach]], 2)
    return wrapped.unfold(2, 2 * reach + 1, 1).mean(3)


def local_mean(values: Tensor, mask: Tensor, before: Tensor, after: Tensor, reach: int) -> Tensor:
    """The mean of the observed values within `reach` steps outside each gap."""
    low, high = (before + 1 - reach).clamp(min=0), (after + reach).clamp(max=values.shape[2])

    def total(series: Tensor) -> Tensor:
        running = F.pad(series.cumsum(2), (1, 0))
        return running.gather(2, high) - running.gather(2, low)

    return total(values) / total(mask.to(values.dtype)).clamp(min=1)
