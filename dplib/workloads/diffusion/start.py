"""The weights from which the default forecaster starts. They were learnt from simulated homes.

They ship with dplib, so no training waits for them, and no real reading has shaped them. To make
them again, which takes a few minutes, run `python -m dplib.workloads.diffusion.start`. A training
is continued only from the start that it began with, so new weights need a new name.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from rich.progress import track
from torch import Tensor

from dplib.data.series.config import steps_per_period
from dplib.data.simulated.towns import simulate_homes
from dplib.privacy.clipping import Batch
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.weights import weights_bytes
from dplib.workloads.common.series.simulated import MONDAY
from dplib.workloads.diffusion.config import LONGEST_CONTEXT, START, DiffusionModel
from dplib.workloads.diffusion.mixture import Example, MixtureDiffusion
from dplib.workloads.diffusion.records import training_rows
from dplib.workloads.diffusion.windows import WindowShape

_SETTINGS = DiffusionModel(depth=0)


def _file(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.safetensors")


def load_start(model: MixtureDiffusion, name: str) -> None:
    """Layers that the start lacks, such as those for covariates, begin with no effect.

    A denoiser of another size begins blank, so that the steps of a path are at first independent.
    """
    own = model.state_dict()
    start = safetensors.torch.load(_file(name).read_bytes())
    if any(own[key].shape != each.shape for key, each in start.items()):
        start = {key: each for key, each in start.items() if not key.startswith("denoiser.")}
    model.load_state_dict(own | start)


class Lesson(NamedTuple):
    """Windows of one frequency and horizon."""

    frequency: timedelta
    horizon: int  # in steps
    windows: int
    covariates: tuple[str, ...] = ()


_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
LESSONS = (
    Lesson(_HOUR, 24, 48_000),
    Lesson(_HOUR, 24, 16_000, ("temperature",)),
    Lesson(_HOUR, 24, 6_000, ("temperature", "sunshine", "holiday")),
    Lesson(_HOUR, 6, 6_000),
    Lesson(_HOUR, 72, 3_000),
    Lesson(_HOUR / 2, 48, 6_000),
    Lesson(_HOUR / 4, 96, 3_000),
    Lesson(_HOUR * 4, 6, 6_000),
    Lesson(_DAY, 7, 8_000),
    Lesson(_DAY, 7, 2_000, ("temperature",)),
)
_STEPS, _HIDDEN_AT_ONCE, _RATE = 12_000, 1536, 0.006
_WINDOWS_OF_A_HOME, _SPARE_PERIODS, _ROWS_AT_ONCE = 4, 14, 256


def _shape(lesson: Lesson) -> WindowShape:
    period = steps_per_period(lesson.frequency)
    context = LONGEST_CONTEXT * period
    return WindowShape(channels=1, period=period, context=context, horizon=lesson.horizon)


def _series(lesson: Lesson, seed: int) -> tuple[Tensor, Tensor]:
    """(series, 1, steps) readings and (series, covariates, steps) of their covariates.

    Most are homes. So that the start suits other data, some are feeders and some are temperatures.
    """
    shape, rng = _shape(lesson), np.random.default_rng(seed)
    days = ((shape.length + _SPARE_PERIODS * shape.period) * lesson.frequency).days
    count = lesson.windows // _WINDOWS_OF_A_HOME
    homes = simulate_homes(count, days, lesson.frequency, seed, net=bool(seed % 2), cold=0.25)
    readings = homes.load.copy()
    for row in range(0, count, 10):
        chill = (15 - homes.temperature[row]).clip(min=0) * rng.uniform(0, 0.08)
        readings[row] = homes.load[row : row + rng.integers(3, 200)].sum(0) * (1 + chill)
    if not lesson.covariates:
        readings[5::25] = homes.temperature[5::25]
    covariates = np.array([getattr(homes, name) for name in lesson.covariates], np.float32)
    covariates = covariates.reshape(-1, *readings.shape).swapaxes(0, 1)
    return torch.from_numpy(readings[:, None]), torch.from_numpy(covariates)


def _rows(lesson: Lesson, readings: Tensor, covariates: Tensor, rows: Tensor) -> Batch:
    """Random windows, of which some begin late and some have a stretch missing."""
    shape = _shape(lesson)
    draws = UnitDraws(SecretStream(repr(lesson).encode()), rows.numpy())
    start, is_late, history, has_gap, gap, size = draws.uniform("window", 6).T[:, :, None]
    steps, series = torch.arange(shape.length), rows % len(readings)
    index = (start * (readings.shape[2] - shape.length)).long() + steps
    windows, known = (
        each[series].take_along_dim(index[:, None], 2) for each in (readings, covariates)
    )
    days = (1.1 * history**1.5 * LONGEST_CONTEXT).clamp(min=1)  # of which many are only one
    missing = (is_late < 0.35) & (steps < shape.context - days * shape.period)
    missing |= (has_gap < 0.15) & ((steps - gap * shape.context).abs() < 2 * size**2 * shape.period)
    starts = index[:, 0] + timedelta(days=MONDAY) // lesson.frequency
    windows = windows.where(~missing[:, None], torch.nan)
    batch = training_rows(windows, starts, shape, draws, per_unit=1)
    return batch | ({"covariates": known, "known": known.isfinite()} if lesson.covariates else {})


def _combined(combine: Callable[[list[Tensor]], Tensor], parts: list[Any]) -> Any:
    """One dataclass of tensors from several."""
    if not is_dataclass(first := parts[0]):
        return combine(parts)
    names = (each.name for each in fields(first))
    found = {name: _combined(combine, [getattr(each, name) for each in parts]) for name in names}
    return replace(first, **found)  # type: ignore[type-var]


def examples_of(lesson: Lesson, seed: int) -> Example:
    """Without `anomalies`, whose weights only real homes can teach."""
    model, series = MixtureDiffusion(_shape(lesson), _SETTINGS), _series(lesson, seed)
    pieces = torch.arange(lesson.windows).split(_ROWS_AT_ONCE)
    whole = _combined(torch.cat, [model.example(_rows(lesson, *series, rows)) for rows in pieces])
    history = replace(whole.history, anomalies=whole.history.anomalies[..., :0])
    return replace(whole, history=history)


def learn_start(examples: dict[Lesson, Example], steps: int = _STEPS) -> MixtureDiffusion:
    """Plain Adam, on one lesson at a time."""
    torch.manual_seed(0)
    models = {lesson: MixtureDiffusion(_shape(lesson), _SETTINGS) for lesson in examples}
    lessons, shared = [*examples], next(iter(models.values()))
    for model in models.values():
        model.load_state_dict(shared.state_dict(keep_vars=True), assign=True)
    optimizer = torch.optim.AdamW(shared.parameters(), _RATE, weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, steps, pct_start=0.05)
    order = torch.tensor([float(each.windows) for each in lessons]).multinomial(steps, True)
    for number in track(order.tolist(), "Pre-training"):
        lesson = lessons[number]
        rows = torch.randint(lesson.windows, (_HIDDEN_AT_ONCE // lesson.horizon,))
        example = _combined(lambda whole: whole[0][rows], [examples[lesson]])  # noqa: B023
        draws = torch.rand(len(rows)), torch.randn_like(example.target)
        optimizer.zero_grad()
        models[lesson].loss_of(example, *draws).mean().backward()
        torch.nn.utils.clip_grad_norm_(shared.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    return shared


if __name__ == "__main__":
    found = {lesson: examples_of(lesson, seed) for seed, lesson in enumerate(LESSONS)}
    _file(START).write_bytes(weights_bytes(learn_start(found)))
