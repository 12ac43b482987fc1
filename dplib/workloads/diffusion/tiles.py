"""How one long series is cut into spaced windows, so that a span of time meets at most one."""

import math
from datetime import datetime, timedelta
from typing import Self

from pydantic import NaiveDatetime

from dplib.data.series.config import SeriesDataset, SeriesFormat
from dplib.params.fields import Count, Settings
from dplib.privacy.mechanism import Spacing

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
    # A span need not begin with a step, and a register's reading also ends the step before its own.
    return math.ceil(span / format.frequency) + 1 + format.cumulative
