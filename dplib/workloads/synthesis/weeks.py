"""Households as calendar weeks, Monday to Sunday. A unit's weeks follow from its readings alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.data.series.panel import Integers, Panel
from dplib.data.splits import unit_id
from dplib.privacy.stream import UnitIds
from dplib.workloads.common.series.simulated import MONDAY

DAYS = 7
MOST_BINS = 24  # of a day, wherever its shape is summarised
LEAST_OBSERVED = 0.75  # of a week's readings, for it to count

_READINGS_AT_ONCE = 2**21


class AnyWeeks(ABC):
    """Each unit's weeks in the order of time, one unit after another. Every unit has some."""

    counts: Tensor  # (units,)
    unit_ids: UnitIds

    @property
    @abstractmethod
    def period(self) -> int:
        """The steps of a day."""

    @abstractmethod
    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The `loads` and `observed` of the weeks at these positions."""

    @abstractmethod
    def pieces(self) -> Iterator["Weeks"]:
        """All the units in turn, as many at a time as are easily held."""

    @abstractmethod
    def capped(self, cap: float) -> Self:
        """With every reading from 0 to `cap`."""

    def gather(self, by_unit: Callable[["Weeks"], Tensor]) -> Tensor:
        """A row for each unit, from a function that reads no unit's weeks for another's row."""
        return torch.cat([*map(by_unit, self.pieces())])

    def has(self, names: Iterable[str]) -> list[bool]:
        """Whether each of these units has a week here."""
        return np.isin([unit_id(name) for name in names], self.unit_ids).tolist()

    def first(self, units: int, weeks: int) -> "Weeks":
        """At most so many units, with at most so many weeks of each, from the middle of its own."""
        counts = self.counts.clamp(max=weeks)
        starts = self.counts.cumsum(0) - self.counts + (self.counts - counts) // 2
        places = torch.arange(weeks)
        rows = (starts[:units, None] + places)[places < counts[:units, None]]
        return Weeks(*self.take(rows), counts[:units], self.unit_ids[:units])


@dataclass(frozen=True)
class Weeks(AnyWeeks):
    """Weeks that are held in memory."""

    loads: Tensor  # (weeks, DAYS, steps of a day), with gaps filled
    observed: Tensor  # of the same shape; False where a gap was filled
    counts: Tensor
    unit_ids: UnitIds

    @classmethod
    def made(cls, homes: Tensor) -> Self:
        """From (homes, weeks, DAYS, steps) readings that were made up, and have no gaps."""
        loads, counts = homes.flatten(0, 1), torch.full((len(homes),), homes.shape[1])
        return cls(loads, loads.isfinite(), counts, np.arange(len(homes)))

    @property
    def period(self) -> int:
        return self.loads.shape[2]

    @property
    def owners(self) -> Tensor:
        """Each week's unit, as a position."""
        return torch.arange(len(self.counts)).repeat_interleave(self.counts)

    @property
    def levels(self) -> Tensor:
        """Each week's mean reading."""
        return self.loads.mean((1, 2))

    @property
    def followed(self) -> Tensor:
        """The weeks that have a later one of the same unit next to them."""
        return (self.owners.diff() == 0).nonzero()[:, 0]

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.loads[rows], self.observed[rows]

    def pieces(self) -> Iterator["Weeks"]:
        yield self

    def capped(self, cap: float) -> Self:
        return replace(self, loads=self.loads.clamp(0, cap))

    def by_unit(self, rows: Tensor, weeks: Tensor | None = None) -> Tensor:
        """Each unit's mean of a row for each week, or for each of `weeks`; without any, zeros."""
        owners = self.owners if weeks is None else self.owners[weeks]
        sums = rows.new_zeros(len(self.counts), rows.shape[1]).index_add(0, owners, rows)
        return sums / owners.bincount(minlength=len(self.counts)).clamp(min=1)[:, None]


@dataclass(frozen=True)
class PanelWeeks(AnyWeeks):
    """Weeks that are cut from a panel as they are needed."""

    panel: Panel
    length: int  # of a week, in steps
    series: Integers  # (weeks,) the series of the panel in which each lies
    starts: Integers  # (weeks,)
    counts: Tensor
    unit_ids: UnitIds
    cap: float | None = None

    @classmethod
    def of(cls, panel: Panel, period: int) -> Self:
        """The weeks that lie whole within a unit's span, and have most of their readings."""
        length = DAYS * period
        first = panel.first_steps + (MONDAY * period - panel.first_steps) % length
        counts = np.maximum((panel.first_steps + panel.lengths - first) // length, 0)
        series = np.arange(len(counts)).repeat(counts)
        within = np.arange(len(series)) - (counts.cumsum() - counts)[series]
        starts, kept = first[series] + within * length, np.empty(len(series), bool)
        for row in range(0, len(series), size := max(_READINGS_AT_ONCE // length, 1)):
            some = slice(row, row + size)
            loads = panel.windows(series[some], starts[some], length).numpy()
            kept[some] = np.isfinite(loads).mean((1, 2)) >= LEAST_OBSERVED
        units, counts = np.unique(series[kept], return_counts=True)
        ids = np.array([unit_id(panel.names[unit]) for unit in units], dtype=np.int64)
        return cls(panel, length, series[kept], starts[kept], torch.from_numpy(counts), ids)

    @property
    def period(self) -> int:
        return self.length // DAYS

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        flat = rows.flatten().numpy()
        loads = self.panel.windows(self.series[flat], self.starts[flat], self.length)
        loads = loads.view(len(flat), DAYS, self.period)
        observed = np.isfinite(loads.numpy())
        gappy = torch.from_numpy(~observed.all((1, 2)))
        loads[gappy] = _filled(loads[gappy])
        if self.cap is not None:
            loads.clamp_(0, self.cap)
        shape = (*rows.shape, DAYS, self.period)
        return loads.view(shape), torch.from_numpy(observed).view(shape)

    def pieces(self) -> Iterator[Weeks]:
        firsts = self.counts.cumsum(0) - self.counts
        sizes = (firsts * self.length // _READINGS_AT_ONCE).unique(return_counts=True)[1]
        for units in torch.arange(len(firsts)).split(sizes.tolist()):
            counts = self.counts[units]
            rows = firsts[units[0]] + torch.arange(int(counts.sum()))
            yield Weeks(*self.take(rows), counts, self.unit_ids[units.numpy()])

    def capped(self, cap: float) -> Self:
        return replace(self, cap=cap if self.cap is None else min(cap, self.cap))


def binned(days: Tensor) -> Tensor:
    """The last dimension, which is a day, as the means of at most MOST_BINS parts."""
    bins = min(days.shape[-1], MOST_BINS)
    means = F.adaptive_avg_pool1d(days.reshape(-1, days.shape[-1]), bins)
    return means.view(*days.shape[:-1], bins)


def unbinned(day: Tensor, period: int) -> Tensor:
    """A day's (bins,) values at each of its steps, interpolated round the clock."""
    place = (torch.arange(period, device=day.device) + 0.5) * len(day) / period - 0.5
    below = place.floor().long()
    return day[below].lerp(day[(below + 1) % len(day)], (place - below).to(day))


def _filled(loads: Tensor) -> Tensor:
    """A gap gets its own week's mean at that time of day or, failing that, at any time."""
    loads = loads.where(loads.isfinite(), torch.nan).double()
    usual = loads.nanmean(1, keepdim=True)
    usual = usual.where(usual.isfinite(), loads.nanmean((1, 2), keepdim=True))
    return loads.where(loads.isfinite(), usual).float()
