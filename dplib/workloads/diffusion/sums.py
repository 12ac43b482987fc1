"""Forecast the sum of many units, such as the load on a feeder.

The mean is the sum of the units' means. The units' own intervals cannot give the sum's, since they
do not say how much of their errors the units share. That is measured instead: the model forecasts
the summed series from the same time on each recent day, and its errors set the interval's width.

Shapes: C channels, S steps ahead, T steps of history, K earlier origins.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.data.series.panel import Integers, Panel
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.marginals import normal_scores
from dplib.workloads.diffusion.pieces import (
    forecast_pieces,
    has_enough,
    normal_draws,
    predict_pieces,
)
from dplib.workloads.diffusion.windows import covariate_inputs, hide_steps

BACKTESTS = 21  # earlier origins, one period apart
_DECAY = 0.88  # of an error's weight, with each period of its age
_PRIOR_WEIGHT = 0.5  # in backtests
_PRIOR_SHARED = 0.15  # the error that units share until backtests say otherwise, over their level
_PRIOR_OWN = 0.6  # the share of a unit's variance that is taken to be unpredictable
_DISAGREEMENT = 0.75  # how much of the squared distance between two forecasts is error
_UNITS_AT_ONCE = 512


class Counts(NamedTuple):
    """The units of a sum that lack the readings for an ordinary forecast."""

    late: int  # they end early, and are forecast from the readings that they have
    guessed: int  # they have too little history, and count by their size beside the others
    left_out: int  # they have no reading in the `history`


class Sum(NamedTuple):
    """A sum's distribution: lognormal, or normal where readings may be negative.

    Its figures are NaN for a channel in which no unit has enough history.
    """

    mean: Tensor  # (C, S)
    deviation: Tensor  # (C, S)
    errors: Tensor  # (K, C, S) of the backtests, weighted, which say how the steps go together
    is_positive: bool
    counts: Counts

    def at(self, levels: Sequence[float]) -> Tensor:
        """(C, S, levels) quantiles."""
        return self._values_of(normal_scores(levels))

    def paths(self, samples: int, name: str, origin: int) -> Tensor:
        """(C, S, samples) draws, whose steps err together as they did in the backtests."""
        backtests, channels, steps = self.errors.shape
        draws = normal_draws(name, origin, samples, backtests + channels * (1 + steps))
        mixing, levels, own = draws.split([backtests, channels, channels * steps], 1)
        # What the backtests leave of a step's variance is half its own, and half the whole path's.
        errors = (self.errors / self.deviation).nan_to_num(0, 0, 0)
        explained = errors.square().sum(0)
        rest = ((1 - explained).clamp(min=0.1) / 2).sqrt()
        scores = torch.einsum("nk,kcs->ncs", mixing, errors)
        scores += rest * (levels[..., None] + own.view(samples, channels, steps))
        return self._values_of((scores / (explained + 2 * rest.square()).sqrt()).movedim(0, 2))

    def _values_of(self, scores: Tensor) -> Tensor:
        mean, deviation = self.mean[..., None], self.deviation[..., None]
        if not self.is_positive:
            return mean + deviation * scores
        # Near zero, a lognormal of this mean and deviation would have nearly all its mass at zero.
        centre = mean.maximum(deviation).clamp(min=1e-30)
        variance = (deviation / centre).square().log1p()
        values = centre * (variance.sqrt() * scores - variance / 2).exp()
        return (values - (centre - mean)).clamp(min=0)


def forecast_sum(forecaster: Forecaster, panel: Panel, origin: int, samples: int = 19) -> Sum:
    """The sum of all the panel's units, for one horizon from the step `origin` on."""
    groups = [np.arange(len(panel.names))]
    return next(forecast_sums(forecaster, panel, groups, origin, forecaster.shape.horizon, samples))


def forecast_sums(
    forecaster: Forecaster,
    panel: Panel,
    groups: Sequence[Integers],
    origin: int,
    steps: int,
    samples: int,
) -> Iterator[Sum]:
    """Yield the sum of each group of units. No reading at or after `origin` is used.

    Args:
        forecaster: The model.
        panel: The readings.
        groups: The units of each sum, by their numbers in the panel.
        origin: The first step of every sum.
        steps: How many steps to forecast.
        samples: The paths behind each unit's mean, where it needs any.
    """
    shape, units = forecaster.shape, np.arange(len(panel.names))
    pieces = forecast_pieces(shape, units, np.full(len(units), origin), steps)
    means = torch.cat([a.mean for _, a in predict_pieces(forecaster, panel, pieces, (), samples)])
    means = means.unflatten(0, (len(units), -1)).transpose(1, 2).flatten(2)[..., :steps]
    for members in groups:
        yield sum_of(forecaster, panel, members, means[members], origin)


