"""Boosted trees that forecast without privacy, which show what the training units can teach.

They read the same history and covariates as the model. Each hidden step is one row, in units of the
spread of its window, so that small and large homes share their trees.

Shapes: B windows, C channels, H hidden steps, D periods of history, F features.
"""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.features import masked_mean, summarize
from dplib.workloads.diffusion.marginals import LEVELS, SCORES, Marginals, normal_scores
from dplib.workloads.diffusion.metrics import empirical_quantiles
from dplib.workloads.diffusion.windows import WindowShape

_FITTED = (0.05, 0.2, 0.5, 0.8, 0.95)  # the levels whose corrections are learnt
_KEPT = 1 / 3  # of a window's hidden steps, which are much alike
_ROWS_PER_ROUND, _MOST_ROUNDS = 300, 60
_BINS = 63
_OF_MEAN = {"learning_rate": 0.1, "max_leaf_nodes": 15}  # squared errors are the easier to overfit
_OF_QUANTILES = {"loss": "quantile", "learning_rate": 0.15, "max_leaf_nodes": 31}
_VALUES_AT_ONCE = 250_000  # of the windows
_TINY = 1e-6


class _Design(NamedTuple):
    base: Tensor  # (B, C, H)
    spread: Tensor  # (B, C, H)
    quantiles: Tensor  # (B, C, H, LEVELS) of the history at that time of day, from the base
    features: Tensor  # (B, C, H, F), with NaN where one is unknown


