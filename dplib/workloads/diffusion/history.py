"""What a unit's own history says about its hidden steps: sets of quantiles, and features.

As in features.py, all is computed within one window, so nothing is fitted and nothing is paid for.
Lengths of time are in hours and days, so one network reads any frequency and any length of history.
For daily data, read "week" for "day".

Shapes: B rows, C channels, T steps of a window, D days in it, P steps of a day, H hidden steps.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.covariates import Response, response
from dplib.workloads.diffusion.features import (
    interpolate,
    local_mean,
    masked_mean,
    neighbours,
    smooth,
    whole_periods,
    window_scale,
)
from dplib.workloads.diffusion.marginals import LEVELS, SCORES

SETS, LEVEL_FEATURES, OTHER_FEATURES, STATISTICS = 7, 22, 14, 13

_LEAST_SPREAD = 0.15  # in standard deviations of the window
_UNSEEN_SPREAD = 0.5  # for a time that was read on one day alone, which shows no variation
_ROUNDING = 1e-3  # in standard deviations of a flat window, which are 1% of its level
_LARGEST_FEATURE = 6.0
_SLOW, _FAST = 0.9, 0.55  # what is left of a reading's weight after each day
_THURSDAY = 3  # the weekday of 1970-01-01


@dataclass(frozen=True)
class History:
    """`mean` and `deviation` are in the data's units, and all else is standardised by them."""

    mean: Tensor  # (B, C, 1)
    deviation: Tensor  # (B, C, 1)
    varies: Tensor  # (B, C, 1) False where all the readings are the same
    quantiles: Tensor  # (B, C, H, SETS, LEVELS)
    means: Tensor  # (B, C, H, SETS)
    spread: Tensor  # (B, C, H)
    levels: Tensor  # (B, C, H, LEVEL_FEATURES) other guesses less the usual value, in spreads
    others: Tensor  # (B, C, H, OTHER_FEATURES)
    statistics: Tensor  # (B, C, STATISTICS)
    residuals: Tensor  # (B, C, D * P) observed steps less the mean day, else 0
    zero: Tensor  # (B, C, 1) the level from which use grows in proportion
    anomalies: Tensor  # (B, C, H, covariates * ANOMALIES)


