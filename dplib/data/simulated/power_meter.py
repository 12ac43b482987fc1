"""A simulated stand-in for PrivatePower, the AdaLN-Zero paper's meter, which is not public."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from dplib.data.simulated.homes import simulate_load

_DAYS, _HOMES = 964, 8  # the paper's 23,136 hours, of a small building
_START = datetime(2022, 1, 3)  # a Monday
_OUTLIER_RATE, _OUTLIER_FACTOR = 3e-4, 100
_CLEAN_FROM = round(0.7 * _DAYS) * 24  # errors on outliers would drown every other in a score


def write_power_meter(target: Path) -> None:
    """The hourly load, with outliers in its first 70%, and six channels that are derived."""
    hours = np.arange(_DAYS * 24)
    season = 1 + 0.2 * np.cos(2 * np.pi * hours / (365 * 24))
    load = simulate_load(_HOMES, _DAYS, timedelta(hours=1), seed=7).sum(0) * season
    is_outlier = np.random.default_rng(7).random(len(hours)) < _OUTLIER_RATE
    load[is_outlier & (hours < _CLEAN_FROM)] *= _OUTLIER_FACTOR
    day, week = (2 * np.pi * hours / period for period in (24, 168))
    table = pl.DataFrame({"time": np.datetime64(_START, "us") + hours.astype("m8[h]"), "kwh": load})
    table.with_columns(
        day_mean=pl.col("kwh").rolling_mean(24, min_samples=1),
        change=pl.col("kwh").diff().fill_null(0),
        day_sin=np.sin(day),
        day_cos=np.cos(day),
        week_sin=np.sin(week),
        week_cos=np.cos(week),
    ).write_csv(target, datetime_format="%Y-%m-%d %H:%M", float_precision=4)