def history(forecaster: Forecaster) -> int:
    """The steps before its origin that a sum reads."""
    return forecaster.shape.context + BACKTESTS * forecaster.shape.period


class _Past(NamedTuple):
    """What a group's readings say."""

    total: Tensor  # (C, T) of the units with a forecast, as if all had been read throughout
    variance: Tensor  # (C, 1) the sum of those units' variances
    others: Tensor  # (C, 1) the load of the units without a forecast, over that of those with one
    counts: Counts


def sum_of(
    forecaster: Forecaster, panel: Panel, members: Integers, means: Tensor, origin: int
) -> Sum:
    """The sum of the units `members`, given their (units, C, S) `means` from `origin` on."""
    is_forecast = means.isfinite().all(2, keepdim=True)
    past = _read_past(forecaster, panel, members, is_forecast, origin)
    means = means.where(is_forecast, 0).double()
    mean = means.sum(0).float().where(is_forecast.any(0), torch.nan)
    level = means.abs().sum(0).float()
    direct, errors = _backtest(forecaster, panel, members, past.total, origin, mean.shape[1])

    period, tiny = forecaster.shape.period, torch.finfo(torch.float32).tiny
    usual = level.mean(1, keepdim=True).clamp(min=tiny)
    prior = _PRIOR_OWN * past.variance * (0.2 + 0.8 * level / usual)
    prior += (_PRIOR_SHARED * level).square()
    weights = _DECAY ** torch.arange(BACKTESTS)[:, None, None] * errors.isfinite()
    errors = (errors * weights.sqrt()).nan_to_num(0, 0, 0)
    variance = _variance(errors.square().sum(0), weights.sum(0), prior.clamp(min=tiny), period)
    # The backtests judge the forecast of the summed series, from which the mean differs.
    variance += _DISAGREEMENT * _smooth((mean - direct).square().nan_to_num(0, 0, 0), period)
    variance = variance * (1 + past.others).square() + (past.others * level / 2).square()
    errors = errors / (weights.sum(0) + _PRIOR_WEIGHT).sqrt()
    figures = mean * (1 + past.others), variance.sqrt(), errors
    return Sum(*figures, forecaster.floor == 0, past.counts)


def _variance(squares: Tensor, weights: Tensor, prior: Tensor, period: int) -> Tensor:
    """(C, S) the mean of weighted squared errors, steadied by nearby steps and by a `prior`."""
    parts: list[Tensor] = []
    scale = torch.ones(len(prior), 1)
    days = (each.split(period, 1) for each in (squares / prior, weights, prior))
    for day, (ratios, weight, expected) in enumerate(zip(*days, strict=True)):
        # Few backtests reach far ahead. There the day before is the guide, and errors only grow.
        guide = scale * ((day + 1) / max(day, 1)) ** 0.5
        total, count = ratios.mean(1, keepdim=True), weight.mean(1, keepdim=True)
        scale = ((total + _PRIOR_WEIGHT * guide) / (count + _PRIOR_WEIGHT)).maximum(
            scale * bool(day)
        )
        nearby = _smooth(ratios, period) + count.clamp(min=1) * scale
        parts.append(expected * nearby / (_smooth(weight, period) + count.clamp(min=1)))
    return torch.cat(parts, 1)


