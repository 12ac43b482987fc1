"""Many units' series in one array, mapped from a file on disk, from which windows are cut."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from hashlib import file_digest
from io import BytesIO
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import torch
from filelock import FileLock
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from dplib.data.io.parts import in_parts
from dplib.data.series.covariates import COVARIATE_COLUMNS, Covariates, Timeline, own_columns
from dplib.data.splits import unit_id
from dplib.files import write_file

Integers = NDArray[np.int64]

VALUE_COLUMNS = r"^value_\d+$"
_MEASURED = (VALUE_COLUMNS, COVARIATE_COLUMNS)
_FORMAT_VERSION = 1
_KEPT_UNUSED = 7 * 24 * 3600  # seconds; each change of the data leaves a store behind


@dataclass(frozen=True)
class SeriesSplit:
    """The series of one split. The readings may be mapped from disk, and are never copied."""

    # A row for each unit: `unit`, its first `time`, any groups, and `offset` and `length`.
    units: pl.DataFrame
    readings: NDArray[np.float32]  # (all steps, channels); NaN is a missing reading
    covariates: Covariates = field(default_factory=Covariates)

    @classmethod
    def from_table(cls, table: pl.DataFrame, shared: Timeline | None = None) -> Self:
        """From an ingested table: sorted by unit and time, with a row for every step."""
        length = pl.col("length")
        units = table.group_by("unit", maintain_order=True).agg(
            pl.exclude(_MEASURED).first(), length=pl.len().cast(pl.Int64)
        )
        units = _without_future(units.with_columns(offset=length.cum_sum() - length), table.lazy())
        return cls.of_rows(units, _readings_of(table), own_columns(table.columns), shared)

    @classmethod
    def of_rows(
        cls, units: pl.DataFrame, rows: NDArray[np.float32], own: list[int], shared: Timeline | None
    ) -> Self:
        """From rows whose last columns are the covariates with the numbers in `own`."""
        channels = rows.shape[1] - len(own)
        covariates = Covariates(shared, rows[:, channels:], own, units["offset"].to_numpy())
        return cls(units, rows[:, :channels], covariates)

    def filter(self, predicate: pl.Expr) -> Self:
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
    covariates: Covariates = field(default_factory=Covariates)

    @classmethod
    def from_table(cls, table: pl.DataFrame, frequency: timedelta) -> Self:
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
            covariates=split.covariates,
        )

    def with_covariates(self, rows: NDArray[np.float32]) -> Self:
        """With covariates of each unit's own, as (all steps, covariates) beside `values`."""
        own = [*range(rows.shape[1])]
        return replace(self, covariates=Covariates(None, rows, own, np.sort(self.offsets)))

    def during(self, steps: range, most: int, before: int = 0) -> Self:
        """The series that reach into `steps`, cut to those steps and so many `before` them.

        At `most` so many are kept, by a hash, so that they are much the same for other steps.
        """
        ends = np.minimum(self.first_steps + self.lengths, steps.stop)
        reaching = np.flatnonzero(ends > np.maximum(self.first_steps, steps.start))
        kept = np.sort(sorted(reaching, key=lambda n: unit_id(self.names[n]))[:most]).astype(int)
        firsts = np.maximum(self.first_steps[kept], steps.start - before)
        return replace(
            self,
            names=[self.names[n] for n in kept],
            lengths=ends[kept] - firsts,
            first_steps=firsts,
            offsets=self.offsets[kept] + firsts - self.first_steps[kept],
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

    def covariate_windows(self, units: Integers, starts: Integers, length: int) -> Tensor:
        """(rows, covariates, length) known inputs, with NaN where there are none.

        They reach before a unit's first reading and past its last, as far as they are known.
        """
        offsets = self.offsets[units]
        rows = offsets + starts - self.first_steps[units]
        return torch.from_numpy(self.covariates.windows(starts, offsets, rows, length))


def steps_of_week(monday: date, frequency: timedelta) -> range:
    """The steps of a calendar week, as a panel counts them."""
    first = (monday - date(1970, 1, 1)) // frequency
    return range(first, first + timedelta(weeks=1) // frequency)


def _readings_of(table: pl.DataFrame) -> NDArray[np.float32]:
    """(rows, channels and then covariates), as training sees them."""
    return table.select(pl.col(each).cast(pl.Float32) for each in _MEASURED).to_numpy(order="c")


def _without_future(units: pl.DataFrame, table: pl.LazyFrame) -> pl.DataFrame:
    """Let each series end at its last reading, since the rows after that only hold covariates."""
    if not own_columns(table.collect_schema().names()):
        return units
    is_read = pl.any_horizontal(pl.col(VALUE_COLUMNS).is_not_null())
    is_known = pl.any_horizontal(pl.col(COVARIATE_COLUMNS).is_not_null())
    rows = table.with_row_index("row").select(
        "unit", read=pl.when(is_read).then("row"), known=pl.when(is_known).then("row")
    )
    lasts = rows.group_by("unit").max().collect(engine="streaming")
    length = pl.when(pl.col("known") > pl.col("read")).then(pl.col("read") + 1 - pl.col("offset"))
    joined = units.join(lasts, on="unit", how="left", maintain_order="left")
    return joined.with_columns(length=length.otherwise("length")).drop("read", "known")


def open_series(table: Path, cache: Path) -> SeriesSplit:
    """Open a validated Parquet file through its store, a flat file of readings in `cache`."""
    with table.open("rb") as file:  # of the file itself, so that no store can stand for another
        digest = file_digest(file, "sha256").hexdigest()
    folder = cache.absolute() / "series"
    folder.mkdir(parents=True, exist_ok=True)
    stem = folder / f"v{_FORMAT_VERSION}-{digest}"
    readings, listing = stem.with_suffix(".float32"), stem.with_suffix(".parquet")
    with FileLock(stem.with_suffix(".lock")):
        units = _if_whole(readings, listing)
        if units is None:
            units, content = _write(table, readings), BytesIO()
            units.write_parquet(content)
            write_file(listing, content.getvalue())
        os.utime(listing)
        os.utime(readings)
        # The mapping outlasts the deletion of its file.
        mapped = np.asarray(np.memmap(readings, "<f4", mode="r"))
    _remove_unused(folder)
    own, shared = (
        own_columns(pl.scan_parquet(table, glob=False).collect_schema()),
        Timeline.stored_in(table),
    )
    rows = mapped.reshape(-1, units["channels"][0])
    units = _without_future(units.drop("channels"), pl.scan_parquet(table, glob=False))
    return SeriesSplit.of_rows(units, rows, own, shared)


def _if_whole(readings: Path, listing: Path) -> pl.DataFrame | None:
    with suppress(OSError, pl.exceptions.PolarsError):
        units = pl.read_parquet(listing.read_bytes())
        if readings.stat().st_size == 4 * units["length"].sum() * units["channels"][0]:
            return units
    return None


def _write(table: Path, readings: Path) -> pl.DataFrame:
    partial, firsts, rows, channels = readings.with_suffix(".partial"), [], 0, 0
    try:
        with partial.open("wb") as file:
            for piece in in_parts(pl.scan_parquet(table, glob=False)):
                values = _readings_of(piece)
                file.write(values.astype("<f4", copy=False).data)
                heads = piece.with_columns(offset=rows + pl.int_range(pl.len()))
                is_first = pl.col("unit").ne_missing(pl.col("unit").shift())
                firsts.append(heads.filter(is_first).select(pl.exclude(_MEASURED)))
                rows, channels = rows + len(values), values.shape[1]
            file.flush()
            os.fsync(file.fileno())
        partial.replace(readings)
    finally:
        partial.unlink(missing_ok=True)
    # A unit that spans two pieces begins both.
    units = pl.concat(firsts).unique("unit", keep="first", maintain_order=True)
    ends = pl.col("offset").shift(-1, fill_value=rows)
    return units.with_columns(length=ends - pl.col("offset"), channels=channels)


def _remove_unused(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(OSError):  # another process was quicker
            if file.suffix != ".lock" and time.time() - file.stat().st_mtime > _KEPT_UNUSED:
                file.unlink()
