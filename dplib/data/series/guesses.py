"""Guess from a file's first rows which columns hold times, ids, meters and channels."""

import re
from collections import Counter
from datetime import timedelta

import polars as pl

from dplib.data.ids import are_only_totals, is_summary
from dplib.data.proposal.draft import Draft
from dplib.data.proposal.preview import Column, times_of
from dplib.data.series.header import DAY, day_columns
from dplib.data.series.meaning import AMOUNT, ENDING, LEVEL, STARTING, is_level
from dplib.errors import InputError
from dplib.params.fields import format_duration

_HOUR_NAME = re.compile(r"hour( ending| beginning)?|hr|he|stunde|heure|hora|time")
_CLOCK_NAME = re.compile(
    rf"{_HOUR_NAME.pattern}|(start|end|local|read|reading|interval) time|(uhr)?zeit|tijd"
)
_OF_FILING = re.compile(r"\b(revis|creat|updat|modif|insert|upload|import|export|receiv|process)")
_OF_READING = re.compile(r"\b(read|usage|interval|measur|consum)|^(date|time ?stamp|date ?time)$")
_PERIOD_NAME = re.compile(r"((settlement|trading) )?(period|interval|half hour)( (no|number))?")
_CLOCK_RANGE = r"^\d\d?:\d\d ?(-|\x{2013}|to|bis) ?\d\d?:\d\d$"
_REGISTER = re.compile(r"z(ä|ae|a)hlerstand|meterstand|cumulative|\b(index|register)\b")
HOUR = timedelta(hours=1)
_FEW_TIMES = 3  # all that the first rows show, if the file is sorted by time and has many meters
_CLOCK = r"(?i)^\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m)?$"
WIDE = "column-per-unit"
_ABOUT = re.compile(  # what describes a reading, and is none
    r".*\b(status|quality|flag|valid|estimated|type|tariff|units?|uom|group|grouped|zone|season"
    r"|weekday|holiday|comment|note)\b.*|year|month|day|week|hour|minute|day of week"
)
_READING = re.compile(r"(meter )?(value|reading|load|wert|valeur|valor|waarde)s?")
_COMMON = r"(?i)^(temp|temperature?|weekday|notes?|comments?|status|quality)$"
_NO_METER = re.compile(r"temp\b|temperatur|\bprices?\b")
_MOST_CHANNELS, _SURELY_METERS = 12, 5


def time_columns(columns: list[Column]) -> list[Column]:
    """The first column of times or, where that has only dates, it and a column of clocks."""
    times = [each for each in columns if each.is_time]
    # A date that never changes, or that of a birth, is not when the readings were taken.
    varied = sorted(times, key=lambda each: 2 * each.distinct < max(t.distinct for t in times))
    if varied and _OF_FILING.search(varied[0].words):  # when a row was stored, and not measured
        others = (c for c in varied if c.distinct > 1 and not _OF_FILING.search(c.words))
        varied = [each for each in others if _OF_READING.search(each.words)] or varied
    if not varied or hour_columns(columns) or _has_clock(varied[0]):
        return varied[:1]
    clocks = [
        each
        for each in columns
        if each.mostly(_CLOCK) or (_HOUR_NAME.fullmatch(each.words) and each.mostly(r"^\d\d?$"))
    ]
    return [varied[0], *_first_clock(clocks)]


def _first_clock(clocks: list[Column]) -> list[Column]:
    """A start is preferred to an end, since the date beside an end at 00:00 may be either day's."""
    if clocks and ENDING.search(clocks[0].words):
        clocks = [each for each in clocks if STARTING.search(each.words)] or clocks
    return clocks[:1]


def is_regular(columns: list[Column], time: list[Column]) -> bool:
    """Whether rows follow each other at one interval, as readings do and visits do not."""
    ids = [each for each in columns if each.is_named_as_id or each.looks_like_ids]
    # Admissions fill every day of a calendar too, but no one patient's do.
    is_pooled = _FEW_TIMES < time[0].distinct < len(time[0].cells) / 2
    is_pooled &= not (time[1:] or _has_clock(time[0]))
    gaps = (_usual_gap(time, unit) for unit in (*ids[:3], *([] if is_pooled else [None])))
    return any(gap is not None and gap <= DAY for gap in gaps)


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
    return min(intervals, key=lambda each: abs(DAY / each - count))


def find_time(draft: Draft, columns: list[Column]) -> list[Column]:
    if "time" in draft.given:
        return _columns_named(draft, "time", columns)
    if not (time := time_columns(columns)):
        raise InputError(
            f"{draft.path}: no column holds dates and times that dplib can read. Write them as "
            "YYYY-MM-DD HH:MM:SS or, if the rows are no readings, add --set kind=table"
        )
    if not (time[1:] or _has_clock(time[0]) or hour_columns(columns)):
        _refuse_parts_of_days(draft, time[0], columns)
    names = [each.name or "time" for each in time]
    reason = "a date and a time of day" if time[1:] else "its cells are times"
    hint = "for summer time, add `timezone`"
    draft.guess("time", names if time[1:] else names[0], f"{reason}; {hint}")
    return time


