"""How a window's readings follow its covariates, such as the temperature.

A unit's own response is a ridge regression within its window, which finds a heat pump but not the
few percent by which every home follows the weather. Training learns that part, from `anomalies`.
A covariate is measured against its own window, so it needs no unit and no paid scale.

Shapes are those of history.py, with K covariates.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.features import masked_mean

ANOMALIES = 5  # for each covariate

_PENALTY_DAYS = 2.0  # the ridge's penalty, as days on which a covariate had no effect
_BY_CHANCE = 3.0  # for each input, the squared t-statistic at which a fit is half trusted
_LARGEST_ANOMALY = 5.0  # in standard deviations of the covariate


@dataclass(frozen=True)
class Response:
    """All is 0 for a covariate that is mostly unknown in the history or at the hidden steps."""

    effect: Tensor  # (B, C, D * P) of the covariates on each step, by the unit's own history
    trust: Tensor  # (B, C, 1) from 0, for a fit that chance could give, to 1
    changes: Tensor  # (B, C, H, K, 4) of each covariate, from the history to each hidden step

    def anomalies(self, height: Tensor, like_a_weekend: Tensor) -> Tensor:
        """Effects that may be common to all units: in proportion to use, or as on a day off."""
        scaled = self.changes * height[..., None, None]
        day_off = self.changes[..., :1] * like_a_weekend[..., None, None]
        return torch.cat([scaled, day_off], 4).flatten(3)


def response(
    batch: Batch, z: Tensor, observed: Tensor, positions: Tensor, zero: Tensor, period: int
) -> Response:
    """The response of standardised readings `z`, which are padded to whole periods."""
    if "covariates" not in batch:
        return Response(torch.zeros_like(z), 0 * zero, z.new_zeros(*positions.shape, 0, 4))
    read, hidden = observed.any(1, keepdim=True), positions[:, :1]
    hourly, daily = _standardised(batch, read, hidden, period)

    def less_usual(series: Tensor, mask: Tensor) -> Tensor:
        by_day = series.unflatten(2, (-1, period))
        return (by_day - masked_mean(by_day, mask.unflatten(2, (-1, period)), 2)).flatten(2)

    hourly, daily = less_usual(hourly, read), less_usual(daily, read)
    residuals = less_usual(z, observed)
    shape = (z - residuals - zero).clamp(min=0.01).sqrt()  # heating acts most when use is high
    shape = shape / shape.mean(2, keepdim=True).clamp(min=1e-6)
    inputs = torch.cat([hourly, daily], 1).mT[:, None] * shape[..., None]  # (B, C, T, 2K)
    effect, trust = _ridge(inputs, residuals * observed, observed, period)

    index = hidden.expand(-1, hourly.shape[1], -1)
    now, today = hourly.gather(2, index), daily.gather(2, index)
    past = [_nearby_days(daily, read, index, period, rate) for rate in (0.2, 0.8)]
    changes = torch.stack([now, today, *(today - each for each in past)], 3).transpose(1, 2)
    return Response(effect, trust, changes[:, None].expand(-1, z.shape[1], -1, -1, -1))


def _standardised(batch: Batch, read: Tensor, hidden: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """(B, K, T) each covariate, and its mean over the last day, which a building follows."""
    padding = (read.shape[2] - batch["known"].shape[2], 0)
    values, known = F.pad(batch["covariates"], padding), F.pad(batch["known"], padding)
    is_hidden = torch.zeros_like(read).scatter(2, hidden, True)
    shares = (masked_mean(known.to(values.dtype), each, 2) for each in (read, is_hidden))
    known = known & (torch.minimum(*shares) >= 0.5)
    # From its largest value, so that a constant is exactly 0.
    top = values.where(known, -torch.inf).amax(2, keepdim=True)
    values = (values - top).where(known, 0)
    centred = (values - masked_mean(values, known, 2)) * known
    deviation = masked_mean(centred.square(), known, 2).sqrt().clamp(min=1e-12)
    scaled = (centred / deviation).clamp(-_LARGEST_ANOMALY, _LARGEST_ANOMALY)

    def trailing(steps: int) -> Tensor:
        sums = (each.cumsum(2) for each in (scaled, known.to(scaled.dtype)))
        total, count = (each - F.pad(each, (steps, 0))[..., :-steps] for each in sums)
        return total / count.clamp(min=1)

    day = trailing(2 if period == 7 else period)
    return scaled.where(known, day), day


def _ridge(inputs: Tensor, target: Tensor, observed: Tensor, period: int) -> tuple[Tensor, Tensor]:
    """The fit at every step, shrunk to 0 unless it explains more than chance would."""
    per_day = 1 if period == 7 else period
    with torch.autocast(inputs.device.type, enabled=False):
        seen = inputs * observed[..., None]
        identity = torch.eye(inputs.shape[3], dtype=inputs.dtype, device=inputs.device)
        gram = seen.mT @ seen + _PENALTY_DAYS * per_day * identity
        # Without the check, which would wait for the device.
        fit = (inputs @ torch.linalg.solve_ex(gram, seen.mT @ target[..., None]).result)[..., 0]
    # Its squared t-statistic, with each day as one observation, since a day's errors go together.
    shown = fit * observed
    by_day = (shown * (target - shown)).unflatten(2, (-1, per_day)).sum(3)
    days = observed.sum(2, keepdim=True) / per_day
    evidence = shown.square().sum(2, keepdim=True).square() * (1 - 4 / days.clamp(min=1)).clamp(
        min=0
    )
    evidence = (evidence / (by_day.square().sum(2, keepdim=True) + 1e-6)).clamp(max=1e4)
    trust = evidence.square() / (evidence.square() + (_BY_CHANCE * inputs.shape[3]) ** 2)
    return fit * trust, trust


def _nearby_days(series: Tensor, read: Tensor, index: Tensor, period: int, rate: float) -> Tensor:
    """(B, K, H) the mean at the same time on days that were read, weighted by their nearness."""
    day = torch.arange(series.shape[2] // period, device=series.device)
    steps = (index % period)[..., None] + period * day
    values, seen = (
        each.gather(2, steps.flatten(2)).view_as(steps) for each in (series, read.expand_as(series))
    )
    weights = seen * rate ** (day - (index // period)[..., None]).abs().to(series.dtype)
    return (values * weights).sum(3) / weights.sum(3).clamp(min=1e-12)
