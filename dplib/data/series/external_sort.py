"""Sort any number of readings by unit, in bounded memory: a merge sort through a scratch file."""

from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

import numpy as np
import polars as pl

BATCH_CELLS = 1_000_000
_CELL_BYTES = 8  # of a time, and of a value


@dataclass(frozen=True)
class _Run:
    """A stretch of the file that holds each column in turn, in the order of the units' ids."""

    offset: int
    units: pl.Series  # Categorical
    bounds: np.ndarray  # the row at which each unit begins, and then the end


class ExternalSorter:
    """Takes frames of `unit` (Categorical), `time` and values, and gives each unit's rows back."""

    def __init__(self, scratch: SpooledTemporaryFile[bytes], channels: int) -> None:
        self._scratch = scratch
        self._columns = 1 + channels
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

    def rows_by_unit(self, units: pl.Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of `units` in turn: its sorted times, and its values as (channels, times)."""
        rank = _ranks(units)
        ranks = [rank[run.units.to_physical().to_numpy()] for run in self._runs]
        sizes = np.zeros(len(units), dtype=np.int64)
        for run, own in zip(self._runs, ranks, strict=True):
            sizes[own] += np.diff(run.bounds)
        batch = (np.cumsum(sizes) - sizes) // self._batch_rows
        firsts = np.flatnonzero(np.diff(batch, prepend=-1))
        for first, end in zip(firsts, [*firsts[1:], len(units)], strict=True):
            cells = np.empty((self._columns, sizes[first:end].sum()), np.int64)
            owners, filled = [], 0
            for run, own in zip(self._runs, ranks, strict=True):
                low, high = np.searchsorted(own, np.array([first, end]))
                if low < high:
                    bounds = run.bounds[low : high + 1]
                    owners.append(np.repeat(own[low:high], np.diff(bounds)))
                    self._read(run, bounds[0], cells[:, filled : filled + len(owners[-1])])
                    filled += len(owners[-1])
            cells = _sorted_by(np.concatenate(owners), cells)
            for unit in np.split(cells, np.cumsum(sizes[first : end - 1]), axis=1):
                in_order = _sorted_by(unit[0], unit)
                yield in_order[0], in_order[1:].view(np.float64)

    def _read(self, run: _Run, start: int, cells: np.ndarray) -> None:
        for number, column in enumerate(cells):
            self._scratch.seek(run.offset + (number * run.bounds[-1] + start) * _CELL_BYTES)
            self._scratch.readinto(column.data)

    def _write_run(self) -> None:
        if not self._waiting_rows:
            return
        units, *columns = pl.concat(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        codes = units.to_physical().to_numpy()
        sizes = np.bincount(codes)
        present = pl.Series("unit", np.flatnonzero(sizes), pl.UInt32).cat.to(units.dtype).sort()
        bounds = np.append(0, np.cumsum(sizes[present.to_physical().to_numpy()]))
        self._runs.append(_Run(self._scratch.tell(), present, bounds))
        order = _order(_ranks(present).take(codes))
        for column in columns:
            cells = column.to_physical().to_numpy()
            self._scratch.write((cells if order is None else cells.take(order)).data)


def _ranks(units: pl.Series) -> np.ndarray:
    """Each category's place among `units`, in the smallest type, which NumPy sorts by radix."""
    codes = units.to_physical().to_numpy()
    ranks = np.zeros(codes.max(initial=0) + 1, np.min_scalar_type(len(units)))
    ranks[codes] = np.arange(len(units))
    return ranks


def _order(keys: np.ndarray) -> np.ndarray | None:
    """None if they are in order already, as in most files."""
    return None if (keys[1:] >= keys[:-1]).all() else np.argsort(keys, kind="stable")


def _sorted_by(keys: np.ndarray, cells: np.ndarray) -> np.ndarray:
    order = _order(keys)
    return cells if order is None else cells.take(order, axis=1)
