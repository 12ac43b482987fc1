"""Read a column of times. Each is read from its own text, with no format guessed from others."""

from datetime import datetime

import polars as pl

from dplib.data.io.parse_cache import ParseCache, trimmed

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
DATE_CLOCK_MARK = "\x1f"  # a date's cell and its clock's
# What nanosecond clocks, as in pandas, can hold.
_EARLIEST, _LATEST = datetime(1678, 1, 1), datetime(2262, 1, 1)


class Calendar(ParseCache):
    """Parses each distinct time once. Units share times, so they are far fewer than the rows.

    `parsed` has `time` (null if it is none), `has_clock`, `zone`, `order`, `is_unix`, `ends_day`.
    """

    def __init__(self, order: str | None) -> None:
        super().__init__(lambda text: _parse_times(text, order))


def if_plausible(time: pl.Expr) -> pl.Expr:
    return pl.when(time.is_between(_EARLIEST, _LATEST, closed="left")).then(time)


def _parse_times(written: pl.Series, order: str | None) -> pl.DataFrame:
    texts = _as_one_text(written).to_frame("text")
    text = pl.col("text")
    # Where clocks drift, no two times are alike, so the commonest form skips the long pattern.
    is_plain = text.str.contains(_PLAIN)
    plain = pl.when(is_plain).then(text.str.replace("T", " ", literal=True))
    texts = texts.select(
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
        texts.with_columns(parts)
        .unnest("parts")
        .with_columns(date=date, order=shown_order, whole=whole, zone=zone)
        .select(
            "zone",
            order=pl.when(pl.col("date").is_not_null()).then("order"),
            time=pl.coalesce("whole", pl.col("date").cast(pl.Datetime("us")) + _clock()),
            has_clock=pl.col("hour").is_not_null() | pl.col("whole").is_not_null(),
            is_unix=_epoch(text).is_not_null(),
            ends_day=pl.col("hour").eq_missing("24"),
        )
        .with_columns(if_plausible(pl.col("time")))
    )


def _as_one_text(written: pl.Series) -> pl.Series:
    date, clock = map(trimmed, written.str.splitn(DATE_CLOCK_MARK, 2).struct.unnest())
    # Spreadsheets and Parquet give a bare date a clock of midnight.
    day = date.str.replace(r"[ T]00:00:00(\.0+)?$", "")
    both = day + " " + clock.str.replace(r"^(\d\d?)$", "$1:00")
    return both.zip_with(written.str.contains(DATE_CLOCK_MARK, literal=True), date)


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
