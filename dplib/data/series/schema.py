"""The contract that a table of series must meet before anything is trained on it."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from dplib.data.schema import NO_ROWS, ColumnSchema, enforce
from dplib.data.series.config import SeriesFormat
from dplib.errors import InputError

_LARGEST = float(np.finfo(np.float32).max)


def validate_series(table: pl.DataFrame, format: SeriesFormat) -> None:
    """Refuse a table that the reader could not have made, or that has nothing to learn from."""
    deque(validated([table], format), maxlen=0)


def validated(parts: Iterable[pl.DataFrame], format: SeriesFormat) -> Iterator[pl.DataFrame]:
    """Pass on the parts of such a table, and refuse it as soon as that can be told."""
    last_row: list[pl.DataFrame] = []  # so that order is checked from one part to the next
    usable = np.zeros(len(format.values), dtype=np.int64)
    for part in parts:
        enforce(pl.concat([*last_row, part]), _schema(format), {})
        usable += [part[f"value_{channel}"].count() for channel in range(len(usable))]
        last_row = [part.tail(1)] if part.height else last_row
        yield part
    if not last_row:
        raise InputError(NO_ROWS)
    for name, readings in zip(format.values, usable, strict=True):
        if not readings:
            raise InputError(
                f"Column {name!r} has no usable reading: all are empty, negative, or too few to "
                "complete a step. Check `values`, `negative`, `interval` and `aggregate`."
            )


def _schema(format: SeriesFormat) -> dict[str, ColumnSchema]:
    unit, time = pl.col("unit"), pl.col("time")
    naming = {"named": unit != ""} if format.unit else {"single_series": unit == ""}
    timing = {
        "on_the_grid": time == time.dt.truncate(format.frequency),
        "one_row_per_step": (unit != unit.shift()) | (time.diff() == format.frequency),
    }
    columns = {
        "unit": ColumnSchema(pl.String, {"sorted": unit >= unit.shift(), **naming}),
        "time": ColumnSchema(pl.Datetime("us"), timing),
    }
    for name in (f"value_{channel}" for channel in range(len(format.values))):
        rules = {"finite": pl.col(name).is_between(-_LARGEST, _LARGEST)}
        if not format.keeps_negatives:
            rules["not_negative"] = pl.col(name) >= 0
        columns[name] = ColumnSchema(pl.Float64, rules, nullable=True)
    return columns