class Trees:
    """A model of the mean, and corrections to the history's quantiles, fitted on `training`.

    The mean minimises the squared error in the units of the score: the data's, over `scale`.
    """

    def __init__(
        self, training: Batch, shape: WindowShape, frequency: timedelta, scale: Tensor
    ) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor

        self.shape, self.steps_per_day = shape, timedelta(days=1) // frequency
        design = self._design(training)
        residuals = ((training["target"] - design.base) / design.spread).nan_to_num()
        rows = training["wanted"].flatten().nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        rows = rows[: math.ceil(_KEPT * len(rows))]
        inputs, residuals = design.features.flatten(0, 2)[rows], residuals.flatten()[rows]
        self.known = inputs.isfinite().any(0)
        inputs = _coarsened(inputs[:, self.known].double())
        rounds = int(np.clip(len(rows) // _ROWS_PER_ROUND, 1, _MOST_ROUNDS))

        def fit(targets: Tensor, weights: Any, **settings: Any) -> Any:
            trees = HistGradientBoostingRegressor(
                max_iter=rounds,
                min_samples_leaf=100,
                max_features=0.3,
                max_bins=_BINS,
                early_stopping=False,
                random_state=0,
                **settings,
            )
            return trees.fit(inputs.numpy(), targets.numpy(), weights)

        weights = (design.spread.double() / scale).flatten()[rows].nan_to_num(0, 0).square()
        self.mean = fit(residuals, (weights / weights.mean()).numpy(), **_OF_MEAN)
        starts = design.quantiles.flatten(0, 2)[rows]
        self.quantiles = [
            fit(residuals - starts[:, LEVELS.index(level)], None, quantile=level, **_OF_QUANTILES)
            for level in _FITTED
        ]

    def __call__(self, batch: Batch) -> Marginals:
        design = self._design(batch)
        inputs = design.features.flatten(0, 2)[:, self.known].double().numpy()
        mean, *fitted = (
            torch.from_numpy(each.predict(inputs)).float().view_as(design.base)
            for each in (self.mean, *self.quantiles)
        )
        # The other levels take the corrections of their neighbours.
        shares = [np.interp(SCORES, normal_scores(_FITTED), each) for each in np.eye(len(_FITTED))]
        corrections = torch.stack(fitted, 3) @ torch.from_numpy(np.stack(shares)).float()
        quantiles = (design.quantiles + corrections).sort().values
        return Marginals(
            design.base + design.spread * mean,
            design.base[..., None] + design.spread[..., None] * quantiles,
        )

    def _design(self, batch: Batch) -> _Design:
        size = max(_VALUES_AT_ONCE // batch["values"][0].numel(), 1)
        pieces = [
            _design({key: batch[key][rows] for key in batch}, self.shape, self.steps_per_day)
            for rows in torch.arange(len(batch["values"])).split(size)
        ]
        return _Design(*map(torch.cat, zip(*pieces, strict=True)))


def _coarsened(inputs: Tensor) -> Tensor:
    """Each (rows, F) input as the nearest of its column's quantiles, so that it needs no binning.

    With weights, scikit-learn takes seconds to bin even a few rows.
    """
    columns = inputs.T.contiguous()
    points = empirical_quantiles(columns, [(each + 0.5) / _BINS for each in range(_BINS)])
    nearest = torch.searchsorted((points[:, 1:] + points[:, :-1]) / 2, columns)
    return points.gather(1, nearest).where(columns.isfinite(), math.nan).T


def _design(batch: Batch, shape: WindowShape, steps_per_day: int) -> _Design:
    period, context = shape.period, summarize(batch, shape.period)
    base, spread, hour = context.base, context.spread.clamp(min=_TINY), max(period // 24, 1)
    history = batch["values"].where(batch["observed"], math.nan)[..., : shape.context]
    ahead, ages = torch.arange(shape.horizon), torch.arange(shape.context // period)
    earlier = shape.context + ahead[:, None] % period - period * (ages + 1)  # (H, D), latest first

    def readings(shift: int) -> Tensor:
        found = history[..., (earlier + shift).clamp(0, shape.context - 1)]
        return (found - base[..., None]) / spread[..., None]

    def decayed(values: Tensor, rate: float) -> Tensor:
        weights = rate**ages * values.isfinite()
        return (values.nan_to_num() * weights).sum(3) / weights.sum(3)

    def weekday_of(steps: Tensor) -> Tensor:
        return ((batch["start"][:, None, None, None] + steps) // steps_per_day + 3) % 7

    same = readings(0)
    near = torch.stack([readings(-hour), same, readings(hour)], 4)
    # The same hour and the last week count twice.
    pooled = torch.cat([same, near.flatten(3), near[..., :7, :].flatten(3)], 3)
    quantiles = empirical_quantiles(pooled, LEVELS).nan_to_num()
    weekday, weekdays = weekday_of(shape.context + ahead[:, None]), weekday_of(earlier)
    level = history.nanmean(2, keepdim=True)
    recent = [
        history[..., -steps:].nanmean(2, keepdim=True)
        for steps in (1, 3 * hour, period, 3 * period, 7 * period)
    ]
    columns = [
        ahead,
        (batch["start"][:, None, None] + shape.context + ahead) % period,
        weekday[..., 0],
        torch.arange(shape.channels)[:, None],
        base / spread,
        same.isfinite().sum(3),
        *(decayed(same, rate) for rate in (0.6, 0.87)),
        *(decayed(near.nanmean(4), rate) for rate in (0.3, 0.8)),
        decayed(same.where((weekdays >= 5) == (weekday >= 5), math.nan), 0.9),
        same.where(weekdays == weekday, math.nan).nanmean(3),
        *empirical_quantiles(same[..., :7], (0.0, 0.5, 1.0)).unbind(3),
        *empirical_quantiles(near[..., :2, :].flatten(3), (0.0, 0.5, 1.0)).unbind(3),
        *quantiles[..., [*map(LEVELS.index, _FITTED)]].unbind(3),
        *((each - level) / spread for each in recent),
        *(each / level.abs().clamp(min=_TINY) for each in recent[2:]),
    ]
    if "covariates" in batch:
        columns += _of_covariates(batch, earlier, same)
    features = torch.stack([each.expand_as(base).float() for each in columns], 3)
    features = torch.cat([features, context.features], 3)
    return _Design(base, spread, quantiles, features.where(features.isfinite(), math.nan))


def _of_covariates(batch: Batch, earlier: Tensor, readings: Tensor) -> Iterator[Tensor]:
    """How each covariate differs from its past, and what such a change has meant for this unit."""
    for series in batch["covariates"].where(batch["known"], math.nan).split(1, 1):
        now, past = series[..., -len(earlier) :], series[..., earlier]
        yield now
        for periods in (1, 7, past.shape[3]):
            change = now - past[..., :periods].nanmean(3)
            yield from (change, change.nanmean(2, keepdim=True))
        # The slope of the unit's level on the covariate's, from one period to the next.
        x, y = past.nanmean(2), readings.nanmean(2)
        x, y = (each - each.nanmean(2, keepdim=True) for each in (x, y))
        both = (x * y).isfinite()
        covariance, variance = (masked_mean(each.nan_to_num(), both, 2) for each in (x * y, x * x))
        yield covariance / variance * change
