"""The later time that training leaves out, so that forecasts are scored on dates it never saw.

Held-out homes on the training dates share the training homes' weather, which flatters a model.
Each unit is cut by its own length or at declared dates, so no unit moves the cut of another.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from dplib.data.series.config import Split
from dplib.data.series.panel import Integers, Panel, SeriesSplit
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.results import ScoredTime
from dplib.workloads.diffusion.windows import WindowShape

_EPOCH = datetime(1970, 1, 1)
_MOST_OF_A_SERIES = 0.25
_OF_EACH_UNIT = ("unit_ids", "series", "first", "counts")
_ENDED = 0.9  # the share of the training units whose training ends before the scored time begins


@dataclass(frozen=True)
class Holdout:
    """The last `steps` of each unit's series, or else the time after the declared `dates`."""

    shape: WindowShape
    frequency: timedelta
    steps: int = 0
    dates: Split | None = None

    def trained_part(self, split: SeriesSplit) -> SeriesSplit:
        """What training reads of each series, or would read if its unit were not held out."""
        if not (self.steps or self.dates):
            return split
        panel = Panel.of(split, self.frequency)
        firsts = panel.first_steps
        if self.dates and self.dates.train_start:
            firsts = np.maximum(firsts, self._step(self.dates.train_start))
        skipped = pl.Series(firsts - panel.first_steps)
        units = split.units.with_columns(
            time=pl.col("time") + skipped * pl.lit(self.frequency),
            offset=pl.col("offset") + skipped,
            length=pl.Series(self.training_ends(panel) - firsts),
        )
        return replace(split, units=units.filter(pl.col("length") > 0))

    def training_ends(self, panel: Panel) -> Integers:
        """For each unit, the step after the last that training reads."""
        ends = panel.first_steps + panel.lengths
        if self.dates and self.dates.train_end:
            return np.minimum(ends, self._step(self.dates.train_end))
        # A short series keeps at least half of its windows for training.
        spare = self.shape.window_starts(panel)[1] - self.shape.stride
        most = np.minimum((_MOST_OF_A_SERIES * panel.lengths).astype(np.int64), spare // 2)
        cuts = np.minimum(most, self.steps)
        # Less would leave no room for an origin at every time of day.
        least = min(self.shape.horizon + self.shape.period, self.steps)
        return ends - np.where(cuts >= least, cuts, 0)

    def later_windows(self, records: WindowRecords) -> WindowRecords:
        """Each held-out unit's windows in its own held-out time, which no other unit moves.

        A unit that is too short to be cut keeps all its windows.
        """
        if not (self.steps or self.dates):
            return records
        panel, since = records.panel, self._declared_origin
        ends = self.training_ends(panel) if since is None else since
        first, counts = self.shape.window_starts(panel, self.shape.stride, ends)
        later = replace(records, first=first, counts=counts)
        if since is None:
            first = np.where(counts > 0, first, records.first)
            return replace(later, first=first, counts=np.where(counts > 0, counts, records.counts))
        kept = {key: getattr(later, key)[counts > 0] for key in _OF_EACH_UNIT}
        return replace(later, **kept)

    def first_origin(self, train: Panel, test: Panel) -> int | None:
        """The first step that is scored in all held-out units, or None if all their time is.

        Without declared dates it depends on every unit, so it serves the exact figures alone.
        """
        if not self.steps:
            return self._declared_origin
        first = int(np.quantile(self.training_ends(train), _ENDED, method="higher"))
        return first if self.shape.window_starts(test, since=first)[1].any() else None

    def describe(self, origins: Integers, train: Panel, is_later: bool) -> ScoredTime:
        """When forecasts from these origins lie, and how far training has seen their dates."""
        ends, firsts = np.sort(self.training_ends(train)), np.sort(train.first_steps)
        seen = np.searchsorted(firsts, origins, "right") - np.searchsorted(ends, origins, "right")
        return ScoredTime(
            start=_EPOCH + int(origins.min()) * self.frequency,
            end=_EPOCH + (int(origins.max()) + self.shape.horizon) * self.frequency,
            is_later=is_later,
            overlap=seen.mean() / len(ends),
        )

    @property
    def _declared_origin(self) -> int | None:
        start = self.dates and (self.dates.test_start or self.dates.train_end)
        return self._step(start) if start else None

    def _step(self, time: datetime) -> int:
        """The first step that begins at or after a time."""
        return -((_EPOCH - time) // self.frequency)
