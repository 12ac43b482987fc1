"""Find the columns of times in a file of readings, and how often its readings come."""

import re
from datetime import timedelta

import polars as pl

from dplib.data.io.column_profile import Column, times_of
from dplib.data.proposal.draft import Draft
from dplib.data.series.clocks import day_columns
from dplib.data.series.propose.votes import frequency_for
from dplib.errors import InputError
from dplib.params.fields import format_duration

_HOUR_NAME = re.compile(r"hour( ending| beginning)?|hr|he|stunde|heure|hora|time")
_CLOCK_NAME = re.compile(
    rf"{_HOUR_NAME.pattern}|(start|end|local|read|reading|interval) time|(uhr)?zeit|tijd"
)
ENDING = re.compile(r"\b(end|ending|he)\b")
_DAY = timedelta(days=1)
_FEW_TIMES = 3  # all that the first rows show, if the file is sorted by time and has many meters
CLOCK = r"(?i)^\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m)?$"


def is_by_day(columns: list[Column]) -> bool:
    return bool(hour_columns(columns))


def time_columns(columns: list[Column]) -> list[Column]:
    """The first column of times or, where that has only dates, it and a column of clocks."""
    times = [each for each in columns if each.is_time]
    # A date that never changes, or that of a birth, is not when the readings were taken.
    varied = sorted(times, key=lambda each: 2 * each.distinct < max(t.distinct for t in times))
    if not varied or is_by_day(columns) or _has_clock(varied[0]):
        return varied[:1]
    clocks = (
        each
        for each in columns
        if each.mostly(CLOCK) or (_HOUR_NAME.fullmatch(each.words) and each.mostly(r"^\d\d?$"))
    )
    return [varied[0], *[*clocks][:1]]


def is_regular(columns: list[Column], time: list[Column]) -> bool:
    """Whether rows follow each other at one interval, as readings do and visits do not."""
    ids = [each for each in columns if each.is_named_as_id or each.looks_like_ids]
    # Admissions fill every day of a calendar too, but no one patient's do.
    is_pooled = _FEW_TIMES < time[0].distinct < len(time[0].cells) / 2
    is_pooled &= not (time[1:] or _has_clock(time[0]))
    gaps = (_usual_gap(time, unit) for unit in (*ids[:3], *([] if is_pooled else [None])))
    return any(gap is not None and gap <= _DAY for gap in gaps)


def hour_columns(columns: list[Column]) -> list[int]:
    """The positions of any columns for the hours of a day. Beside times, 1 to 24 are meters."""
    hours = [*day_columns([each.name for each in columns])]
    times = [each for each in columns if each.is_time] if hours else []
    return hours if times and not _has_clock(times[0]) else []


def _has_clock(column: Column) -> bool:
    """Whether any time is not midnight, which spreadsheets add to a bare date."""
    times = times_of(column.filled, "day-first").drop_nulls()
    return bool((times != times.dt.truncate("1d")).any())


def interval_of_columns(count: int) -> timedelta:
    """A row for each day may have an hour more or less, for the days on which the clock changes."""
    intervals = (timedelta(minutes=each) for each in range(1, 1441) if not 1440 % each)
    return min(intervals, key=lambda each: abs(_DAY / each - count))


def find_time(draft: Draft, columns: list[Column]) -> list[Column]:
    if "time" in draft.given:
        return columns_named(draft, "time", columns)
    if not (time := time_columns(columns)):
        raise InputError(
            f"{draft.path}: no column holds dates and times that dplib can read. Write them as "
            "YYYY-MM-DD HH:MM:SS or, if the rows are no readings, add --set kind=table"
        )
    names = [each.name or "time" for each in time]
    reason = "a date and a time of day" if time[1:] else "its cells are times"
    hint = "for summer time, add `timezone`"
    draft.guess("time", names if time[1:] else names[0], f"{reason}; {hint}")
    at_day_end = any(each.cells.str.contains(r"(^|[ T])24:00").any() for each in time)
    if any(ENDING.search(each.words) for each in time):
        draft.guess("time_marks", "end", "its name says that times are the ends of intervals")
    elif at_day_end or (time[1:] and (time[1].cells == "24").any()):
        draft.fact("time_marks", "end", "a day has a 24:00, so times name the ends of intervals")
    return time


def columns_named(draft: Draft, key: str, columns: list[Column]) -> list[Column]:
    """The columns that a given key names. The reader reports any that are absent."""
    given = draft.given[key]
    names = [*map(str, given)] if isinstance(given, list) else [str(given)]
    return [each for name in names for each in columns if each.name.lower() == name.lower()]


def timed_rows(time: list[Column], unit: Column | None, **more: pl.Series) -> pl.DataFrame:
    """The first rows by unit and time, with days and months in the order that fits best."""
    text = time[0].cells
    if time[1:]:
        clock = time[1].cells.str.replace(r"^(\d\d?)$", "${1}:00")
        text = text.str.replace(r"[ T]00:00:00(\.0+)?$", "") + " " + clock
    ways = [times_of(text, order) for order in ("day-first", "month-first")]
    best = min(ways, key=lambda way: (way.null_count(), way.dt.epoch("s").std() or 0))
    rows = pl.DataFrame({"time": best, "unit": unit.cells if unit else "", **more})
    return rows.drop_nulls().unique(["unit", "time"]).sort("unit", "time")


def _usual_gap(time: list[Column], unit: Column | None) -> timedelta | None:
    """The gap that at least half the rows have, to the minute where a clock may drift."""
    rows = timed_rows(time, unit)
    gaps = (
        rows.select(pl.col("time").diff().over("unit").dt.total_seconds()).to_series().drop_nulls()
    )
    gaps = gaps.zip_with(gaps < 240, (gaps + 30) // 60 * 60)
    if gaps.is_empty() or 2 * (gaps == (usual := gaps.mode().sort()[0])).sum() < len(gaps):
        return None
    return timedelta(seconds=usual)


def set_frequency(
    draft: Draft, time: list[Column], unit: Column | None, by_day: bool
) -> timedelta | None:
    """Set `frequency`, and return the usual time between readings."""
    gap = None if by_day or not time else _usual_gap(time, unit) or _usual_gap(time, None)
    if gap and gap > _DAY and "frequency" not in draft.given:
        raise InputError(
            f"{draft.path}: readings are over a day apart; dplib needs daily or finer ones. "
            "To predict a column from the others, add --set kind=table"
        )
    if gap is None:
        is_daily = not by_day and len(time) == 1 and not _has_clock(time[0])
        draft.fact("frequency", "1d" if is_daily else "1h", "readings are resampled to this")
    else:
        step = frequency_for(gap)
        draft.fact("frequency", step, f"readings come every {format_duration(gap)}")
    return gap


def time_columns_by_name(columns: list[Column], by_day: bool) -> list[Column]:
    """The columns that their names alone would make the time."""
    first = next((each for each in columns if each.has_name_of_times), columns[0])
    if by_day or re.search("time|stamp|tstp|zeit", first.words):
        return [first]
    return [first, *[c for c in columns if _CLOCK_NAME.fullmatch(c.words) and c is not first][:1]]
