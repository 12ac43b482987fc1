"""Read a column of times. Each is read from its own text, with no format guessed from others."""

import re
from collections import Counter

import polars as pl

from dplib.data.cells import Chunk
from dplib.data.spelling import Clue, Clues
from dplib.errors import InputError

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: str(number)
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for length in (3, 4, len(name))
}
_STAMP = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?<first>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?<mark>[-/. ]) ?"
    r"(?<second>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ] ?(?<third>\d{4}|\d{1,2})"
    r"(?:(?:t|_|:|,? +)(?<hour>\d{1,2})[:.](?<minute>[0-5]\d)"
    r"(?:[:.](?<seconds>[0-5]\d)(?:[.,](?<fraction>\d+))?)? ?(?<half>[ap]m)?"
    r" ?(?<zone>z|utc|gmt)?"
    r"(?: ?(?<sign>[+-])(?<zone_hours>[01]\d):?(?<zone_minutes>[0-5]\d)?)?)?$"
)
_COMPACT = r"^((?:19|20)\d\d)(\d\d)(\d\d)"
_REMEMBERED = 200_000
_EARLIEST_YEAR, _LATEST_YEAR = 1678, 2261  # what nanosecond clocks, as in pandas, can hold


class Calendar:
    """Remembers spellings of times: units share them, so they are far fewer than the rows."""

    def __init__(self, order: str | None) -> None:
        self.order = order
        self._known = _read_spellings(pl.DataFrame(schema={"text": pl.String}), order)

    def look_up(self, text: pl.Series) -> pl.DataFrame:
        if self._known.height > _REMEMBERED:
            self._known = self._known.clear()
        rows = text.to_frame("text")
        found = rows.join(self._known, on="text", how="left", maintain_order="left")
        new = found.filter(pl.col("time").is_null()).select("text").unique()
        if new.is_empty():
            return found
        self._known = pl.concat([self._known, _read_spellings(new, self.order)], rechunk=True)
        return rows.join(self._known, on="text", how="left", maintain_order="left")


def parse_times(chunk: Chunk, calendar: Calendar, clues: Clues, counts: Counter[str]) -> pl.Series:
    """Return naive Datetime("us"): times with a zone in UTC, the others as they are written."""
    position, *clock = chunk.layout.time
    cells = chunk.column(position)
    if isinstance(cells.dtype, pl.Datetime) and not clock:
        if cells.dtype.time_zone:
            counts["offset_times"] += cells.len()
            cells = cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times = cells.dt.cast_time_unit("us")
    else:
        text = cells.cast(pl.String)
        if clock:
            # Spreadsheets and Parquet give a bare date a clock of midnight.
            date = text.str.replace(r"[ T]00:00:00(\.0+)?$", "")
            text = date + " " + chunk.column(clock[0]).cast(pl.String)
        rows = calendar.look_up(text)
        _check_spellings(chunk, rows, calendar.order, clues)
        counts["offset_times"] += int(rows["has_zone"].sum())
        times = rows["time"]

    wrong = ~times.dt.year().is_between(_EARLIEST_YEAR, _LATEST_YEAR).fill_null(False)
    if wrong.any():
        row = wrong.arg_true()[0]
        raise InputError(f"{chunk.place(row, position)}: {_explain(chunk, row, calendar.order)}")
    return times


def _explain(chunk: Chunk, row: int, order: str | None) -> str:
    cells = [chunk.column(position).cast(pl.String)[row] for position in chunk.layout.time]
    remedy = "Write it as YYYY-MM-DD HH:MM:SS, or remove the row if it is a total or a note."
    if None in cells:
        return f"the time is empty. {remedy}"
    if re.fullmatch(r"\d{5}([.,]\d+)?", cells[0]):
        return "is a spreadsheet's day number. Format the column as dates and save it again."
    if re.match(r"\d\d?:\d\d", cells[0]):
        return "is a clock without a date. Name both columns, as in `time: [Date, Time]`."
    if order:
        return f"is not a date and time that is {order} (`date_order`). {remedy}"
    if re.match(r"\d\d?-\d\d?-\d\d\b", cells[0]):
        return "the date is ambiguous. If it ends in the year, set `date_order`; or use YYYY-MM-DD."
    return f"is not a date and time. {remedy}"


def _check_spellings(chunk: Chunk, rows: pl.DataFrame, order: str | None, clues: Clues) -> None:
    layout = chunk.layout
    date = layout.time[0]
    if layout.spare_clock is not None and rows["time"].count() and not rows["has_clock"].any():
        raise InputError(
            f"{chunk.place(0, date)}: has no time of day. "
            f"Set `time: [{layout.names[date]}, {layout.names[layout.spare_clock]}]`."
        )
    orders: list[Clue] = ["day-first", "month-first", "either order"]
    for clue in orders if order is None else ():
        if (found := rows["order"] == clue).any():
            clues.places.setdefault(clue, chunk.place(found.arg_true()[0], date))


