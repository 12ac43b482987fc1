"""Marks by which the ledger knows a data set again, after it is renamed, moved or added to."""

import os
from hashlib import file_digest, sha256
from pathlib import Path

import polars as pl

from dplib.data.files import find_files

_MARKED_UNITS = 64
_WEEK, _READINGS_PER_MARK = 7 * 86400, 24


def file_marks(path: str) -> list[str]:
    """The path and the hash of each file."""
    marks = []
    for file in find_files(path):
        marks.append(f"file:{Path(os.path.relpath(file.resolve())).as_posix()}")
        with file.open("rb") as content:
            marks.append(f"content:{file_digest(content, 'sha256').hexdigest()}")
    return marks


def series_marks(path: str, table: pl.DataFrame) -> list[str]:
    """Each file's path and hash and, for some units, a hash of how each of their weeks begins.

    Two exports that overlap by a week share such marks, whatever their files are called. An id
    alone would not do: unrelated data sets both have a unit called 1.
    """
    marks = file_marks(path)
    # Picked by hash, so that two data sets that share many units pick some of the same.
    units = sorted(table["unit"].unique(), key=_hash)[:_MARKED_UNITS]
    read = table.filter(pl.col("unit").is_in(units)).drop_nulls("value_0")
    weeks = read.group_by("unit", week=pl.col("time").dt.epoch("s") // _WEEK)
    for unit, week, values in weeks.agg(pl.col("value_0").head(_READINGS_PER_MARK)).iter_rows():
        if len(set(values)) > 4:  # flat stretches are alike everywhere
            rounded = ",".join(f"{value:.6g}" for value in values)
            marks.append(f"week:{_hash(f'{unit}|{week}|{rounded}')}")
    return sorted(set(marks))


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()
