"""Read a column of times. Each is read from its own text, with no format guessed from others."""

import re
from collections import Counter
from datetime import datetime

import polars as pl

from dplib.data.io.cells import Chunk
from dplib.data.io.dialect import Clue, FormatEvidence
from dplib.data.io.filler import without_filler
from dplib.data.io.parse_cache import PADDING, ParseCache, trimmed
from dplib.data.series.config import SeriesFormat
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
_PLAIN = r"^\d{4}-\d\d-\d\d[T ](?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d$"
_BETWEEN = "\x1f"  # a date's cell and its clock's
# What nanosecond clocks, as in pandas, can hold.
_EARLIEST, _LATEST = datetime(1678, 1, 1), datetime(2262, 1, 1)


class Calendar(ParseCache):
    """Remembers spellings of times: units share them, so they are far fewer than the rows."""

    def __init__(self, order: str | None) -> None:
        super().__init__(lambda text: _read_spellings(text, order))

    def look_up(self, text: pl.Series) -> pl.DataFrame:
        """For each text: `time` (null if it is none), `has_clock`, `has_zone`, `zone`, `order`."""
        rows = self.rows_of(text)
        return self.meanings.select(pl.all().gather(rows))


def parse_times(
    chunk: Chunk,
    calendar: Calendar,
    format: SeriesFormat,
    clues: FormatEvidence,
    counts: Counter[str],
) -> tuple[Chunk, pl.DataFrame]:
    """The chunk without its filler rows, and each row's `time` and, if some have one, `zone`.

    Times are naive: those with a zone are in UTC, and the others as they are written. With a
    `timezone`, `is_local` marks those that are still to be converted.
    """
    times = _look_up(chunk, calendar)
    if times["time"].has_nulls():
        chunk = without_filler(chunk, times["time"].is_null(), counts)
        times = _look_up(chunk, calendar)
    if times["time"].has_nulls():
        row = times["time"].is_null().arg_true()[0]
        problem = _explain(chunk, row, format.date_order)
        raise InputError(f"{chunk.place(row, chunk.layout.time[0])}: {problem}")
    if "spelling" in times and times.height:
        _check_spellings(chunk, times["spelling"], calendar.meanings, format, clues, counts)
    if "zone" in times:
        counts["offset_times"] += times["zone"].count()
    if format.timezone:  # Unix time is not local, though it names no zone
        is_local = pl.col("zone").is_null() if "zone" in times else pl.col("time").is_not_null()
        is_local &= ~pl.col("is_unix") if "is_unix" in times else True
        times = times.with_columns(is_local=is_local)
        counts["offset_times"] += int(times["is_local"].sum())
    return chunk, times.drop("spelling", "is_unix", strict=False)


def _look_up(chunk: Chunk, calendar: Calendar) -> pl.DataFrame:
    position, *clock = chunk.layout.time
    cells = chunk.column(position)
    if isinstance(cells.dtype, pl.Datetime) and not clock:
        instant = pl.col("time").dt.epoch("us").cast(pl.Datetime("us"))
        times, zone = cells.to_frame("time").select(_if_plausible(instant)), cells.dtype.time_zone
        return times.with_columns(zone=pl.lit(zone)) if zone else times
    text = cells.cast(pl.String)
    if clock:
        text = text + _BETWEEN + chunk.column(clock[0]).cast(pl.String)
    rows = calendar.rows_of(text)
    known = calendar.meanings
    columns = ["time", "zone"] if known["zone"].count() else ["time"]
    columns += ["is_unix"] if known["is_unix"].any() else []
    return pl.DataFrame({"spelling": rows} | {name: known[name].gather(rows) for name in columns})


def _if_plausible(time: pl.Expr) -> pl.Expr:
    return pl.when(time.is_between(_EARLIEST, _LATEST, closed="left")).then(time)


def _explain(chunk: Chunk, row: int, order: str | None) -> str:
    cells = [trimmed(chunk.column(at).slice(row, 1).cast(pl.String))[0] for at in chunk.layout.time]
    remedy = "Write it as YYYY-MM-DD HH:MM:SS, or remove the row."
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


