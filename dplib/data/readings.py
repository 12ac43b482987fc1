"""Turn the rows of either layout into readings: a unit, a time and a value for each channel."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from dplib.data.cells import Chunk, read_chunks
from dplib.data.files import open_sources
from dplib.data.groups import group_column
from dplib.data.header import Wanted
from dplib.data.numbers import note_separator, parse_numbers
from dplib.data.spelling import Clues
from dplib.data.times import Calendar, parse_times
from dplib.errors import InputError


def scan_readings(
    files: list[Path], wanted: Wanted, clues: Clues, counts: Counter[str]
) -> Iterator[tuple[Chunk, pl.DataFrame]]:
    """Yield each chunk with its `row`, `unit`, `time`, `value_N` and any `group:NAME`."""
    calendar = Calendar(wanted.format.date_order)
    for file in files:
        for source in open_sources(
            file,
            wanted.format.encoding,
            absent_from=wanted.absent_from,
            decimal=wanted.format.decimal,
            counts=counts,
        ):
            counts["files"] += 1
            for chunk in read_chunks(source, wanted, counts):
                times = parse_times(chunk, calendar, clues, counts)
                yield chunk, _readings(chunk, times, wanted.format.decimal, clues)


def _readings(chunk: Chunk, times: pl.Series, decimal: str | None, clues: Clues) -> pl.DataFrame:
    layout = chunk.layout
    keys = (
        times.to_frame("time")
        .with_columns(unit=_units(chunk).cast(pl.Categorical))
        .with_row_index("row")
    )
    for name, position in layout.groups.items():
        keys = keys.with_columns(_as_names(chunk.column(position)).alias(group_column(name)))
    note_separator(chunk.separator, chunk.text, chunk.file, clues)
    values = [
        parse_numbers(chunk.column(at), partial(chunk.place, position=at), decimal, clues)
        for at in layout.values
    ]
    if not layout.clocks:
        return keys.with_columns(value.alias(f"value_{i}") for i, value in enumerate(values))

    past_midnight = keys["time"] != keys["time"].dt.truncate("1d")
    if past_midnight.any():
        raise InputError(
            f"{chunk.place(past_midnight.arg_true()[0], layout.time[0])}: with one day per row, "
            "the date should have no time of day and no offset. Write it as YYYY-MM-DD."
        )
    return pl.concat(
        keys.with_columns(time=pl.col("time") + clock, value_0=value)
        for clock, value in zip(layout.clocks, values, strict=True)
    )


def _units(chunk: Chunk) -> pl.Series | pl.Expr:
    position = chunk.layout.unit
    if position is None:
        return pl.lit("")
    units = _as_names(chunk.column(position))
    if units.has_nulls():
        raise InputError(
            f"{chunk.place(units.is_null().arg_true()[0], position)}: the unit's id is empty. "
            "Every row must say whose it is: fill it in, or remove the row."
        )
    return units


def _as_names(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():
        # pandas turns whole-number ids into floats; the household stays the same one.
        cells = cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    names = cells.cast(pl.String)
    # An accent may be typed as one character or as two.
    return names.str.normalize("NFC") if names.str.contains("[^[:ascii:]]").any() else names
