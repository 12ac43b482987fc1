"""Simulated household electricity use. No figure here is fitted to anyone's readings."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

_DAY = timedelta(days=1)
_SLOTS = 48  # homes are simulated by the half hour, so every frequency shows the same homes
_HOURS = (np.arange(_SLOTS) + 0.5) * 24 / _SLOTS


def simulate_load(households: int, days: int, frequency: timedelta, seed: int) -> np.ndarray:
    """Return clean kWh per step, of shape (households, steps), from a Monday at 00:00.

    Each household has its own random stream: asking for more leaves the first ones as they were.
    """
    if frequency <= timedelta(0) or _DAY % frequency:
        raise ValueError(f"frequency is {frequency}; it should divide a day evenly")
    # A cold spell raises everyone's use.
    weather = _drift(np.random.default_rng([seed, 0]), days, memory=0.85, spread=0.06)
    edges = np.linspace(0, days * _SLOTS, days * (_DAY // frequency) + 1)
    load = np.empty((households, len(edges) - 1))
    for index, row in enumerate(load):
        kilowatts = _household(np.random.default_rng([seed, 1, index]), weather)
        register = np.append(0, np.cumsum(kilowatts * 24 / _SLOTS))
        row[:] = np.diff(np.interp(edges, np.arange(len(register)), register))
    return load


def _household(rng: np.random.Generator, weather: np.ndarray) -> np.ndarray:
    """Mean power in each half hour: what is always on, plus what people do when they are in."""
    days = len(weather)
    size = rng.lognormal(0, 0.55)
    level = np.exp(weather * rng.uniform(0.5, 2) + _drift(rng, days, memory=0.9, spread=0.15))
    activity = (_routine(rng, days) * (level * _at_home(rng, days))[:, None]).ravel()
    slots = len(activity)

    standby = 0.09 * size * rng.lognormal(0, 0.4)
    fridge = rng.uniform(0.02, 0.07) * (1 + np.sin(np.arange(slots) * rng.uniform(1.2, 2.8)))
    mood = np.exp(_drift(rng, slots, memory=0.75, spread=0.45))
    everyday = 0.36 * size * activity * mood

    # Kettles, ovens and washing machines: more likely when people are active, and soon over.
    starts = rng.random(slots) < rng.uniform(0.04, 0.16) * activity
    bursts = starts * rng.lognormal(-0.2, 0.6, slots) * np.sqrt(size)
    appliances = bursts + np.append(0, (bursts * rng.random(slots))[:-1])

    # A few homes heat water or bricks at night, on a timer.
    heater = (rng.random() < 0.07) * rng.uniform(0.8, 2.5) * _bump(rng.uniform(0.5, 3), 1.0)
    heating = (heater * (level * rng.uniform(0.7, 1.1, days))[:, None]).ravel()
    return standby * rng.uniform(0.85, 1.15, slots) + fridge + everyday + appliances + heating


def _routine(rng: np.random.Generator, days: int) -> np.ndarray:
    """How active the home is, (days, slots): later mornings and busier days at weekends."""
    weekend = (np.arange(days) % 7 >= 5)[:, None]
    morning = rng.normal(7.6, 0.9) + weekend * rng.uniform(0.5, 2) + rng.normal(0, 0.4, (days, 1))
    evening = rng.normal(19.6, 1.2) + rng.normal(0, 0.6, (days, 1))
    daytime = np.where(weekend, rng.uniform(0.5, 1.0), rng.uniform(0.1, 0.8))
    return (
        rng.uniform(0.3, 1.0) * _bump(morning, rng.uniform(0.7, 1.4))
        + daytime * rng.lognormal(0, 0.35, (days, 1)) * _bump(13.0, 3.2)
        + rng.uniform(0.8, 1.5) * _bump(evening, rng.uniform(1.8, 2.9))
    )


def _at_home(rng: np.random.Generator, days: int) -> np.ndarray:
    home = np.ones(days)
    for day in np.flatnonzero(rng.random(days) < 0.012):
        home[day : day + rng.integers(1, 8)] = 0
    return home


def _bump(hour: float | np.ndarray, width: float) -> np.ndarray:
    distance = (_HOURS - hour + 12) % 24 - 12
    return np.exp(-0.5 * (distance / width) ** 2)


def _drift(rng: np.random.Generator, length: int, memory: float, spread: float) -> np.ndarray:
    """Gaussian noise of a given spread, whose correlation falls by `memory` at each step."""
    kernel = memory ** np.arange(48)
    kernel *= spread / np.linalg.norm(kernel)
    return np.convolve(rng.standard_normal(length + len(kernel)), kernel, mode="valid")[:length]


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