def _check_spellings(
    chunk: Chunk,
    rows: pl.Series,
    known: pl.DataFrame,
    format: SeriesFormat,
    clues: FormatEvidence,
    counts: Counter[str],
) -> None:
    def where(is_so: pl.Series) -> pl.Series:
        return (is_so.gather(rows) if is_so.any() else is_so.clear()).arg_true()

    layout = chunk.layout
    date = layout.time[0]
    if layout.spare_clock is not None and where(known["has_clock"]).is_empty():
        both = f"[{layout.names[date]}, {layout.names[layout.spare_clock]}]"
        raise InputError(
            f"{chunk.place(0, date)}: has no time of day. Set `time: {both}`.", {"time": [both]}
        )
    if not format.time_marks and len(day_ends := where(known["ends_day"])):
        counts["day_ends"] += len(day_ends)
        if str(chunk.column(layout.time[-1])[day_ends[0]]).strip(PADDING) == "24":
            raise InputError(
                f"{chunk.place(day_ends[0], layout.time[-1])}: the hours run to the day's end, so "
                "each may name the end of its interval. Set `time_marks: end` or "
                "`time_marks: start`.",
                {"time_marks": ["end", "start"]},
            )
    orders: list[Clue] = ["day-first", "month-first", "either order"]
    for clue in orders if format.date_order is None and known["order"].count() else ():
        if clue not in clues.places and len(found := where(known["order"] == clue)):
            clues.places[clue] = chunk.place(found[0], date)


def _read_spellings(written: pl.Series, order: str | None) -> pl.DataFrame:
    spellings = _as_one_text(written).to_frame("text")
    text = pl.col("text")
    # Where clocks drift, no two times are alike, so the commonest form skips the long pattern.
    is_plain = text.str.contains(_PLAIN)
    plain = pl.when(is_plain).then(text.str.replace("T", " ", literal=True))
    spellings = spellings.select(
        pl.when(~is_plain).then(text), plain=plain.str.to_datetime("%F %T", strict=False)
    )
    lower = text.str.to_lowercase().str.replace_all(r"\s+", " ")
    spread = lower.str.replace(rf"{_COMPACT}$", "$1-$2-$3").str.replace(
        rf"{_COMPACT}[t ]?(\d\d):?(\d\d):?(\d\d)?", "$1-$2-$3 $4:$5:$6"
    )
    parts = spread.str.strip_suffix(":").str.extract_groups(_STAMP).alias("parts")
    date, shown_order = _date(order)
    whole = pl.coalesce("plain", _epoch(text))
    offset = pl.format("{}{}:{}", "sign", "zone_hours", pl.col("zone_minutes").fill_null("00"))
    zone = offset.fill_null(pl.when(pl.col("zone").is_not_null()).then(pl.lit("+00:00")))
    return (
        spellings.with_columns(parts)
        .unnest("parts")
        .with_columns(date=date, order=shown_order, whole=whole, zone=zone)
        .select(
            "zone",
            order=pl.when(pl.col("date").is_not_null()).then("order"),
            time=pl.coalesce("whole", pl.col("date").cast(pl.Datetime("us")) + _clock()),
            has_clock=pl.col("hour").is_not_null() | pl.col("whole").is_not_null(),
            has_zone=pl.col("zone").is_not_null(),
            is_unix=_epoch(text).is_not_null(),
            ends_day=pl.col("hour").eq_missing("24"),
        )
        .with_columns(_if_plausible(pl.col("time")))
    )


def _as_one_text(written: pl.Series) -> pl.Series:
    date, clock = map(trimmed, written.str.splitn(_BETWEEN, 2).struct.unnest())
    # Spreadsheets and Parquet give a bare date a clock of midnight.
    day = date.str.replace(r"[ T]00:00:00(\.0+)?$", "")
    both = day + " " + clock.str.replace(r"^(\d\d?)$", "$1:00")
    return both.zip_with(written.str.contains(_BETWEEN, literal=True), date)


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