def read_history(batch: Batch, period: int) -> History:
    """Describe each window from its observed steps and its covariates alone."""
    values, observed, positions = whole_periods(batch, period)
    hour = max(period // 24, 1)
    mean, deviation = window_scale(values, observed)
    z = (values - mean) / deviation * observed
    lowest = z.amin(2, keepdim=True)
    varies = z.abs().amax(2, keepdim=True) > _ROUNDING
    zero = (-mean / deviation).clamp(lowest - 1, lowest) - 0.05

    known = response(batch, z, observed, positions, zero, period)
    z = (z - known.effect) * observed
    days = _Days(z, observed, positions, period, _clock(batch, z.shape[2], period))
    usual, height = days.average(days.slow), (days.average(days.slow) - zero).clamp(min=0.05)
    residuals, flat = days.residuals.flatten(2), days.profile.gather(2, days.phase)
    spread = smooth(days.variation, hour).gather(2, days.phase) + _LEAST_SPREAD
    spread = spread + _UNSEEN_SPREAD / days.present.sum(3).clamp(min=1).square()

    before, after, since, until = neighbours(values, observed, positions)
    line = interpolate(z.gather(2, before), z.gather(2, after), since, until)
    carried = interpolate(residuals.gather(2, before), residuals.gather(2, after), since, until)
    distance = torch.minimum(since, until).clamp(max=z.shape[2])
    moves = [_size_of_changes(each, observed, 1) for each in (z, residuals)]
    anchored = [
        (centre, (move * distance.sqrt()).minimum(spread))
        for centre, move in zip((line, flat + carried), moves, strict=True)
    ]
    quantiles, means = days.sets(hour, zero)
    quantiles += [c[..., None] + 0.7 * width[..., None] * SCORES.to(z) for c, width in anchored]
    means += [centre for centre, _ in anchored]

    reaches = (2 * hour, max(period // 4, 3), period, 3 * period, 7 * period)
    expected = (days.profile - zero).clamp(min=0.05).repeat(1, 1, days.count) * observed
    shifts, sizes, errors = (
        [local_mean(each, observed, before, after, reach) for reach in reaches]
        for each in (residuals, expected, residuals.abs())
    )
    growth = [(a / b.clamp(min=0.05)).clamp(-1, 2) for a, b in zip(shifts, sizes, strict=True)]
    effect = known.effect.gather(2, positions)
    levels = [
        *(each - usual for each in (flat, *means[1:], days.average(days.only(1)))),
        days.average(days.only(7)) - usual,
        quantiles[0][..., LEVELS.index(0.5)] - usual,
        carried * torch.exp(-(distance - 1) / (2 * hour)),
        carried * torch.exp(-(distance - 1) / (8 * hour)),
        *shifts[:4],
        *(height * each for each in growth[1:]),
        effect,
        effect - local_mean(known.effect * observed, observed, before, after, period),
    ]
    typical = masked_mean(residuals.abs(), observed, 2) + 0.02
    others = [
        usual,
        spread.log(),
        (height / spread).log(),
        (distance / hour).log() / 2,
        1 / distance,
        (since.isfinite() & until.isfinite()).to(z.dtype),
        *(((each + 0.02) / typical).log() for each in errors[1:4]),
        (quantiles[0][..., -2] - quantiles[0][..., 1]) / spread / 3,
        *days.calendar(),
    ]
    return History(
        mean=mean,
        deviation=deviation,
        varies=varies,
        quantiles=torch.stack(quantiles, 3) + effect[..., None, None],
        means=torch.stack(means, 3) + effect[..., None],
        spread=spread,
        levels=_limited(torch.stack(levels, 3) / spread[..., None]),
        others=_limited(torch.stack(others, 3)),
        statistics=_limited(_statistics(days, z, observed, mean / deviation, hour, known)),
        residuals=residuals,
        zero=zero,
        anomalies=known.anomalies(height, days.average(days.weekends) - usual),
    )


def _clock(batch: Batch, length: int, period: int) -> Tensor:
    """(B, 1, D * P) each step of the padded window, counted from a Monday at midnight."""
    first = batch["start"] + batch["values"].shape[2] - length
    offset = _THURSDAY * (1 if period == 7 else period)
    return (first[:, None] + offset + torch.arange(length, device=first.device))[:, None]


class _Days:
    """For each hidden step, the readings at its time of day on the window's other days."""

    def __init__(
        self, z: Tensor, observed: Tensor, positions: Tensor, period: int, clock: Tensor
    ) -> None:
        self.z, self.observed, self.period = z, observed, period
        self.count, self.phase = z.shape[2] // period, positions % period
        self.by_day, self.seen = (each.unflatten(2, (-1, period)) for each in (z, observed))
        profile = masked_mean(self.by_day, self.seen, 2)
        self.profile, self.residuals = profile[:, :, 0], (self.by_day - profile) * self.seen
        self.variation = _root(masked_mean(self.residuals.square(), self.seen, 2)[:, :, 0])

        day = torch.arange(self.count, device=z.device)
        self.steps = self.phase[..., None] + period * day  # (B, C, H, D)
        self.age = (day - (positions // period)[..., None]).abs()
        self.values, self.present = self._at(self.steps)
        self.slow, self.fast = (rate ** self.age.to(z.dtype) for rate in (_SLOW, _FAST))

        clock = clock.expand_as(z)
        self.time = clock.gather(2, positions)
        weekday = clock % 7 if period == 7 else clock // period % 7
        self.weekday = weekday.gather(2, positions)
        is_weekend = weekday.gather(2, self.steps.flatten(2)).view_as(self.steps) >= 5
        self.weekends = self.slow * (is_weekend + 0.01)
        is_alike = is_weekend == (self.weekday >= 5)[..., None]
        self.alike = self.slow * (0.1 + is_alike + (self.age % 7 == 0))

    def _at(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        inside = steps.clamp(0, self.z.shape[2] - 1)
        values, seen = (
            x.gather(2, inside.flatten(2)).view_as(steps) for x in (self.z, self.observed)
        )
        return values, seen & (inside == steps)

    def only(self, age: int) -> Tensor:
        """Weights for the days so far away, or for the usual ones if those were not read."""
        return (self.age == age) + 1e-4 * self.slow

    def average(self, weights: Tensor) -> Tensor:
        """(B, C, H) from (B, C, H, D) weights."""
        return _weighted_mean(self.values, weights * self.present)

    def sets(self, hour: int, zero: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Quantiles and means: of the same time, of like days, at today's level, and nearby."""
        excess, counts = self.residuals.sum(3), self.seen.sum(3)
        expected = ((self.profile - zero).clamp(min=0.05)[:, :, None] * self.seen).sum(3)
        level = (1 + excess / expected.clamp(min=0.05)).clamp(min=0.05)[:, :, None]
        today = _weighted_mean(level, self.fast * counts[:, :, None])[..., None]
        scaled = zero[..., None] + (self.values - zero[..., None]) * (today / level).clamp(0.5, 2)
        nearby = self._at(torch.cat([self.steps - hour, self.steps, self.steps + hour], 3))
        found = [
            *_quantiles(self.values, self.present, [self.slow, self.alike]),
            *_quantiles(scaled, self.present, [self.slow]),
            *_quantiles(*nearby, [each.repeat(1, 1, 1, 3) for each in (self.slow, self.fast)]),
        ]
        return [quantiles for quantiles, _ in found], [mean for _, mean in found]

    def calendar(self) -> list[Tensor]:
        angle = 2 * math.pi / self.period * (self.time % self.period).to(self.z.dtype)
        flags = (self.weekday >= 5, self.weekday == 0)
        return [angle.sin(), angle.cos(), *(each.to(self.z.dtype) for each in flags)]


def _quantiles(
    values: Tensor, present: Tensor, weightings: list[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """For each weighting of the last dimension, the quantiles at LEVELS and the mean."""
    order = values.detach().where(present, math.inf).argsort(dim=3, stable=True)
    ordered, last = values.gather(3, order), (present.sum(3, keepdim=True) - 1).clamp(min=0)
    found = []
    for weights in (each * present for each in weightings):
        shares = weights.gather(3, order)
        middles = shares.cumsum(3) - shares / 2
        asked = values.new_tensor(LEVELS) * weights.sum(3, keepdim=True)
        # Counted, since `searchsorted` would take the model off the fast path of clipping.
        above = (middles[..., None, :] < asked[..., None]).sum(4, dtype=torch.int16).long()
        low, high = (above - 1).clamp(min=0).minimum(last), above.minimum(last)
        start, end = middles.gather(3, low), middles.gather(3, high)
        part = ((asked - start) / (end - start).clamp(min=1e-12)).clamp(0, 1)
        between = ordered.gather(3, low).lerp(ordered.gather(3, high), part)
        found.append((between, _weighted_mean(values, weights)))
    return found


def _statistics(
    days: _Days, z: Tensor, observed: Tensor, height: Tensor, hour: int, known: Response
) -> Tensor:
    residuals, period = days.residuals.flatten(2), days.period
    size = _root(masked_mean(residuals.square(), observed, 2)) + 0.02
    by_day = masked_mean(days.residuals, days.seen, 3)[..., 0]
    has_day = days.seen.any(3)
    drift = _root(masked_mean(by_day.square(), has_day, 2)) + 0.02
    lags = (1, 3 * hour, period, 7 * period)
    figures = [
        height.asinh(),
        z.amin(2, keepdim=True) / 2,
        z.amax(2, keepdim=True) / 4,
        size.log(),
        (drift / size).log(),
        (_size_of_changes(by_day, has_day, 1) + 0.02) / drift - 1,
        *(_size_of_changes(residuals, observed, lag) / size - 1 for lag in lags),
        ((observed.sum(2, keepdim=True) / period).clamp(1, 28) / 10).log().to(z.dtype),
        torch.full_like(size, min(math.log(period / 24), 1.5)),
        known.trust,
    ]
    return torch.cat(figures, 2)


def _size_of_changes(series: Tensor, observed: Tensor, lag: int) -> Tensor:
    """(B, C, 1) the root mean square of the differences between steps so far apart."""
    earlier, was_read = (F.pad(each, (lag, 0))[..., :-lag] for each in (series, observed))
    return _root(masked_mean((series - earlier).square(), observed & was_read, 2))


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(3) / weights.sum(3).clamp(min=1e-12)


def _root(squares: Tensor) -> Tensor:
    return (squares + 1e-8).sqrt()  # which has a gradient at 0


def _limited(features: Tensor) -> Tensor:
    return features.clamp(-_LARGEST_FEATURE, _LARGEST_FEATURE)