def _refuse_parts_of_days(draft: Draft, date: Column, columns: list[Column]) -> None:
    """Refuse a time of day that is a range of clocks, or the number of a period."""
    for column in columns:
        is_numbered = _PERIOD_NAME.fullmatch(column.words) and column.mostly(r"^\d{1,3}$")
        if is_numbered or column.mostly(_CLOCK_RANGE):
            pairs = pl.DataFrame({"date": date.cells, "part": column.cells})
            if pairs.n_unique() > 12 * date.distinct:
                raise InputError(
                    f"{draft.path}, column {column.name!r}: dplib does not read a time of day from "
                    "a range or from the number of a period. Write the start of each interval in "
                    "that column, like 00:30."
                )


def refuse_early_midnights(draft: Draft, time: list[Column], unit: Column | None) -> None:
    """Refuse days that end at 00:00 of their own date, which would be read a day too early."""
    if not time[1:] or draft.get("time_marks") != "end" or "time" in draft.given:
        return
    rows = pl.DataFrame(
        {"date": time[0].cells, "clock": time[1].cells, "unit": unit.cells if unit else ""}
    )
    clock = pl.col("clock")
    is_midnight = clock.str.contains(r"(?i)^(0?0:00(:00)?|12:00(:00)? ?am)$")
    is_late = clock.str.contains(r"(?i)^(23:|11:.*pm$)")
    wraps = (is_midnight & is_late.shift()).over("unit", "date")
    found, midnights = rows.select(found=wraps.sum(), midnights=is_midnight.sum()).row(0)
    if 2 * found > midnights:
        raise InputError(
            f"{draft.path}, column {time[1].name!r}: each day's last interval ends at 00:00 under "
            "that day's date, and would be read a day too early. Write those times as 24:00."
        )


def set_time_marks(draft: Draft, time: list[Column]) -> None:
    at_day_end = any(each.cells.str.contains(r"(^|[ T])24:00").any() for each in time)
    if any(ENDING.search(each.words) for each in time):
        draft.guess("time_marks", "end", "its name says that times are the ends of intervals")
    elif at_day_end or (time[1:] and (time[1].cells == "24").any()):
        draft.fact("time_marks", "end", "a day has a 24:00, so times name the ends of intervals")


def _columns_named(draft: Draft, key: str, columns: list[Column]) -> list[Column]:
    """The columns that a given key names. The reader reports any that are absent."""
    given = draft.given[key]
    names = [*map(str, given)] if isinstance(given, list) else [str(given)]
    return [each for name in names for each in columns if each.name.lower() == name.lower()]


