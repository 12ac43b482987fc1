"""Propose a data set of readings: its layout and rhythm from the first rows, its size from all."""

import re
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import polars as pl

from dplib.data.ids import is_summary
from dplib.data.io.column_profile import Column, times_of
from dplib.data.io.peek import Peek
from dplib.data.proposal.draft import Draft, Line
from dplib.data.proposal.units import find_unit, warn_of_no_unit
from dplib.data.quality import quality_warnings
from dplib.data.series.clocks import day_columns
from dplib.data.series.config import SeriesDataset, steps_per_period
from dplib.data.series.propose.columns import (
    ABOUT,
    AMOUNT,
    ENDING,
    HOUR_NAME,
    LEVEL,
    NO_METER,
    WIDE,
    trust_the_header,
)
from dplib.data.series.propose.votes import CHOICES, frequency_for, series_votes
from dplib.errors import InputError
from dplib.params.fields import format_duration, parse_duration

_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
_MOST_CHANNELS, _SURELY_METERS = 12, 5
_FEW_TIMES = 3  # all that the first rows show, if the file is sorted by time and has many meters
_MANY_UNITS = 100  # from which the default learning rate outruns the noise

_CLOCK = r"(?i)^\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m)?$"


def is_by_day(columns: list[Column]) -> bool:
    return bool(_hours(columns))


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
        if each.mostly(_CLOCK) or (HOUR_NAME.fullmatch(each.words) and each.mostly(r"^\d\d?$"))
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


def propose_series(draft: Draft, first: Peek, columns: list[Column]) -> None:
    if not first.has_header:
        raise InputError(f"{draft.path}: has no header. Add a first row that names the columns.")
    time = _find_time(draft, columns)
    hours = _hours(columns)
    spare = [each for at, each in enumerate(columns) if at not in hours and each not in time]
    unit, values = None, [columns[at] for at in hours]
    if not hours and _is_wide(draft, spare, time):
        values = _propose_wide(draft, spare)
    else:
        suspects = [each for each in spare if _could_name_series(each) or _parts(each, time)]
        unit = find_unit(draft, spare, suspects)
        if hours:
            draft.guess("values", ["value"], "a row holds a day, so this only names the channel")
        else:
            values = _find_values(draft, [each for each in spare if each is not unit], unit)
    gap = _set_rhythm(draft, time, unit, by_day=bool(hours))
    _set_aggregate(draft, values)
    by_name: dict[str, Line] = {
        key: draft.dataset[key] for key in ("aggregate", "time_marks") if key in draft.dataset
    }
    if not hours and values and all(_rises(draft, each, time, unit) for each in values[:5]):
        draft.fact("cumulative", True, "the first readings only rise, as a meter's register does")
        _suit_a_register(draft)
    # These two are sound only once the whole period, and the interval, are known.
    later = {key: draft.dataset.pop(key) for key in draft.dataset.keys() & {"span", "split"}}
    figures = draft.trial()
    draft.dataset |= later
    if draft.payer and draft.get("unit") and figures["units"] > 1 and "cumulative" in draft.facts:
        draft.paid_fact("cumulative", None, "")  # until the vote, with all that followed from it
        draft.dataset |= by_name
    if draft.payer and draft.get("unit") and figures["units"] > 1:
        trust_the_header(draft, [each for each in columns if each is not unit], time, bool(hours))
        if draft.get("layout") == WIDE and len({*map(_is_level, values)}) > 1:
            draft.doubt("aggregate")  # one meter's name may have set it
    _size(draft, figures, _interval_of_columns(len(hours)) if hours else gap)


def _interval_of_columns(count: int) -> timedelta:
    """A row for each day may have an hour more or less, for the days on which the clock changes."""
    intervals = (timedelta(minutes=each) for each in range(1, 1441) if not 1440 % each)
    return min(intervals, key=lambda each: abs(_DAY / each - count))


def _hours(columns: list[Column]) -> list[int]:
    """Columns named 1 to 24 are hours beside dates, and meters beside times."""
    hours = [*day_columns([each.name for each in columns])]
    times = [each for each in columns if each.is_time] if hours else []
    return hours if times and not _has_clock(times[0]) else []


def _has_clock(column: Column) -> bool:
    """Spreadsheets give a bare date a clock of midnight."""
    times = times_of(column.filled, "day-first").drop_nulls()
    return bool((times != times.dt.truncate("1d")).any())


