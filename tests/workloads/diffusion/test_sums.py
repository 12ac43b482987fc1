"""Long forecasts and sums, with models whose right answers are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm

from dplib.data.series.config import SeriesFormat
from dplib.data.series.panel import Panel
from dplib.workloads.diffusion.completion import Output, forecast
from dplib.workloads.diffusion.forecaster import Forecaster, Prediction
from dplib.workloads.diffusion.marginals import SCORES, Marginals
from dplib.workloads.diffusion.sums import forecast_sum
from dplib.workloads.diffusion.windows import WindowShape

SHAPE = WindowShape(channels=1, period=24, context=72, horizon=24)
NET = SeriesFormat(unit="meter", time="time", values=["kwh"], negative="keep")


def panel_of(load):
    units, steps = load.shape
    starts = np.arange(units)
    values = load.reshape(-1, 1).astype(np.float32)
    return Panel([*map(str, starts)], values, np.full(units, steps), 0 * starts, steps * starts)


def walk(batch, noise, sampling_steps):
    last = batch["values"][..., SHAPE.context - 1, None].expand(-1, -1, SHAPE.horizon)
    return Prediction(last, last[..., None] + noise.cumsum(2))


def walk_marginals(batch):
    mean = walk(batch, torch.zeros(*batch["wanted"].shape, 1), 0).mean
    return Marginals(mean, mean[..., None] + torch.arange(1, 25).sqrt()[:, None] * SCORES)


def profile(batch, noise, sampling_steps):
    days = batch["values"].where(batch["observed"], torch.nan).unflatten(2, (-1, 24))
    mean = days.nanmean(2).nan_to_num()
    return Prediction(mean, mean[..., None].expand_as(noise))


WALK = Forecaster(walk, SHAPE, NET, 1, torch.device("cpu"), walk_marginals)
PROFILE = Forecaster(profile, SHAPE, NET.model_copy(update={"negative": None}), 1, WALK.device)


@pytest.mark.parametrize("marginals", [walk_marginals, None])
def test_a_random_walks_interval_grows_as_it_should_over_several_horizons(marginals):
    forecaster = replace(WALK, marginals=marginals)
    rows = forecast(forecaster, panel_of(np.zeros((1, 80))), 60, Output(2000))
    widths = (rows["q95"] - rows["q05"]).to_numpy()
    np.testing.assert_allclose(widths, 2 * norm.ppf(0.95) * np.arange(1, 61) ** 0.5, rtol=0.08)


def test_one_horizon_is_exact_and_draws_nothing():
    rows = forecast(replace(WALK, predict=None), panel_of(np.zeros((1, 80))), 24, Output(19, [0.3]))
    np.testing.assert_allclose(rows["q30"], norm.ppf(0.3) * np.arange(1, 25) ** 0.5, rtol=1e-5)


def homes(count, weather, days=100):
    """Each day's weather scales every home alike, and a tenth of the readings are missing."""
    rng = np.random.default_rng(count)
    shared = np.exp(weather * rng.standard_normal(days)).repeat(24)
    daily = 2 + np.sin(np.arange(24 * days) * np.pi / 12)
    load = rng.lognormal(0, 0.3, (count, 1)) * daily * shared * rng.gamma(3, 1, (count, 24 * days))
    return load, np.where(rng.random(load.shape) < 0.1, np.nan, load)


@pytest.mark.parametrize(("count", "weather"), [(5, 0), (5, 0.3), (100, 0), (100, 0.3)])
def test_a_sums_interval_holds_whether_or_not_its_units_share_their_errors(count, weather):
    load, read = homes(count, weather)
    covered = []
    for origin in range(24 * 25, 24 * 99, 31):
        low, high = forecast_sum(PROFILE, panel_of(read), origin).at([0.05, 0.95])[0].T.numpy()
        truth = load[:, origin : origin + 24].sum(0)
        covered.append((low < truth) & (truth < high))
    assert 0.83 < np.mean(covered) < 0.96


def test_a_sums_paths_err_together_where_the_weather_lasts_all_day():
    def correlation(weather):
        paths = forecast_sum(PROFILE, panel_of(homes(50, weather)[1]), 2016).paths(500, "sum", 0)
        return np.corrcoef(paths[0])[np.triu_indices(24, 1)].mean()

    assert correlation(0) < 0.3 < 0.5 < correlation(0.3)


def test_a_sum_reads_nothing_from_its_origin_on():
    load = homes(5, 0.3, days=12)[0]
    sums = [forecast_sum(PROFILE, panel_of(each), 200) for each in (load, load[:, :200])]
    torch.testing.assert_close(*(each.at([0.05, 0.5]) for each in sums))
