"""Simulated towns to learn from before any private record is read.

Towns differ in their hours and their heating, so that the network learns to follow a home's own
past and its town's profile. They come from `simulate_homes`. Trainings that were paid for with the
earlier simulator keep their start, so the rules that made towns of its homes are here too.
"""

from datetime import timedelta
from typing import Literal

import numpy as np
import torch

from dplib.data.simulated.homes import simulate_load
from dplib.data.simulated.towns import TOWN, simulate_homes
from dplib.evaluation.bootstrap import Floats
from dplib.workloads.synthesis.features import MEMORY
from dplib.workloads.synthesis.population import Population
from dplib.workloads.synthesis.records import WeekRecords
from dplib.workloads.synthesis.weeks import DAYS, Weeks

Simulator = Literal["homes", "towns"]  # the modules of `dplib.data.simulated`

_WEEKS = MEMORY + 3
_HOMES = TOWN
_MOST_READINGS = 6_000_000  # of all towns together
_CAP = 100.0  # kW


def simulated_records(period: int, rows: int, seed: int, simulator: Simulator) -> WeekRecords:
    """Enough towns for a training on so many rows, each scaled to its own typical level."""
    most = _MOST_READINGS // (_WEEKS * DAYS * period)
    simulate = _town if simulator == "towns" else _earlier_town
    homes, profiles = [], []
    for number in range(max(min(rows // _WEEKS, most) // _HOMES, 1)):
        town = torch.from_numpy(simulate(period, np.random.default_rng([seed, number]))).float()
        town = town.clamp(max=_CAP).view(_HOMES, _WEEKS, DAYS, period)
        population = Population(period, _CAP)
        for statistic in population.statistics(Weeks.made(town)).values():
            statistic.take(statistic.by_unit().double().sum(0) * 10)  # as sure as a larger town
        homes.append(town / population.typical)
        profiles.append(population.usual())
    usual = torch.stack(profiles)
    return WeekRecords(Weeks.made(torch.cat(homes)), 1, lambda units: (1.0, usual[units // _HOMES]))


def _town(period: int, random: np.random.Generator) -> Floats:
    """(homes, days, period) in kW."""
    frequency, seed = timedelta(days=1) / period, int(random.integers(2**32))
    load = simulate_homes(_HOMES, _WEEKS * DAYS, frequency, seed).load
    return load.reshape(_HOMES, -1, period).astype(float) * period / 24


def _earlier_town(period: int, random: np.random.Generator) -> Floats:
    """The same from `simulate_load`, whose homes are much alike until these rules vary them."""
    days, each = _WEEKS * DAYS, (_HOMES, 1, 1)
    load = simulate_load(_HOMES, days, timedelta(days=1) / period, int(random.integers(2**32)))
    late = random.normal(0, 1) + random.standard_t(4, _HOMES) * 0.8  # hours
    shifts = np.rint(late * period / 24).astype(int)
    load = np.stack([np.roll(*pair) for pair in zip(load, shifts, strict=True)])
    load = load.reshape(_HOMES, days, period) * period / 24

    quiet = random.uniform(0.02, 0.35, _HOMES)  # the share of the time with only standby
    floor = np.reshape([np.quantile(*pair) for pair in zip(load, quiet, strict=True)], each)
    use = np.maximum(load - floor, 0)
    mean = use.mean((1, 2), keepdims=True)
    use = (use / mean) ** random.lognormal(random.normal(0, 0.15), 0.2, each)
    use *= np.exp(_habit(period, random) * random.uniform(0, 0.6, each))
    use *= random.lognormal(0, 0.6 * random.random(each) ** 3, use.shape)
    most = random.lognormal(random.normal(2, 0.4), 0.7, each)  # with everything switched on
    use = _lingering(mean * most * np.tanh(use / most), random)
    at_home = _at_home(days, random)
    standby = floor * random.lognormal(-0.2, 0.7, each)
    jitter = random.lognormal(-2.2, 0.8, each).clip(0, 0.6)
    standby = standby * random.lognormal(0, jitter, use.shape)
    load = standby + use * at_home * random.lognormal(0, 0.4, each)

    size = load.mean((1, 2), keepdims=True)
    for _ in range(3):  # pumps, lights and water heaters
        power = size * random.lognormal(-0.3, 1, each) * (random.random(each) < 0.2)
        hours = random.lognormal(0.4, 0.8, each)
        load += power * _timer(random.uniform(0, 24, each), hours, load.shape, random)

    heated = random.random(each) < random.beta(0.4, 1.2)  # few homes in most towns, all in some
    start = random.choice([random.normal(0, 1.5), random.uniform(0, 24)], p=[0.7, 0.3])
    start, hours = start + random.normal(0, 0.7, each), random.uniform(2, 8, each)
    power = size * heated * random.lognormal(random.normal(1.2, 0.6), 0.5, each)
    load += power * at_home * _timer(start, hours, load.shape, random)
    return load * random.lognormal(0, 0.3, each)


def _habit(period: int, random: np.random.Generator) -> Floats:
    """A curve round the clock for each home, of variance 1."""
    orders = np.arange(1, 13)
    angles = 2 * np.pi * (orders * (np.arange(period)[:, None] + 0.5) / period)
    sizes = random.normal(size=(2, _HOMES, len(orders))) / np.sqrt(orders * (1 / orders).sum())
    return (sizes[0] @ np.cos(angles).T + sizes[1] @ np.sin(angles).T)[:, None]


def _lingering(use: Floats, random: np.random.Generator) -> Floats:
    """Some homes are slow to switch off what they switched on."""
    from scipy.signal import lfilter

    hours = random.exponential(random.uniform(0.1, 1.5), _HOMES)
    kept = np.exp(-24 / use.shape[2] / hours)
    series = [
        lfilter([1 - k], [1, -k], row) for k, row in zip(kept, use.reshape(_HOMES, -1), strict=True)
    ]
    return np.reshape(series, use.shape)


def _at_home(days: int, random: np.random.Generator) -> Floats:
    """(homes, days, 1): some homes are left for weeks on end."""
    leaves = random.uniform(-days, days, (_HOMES, 1))
    length = random.exponential(days / 2, (_HOMES, 1)) * (random.random((_HOMES, 1)) < 0.15)
    is_away = (np.arange(days) >= leaves) & (np.arange(days) < leaves + length)
    return np.where(is_away, 0.0, 1.0)[:, :, None]


def _timer(
    start: Floats, hours: Floats, shape: tuple[int, ...], random: np.random.Generator
) -> Floats:
    """The share of each step for which a daily timer is on, at a power that varies."""
    homes, days, period = shape
    sloppy, by_day = random.uniform(0, 1, (homes, 1, 1)) ** 2, (homes, days, 1)
    start = (start + random.normal(0, sloppy, by_day)) % 24
    hours = np.minimum(hours * random.lognormal(0, 0.4 * sloppy, by_day), 23)
    edges = np.linspace(0, 24, period + 1)
    elapsed = np.clip(edges - start, 0, hours) + np.clip(edges + 24 - start, 0, hours)
    used = random.random(by_day) > 0.4 * sloppy
    power = random.lognormal(0, 0.4 * sloppy, by_day) * random.lognormal(0, 0.3 * sloppy, shape)
    return np.diff(elapsed) * period / 24 * used * power
