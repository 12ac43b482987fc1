"""Marks by which the ledger knows a data set again, after it is renamed, moved or added to."""

import os
from hashlib import file_digest, sha256
from pathlib import Path

import polars as pl

from dplib.data.files import find_files

_MARKED_UNITS = 256
_OPENING_READINGS = 48


def series_marks(path: str, table: pl.DataFrame) -> list[str]:
    """Each file's path and hash, and a hash of how each of some units' series begins.

    A series begins the same way when later readings are added, in whatever file they arrive. An id
    alone would not do: unrelated data sets both have a unit called 1.
    """
    marks = []
    for file in find_files(path):
        marks.append(f"file:{Path(os.path.relpath(file.resolve())).as_posix()}")
        with file.open("rb") as content:
            marks.append(f"content:{file_digest(content, 'sha256').hexdigest()}")
    # Picked by hash, so that two data sets that share many units pick some of the same.
    units = sorted(table["unit"].unique(), key=_hash)[:_MARKED_UNITS]
    read = table.filter(pl.col("unit").is_in(units)).drop_nulls("value_0")
    openings = read.group_by("unit").agg(pl.col("time", "value_0").head(_OPENING_READINGS))
    for unit, times, values in openings.iter_rows():
        if len(set(values)) > 2:  # flat openings are alike everywhere
            rounded = ",".join(f"{value:.6g}" for value in values)
            marks.append(f"opening:{_hash(f'{unit}|{times[0].isoformat()}|{rounded}')}")
    return sorted(set(marks))


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()
