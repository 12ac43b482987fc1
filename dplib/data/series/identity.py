"""Hashes by which the ledger recognizes readings, whatever their files are called.

Two exports that overlap by a week share such hashes. An id alone would not do, since unrelated
data sets both have a unit called 1.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from hashlib import sha256

import polars as pl

from dplib.data.series.grid import microseconds

_SAMPLED_UNITS = 64
_WEEK, _READINGS_PER_HASH = timedelta(weeks=1), 24


def sampled_units(units: Iterable[str]) -> set[str]:
    """Pick units by hash, so that two data sets that share many units pick some of the same."""
    return set(sorted(units, key=_hash)[:_SAMPLED_UNITS])


def week_hashes(table: pl.DataFrame) -> Iterator[str]:
    """A hash of each unit's id with the first readings of each of its weeks."""
    for unit, week, values in _beginnings(table, _WEEK):
        yield f"week:{_hash(f'{unit}|{week}|{_rounded(values)}')}"


def stretch_hashes(table: pl.DataFrame, frequency: timedelta) -> Iterator[str]:
    """A hash of each stretch of steps with no gap, which is the same under another id."""
    for _, stretch, values in _beginnings(table, _READINGS_PER_HASH * frequency):
        if len(values) == _READINGS_PER_HASH:
            yield f"stretch:{_hash(f'{stretch}|{_rounded(values)}')}"


def _beginnings(table: pl.DataFrame, period: timedelta) -> Iterator[tuple[str, int, list[float]]]:
    number = pl.col("time").dt.epoch("us") // microseconds(period)
    periods = table.drop_nulls("value_0").group_by("unit", number)
    rows = periods.agg(pl.col("value_0").head(_READINGS_PER_HASH)).iter_rows()
    return (row for row in rows if len(set(row[2])) > 4)  # flat stretches are alike everywhere


def _rounded(values: list[float]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()
