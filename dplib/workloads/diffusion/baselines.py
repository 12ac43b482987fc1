"""The simple methods that a forecaster has to beat. None is private, and none is released."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.features import (
    interpolate,
    masked_mean,
    neighbours,
    summarize,
    whole_periods,
)


def same_time_on_other_days(batch: Batch, period: int) -> Tensor:
    """(rows, channels, horizon, days) readings at each hidden step's time of day; NaN if unseen."""
    values, observed, positions = whole_periods(batch, period)
    by_day = values.where(observed, math.nan).unflatten(2, (-1, period)).transpose(2, 3)
    return by_day.take_along_dim((positions % period)[..., None], dim=2)


def mean_profile(batch: Batch, period: int) -> Tensor:
    """The mean of the window's other days, at the same time of day."""
    return _or_window_mean(same_time_on_other_days(batch, period).nanmean(3), batch)


def seasonal_naive(batch: Batch, period: int) -> Tensor:
    """The latest earlier day's reading at that time or, if there is none, the next later one."""
    others = same_time_on_other_days(batch, period)
    days = others.shape[3]
    days_back = whole_periods(batch, period)[2][..., None] // period - torch.arange(days)
    rank = days_back.where(days_back > 0, days - days_back).where(others.isfinite(), 2 * days)
    return _or_window_mean(others.gather(3, rank.argmin(3, keepdim=True))[..., 0], batch)


def interpolation(batch: Batch, period: int) -> Tensor:
    """The straight line across a gap; for a forecast, the last reading."""
    values, observed, positions = whole_periods(batch, period)
    before, after, since, until = neighbours(values, observed, positions)
    return interpolate(values.gather(2, before), values.gather(2, after), since, until)


class Ridge:
    """Ridge regression on the model's own features, fitted on `training` without privacy.

    It minimises the squared error in the units of the score: the data's, over `scale`.
    """

    def __init__(self, training: Batch, period: int, scale: Tensor) -> None:
        from sklearn.linear_model import RidgeCV

        self.period, self.scale = period, scale
        base, features = self._design(training)
        residuals = (training["target"] - base) / scale
        usable = training["wanted"] & features.isfinite().all(3) & residuals.isfinite()
        inputs, targets = features[usable].numpy(), residuals[usable].numpy()
        penalties = (inputs**2).sum() * np.array([1e-8, 1e-6, 1e-4, 1e-2]) + 1e-12
        fitted = RidgeCV(penalties, fit_intercept=False).fit(inputs, targets)
        self.weights = torch.from_numpy(fitted.coef_)

    def __call__(self, batch: Batch) -> Tensor:
        base, features = self._design(batch)
        return base + self.scale * (features @ self.weights)

    def _design(self, batch: Batch) -> tuple[Tensor, Tensor]:
        context = summarize(batch, self.period)
        features = F.pad(context.features, (0, 1), value=1.0).double()
        return context.base.double(), features * (context.spread / self.scale)[..., None]


def _or_window_mean(prediction: Tensor, batch: Batch) -> Tensor:
    fallback = masked_mean(batch["values"], batch["observed"], 2)
    return prediction.where(prediction.isfinite(), fallback)
