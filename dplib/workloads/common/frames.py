"""Make of a user's frame what the readers take for a file, and give the answers back in kind."""

from os import PathLike, fspath
from typing import Any

import polars as pl

from dplib.data.io.frames import FRAME, from_pandas, is_pandas
from dplib.data.io.table import headerless_columns
from dplib.data.series.config import SeriesFormat
from dplib.errors import InputError
from dplib.params.fields import fold


def as_table(data: Any, format: Any) -> tuple[pl.DataFrame, Any]:
    """A frame in polars, and the format in which to read it."""
    is_series = isinstance(format, SeriesFormat)
    if is_pandas(data):
        declared = _declared_names([*data.columns], [*range(data.shape[1])], format)
        data = data.set_axis(declared, axis=1)
        times = format.time_columns if is_series else ()
        decimal = getattr(format, "decimal", None)
        frame = from_pandas(data, times, is_series and format.is_wide, decimal)
    elif isinstance(data, pl.DataFrame | pl.LazyFrame):
        frame = data.collect() if isinstance(data, pl.LazyFrame) else data.clone()
        unnamed = [[f"column_{first + at}" for at in range(frame.width)] for first in (0, 1)]
        for names in unnamed:
            frame.columns = _declared_names(frame.columns, names, format)
    else:
        raise InputError(
            f"predict takes a polars or pandas DataFrame, or a file's path; this is of type "
            f"{type(data).__name__}"
        )
    if frame.is_empty():
        raise InputError(f"{FRAME}: has no rows. Give at least one.")
    if is_series and format.is_by_file:  # a frame has no name, so a column says whose a row is
        has_ids = fold(format.unit) in map(fold, frame.columns)
        format = format.model_copy(
            update={"layout": None, "unit": format.unit if has_ids else None}
        )
    return frame, format


def as_covariates(given: Any) -> tuple[Any, ...]:
    """One file of covariates or several, with each frame in polars and each path as a text."""

    def convert(each: Any) -> Any:
        if is_pandas(each):
            return from_pandas(each, ["time"], only_times=False, decimal=None)
        if isinstance(each, pl.LazyFrame):
            return each.collect()
        return fspath(each) if isinstance(each, PathLike) else each

    return tuple(map(convert, given if isinstance(given, list | tuple) else [given]))


def _declared_names(names: list[Any], unnamed: list[Any], format: Any) -> list[Any]:
    """The format's `columns` in place of those that a library gives a file without a header."""
    answers = (getattr(format, key, None) for key in ("label", "target"))
    for declared in headerless_columns(getattr(format, "columns", None), *answers):
        if names == unnamed and len(declared) == len(names):
            return [*declared]
    return names