def _timed_rows(time: list[Column], unit: Column | None, **more: pl.Series) -> pl.DataFrame:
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
    rows = _timed_rows(time, unit)
    gaps = (
        rows.select(pl.col("time").diff().over("unit").dt.total_seconds()).to_series().drop_nulls()
    )
    gaps = gaps.zip_with(gaps < 240, (gaps + 30) // 60 * 60)
    if gaps.is_empty() or 2 * (gaps == (usual := gaps.mode().sort()[0])).sum() < len(gaps):
        return None
    return timedelta(seconds=usual)


def frequency_for(gap: timedelta) -> str:
    """What readings that come this often are resampled to."""
    return format_duration(gap if HOUR % gap and not DAY % gap else HOUR)


def set_frequency(
    draft: Draft, time: list[Column], unit: Column | None, by_day: bool
) -> timedelta | None:
    """Set `frequency`, and return the usual time between readings."""
    gap = None if by_day or not time else _usual_gap(time, unit) or _usual_gap(time, None)
    if gap and gap > DAY and "frequency" not in draft.given:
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


def _time_columns_by_name(columns: list[Column], by_day: bool) -> list[Column]:
    """The columns that their names alone would make the time."""
    first = next((each for each in columns if each.has_name_of_times), columns[0])
    if by_day or re.search("time|stamp|tstp|zeit", first.words):
        return [first]
    clocks = [each for each in columns if _CLOCK_NAME.fullmatch(each.words) and each is not first]
    return [first, *_first_clock(clocks)]


def could_name_series(column: Column) -> bool:
    is_text = bool(column.distinct) and not (column.is_typed or column.mostly(_CLOCK))
    looks_like_ids = column.looks_like_ids and not AMOUNT.search(column.words)
    return looks_like_ids or (is_text and not _ABOUT.fullmatch(column.words))


def may_be_unit(column: Column, time: list[Column]) -> bool:
    """A few words name series only if they part the rows of a time, or each has a run of rows."""
    if not could_name_series(column):
        return parts_rows(column, time)
    is_in_runs = column.cells.rle().len() == column.cells.n_unique()
    if not time or is_in_runs or column.looks_like_ids or column.mostly(r"\d|@"):
        return True
    return 10 * _timed_rows(time, column).height > 11 * _timed_rows(time, None).height


def parts_rows(column: Column, time: list[Column]) -> bool:
    """Whether a column's whole numbers tell apart the rows of one time, or never vary."""
    if not (time and column.mostly(r"^[1-9]\d*$")) or _ABOUT.fullmatch(column.words):
        return False
    rows = len(column.cells)
    is_key = 10 * _timed_rows(time, column).height > 9 * rows > 18 * _timed_rows(time, None).height
    return column.distinct == 1 or (is_key and 3 * column.distinct < rows)


def is_wide_file(draft: Draft, columns: list[Column], time: list[Column]) -> bool:
    """Whether each meter has a column. The header is then a list of ids, and is never shown."""
    if "layout" in draft.given:
        return _asks_layout(draft, "There is no such layout.")
    numbers = [each for each in columns if each.is_number]
    if len(numbers) < 3 or draft.given.keys() & {"values", "unit"}:
        return False
    meters = [each for each in numbers if not is_summary(each.name)]
    odd = _named_unlike_the_rest(meters)
    are_alike = len(meters) - len(odd) >= max(_SURELY_METERS, 3 * len(odd))
    question = (
        f"The file has {len(numbers)} columns of numbers. Is each the readings of another meter "
        f"({WIDE}), or are they channels (rows)?"
    )
    if ids := [each for each in columns if _may_hold_ids(each, time, each in odd)]:
        # A meter may be called House, and its register may look like long ids.
        may_be_meters = all(each.is_number and not parts_rows(each, time) for each in ids)
        has_a_row_a_time = bool(time) and 10 * _timed_rows(time, None).height > 9 * len(
            ids[0].cells
        )
        return are_alike and may_be_meters and has_a_row_a_time and _asks_layout(draft, question)
    if are_alike:
        return True
    numbered = sum(map(_is_numbered, numbers))
    if len(numbers) <= _MOST_CHANNELS and 2 * numbered <= len(numbers) and _differ(numbers):
        return False
    return _asks_layout(draft, question)


def _may_hold_ids(column: Column, time: list[Column], is_odd: bool) -> bool:
    """A meter's column, like `meter_7`, is not named as a column of ids is."""
    if column.may_name_a_person or column.is_named_as_id:
        return True
    if not column.is_number:
        return could_name_series(column)
    if _is_numbered(column):  # it may be a register, unless it parts the rows of a time
        return is_odd and column.distinct > 1 and parts_rows(column, time)
    return is_odd and (column.looks_like_ids or parts_rows(column, time))


def _is_numbered(column: Column) -> bool:
    return bool(re.search(r"\d", column.name))


def _named_unlike_the_rest(columns: list[Column]) -> list[Column]:
    """All but the largest family of names that differ only in their numbers."""
    shapes = [re.sub(r"\d+", "0", each.name) for each in columns]
    usual = [shape for shape, _ in Counter(each for each in shapes if "0" in each).most_common(1)]
    return [each for each, shape in zip(columns, shapes, strict=True) if shape not in usual]


def _asks_layout(draft: Draft, question: str) -> bool:
    if draft.choose("layout", question, [WIDE, "rows"]) == WIDE:
        return True
    del draft.dataset["layout"]  # the reader tells the others from the header
    return False


def _differ(columns: list[Column]) -> bool:
    """Whether the columns seem to be different quantities, by their names, signs or sizes."""
    if any(AMOUNT.search(each.words) or LEVEL.search(each.words) for each in columns):
        return True
    table = pl.DataFrame({str(at): each.numbers(None) for at, each in enumerate(columns)})
    sizes = [size or 0 for size in table.median().row(0)]
    return any((each < 0).any() for each in table) or max(sizes) > 20 * min(sizes)


def propose_wide(draft: Draft, columns: list[Column]) -> list[Column]:
    draft.guess("layout", WIDE, "many columns of numbers are named alike, so each is a meter")
    draft.guess("unit", "meter", "a word for who is protected: the owner of one column")
    draft.guess("values", ["value"], "this only names the channel")
    others = [
        each
        for each in columns
        if is_summary(each.name)
        or (
            re.fullmatch(r"\D+", each.name)
            and (_NO_METER.search(each.words) or (each.distinct and not each.is_number))
        )
    ]
    if others:
        draft.fact("other_columns", [each.name for each in others], "these are no meters")
        draft.warnings.append(
            f"Left out as totals, averages or other things than meters: {len(others)} of the "
            "columns, listed in `other_columns`. If one is a meter, remove it from that list, and "
            "rename it if it is named like a total."
        )
    meters = [each for each in columns if each.is_number and each not in others]
    if 0 < len(odd := _named_unlike_the_rest(meters)) < len(meters) / 2:
        draft.warnings.append(
            f"Of the columns taken for meters, {len(odd)} are named unlike the rest. List any that "
            "sums other meters in `other_columns`, or those are not protected as stated."
        )
        return [each for each in meters if each not in odd]  # whose names say what all hold
    return meters


def find_values(draft: Draft, columns: list[Column], unit: Column | None) -> list[Column]:
    if "values" in draft.given:
        return _columns_named(draft, "values", columns)
    numbers = [each for each in columns if each.is_measure and not _ABOUT.fullmatch(each.words)]
    values = [each for each in numbers if _varies(each, unit)] or numbers
    amounts = _amounts(values)
    reason = "named as energy or another amount" if amounts else "the numbers that vary"
    if not 0 < len(values := amounts or values) <= _MOST_CHANNELS:
        # Without a unit, a long header may be a list of ids.
        choices = [each.name for each in values if unit]
        draft.choose("values", "Which column holds the readings to forecast?", choices)
        return _columns_named(draft, "values", columns)
    names = [each.name for each in values]
    if unit is None:  # the names may yet be people's
        hint = "if each is a meter, see `layout` in the manual" if values[1:] else "is it an id?"
        draft.fact("values", names, f"{reason}; {hint}")
    else:  # whether a column varies is read from the data
        is_by_name = names == _values_by_name(columns)
        (draft.guess if is_by_name else draft.fact)("values", names, f"what to forecast: {reason}")
    if unit and (left := ", ".join(repr(each.name) for each in numbers if each not in values)):
        draft.warnings.append(f"Not forecast, unless you add them to `values`: {left}")
    return values


def _amounts(columns: list[Column]) -> list[Column]:
    """The columns named as amounts, without any power or register that stands beside energy.

    Those only repeat the energy, and since all channels share `cumulative`, one would be misread.
    """
    named = [each for each in columns if AMOUNT.search(each.words)]
    used = [each for each in named if not (is_level(each) or _REGISTER.search(each.words))]
    return used or named


def _varies(column: Column, unit: Column | None) -> bool:
    """Whether a column varies within most units, as a floor area or a postcode does not."""
    pairs = pl.DataFrame({"cell": column.cells, "unit": unit.cells if unit else ""})
    units = pairs.group_by("unit").agg(rows=pl.len(), values=pl.col("cell").n_unique())
    return 2 * (units["values"] > 1).sum() > (units["rows"] > 1).sum()


def only_rises(draft: Draft, column: Column, time: list[Column], unit: Column | None) -> bool:
    if not time:
        return False
    rows = _timed_rows(time, unit, value=column.numbers(draft.get("decimal")))
    changes = rows.select(pl.col("value").diff().over("unit")).to_series()
    return (changes > 0).sum() > 20 + 50 * (changes < 0).sum()


def _values_by_name(columns: list[Column]) -> list[str]:
    """The columns that their names alone would make the readings."""
    rest = [c for c in columns if not (_ABOUT.fullmatch(c.words) or c.has_name_of_ids)]
    named = _amounts(rest)
    named = named or [each for each in rest if _READING.fullmatch(each.words)]
    levels = [each for each in rest if LEVEL.search(each.words)]
    return [each.name for each in named or (levels if len(levels) == 1 else rest)]


def trust_the_header(draft: Draft, columns: list[Column], time: list[Column], by_day: bool) -> None:
    """Leave unconfirmed each guess that the names alone do not give.

    The first rows, from which the guesses were made, may all be one unit's.
    """
    # In a wide file the column of times is no unit's, and every other name may be a unit's id.
    is_wide = draft.get("layout") == WIDE
    others = pl.Series(draft.get("other_columns") or (), dtype=pl.String)
    rest = [c for c in columns if not (c in time or _ABOUT.fullmatch(c.words) or c.has_name_of_ids)]
    is_by_name = {
        "other_columns": (are_only_totals(others) | others.str.contains(_COMMON)).all(),
        "time_marks": is_wide or any(ENDING.search(each.words) for each in time),
        "time": is_wide or time == _time_columns_by_name(columns, by_day),
        "kind": "time" in draft.given or not any(each.has_name_of_labels for each in rest),
    }
    for key, stands in is_by_name.items():
        draft.facts = [each for each in draft.facts if each != key]
        if key in draft.dataset and not stands:
            draft.doubt(key)