def _smooth(values: Tensor, period: int) -> Tensor:
    """The mean over the steps within a twelfth of a period."""
    reach = max(period // 12, 1)
    return F.avg_pool1d(F.pad(values, (reach, reach), "replicate"), 2 * reach + 1, 1)


def _read_past(
    forecaster: Forecaster, panel: Panel, members: Integers, is_forecast: Tensor, origin: int
) -> _Past:
    """Where a unit was not read, it is taken to stray from its daily profile as the others do."""
    shape, length = forecaster.shape, history(forecaster)
    phases = torch.arange(-length, 0) % shape.period
    # The units' profiles, their departures from them, and the sizes of those that were read.
    usual, strayed, read = torch.zeros(3, shape.channels, length)
    size, variance = torch.zeros(2, shape.channels, 1)
    others, counts = [], torch.zeros(3, dtype=torch.int64)
    for rows in torch.arange(len(members)).split(_UNITS_AT_ONCE):
        starts = np.full(len(rows), origin - length)
        windows = panel.windows(members[rows.numpy()], starts, length)
        is_read, is_counted = windows.isfinite(), is_forecast[rows]
        is_guessed = is_read.any(2, keepdim=True) & ~is_counted
        kinds = [is_counted & ~is_read[..., -1:], is_guessed, ~is_read.any(2, keepdim=True)]
        counts += torch.cat(kinds, 2).any(1).sum(0)
        others += [windows.where(is_guessed, torch.nan)[is_guessed.any(1)[:, 0]]]
        windows = windows.where(is_counted, torch.nan)
        mean = windows.nanmean(2, keepdim=True).nan_to_num()
        days = F.pad(windows, (-length % shape.period, 0), value=torch.nan)
        profile = days.unflatten(2, (-1, shape.period)).nanmean(2)[..., phases]
        profile = profile.where(profile.isfinite(), mean)
        own = (windows - mean).square().nanmean(2, keepdim=True).nan_to_num()
        sizes = (own + mean.square()).sqrt() + 1e-12 * is_counted
        usual += profile.sum(0)
        strayed += (windows - profile).nansum(0)
        read += (sizes * is_read).sum(0)
        size, variance = size + sizes.sum(0), variance + own.sum(0)
    total = (usual + strayed * size / read).where(read >= size / 3, torch.nan)
    return _Past(total, variance, _share(torch.cat(others), total), Counts(*counts.tolist()))


def _share(windows: Tensor, total: Tensor) -> Tensor:
    """(C, 1) the load of some units over `total`, each at the times when it was read."""
    loads = total.abs()
    loads = loads.where(loads.isfinite(), loads.nanmean(1, keepdim=True))
    shares = windows.abs().nansum(2) / (loads * windows.isfinite()).sum(2)
    return shares.nan_to_num(0, 0, 0).sum(0)[:, None]


def _backtest(
    forecaster: Forecaster, panel: Panel, members: Integers, total: Tensor, origin: int, steps: int
) -> tuple[Tensor, Tensor]:
    """The (C, S) forecast of the summed series, and its (K, C, S) errors from earlier origins."""
    shape, length = forecaster.shape, total.shape[1]
    ahead = -(-steps // shape.horizon) * shape.horizon
    padded = F.pad(total, (0, ahead), value=torch.nan)
    truth = padded.unfold(1, shape.context + ahead, shape.period).movedim(1, 0).flip(0)
    starts = origin - shape.context - shape.period * np.arange(len(truth))
    # Each backtest lacks its latest readings, if today's forecast does.
    late = int(total.isfinite().any(0).flip(0).int().argmax())
    series = truth.clone()
    series[..., max(shape.context - late, 0) :] = torch.nan
    enough = has_enough(series, shape)
    rows = enough.any(1)[:, 0].nonzero()[:, 0].numpy()
    known = panel.covariate_windows(members, np.full(len(members), origin - length), length + ahead)
    units = np.full(len(rows), members[int(known.isfinite().sum((1, 2)).argmax())])
    positions = (shape.context + torch.arange(shape.horizon)).expand(len(rows), -1)
    generator = torch.Generator().manual_seed(0)
    for first in range(0, ahead if len(rows) else 0, shape.horizon):
        windows, begins = series[rows, :, first : first + shape.length], starts[rows] + first
        batch = hide_steps(windows, torch.from_numpy(begins), positions)
        batch |= covariate_inputs(panel, units, begins, shape.length)
        batch["wanted"] = enough[rows].expand(-1, -1, shape.horizon)
        means = forecaster.means(batch, generator).where(enough[rows], torch.nan)
        series[rows, :, first + shape.context : first + shape.length] = means
    forecasts = series[..., shape.context :][..., :steps]
    return forecasts[0], truth[1:, :, shape.context :][..., :steps] - forecasts[1:]
