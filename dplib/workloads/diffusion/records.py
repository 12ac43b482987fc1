"""Training rows for the private loop: a unit's windows, or the spaced tiles of one series."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NaiveDatetime
from torch import Tensor

from dplib.data.series.config import SeriesDataset, SeriesFormat
from dplib.data.series.panel import Integers, Panel
from dplib.data.splits import unit_id
from dplib.params.fields import Count, Settings
from dplib.privacy.clipping import Batch
from dplib.privacy.mechanism import Spacing
from dplib.privacy.stream import SecretStream, UnitDraws, UnitIds
from dplib.workloads.diffusion.windows import (
    PAPER_MASKS,
    TASK_SHARES,
    WindowShape,
    covariate_inputs,
    hidden_positions,
    hide_masked,
    hide_steps,
    paper_mask,
)


@dataclass(frozen=True)
class WindowRecords:
    """Units that each own some windows of a panel, and give `per_unit` of them when sampled."""

    panel: Panel
    shape: WindowShape
    per_unit: int
    unit_ids: UnitIds
    series: Integers  # (units,) the series of the panel in which each unit's windows lie
    first: Integers  # (units,) the start of each unit's first window
    counts: Integers  # (units,) how many windows it has, a stride apart

    @classmethod
    def by_series(cls, panel: Panel, shape: WindowShape, per_unit: int) -> Self:
        """Each series, such as a household's, is a unit with all its windows."""
        ids = np.array([unit_id(name) for name in panel.names], dtype=np.int64)
        first, counts = shape.window_starts(panel, shape.stride)
        # A unit shorter than a window gives its whole series, masked where it has not begun.
        first = np.where(counts > 0, first, panel.first_steps + panel.lengths - shape.length)
        return cls(panel, shape, per_unit, ids, np.arange(len(ids)), first, counts)

    @classmethod
    def by_window(cls, panel: Panel, shape: WindowShape) -> Self:
        """A single series has nobody to sample, so each window is a unit, known by its start."""
        [first], [count] = shape.window_starts(panel, shape.stride)
        return cls.at(panel, shape, range(first, first + count * shape.stride, shape.stride), 1)

    @classmethod
    def at(cls, panel: Panel, shape: WindowShape, starts: range, tasks: int) -> Self:
        """These windows of a single series, whether or not it has readings there."""
        ids = np.arange(starts.start, starts.stop, starts.step, dtype=np.int64)
        return cls(panel, shape, tasks, ids, np.zeros_like(ids), ids, np.ones_like(ids))

    def windows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Tensor, Tensor]:
        """`per_unit` random windows of each chosen unit in turn, and their starts."""
        units = chosen.repeat(self.per_unit)
        picks = draws.uniform("window", self.per_unit).flatten().numpy() * self.counts[units]
        starts = self.first[units] + picks.astype(np.int64) * self.shape.stride
        windows = self.panel.windows(self.series[units], starts, self.shape.length)
        return windows, torch.from_numpy(starts)

    def covariates(self, chosen: NDArray[np.intp], starts: Tensor) -> Batch:
        """Those of the `windows` of the chosen units."""
        series = self.series[chosen.repeat(self.per_unit)]
        found = covariate_inputs(self.panel, series, starts.numpy(), self.shape.length)
        if found or not self.shape.covariates:
            return found
        unknown = torch.zeros(len(series), self.shape.covariates, self.shape.length)
        return {"covariates": unknown, "known": unknown.bool()}  # as for simulated homes

    def each_units_readings(self) -> Iterator[Tensor]:
        """(channels, steps): all that lies in each unit's windows."""
        spans = np.maximum(self.counts - 1, 0) * self.shape.stride + self.shape.length
        for unit, span in enumerate(spans):
            yield self.panel.windows(self.series[[unit]], self.first[[unit]], span)[0]

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        batch = training_rows(*self.windows(chosen, draws), self.shape, draws, self.per_unit)
        batch |= self.covariates(chosen, batch["start"])
        return batch, torch.from_numpy(chosen.repeat(self.per_unit))

    def some_rows(self, units: int = 256) -> Batch:
        """The rows of units that are spread evenly, with the same draws every time."""
        chosen = np.unique(np.linspace(0, len(self.unit_ids) - 1, units).astype(np.intp))
        return self.rows(chosen, UnitDraws(SecretStream(b"some rows"), self.unit_ids[chosen]))[0]

    def example_batch(self) -> Batch:
        draws = UnitDraws(SecretStream(b"stand-in"), np.arange(6))
        windows = draws.uniform("values", self.shape.channels, self.shape.length).float()
        batch = training_rows(windows, torch.arange(len(windows)), self.shape, draws, per_unit=1)
        if self.shape.covariates:
            known = draws.uniform("covariates", self.shape.covariates, self.shape.length).float()
            batch |= {"covariates": known, "known": known.isfinite()}
        return batch


