from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch

from dplib.data.series.config import SeriesFormat
from dplib.data.series.panel import Panel, SeriesSplit
from dplib.evaluation.pgd import headline
from dplib.workloads.diffusion import adversarial
from dplib.workloads.diffusion.config import SeriesEvaluation
from dplib.workloads.diffusion.evaluation import Evaluator
from dplib.workloads.diffusion.forecaster import Forecaster, Prediction
from dplib.workloads.diffusion.results import RMSE
from dplib.workloads.diffusion.windows import WindowShape

HOUR, SCALE = timedelta(hours=1), torch.ones(1, 1, dtype=torch.float64)
SHAPE = WindowShape(channels=1, period=24, context=24, horizon=24)
# Each home has one window. Every third home uses five times as much.
LARGE = np.arange(30) % 3 == 0
LOAD = np.random.default_rng(0).uniform(1, 2, (30, 48)) * np.where(LARGE, 5, 1)[:, None]
TABLE = pl.DataFrame(
    {
        "unit": [f"home-{home:02}" for home in range(30) for _ in range(48)],
        "time": [datetime(2024, 1, 1) + step * HOUR for step in range(48)] * 30,
        "value_0": LOAD.flatten(),
        "group:size": np.where(LARGE, "large", "small").repeat(48),
    }
)
PANEL = Panel.from_table(TABLE, HOUR)


def forecaster(of_history):
    def predict(batch, noise, sampling_steps):
        mean = of_history(batch["values"][..., :24])
        return Prediction(mean, mean[..., None].expand_as(noise))

    format = SeriesFormat(unit="home", time="time", values=["kwh"])
    return Forecaster(predict, SHAPE, format, 0, torch.device("cpu"))


def rms(errors):
    return pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


def test_each_groups_rmse_is_that_of_its_own_homes():
    splits = {
        "train": SeriesSplit.from_table(TABLE[: 48 * 4]),
        "test": SeriesSplit.from_table(TABLE),
    }
    halving = forecaster(lambda history: history / 2)
    found = Evaluator(halving, None, PANEL, SeriesEvaluation()).by_group(halving, splits)
    grouping = found.groupings["group:size"]
    assert grouping.worst == "large"
    for group, load in zip(grouping.groups, (LOAD[LARGE], LOAD[~LARGE]), strict=True):
        assert (group.units, group.share) == (len(load), 0.5)
        assert group.figures["rmse"].value == rms(load[:, :24] / 2 - load[:, 24:])
        assert group.figures["seasonal_naive_rmse"].value == rms(load[:, :24] - load[:, 24:])


def test_the_worst_history_for_seasonal_naive_adds_the_radius_to_every_error():
    found = adversarial.attack(
        forecaster(lambda history: history), PANEL, SCALE, SeriesEvaluation()
    )
    history, errors = LOAD[:, :24], abs(LOAD[:, :24] - LOAD[:, 24:])
    deviation = history.std(1, keepdims=True) + 0.01 * history.mean(1, keepdims=True)
    assert found.clean.value == rms(errors)
    for worst, random in zip(*(curve.points for curve in found.curves), strict=True):
        assert worst.value == rms(errors + worst.radius * deviation)
        assert random.value < worst.value


def test_a_forecaster_without_a_gradient_gets_a_reason():
    through_numpy = forecaster(lambda history: torch.from_numpy(history.numpy()))
    found = adversarial.attack(through_numpy, PANEL, SCALE, SeriesEvaluation())
    assert "cannot be differentiated" in found.reason
    assert [*headline(found, RMSE)] == ["clean_rmse"]