def _find_time(draft: Draft, columns: list[Column]) -> list[Column]:
    if "time" in draft.given:
        return _named(draft, "time", columns)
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


def _named(draft: Draft, key: str, columns: list[Column]) -> list[Column]:
    """The columns that a given key names. The reader reports any that are absent."""
    given = draft.given[key]
    names = [*map(str, given)] if isinstance(given, list) else [str(given)]
    return [each for name in names for each in columns if each.name.lower() == name.lower()]


def _could_name_series(column: Column) -> bool:
    is_text = bool(column.distinct) and not (column.is_typed or column.mostly(_CLOCK))
    looks_like_ids = column.looks_like_ids and not AMOUNT.search(column.words)
    return looks_like_ids or (is_text and not ABOUT.fullmatch(column.words))


def _parts(column: Column, time: list[Column]) -> bool:
    """Whether its whole numbers tell apart the rows of one time, or so far never vary."""
    if not (time and column.mostly(r"^[1-9]\d*$")) or ABOUT.fullmatch(column.words):
        return False
    rows = len(column.cells)
    is_key = 10 * _timed(time, column).height > 9 * rows > 18 * _timed(time, None).height
    return column.distinct == 1 or (is_key and 3 * column.distinct < rows)


def _is_wide(draft: Draft, columns: list[Column], time: list[Column]) -> bool:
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
        may_be_meters = all(each.is_number and not _parts(each, time) for each in ids)
        has_a_row_a_time = bool(time) and 10 * _timed(time, None).height > 9 * len(ids[0].cells)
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
        return _could_name_series(column)
    if _is_numbered(column):  # it may be a register, unless it parts the rows of a time
        return is_odd and column.distinct > 1 and _parts(column, time)
    return is_odd and (column.looks_like_ids or _parts(column, time))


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
    """Whether they seem to be different quantities, by their names, signs or sizes."""
    if any(AMOUNT.search(each.words) or LEVEL.search(each.words) for each in columns):
        return True
    table = pl.DataFrame({str(at): each.numbers(None) for at, each in enumerate(columns)})
    sizes = [size or 0 for size in table.median().row(0)]
    return any((each < 0).any() for each in table) or max(sizes) > 20 * min(sizes)


