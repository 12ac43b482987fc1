"""Take a polars or pandas frame in place of a file. Nothing of it is written to disk."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from dplib.data.io.files import POLARS_ERRORS, find_files
from dplib.data.io.table import float_text
from dplib.errors import InputError
from dplib.params.fields import fold

FRAME = "the frame"  # what an error calls it
Data: TypeAlias = str | Path | pl.DataFrame
Tables: TypeAlias = list[Path] | pl.DataFrame

_SINGLE_VALUES = (str, int, float, Decimal, date, time)


def find_tables(data: Data, key: str = "`path`") -> Tables:
    """The files behind a path. A frame is its own one table."""
    return data if isinstance(data, pl.DataFrame) else find_files(data, key)


def is_pandas(data: object) -> bool:
    # Whoever has such a frame has imported pandas, and nobody else should wait for that.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def from_pandas(
    frame: Any, time_columns: Sequence[str], only_times: bool, decimal: str | None
) -> pl.DataFrame:
    """A pandas frame's columns, after those levels of its index that have a name.

    Args:
        frame: Its cells may be of any types, also several in one column.
        time_columns: The names of the time. A nameless index of times stands for a single one.
        only_times: Whether other levels are left out, as where any column would be a unit's.
        decimal: The declared decimal mark, with which numbers among texts are written.
    """
    if frame.columns.nlevels > 1:
        raise InputError(f"{FRAME}: has several rows of column names. Give each column one name.")
    names = [*map(str, frame.columns)]
    if len({*names}) < len(names):  # by number, since a column's name may be an id
        twice = next(at for at, name in enumerate(names) if name in names[:at])
        raise InputError(f"{FRAME}: column {twice + 1} has the name of an earlier one. Rename it.")
    levels, times = {}, {*map(fold, time_columns)}
    for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
        name = None if level.name is None else str(level.name)
        if name is None and level.dtype.kind == "M" and len(time_columns) == 1:
            name = time_columns[0]
        if name and fold(name) not in map(fold, names) and (fold(name) in times or not only_times):
            levels[name] = level.to_series()
    columns = levels | {name: frame.iloc[:, at] for at, name in enumerate(names)}
    return pl.DataFrame({name: _column(cells, decimal) for name, cells in columns.items()})


def _column(cells: Any, decimal: str | None) -> pl.Series:
    if cells.dtype.kind in "biufM" or cells.dtype == "string" or cells.dtype == "str":
        # polars has no zone for an offset like +05:30, and no column for some of pandas' types.
        with suppress(TypeError, ValueError, *POLARS_ERRORS):
            return pl.Series(cells)
    values = [
        None if is_missing else cell.item() if isinstance(cell, np.number | np.bool_) else cell
        for cell, is_missing in zip(cells.astype(object), cells.isna(), strict=True)
    ]
    kinds = {type(cell) for cell in values if cell is not None}
    if not all(issubclass(kind, _SINGLE_VALUES) for kind in kinds):
        return pl.Series(values, dtype=pl.Object)
    if kinds == {float}:
        return pl.Series(values, dtype=pl.Float64)
    try:
        return pl.Series([_text(cell, decimal) for cell in values], dtype=pl.String)
    except UnicodeError:
        raise InputError(
            f"{FRAME}: has half of a \\u escape pair, as a cut emoji leaves. Remove that half."
        ) from None


def _text(cell: Any, decimal: str | None) -> str | None:
    if isinstance(cell, float | Decimal):
        return float_text(float(cell), decimal)
    return None if cell is None else str(cell)