def _read_spellings(spellings: pl.DataFrame, order: str | None) -> pl.DataFrame:
    text = pl.col("text").str.to_lowercase().str.replace_all(r"\s+", " ")
    spread = text.str.replace(rf"{_COMPACT}$", "$1-$2-$3").str.replace(
        rf"{_COMPACT}[t ]?(\d\d):?(\d\d):?(\d\d)?", "$1-$2-$3 $4:$5:$6"
    )
    parts = spread.str.strip_suffix(":").str.extract_groups(_STAMP).alias("parts")
    date, shown_order = _date(order)
    epoch = _epoch(pl.col("text"))
    return (
        spellings.with_columns(parts)
        .unnest("parts")
        .with_columns(date=date, order=shown_order)
        .select(
            "text",
            order=pl.when(pl.col("date").is_not_null()).then("order"),
            time=pl.coalesce(epoch, pl.col("date").cast(pl.Datetime("us")) + _clock()),
            has_clock=pl.col("hour").is_not_null() | epoch.is_not_null(),
            has_zone=pl.col("zone").is_not_null() | pl.col("sign").is_not_null(),
        )
    )


def _whole(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Int64, strict=False)


def _date(order: str | None) -> tuple[pl.Expr, pl.Expr]:
    """The date, and what its digits show about the order of day and month."""
    first, second, third, mark = map(pl.col, ("first", "second", "third", "mark"))
    year_first = first.str.contains(r"^\d{4}$")
    numeric = ~year_first & _whole("first").is_not_null() & _whole("second").is_not_null()
    # No country writes the month first with dots.
    shown = (
        pl.when(~numeric | (_whole("first") == _whole("second")))
        .then(None)
        .when(_whole("second") > 12)
        .then(pl.lit("month-first"))
        .when((_whole("first") > 12) | (mark == "."))
        .then(pl.lit("day-first"))
        .otherwise(pl.lit("either order"))
    )
    swapped = pl.lit(order == "month-first") if order else shown.eq_missing("month-first")
    month_first = _whole("first").is_null() | (numeric & swapped)
    # 13-01-02 may just as well begin with its year, so dashes need the order declared.
    short_year = (third.str.len_bytes() == 2) & (~numeric | (mark != "-") | pl.lit(bool(order)))
    century = pl.when(_whole("third") < 69).then(pl.lit("20")).otherwise(pl.lit("19"))
    year = pl.when(year_first).then(first).when(short_year).then(century + third).otherwise(third)
    month = pl.when(month_first).then(first).otherwise(second).replace(_MONTHS)
    day = pl.when(year_first).then(third).when(month_first).then(second).otherwise(first)
    return pl.concat_str(year, month, day, separator="-").str.to_date("%F", strict=False), shown


def _clock() -> pl.Expr:
    """The time since midnight, less the offset; null if no clock shows it."""
    hour, half = _whole("hour").fill_null(0), pl.col("half")
    hour = (
        pl.when(half.is_null())
        .then(hour)
        .when(hour <= 12)
        .then(hour % 12 + 12 * (half == "pm").cast(pl.Int64))
    )
    seconds = 3600 * hour + 60 * _whole("minute").fill_null(0) + _whole("seconds").fill_null(0)
    offset = 3600 * _whole("zone_hours").fill_null(0) + 60 * _whole("zone_minutes").fill_null(0)
    offset = pl.when(pl.col("sign") == "-").then(-offset).otherwise(offset)
    fraction = pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64, strict=False)
    microseconds = (seconds - offset) * 1_000_000 + fraction.fill_null(0)
    return pl.when(seconds <= 24 * 3600).then(microseconds.cast(pl.Duration("us")))


def _epoch(text: pl.Expr) -> pl.Expr:
    """Unix time from seconds to nanoseconds. A shorter number is more likely a row's index."""
    number = text.cast(pl.Float64, strict=False)
    microseconds = (
        pl.when(text.str.contains(r"^(9|1\d)\d{8}(\.\d+)?$"))
        .then(number * 1e6)
        .when(text.str.contains(r"^1\d{12}(\.0+)?$"))
        .then(number * 1e3)
        .when(text.str.contains(r"^1\d{15}(\d{3})?$"))
        .then(text.str.head(16).cast(pl.Float64, strict=False))
    )
    return microseconds.round().cast(pl.Int64).cast(pl.Datetime("us"))
