"""Households as calendar weeks, Monday to Sunday. A unit's weeks follow from its readings alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.data.splits import unit_id
from dplib.privacy.stream import UnitIds
from dplib.series.panel import Panel
from dplib.series.simulated import MONDAY

DAYS = 7
MOST_BINS = 24  # of a day, wherever its shape is summarised
LEAST_OBSERVED = 0.75  # of a week's readings, for it to count


@dataclass(frozen=True)
class Weeks:
    """Each unit's weeks in the order of time, one unit after another. Every unit has some."""

    loads: Tensor  # (weeks, DAYS, steps of a day), with gaps filled
    observed: Tensor  # of the same shape; False where a gap was filled
    counts: Tensor  # (units,)
    unit_ids: UnitIds

    @classmethod
    def of(cls, panel: Panel, period: int) -> Self:
        """The weeks that lie whole within a unit's span, and have most of their readings."""
        length = DAYS * period
        first = panel.first_steps + (MONDAY * period - panel.first_steps) % length
        counts = np.maximum((panel.first_steps + panel.lengths - first) // length, 0)
        owners = np.arange(len(counts)).repeat(counts)
        within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        loads = panel.windows(owners, first[owners] + within * length, length)
        loads = loads.view(len(owners), DAYS, period)
        kept = loads.isfinite().float().mean((1, 2)) >= LEAST_OBSERVED
        units, counts = np.unique(owners[kept.numpy()], return_counts=True)
        ids = np.array([unit_id(panel.names[unit]) for unit in units], dtype=np.int64)
        return cls(_filled(loads[kept]), loads[kept].isfinite(), torch.from_numpy(counts), ids)

    @classmethod
    def made(cls, homes: Tensor) -> Self:
        """From (homes, weeks, DAYS, steps) readings that were made up, and have no gaps."""
        loads, counts = homes.flatten(0, 1), torch.full((len(homes),), homes.shape[1])
        return cls(loads, loads.isfinite(), counts, np.arange(len(homes)))

    @property
    def period(self) -> int:
        """The steps of a day."""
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

    def has(self, names: Iterable[str]) -> list[bool]:
        """Whether each of these units has a week here."""
        return np.isin([unit_id(name) for name in names], self.unit_ids).tolist()

    def capped(self, cap: float) -> Self:
        """With every reading from 0 to `cap`."""
        return type(self)(self.loads.clamp(0, cap), self.observed, self.counts, self.unit_ids)

    def first(self, units: int, weeks: int) -> Self:
        """At most so many units, with at most so many weeks of each, from the middle of its own."""
        counts = self.counts.clamp(max=weeks)
        starts = self.counts.cumsum(0) - self.counts + (self.counts - counts) // 2
        places = torch.arange(weeks)
        rows = (starts[:units, None] + places)[places < counts[:units, None]]
        return type(self)(
            self.loads[rows], self.observed[rows], counts[:units], self.unit_ids[:units]
        )

    def by_unit(self, rows: Tensor, weeks: Tensor | None = None) -> Tensor:
        """Each unit's mean of a row for each week, or for each of `weeks`; without any, zeros."""
        owners = self.owners if weeks is None else self.owners[weeks]
        sums = rows.new_zeros(len(self.counts), rows.shape[1]).index_add(0, owners, rows)
        return sums / owners.bincount(minlength=len(self.counts)).clamp(min=1)[:, None]


def binned(days: Tensor) -> Tensor:
    """The last dimension, which is a day, as the means of at most MOST_BINS parts."""
    bins = min(days.shape[-1], MOST_BINS)
    return F.adaptive_avg_pool1d(days.reshape(-1, days.shape[-1]), bins).view(
        *days.shape[:-1], bins
    )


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
