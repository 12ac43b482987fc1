"""Many units' series in one array, from which windows are cut as they are needed."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    import polars as pl

Integers = NDArray[np.int64]

VALUE_COLUMNS = r"^value_\d+$"


@dataclass(frozen=True)
class SeriesSplit:
    """The series of one split. The readings may be mapped from disk, and are never copied."""

    # A row for each unit: `unit`, its first `time`, any groups, and `offset` and `length`.
    units: "pl.DataFrame"
    readings: NDArray[np.float32]  # (all steps, channels); NaN is a missing reading

    @classmethod
    def from_table(cls, table: "pl.DataFrame") -> Self:
        """From an ingested table: sorted by unit and time, with a row for every step."""
        import polars as pl

        length = pl.col("length")
        units = table.group_by("unit", maintain_order=True).agg(
            pl.exclude(VALUE_COLUMNS).first(), length=pl.len().cast(pl.Int64)
        )
        return cls(units.with_columns(offset=length.cum_sum() - length), readings_of(table))

    def filter(self, predicate: "pl.Expr") -> Self:
        """The units whose row in `units` meets the predicate."""
        return replace(self, units=self.units.filter(predicate))


@dataclass(frozen=True)
class Panel:
    """Series laid end to end. Time is counted in steps since 1970-01-01."""

    names: list[str]
    values: NDArray[np.float32]  # (all steps, channels); NaN is a missing reading
    lengths: Integers  # (units,)
    first_steps: Integers  # (units,)
    offsets: Integers  # (units,) where each unit begins in `values`

    @classmethod
    def from_table(cls, table: "pl.DataFrame", frequency: timedelta) -> Self:
        """From an ingested table: sorted by unit and time, with a row for every step."""
        return cls.of(SeriesSplit.from_table(table), frequency)

    @classmethod
    def of(cls, split: SeriesSplit, frequency: timedelta) -> Self:
        """The series of a split, whose readings come at that frequency."""
        units = split.units
        return cls(
            names=units["unit"].to_list(),
            values=split.readings,
            lengths=units["length"].to_numpy(writable=True),
            first_steps=units["time"].dt.epoch("s").to_numpy() // int(frequency.total_seconds()),
            offsets=units["offset"].to_numpy(writable=True),
        )

    def window_starts(self, length: int, stride: int) -> tuple[Integers, Integers]:
        """For each unit, the first start of a whole window, and how many there are.

        Starts are multiples of `stride` on the calendar, so no unit's dates move another's.
        """
        first = -(-self.first_steps // stride) * stride
        last = self.first_steps + self.lengths - length
        return first, np.maximum((last - first) // stride + 1, 0)

    def windows(self, units: Integers, starts: Integers, length: int) -> Tensor:
        """(rows, channels, length) windows, with NaN outside each unit's own span."""
        within = starts - self.first_steps[units]
        if len(units) and ((within >= 0) & (within + length <= self.lengths[units])).all():
            every = sliding_window_view(self.values, length, axis=0)  # with no index for each step
            return torch.from_numpy(every[self.offsets[units] + within]).contiguous()
        steps = within[:, None] + np.arange(length)
        inside = (steps >= 0) & (steps < self.lengths[units, None])
        windows = self.values[self.offsets[units, None] + np.where(inside, steps, 0)]
        windows[~inside] = np.nan
        return torch.from_numpy(windows).transpose(1, 2).contiguous()


def readings_of(table: "pl.DataFrame") -> NDArray[np.float32]:
    """(rows, channels), as training sees them."""
    import polars as pl

    return table.select(pl.col(VALUE_COLUMNS).cast(pl.Float32)).to_numpy(order="c")
