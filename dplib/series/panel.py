"""Many units' series in one array, from which windows are cut as they are needed."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    import polars as pl

Integers = NDArray[np.int64]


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
        import polars as pl

        units = table.group_by("unit", maintain_order=True).agg(
            pl.len(), pl.col("time").first().dt.epoch("s")
        )
        lengths = units["len"].to_numpy().astype(np.int64)
        return cls(
            names=units["unit"].to_list(),
            values=table.select(pl.col(r"^value_\d+$").cast(pl.Float32)).to_numpy(order="c"),
            lengths=lengths,
            first_steps=units["time"].to_numpy() // int(frequency.total_seconds()),
            offsets=lengths.cumsum() - lengths,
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
        steps = (starts - self.first_steps[units])[:, None] + np.arange(length)
        inside = (steps >= 0) & (steps < self.lengths[units, None])
        windows = self.values[self.offsets[units, None] + np.where(inside, steps, 0)]
        windows[~inside] = np.nan
        return torch.from_numpy(windows).transpose(1, 2).contiguous()
