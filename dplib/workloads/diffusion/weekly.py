"""Score the forecasts of one calendar week, each of them made from the days before it."""

from datetime import date

import numpy as np
import torch

from dplib.data.series.panel import Panel, steps_of_week
from dplib.evaluation.bootstrap import ClusterBootstrap
from dplib.results.evaluation import WeekScores
from dplib.workloads.diffusion.backtests import LEAST_OBSERVED
from dplib.workloads.diffusion.baselines import mean_profile, seasonal_naive
from dplib.workloads.diffusion.config import SeriesEvaluation
from dplib.workloads.diffusion.evaluation import squared_errors
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.results import unit_of
from dplib.workloads.diffusion.windows import covariate_inputs, hidden_positions, hide_steps

_SHARE_OF_READINGS = 1 / 6  # of `evaluation.readings`, that one week may score
_MOST_FORECASTS = 168  # of one series in a week
_MOST_BLENDED = 280  # windows times channels by default, since a pretrained model is slow
_MOST_VALUES = 8_000_000  # in all of a week's windows


def score_week(
    forecaster: Forecaster, panel: Panel, monday: date, settings: SeriesEvaluation
) -> WeekScores | None:
    """The RMSE of the model and of the baselines, unless nothing in the week can be forecast."""
    shape, week = forecaster.shape, steps_of_week(monday, forecaster.format.frequency)
    origins = np.array(week[:: shape.horizon])
    if len(origins) > _MOST_FORECASTS:  # spread like this, they fall on every time of day
        origins = origins[np.linspace(0, len(origins) - 1, _MOST_FORECASTS).astype(int)]
    readings = shape.channels * int(np.minimum(week.stop - origins, shape.horizon).sum())
    most = min(
        int(_SHARE_OF_READINGS * settings.readings) // readings,
        _MOST_VALUES // (len(origins) * shape.channels * shape.length),
    )
    if forecaster.unblended and "readings" not in settings.model_fields_set:
        most = min(most, _MOST_BLENDED // (len(origins) * shape.channels))
    panel = panel.during(week, max(most, 1), before=shape.context)
    if not panel.names:
        return None

    units = np.arange(len(panel.names)).repeat(len(origins))
    starts = np.tile(origins - shape.context, len(panel.names))
    windows = panel.windows(units, starts, shape.length)
    positions = hidden_positions("forecast", shape, torch.empty(len(units), 0))
    batch = hide_steps(windows, torch.from_numpy(starts), positions)
    batch |= covariate_inputs(panel, units, starts, shape.length)
    has_history = batch["observed"].sum(2).amin(1) >= LEAST_OBSERVED * shape.least_context
    usable = has_history & batch["wanted"].flatten(1).any(1)
    if not usable.any():
        return None
    batch, units = {key: each[usable] for key, each in batch.items()}, units[usable.numpy()]

    scale, standardizes = torch.ones(shape.channels, 1), settings.standardizes(shape.channels)
    unit = unit_of(forecaster.format.values, standardizes)
    if standardizes:
        # By these windows alone, so that the figure does not depend on how long the export is.
        deviations = np.nanstd(windows[usable].numpy(), axis=(0, 2), dtype=np.float64)
        scale = torch.from_numpy(np.where(deviations > 0, deviations, 1.0))[:, None]
    points = {
        "model": forecaster.means(batch, torch.Generator().manual_seed(settings.seed)),
        "seasonal_naive": seasonal_naive(batch, shape.period),
        "mean_profile": mean_profile(batch, shape.period),
    }
    scored, counts = len(np.unique(units)), batch["wanted"].sum((1, 2)).double().numpy()
    resamples = ClusterBootstrap(units if scored > 1 else np.arange(len(units)), settings.seed)
    rmse = {
        method: np.sqrt(resamples.means(squared_errors(point, batch, scale).numpy(), counts))
        for method, point in points.items()
    }
    methods = {method: {"rmse": resamples.estimate(each)} for method, each in rmse.items()}
    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect baseline has no ratio
        for method in [*points][1:]:
            methods[method]["rmse_ratio"] = resamples.estimate(rmse["model"] / rmse[method])
    days = 7 * counts.sum() / (scored * readings)
    return WeekScores(methods=methods, unit=unit, units=scored, days=days)
