"""Sort any number of readings by unit, in bounded memory: a merge sort through a scratch file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import polars as pl

BATCH_CELLS = 2_000_000


@dataclass(frozen=True)
class _Run:
    """A stretch of the file whose rows are in the order of their units' ids."""

    offset: int
    units: pl.Series  # Categorical
    bounds: np.ndarray  # the row at which each unit begins, and then the end


class Pile:
    """Takes frames of `unit` (Categorical), `time` and values, and gives each unit's rows back."""

    def __init__(self, scratch: IO[bytes], channels: int) -> None:
        self._scratch = scratch
        self._row = np.dtype([("time", np.int64), ("values", np.float64, (channels,))])
        self._batch_rows = BATCH_CELLS // channels + 1
        self._waiting: list[pl.DataFrame] = []
        self._waiting_rows = 0
        self._runs: list[_Run] = []
        self.rows = 0

    def add(self, readings: pl.DataFrame) -> None:
        self._waiting.append(readings)
        self._waiting_rows += readings.height
        self.rows += readings.height
        if self._waiting_rows >= self._batch_rows:
            self._write_run()

    def units(self) -> pl.Series:
        """Every id, in order. Nothing may be added after this."""
        self._write_run()
        none = pl.Series("unit", dtype=pl.Categorical)
        return pl.concat([none, *(run.units for run in self._runs)]).unique().sort()

    def batches(self, units: pl.Series) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
        """For each of `units` in turn, a few at a time: its sorted times, and (channels, times)."""
        rank = _ranks(units)
        ranks = [rank[run.units.to_physical().to_numpy()] for run in self._runs]
        sizes = np.zeros(len(units), dtype=np.int64)
        for run, own in zip(self._runs, ranks, strict=True):
            sizes[own] += np.diff(run.bounds)
        batch = (np.cumsum(sizes) - sizes) // self._batch_rows
        firsts = np.flatnonzero(np.diff(batch, prepend=-1))
        for first, end in zip(firsts, [*firsts[1:], len(units)], strict=True):
            rows, owners = [], []
            for run, own in zip(self._runs, ranks, strict=True):
                low, high = np.searchsorted(own, [first, end])
                self._scratch.seek(run.offset + run.bounds[low] * self._row.itemsize)
                size = (run.bounds[high] - run.bounds[low]) * self._row.itemsize
                rows.append(np.frombuffer(self._scratch.read(size), self._row))
                owners.append(np.repeat(own[low:high], np.diff(run.bounds[low : high + 1])))
            merged = _sorted_by(np.concatenate(owners), np.concatenate(rows))
            by_unit = np.split(merged, np.cumsum(sizes[first : end - 1]))
            by_time = (_sorted_by(own["time"], own) for own in by_unit)
            yield [(own["time"].copy(), own["values"].T.copy()) for own in by_time]

    def _write_run(self) -> None:
        if not self._waiting_rows:
            return
        units, times, *channels = pl.concat(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        rows = np.empty(len(units), self._row)
        rows["time"] = times.to_physical().to_numpy()
        for channel, values in enumerate(channels):
            rows["values"][:, channel] = values.to_numpy()
        codes = units.to_physical().to_numpy()
        sizes = np.bincount(codes)
        present = pl.Series("unit", np.flatnonzero(sizes), pl.UInt32).cat.to(units.dtype).sort()
        bounds = np.append(0, np.cumsum(sizes[present.to_physical().to_numpy()]))
        self._runs.append(_Run(self._scratch.tell(), present, bounds))
        self._scratch.write(_sorted_by(_ranks(present)[codes], rows).view(np.uint8).data)


def _ranks(units: pl.Series) -> np.ndarray:
    """Each category's place among `units`, in the smallest type, which NumPy sorts by radix."""
    codes = units.to_physical().to_numpy()
    ranks = np.zeros(codes.max(initial=0) + 1, np.min_scalar_type(len(units)))
    ranks[codes] = np.arange(len(units))
    return ranks


def _sorted_by(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if (keys[1:] >= keys[:-1]).all():
        return rows
    return rows.take(np.argsort(keys, kind="stable"))
