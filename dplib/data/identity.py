"""Marks by which the ledger knows a data set again, after it is renamed, moved or added to."""

import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from hashlib import file_digest, sha256
from pathlib import Path

import polars as pl

from dplib.data.io.files import find_files
from dplib.data.series.grid import microseconds

# Starts a mark that strangers may have too, which the ledger therefore does without.
WEAK = "weak:"

_MARKED_UNITS = 64
_WEEK, _READINGS_PER_MARK = timedelta(weeks=1), 24


def true_path(path: str | Path) -> str:
    """One spelling of a path: from the workspace, and through any links."""
    return Path(os.path.relpath(os.path.realpath(Path(path).expanduser()))).as_posix()


def file_marks(path: str) -> list[str]:
    """The path and the hash of each file."""
    marks = []
    for file in find_files(path):
        marks.append(f"file:{true_path(file)}")
        with file.open("rb") as content:
            marks.append(f"content:{file_digest(content, 'sha256').hexdigest()}")
    return marks


def series_marks(path: str, table: pl.DataFrame) -> list[str]:
    """Each file's path and hash and, for some units, a hash of how each of their weeks begins.

    Two exports that overlap by a week share such marks, whatever their files are called. An id
    alone would not do: unrelated data sets both have a unit called 1.
    """
    rows = table.filter(pl.col("unit").is_in(marked_units(table["unit"].unique())))
    return sorted({*file_marks(path), *week_marks(rows)})


def marked_units(units: Iterable[str]) -> set[str]:
    """Picked by hash, so that two data sets that share many units pick some of the same."""
    return set(sorted(units, key=_hash)[:_MARKED_UNITS])


def week_marks(table: pl.DataFrame) -> Iterator[str]:
    """A hash of each unit's id with the first readings of each of its weeks."""
    for unit, week, values in _beginnings(table, _WEEK):
        yield f"week:{_hash(f'{unit}|{week}|{_rounded(values)}')}"


def stretch_marks(table: pl.DataFrame, frequency: timedelta) -> Iterator[str]:
    """A hash of each stretch of steps with no gap, which is the same under another id."""
    for _, stretch, values in _beginnings(table, _READINGS_PER_MARK * frequency):
        if len(values) == _READINGS_PER_MARK:
            yield f"stretch:{_hash(f'{stretch}|{_rounded(values)}')}"


def _beginnings(table: pl.DataFrame, period: timedelta) -> Iterator[tuple[str, int, list[float]]]:
    number = pl.col("time").dt.epoch("us") // microseconds(period)
    periods = table.drop_nulls("value_0").group_by("unit", number)
    rows = periods.agg(pl.col("value_0").head(_READINGS_PER_MARK)).iter_rows()
    return (row for row in rows if len(set(row[2])) > 4)  # flat stretches are alike everywhere


def _rounded(values: list[float]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()
