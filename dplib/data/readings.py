"""Turn the rows of either layout into readings: a unit, a time and a value for each channel."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from dplib.data.cells import Chunk, read_chunks
from dplib.data.files import open_sources
from dplib.data.header import Wanted
from dplib.data.numbers import parse_numbers
from dplib.data.spelling import Clues
from dplib.data.times import Calendar, parse_times
from dplib.errors import InputError


def scan_readings(
    files: list[Path], wanted: Wanted, clues: Clues, counts: Counter[str]
) -> Iterator[tuple[Chunk, pl.DataFrame]]:
    """Yield each chunk with its `row`, `unit`, `time`, `value_N` and, if wanted, `group`."""
    calendar = Calendar(wanted.format.date_order)
    for file in files:
        for source in open_sources(file):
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
    if layout.group is not None:
        keys = keys.with_columns(group=chunk.column(layout.group).cast(pl.String))
    values = [parse_numbers(chunk, position, decimal, clues) for position in layout.values]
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
    units = chunk.column(position)
    if units.dtype.is_float():
        # pandas turns whole-number ids into floats; the household stays the same one.
        units = units.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if units.has_nulls():
        raise InputError(
            f"{chunk.place(units.is_null().arg_true()[0], position)}: the unit's id is empty. "
            "Every row must say whose it is: fill it in, or remove the row."
        )
    units = units.cast(pl.String)
    # An accent may be typed as one character or as two.
    return units.str.normalize("NFC") if units.str.contains("[^[:ascii:]]").any() else units
