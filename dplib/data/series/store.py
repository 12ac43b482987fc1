"""Validated series as one flat file of readings, which is memory-mapped and never read whole."""

import os
import time
from contextlib import suppress
from hashlib import file_digest
from io import BytesIO
from pathlib import Path

import numpy as np
import polars as pl
from filelock import FileLock

from dplib.data.io.parts import in_parts
from dplib.data.series.panel import VALUE_COLUMNS, SeriesSplit, readings_of
from dplib.files import write_file

_FORMAT_VERSION = 1
_KEPT_UNUSED = 7 * 24 * 3600  # seconds; each change of the data leaves a store behind


def open_series(table: Path, cache: Path) -> SeriesSplit:
    """Open a validated Parquet file through its store, which is made in `cache` if need be."""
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
    return SeriesSplit(units.drop("channels"), mapped.reshape(-1, units["channels"][0]))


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
                values = readings_of(piece)
                file.write(values.astype("<f4", copy=False).data)
                heads = piece.with_columns(offset=rows + pl.int_range(pl.len()))
                is_first = pl.col("unit").ne_missing(pl.col("unit").shift())
                firsts.append(heads.filter(is_first).select(pl.exclude(VALUE_COLUMNS)))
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