def _propose_wide(draft: Draft, columns: list[Column]) -> list[Column]:
    draft.guess("layout", WIDE, "many columns of numbers are named alike, so each is a meter")
    draft.guess("unit", "meter", "a word for who is protected: the owner of one column")
    draft.guess("values", ["value"], "this only names the channel")
    others = [
        each
        for each in columns
        if is_summary(each.name)
        or (
            re.fullmatch(r"\D+", each.name)
            and (NO_METER.search(each.words) or (each.distinct and not each.is_number))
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


def _find_values(draft: Draft, columns: list[Column], unit: Column | None) -> list[Column]:
    if "values" in draft.given:
        return _named(draft, "values", columns)
    numbers = [each for each in columns if each.is_measure and not ABOUT.fullmatch(each.words)]
    values = [each for each in numbers if _varies(each, unit)] or numbers
    named = [each for each in numbers if AMOUNT.search(each.words)]
    amounts = [each for each in values if each in named]
    reason = "named as energy or another amount" if amounts else "the numbers that vary"
    if not 0 < len(values := amounts or values) <= _MOST_CHANNELS:
        # Without a unit, a long header may be a list of ids.
        choices = [each.name for each in values if unit]
        draft.choose("values", "Which column holds the readings to forecast?", choices)
        return _named(draft, "values", columns)
    names = [each.name for each in values]
    if unit is None:  # the names may yet be people's
        hint = "if each is a meter, see `layout` in the manual" if values[1:] else "is it an id?"
        draft.fact("values", names, f"{reason}; {hint}")
    else:  # whether a column varies is read from the data
        is_by_name = len(numbers) == 1 or len(values) == len(named) == len(amounts)
        (draft.guess if is_by_name else draft.fact)("values", names, f"what to forecast: {reason}")
    if unit and (left := ", ".join(repr(each.name) for each in numbers if each not in values)):
        draft.warnings.append(f"Not forecast, unless you add them to `values`: {left}")
    return values


def _varies(column: Column, unit: Column | None) -> bool:
    """A floor area or a postcode stays the same within each unit."""
    pairs = pl.DataFrame({"cell": column.cells, "unit": unit.cells if unit else ""})
    units = pairs.group_by("unit").agg(rows=pl.len(), values=pl.col("cell").n_unique())
    return 2 * (units["values"] > 1).sum() > (units["rows"] > 1).sum()


def _timed(time: list[Column], unit: Column | None, **more: pl.Series) -> pl.DataFrame:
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
    """That of at least half the rows, to the minute where a meter's clock may drift."""
    rows = _timed(time, unit)
    gaps = (
        rows.select(pl.col("time").diff().over("unit").dt.total_seconds()).to_series().drop_nulls()
    )
    gaps = gaps.zip_with(gaps < 240, (gaps + 30) // 60 * 60)
    if gaps.is_empty() or 2 * (gaps == (usual := gaps.mode().sort()[0])).sum() < len(gaps):
        return None
    return timedelta(seconds=usual)


def _set_rhythm(
    draft: Draft, time: list[Column], unit: Column | None, by_day: bool
) -> timedelta | None:
    """Returns the usual time between readings."""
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


def _is_level(column: Column) -> bool:
    return bool(LEVEL.search(column.words)) and not AMOUNT.search(column.words)


def _set_aggregate(draft: Draft, values: list[Column]) -> None:
    if any(map(_is_level, values)):
        draft.guess("aggregate", "mean", "a name is that of a level, like power; sum for energy")
    elif any(AMOUNT.search(each.words) for each in values):
        draft.guess("aggregate", "sum", "the name is that of an amount; mean for power")
    elif draft.get("unit"):
        draft.guess("aggregate", "sum", "meters mostly give energy; mean for power or temperature")
    else:
        draft.guess("aggregate", "mean", "no name is that of an amount; sum for energy")


def _rises(draft: Draft, column: Column, time: list[Column], unit: Column | None) -> bool:
    if not time:
        return False
    rows = _timed(time, unit, value=column.numbers(draft.get("decimal")))
    changes = rows.select(pl.col("value").diff().over("unit")).to_series()
    return (changes > 0).sum() > 20 + 50 * (changes < 0).sum()


def _size(draft: Draft, figures: dict[str, Any], interval: timedelta | None) -> None:
    if figures["conflicts"] and not (draft.get("timezone") or figures["offset_times"]):
        draft.warnings.append(
            "Some times have several differing readings, which are averaged. If that is the hour "
            "that the clock repeats in autumn, name its zone, like `timezone: Europe/London`."
        )
    draft.warnings += [f"In the whole data, {doubt}." for doubt in quality_warnings(figures)]
    # A fault is rare, and a home with solar panels exports every sunny day.
    if 200 * figures["negatives"] > figures["readings"]:
        draft.fact("negative", "keep", "many readings are below zero, as exports to the grid are")
    frequency = parse_duration(draft.get("frequency"))
    if figures["units"] == 1 and draft.get("unit"):
        draft.warnings.append(f"{draft.get('unit')!r} has a single id, with nobody to hide among.")
        del draft.dataset["unit"]
    draft.experiment["workload"] = Line("diffusion", "forecasts, and fills gaps")
    if not draft.get("unit") and (draft.get("span") or not draft.get("public")):
        _protect_a_span(draft, min(interval or frequency, frequency))
        _fit_windows(draft, _cut(draft, figures, frequency, with_start=True), frequency)
        draft.trial()  # a span needs more of the spelling declared
        return
    if draft.get("unit") and draft.payer:
        population, shortest = _vote(draft, figures), None
    elif draft.get("unit"):
        population = draft.size(figures["units"], "units")
        shortest = figures["rows"] // figures["units"]
    else:
        warn_of_no_unit(draft, "window of time")
        draft.warnings[-1] += " A reading lies in many windows, so it is hardly protected at all."
        shortest = _cut(draft, figures, frequency)
        population = draft.size(figures["rows"], "steps, and so of windows")
    if shortest is not None:
        _fit_windows(draft, shortest, frequency)
    if population < _MANY_UNITS:
        rate = float(f"{0.005 * population / _MANY_UNITS:.1g}")
        training = Line({"learning_rate": rate}, "follows `population`: low, as noise is large")
        if "population" in draft.facts:  # it would show that figure after the user replaced it
            draft.experiment_fact("training", *training)
        else:
            draft.experiment["training"] = training
        draft.warnings.append(
            "With so few units, noise outweighs most of what they could teach. Expect little "
            "more than the untrained model gives, which follows each unit's own recent days."
        )


def _vote(draft: Draft, figures: dict[str, Any]) -> int:
    """Put the units' votes in place of what was read from the first rows. Gives the population."""
    from dplib.data.proposal.votes import ColumnVotes

    _refuse_too_short(
        draft, figures["rows"] // figures["units"], parse_duration(draft.get("frequency"))
    )
    dataset = draft.settings()
    assert isinstance(dataset, SeriesDataset)
    votes = series_votes(dataset)
    poll = ColumnVotes(draft, len(votes["length"]))
    for question, choices in CHOICES.items():
        poll.ask_choice(question, choices, votes[question])
    outcomes: dict[str, tuple[float, Callable[[str], Any], str]] = {
        "frequency": (0.5, str, "readings are resampled to this"),
        "cumulative": (0.5, {"yes": True}.get, "the readings only rise, as a register's do"),
        "negative": (0.05, {"yes": "keep"}.get, "many units export, and read below zero"),
    }
    for key, (share, value_of, reason) in outcomes.items():
        if key not in draft.given:
            answer, is_voted = poll.choice(key, share)
            draft.paid_fact(key, is_voted and value_of(answer), reason)
            if not is_voted and value_of(answer):
                draft.fact(key, value_of(answer), reason)
    _suit_a_register(draft)
    frequency, (periods, is_voted) = parse_duration(draft.get("frequency")), poll.choice("length")
    _fit_windows(draft, int(float(periods) * steps_per_period(frequency)), frequency)
    if is_voted:
        draft.facts = [key for key in draft.facts if key != "windows"]
    population = poll.settle("units")
    draft.trial()
    return population


def _suit_a_register(draft: Draft) -> None:
    if draft.get("cumulative"):
        draft.guess("aggregate", "sum", "of what was used between readings")
        if draft.get("time_marks"):
            draft.guess("time_marks", "start", "a register is read at an instant")


def _protect_a_span(draft: Draft, interval: timedelta) -> None:
    """A single series has nobody to count, so its deltas follow nothing in the data."""
    draft.guess("span", "1d", "what is protected: the readings of any time of this length")
    draft.fact("interval", format_duration(interval), "the time between readings")
    if draft.get("cumulative"):
        draft.guess("negative", "keep", "masking a fall would tie days to each other")
    if not draft.get("public"):
        budget = {"epsilon": 10, "delta": 1e-5}
        draft.guess("budget", budget, "for all runs together; agree it with the data's owner")
    draft.experiment["privacy"] = Line({"epsilon": 3, "delta": 1e-6}, "for each training")
    draft.warnings.append(
        "No column names people, so this is a single series, and the guarantee is for the readings "
        "of any one `span`. It does not hide habits that recur, or whose series this is. If the "
        "file has several people's readings, name their column in `unit`."
    )


def _cut(
    draft: Draft, figures: dict[str, Any], frequency: timedelta, with_start: bool = False
) -> int:
    """Hold out the end of a single series, and return about how many steps that is."""
    start, end = (datetime.fromisoformat(figures[key]) for key in ("start", "end"))
    first, cut = start.date(), (end - (end - start) / 5).date()
    if end - start > 365 * _DAY:
        first, cut = first.replace(day=1), cut.replace(day=1)
    dates = {"train_start": first.isoformat()} if with_start else {}
    dates["train_end"] = cut.isoformat()
    if with_start and isinstance(own := draft.given.get("split"), dict) and dates.keys() - own:
        dates |= draft.given.pop("split")  # the date that it lacks is read from the data
    draft.fact("split", dates, "about the last fifth is held out")
    return (end - datetime.combine(cut, datetime.min.time())) // frequency


def _fit_windows(draft: Draft, steps: int, frequency: timedelta) -> None:
    """A window of the default 7 periods and 1 must fit in a series, with room to move."""
    period = steps_per_period(frequency)
    if steps >= 10 * period:
        return
    _refuse_too_short(draft, steps, frequency)
    periods = max(3 * steps // (4 * period) - 1, 1)
    horizon = period if steps >= 3 * period else max(period // 4, 1)
    lengths = {"context": periods * period * frequency, "horizon": horizon * frequency}
    windows = {key: format_duration(length) for key, length in lengths.items()}
    draft.experiment_fact("windows", windows, "shorter than usual, to fit in your series")


def _refuse_too_short(draft: Draft, steps: int, frequency: timedelta) -> None:
    if 2 * steps <= 3 * steps_per_period(frequency):
        raise InputError(
            f"{draft.path}: the series are too short to learn from. Each unit needs two days of "
            "readings, or two weeks of daily ones, and a single series five times that."
        )