def training_rows(
    windows: Tensor, starts: Tensor, shape: WindowShape, draws: UnitDraws, per_unit: int
) -> Batch:
    """Hide the steps of a random task in each window, and draw its diffusion time and noise."""
    task = draws.uniform("task", per_unit).flatten()
    if shape.masks == "paper":
        uniforms = draws.uniform("mask", per_unit, shape.length + 2).flatten(0, 1)
        masks = torch.stack([paper_mask(name, shape, uniforms) for name in PAPER_MASKS], 1)
        batch = hide_masked(windows, starts, masks[torch.arange(len(task)), (3 * task).long()])
    else:
        thresholds = torch.tensor([*TASK_SHARES.values()][:-1], dtype=torch.float64).cumsum(0)
        task = torch.bucketize(task, thresholds)
        uniforms = draws.uniform("mask", per_unit, shape.length).flatten(0, 1)
        positions = torch.empty(len(windows), shape.horizon, dtype=torch.long)
        for number, name in enumerate(TASK_SHARES):
            positions[task == number] = hidden_positions(name, shape, uniforms[task == number])
        batch = hide_steps(windows, starts, positions)
    noise = draws.normal("noise", per_unit, *batch["target"].shape[1:])
    return batch | {
        "time": draws.uniform("time", per_unit).flatten().float(),
        "noise": noise.flatten(0, 1).float(),
    }


_EPOCH = datetime(1970, 1, 1)
# The readings of a time that the clock repeats are shared between both instants. No zone repeats
# more than this, and a long span may have such a time at each end.
_CLOCK_CHANGE = timedelta(hours=2)


class Tiles(Settings):
    """What is protected, and the period that is trained on. All of it is declared."""

    span_hours: Count
    reach: Count  # the consecutive steps of the grid that one span's readings can change
    start: NaiveDatetime
    end: NaiveDatetime

    @classmethod
    def of(cls, dataset: SeriesDataset) -> Self | None:
        """Those of a data set that protects a span of time."""
        if not (hours := dataset.span_hours):
            return None
        return cls(
            span_hours=hours,
            reach=reach(dataset.span, dataset),
            start=dataset.split.train_start,
            end=dataset.split.train_end,
        )

    def spacing(self, length: int, frequency: timedelta) -> Spacing:
        """Of the windows of `length` steps that lie within the period, with or without readings."""
        first, end = -((_EPOCH - self.start) // frequency), (self.end - _EPOCH) // frequency
        return Spacing(range(first, end - length + 1), apart=length + self.reach - 1)


def reach(span: timedelta, format: SeriesFormat) -> int:
    """The most steps that change when the readings of one span are replaced."""
    if format.timezone:
        span += 2 * _CLOCK_CHANGE
    if format.interpolate:  # a reading sets the register's level as far as its neighbours
        span += 2 * format.interpolate
    # A span need not begin with a step, and a register's reading also ends the step before its own.
    return math.ceil(span / format.frequency) + 1 + format.cumulative
