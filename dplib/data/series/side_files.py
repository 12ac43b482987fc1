"""Read public files of covariates, such as weather and holidays, onto the steps of the readings.

No unit's data is seen here. A file may therefore be judged as a whole, and its gaps be bridged.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.frames import FRAME, Data, find_tables
from dplib.data.io.numbers import note_separator
from dplib.data.io.reader import open_tables
from dplib.data.io.table import ColumnSpec, Dialect, Table
from dplib.data.io.times import Calendar
from dplib.data.proposal.preview import Column, peek, times_of
from dplib.data.series.config import SeriesFormat, SideFile
from dplib.data.series.covariates import Timeline, Track
from dplib.data.series.grid import merge_repeats, microseconds
from dplib.data.series.guesses import time_columns
from dplib.data.series.header import DAY, Chunk, Layout
from dplib.data.series.readings import read_covariate
from dplib.data.series.timestamps import day_start, parse_times, to_utc
from dplib.errors import InputError
from dplib.params.fields import fold, parse

Result = TypeVar("Result")

HOLIDAY = re.compile(r"holiday|feiertag|ferien|f[eé]ri[eé]|festivo|feestdag|vacation", re.I)
_KEY = "`covariates`"
_HOUR, _DAY = microseconds(timedelta(hours=1)), microseconds(DAY)
_LONGEST_BRIDGED = 6 * _HOUR
_MOST_STEPS = 20_000_000
_MOST_CONFLICTS = 0.05  # of the times, beyond which the rows are those of several stations
_LONGEST_HOLIDAYS = 100  # days; a list that goes on for longer with hardly a gap is a calendar
_PREVIEWED_ROWS = 2000


@dataclass(frozen=True)
class Preview:
    """A side file's first rows. Without a header, the names are made up."""

    columns: list[Column]
    has_header: bool = True

    def has(self, name: str) -> bool:
        return any(fold(column.name) == fold(name) for column in self.columns)

    @cached_property
    def time(self) -> list[Column]:
        """The column that seems to hold the times, and any other that holds their clocks."""
        return time_columns(self.columns)

    @cached_property
    def seems_a_list(self) -> bool:
        """Whether the rows are of chosen days. A table has clocks, or values for day after day."""
        if len(self.time) != 1:
            return not self.time  # the reader will say that no column has dates
        orders = ("day-first", "month-first")
        ways = (times_of(self.time[0].filled, order).drop_nulls() for order in orders)
        times = min(ways, key=lambda way: (-len(way), way.dt.epoch("s").std() or 0)).unique().sort()
        if (times != times.dt.truncate("1d")).any():
            return False
        is_daily = len(times) > 0.8 * ((times[-1] - times[0]).days + 1)
        has_values = any(each.is_measure or is_flag(each) for each in self.columns)
        return not (is_daily and (has_values or len(times) > _LONGEST_HOLIDAYS))


class Source(NamedTuple):
    """A side file's keys, and the path or the frame that has its rows."""

    keys: SideFile
    data: Data
    seen: Preview | None = None  # its first rows, if they have been looked at

    @property
    def name(self) -> str:
        return FRAME if isinstance(self.data, pl.DataFrame) else str(self.data)


def own_sources(format: SeriesFormat) -> list[Source]:
    """The side files of a data set, which unlike a release's have paths."""
    return [Source(each, str(each.path)) for each in format.side_files]


def given_sources(given: Sequence[Any], format: SeriesFormat) -> list[Source]:
    """Find which of a release's covariates each path, frame or block of keys has."""
    sources: list[Source] = []
    # A flag that a column gave in training may come as a list of dates too.
    lists = [each for each in format.side_files if not each.columns]
    lists += [SideFile(name=name) for name in format.covariate_names if HOLIDAY.search(name)]
    for each in given:
        keys = parse(SideFile, each, _KEY) if isinstance(each, dict) else SideFile()
        data = keys.path if isinstance(each, dict) else each
        if not isinstance(data, str | pl.DataFrame):
            raise InputError(
                f"{_KEY} takes a file's path, a frame, or keys like "
                "{path: weather.csv, timezone: UTC}"
            )
        source = Source(keys, data)
        found = _with_named_columns(source, seen := preview(source), format)
        if not (found or keys.columns) and lists and seen.seems_a_list:
            lists.remove(known := next((x for x in lists if x.name == keys.name), lists[0]))
            found = [_as_released(source, seen, known, ())]
        if not found:
            wanted = " or ".join(map(repr, format.covariate_names))
            raise InputError(
                f"{source.name}: has no column {wanted}. Give its columns the names of the "
                "release's covariates."
            )
        sources += found
    return sources


def _set(keys: SideFile) -> dict[str, Any]:
    return {key: getattr(keys, key) for key in keys.model_fields_set - {"path", "columns"}}


def _with_named_columns(source: Source, seen: Preview, format: SeriesFormat) -> list[Source]:
    """The file once for each side file of the release whose columns it has, with those keys."""
    asked = {*map(fold, source.keys.columns or format.covariate_names)}
    # A list of holidays may well have a column of their names, or its dates, under `holiday`.
    flags = (c for c in seen.columns if not HOLIDAY.search(c.name) or is_flag(c) or c.is_number)
    present = asked & {fold(column.name) for column in flags}
    entries = (*format.side_files, SideFile(columns=format.own_covariates or ("-",)))
    pairs = ((each, [name for name in each.names if fold(name) in present]) for each in entries)
    return [_as_released(source, seen, each, names) for each, names in pairs if names]


def _as_released(source: Source, seen: Preview, known: SideFile, columns: Iterable[str]) -> Source:
    """The release's keys as far as they fit the file, under those that were given with it."""
    keys: dict[str, Any] = {"columns": tuple(columns)}
    keys["where"] = {name: each for name, each in known.where.items() if seen.has(name)}
    if not all(map(seen.has, known.time_columns)):
        keys["time"] = None
    return Source(known.model_copy(update=keys | _set(source.keys)), source.data, seen)


def is_flag(column: Column) -> bool:
    return column.mostly(r"(?i)^([01]([.,]0+)?|true|false|yes|no|[ynft]|ja|nein|(no )?holiday)$")


def _in_any_encoding(read: Callable[[Source], Result], source: Source) -> Result:
    """Only dates and numbers are read, so the encoding of a holiday's name need not be right."""
    try:
        return read(source)
    except InputError as error:
        if source.keys.encoding or "encoding" not in error.remedies:
            raise
    return read(source._replace(keys=source.keys.model_copy(update={"encoding": "cp1252"})))


def preview(source: Source) -> Preview:
    """The first rows of a side file, which may have a single column and no header."""
    return source.seen or _in_any_encoding(_preview, source)


def _preview(source: Source) -> Preview:
    data, encoding = source.data, source.keys.encoding
    if isinstance(data, pl.DataFrame):
        simple = (each for each in data.head(_PREVIEWED_ROWS) if not each.dtype.is_nested())
        kept = (each for each in simple if each.dtype != pl.Object)
        return Preview([Column(each.name, each.cast(pl.String).fill_null("")) for each in kept])
    files = find_tables(data, _KEY)
    try:
        first = peek(str(data), encoding)
        seen = Preview(Column.all_of(first.names, first.cells), first.has_header)
    except InputError:  # it has one column, or the reader will say what is wrong with it
        lone = ColumnSpec((("time", "column_1"),), headerless=(("column_1",),))
        with closing(open_tables(files, lone, Dialect(encoding), Counter())) as tables:
            cells = [str(row[0] or "").strip() for _, row in next(tables).rows()]
        seen = Preview(Column.all_of(["column_1"], [cells]), has_header=False)
    if not seen.has_header and sum(bool(each.distinct) for each in seen.columns) == 1:
        seen = _under_last_title(seen)
    if not any(each.distinct for each in seen.columns):
        raise InputError(f"{source.name}: has a header but no rows. Export it again.")
    return seen


def _under_last_title(seen: Preview) -> Preview:
    """The header of a lone column of dates is the last line above them, if there is one."""
    cells = seen.columns[0].cells
    is_date = times_of(cells, "day-first").is_not_null() | cells.str.contains(r"^\d")
    above = cells.filter(~is_date.cum_max())
    titles = above.filter(above != "")
    return Preview([Column(titles[-1], cells[len(above) :])]) if len(titles) else seen


def read_timeline(sources: Iterable[Source], format: SeriesFormat, is_utc: bool) -> Timeline:
    """The covariates of some side files. Where two have a value for one step, the later counts.

    Args:
        sources: The files.
        format: That of the readings.
        is_utc: Whether the readings' times were converted to UTC, or are as they were written.
    """
    numbers = {fold(name): number for number, name in enumerate(format.covariate_names)}
    tracks: dict[int, Track] = {}
    for source in sources:
        rows = _read(source, format)
        _refuse_other_clock(source, rows, format, is_utc)
        for position, name in enumerate(source.keys.names):
            track, number = _track(source, rows, position, format), numbers[fold(name)]
            tracks[number] = track.over(tracks[number]) if number in tracks else track
    return Timeline(len(numbers), dict(sorted(tracks.items())))


def _read(source: Source, format: SeriesFormat) -> pl.DataFrame:
    """`time` as written unless it has a zone, `is_local`, and each column under its position."""
    keys = source.keys
    headerless: tuple[tuple[str, ...], ...] = ()
    if not (keys.columns and keys.time):
        source = source._replace(seen=preview(source))
    if not (keys.columns or preview(source).seems_a_list):
        raise InputError(
            f"{source.name}: is no list of holidays, since it has times of day or a row for every "
            f"day. Name the columns to read, like {{path: {source.name}, columns: [temperature]}}."
        )
    if not keys.time:
        seen = preview(source)
        names = tuple(column.name for column in seen.columns)
        if not (time := seen.time):
            raise InputError(
                f"{source.name}: no column holds dates and times that dplib can read. Write them "
                f"as YYYY-MM-DD HH:MM:SS, or name their column in `time` under {_KEY}."
            )
        keys = keys.model_copy(update={"time": tuple(column.name for column in time)})
        headerless = () if seen.has_header else (names,)
    spec = ColumnSpec(headerless=headerless, where=keys.where)
    spec = spec.plus("covariates: time", keys.time_columns).plus(
        "covariates: columns", keys.columns
    )

    def read(source: Source) -> pl.DataFrame:
        rows = _rows(source.data, spec, source.keys, format, evidence := FormatEvidence())
        if (settled := evidence.settle(source.keys)) != source.keys:
            return _rows(source.data, spec, settled, format, FormatEvidence())
        return rows

    try:
        rows = _in_any_encoding(read, source._replace(keys=keys))
    except InputError as error:
        if not error.remedies:
            raise
        key, [way, *_] = next(iter(error.remedies.items()))
        raise InputError(
            f"{error} For a file of covariates, the key goes beside its path, like "
            f"{{path: {source.name}, {key}: {way}}}"
        ) from None
    if rows.is_empty():
        raise InputError(f"{source.name}: has a header but no rows. Export it again.")
    return rows


def _rows(
    data: Data, spec: ColumnSpec, keys: SideFile, format: SeriesFormat, evidence: FormatEvidence
) -> pl.DataFrame:
    calendar, counts, parts = Calendar(keys.date_order), Counter[str](), []
    # With any zone, `parse_times` says which of the times have none of their own.
    rules = format.model_copy(
        update={"date_order": keys.date_order, "time_marks": keys.time_marks, "timezone": "UTC"}
    )
    dialect = Dialect(keys.encoding, decimal=keys.decimal)
    for table in open_tables(find_tables(data, _KEY), spec, dialect, counts):
        positions, clocks = spec.locate(table.names, table.file), len(keys.time_columns)
        _refuse_readings(table, keys, format)
        time, columns = positions[:clocks], positions[clocks:]
        # In a list of dates, a cell that begins with a digit is no note either.
        layout = Layout(table.names, time, columns or time)
        for cells, text in table.batches(layout.used, layout.column):
            chunk = Chunk(table.file, layout, table.counted_in, table.separator, cells, text)
            chunk, times = parse_times(chunk, calendar, rules, evidence, counts)
            note_separator(chunk.separator, chunk.text, chunk.file, evidence)
            values = {
                str(number): read_covariate(chunk, at, keys.decimal, evidence)
                for number, at in enumerate(columns)
            }
            parts.append(times.select("time", "is_local", **values))
    return pl.concat(parts) if parts else pl.DataFrame()


def _refuse_readings(table: Table, keys: SideFile, format: SeriesFormat) -> None:
    """A data set's side file reaches every unit, so it must not hold any unit's own rows."""
    names = {*map(fold, table.names)}
    has_ids = format.unit and fold(format.unit) in names and not format.layout
    if keys.path and (has_ids or names.issuperset(map(fold, format.values))):
        raise InputError(
            f"{table.file}: has the column {format.unit if has_ids else format.values[0]!r} of the "
            "readings, but a file of `covariates` is public and the same for every unit. Put a "
            "unit's own covariates in its rows of `path`, and write `covariates: [temperature]`. "
            "If this column is something else, rename it."
        )


def _refuse_other_clock(
    source: Source, rows: pl.DataFrame, format: SeriesFormat, is_utc: bool
) -> None:
    """Times in UTC can be joined to those on a wall clock only if that clock's zone is known."""
    if format.timezone or format.frequency == DAY:  # a few hours hardly change a day's mean
        return
    if is_utc and not source.keys.timezone and rows["is_local"].any():
        raise InputError(
            f"{source.name}: its times name no zone, and those of the readings do. Give its zone "
            f"beside its path, like {{path: {source.name}, timezone: Europe/London}}."
        )
    if not is_utc and (source.keys.timezone or not rows["is_local"].all()):
        raise InputError(
            f"{source.name}: its times have a zone, and those of the readings have none. Give the "
            "readings' zone, like `timezone: Europe/London` or `timezone: UTC`. A command takes "
            "it as --set timezone=ZONE."
        )


def _track(source: Source, rows: pl.DataFrame, position: int, format: SeriesFormat) -> Track:
    keys, time = source.keys, pl.col("time")
    name, step = keys.names[position], microseconds(format.frequency)
    value = pl.col(str(position)) if keys.columns else pl.lit(1.0)
    rows = rows.select("time", "is_local", value=value)
    rows = rows.filter(pl.col("value").abs() <= float(np.finfo(np.float32).max))
    if rows.is_empty():
        raise InputError(f"{source.name}, column {name!r}: is empty. Fill it, or name another.")
    are_dates = rows.select((time == time.dt.truncate("1d")).all()).item()
    if not keys.columns or (are_dates and HOLIDAY.search(name) and (rows["value"] == 1).all()):
        rows = _calendar(rows)
    zone = None if format.frequency == DAY and not format.timezone else keys.timezone
    starts, ends, values = _stretches(source, name, rows, zone or format.timezone, format)
    if (ends[-1] - starts[0]) // step > _MOST_STEPS:
        raise InputError(
            f"{source.name}: its times span over {_MOST_STEPS:,} steps. Correct the stray dates, "
            "or remove the years that the readings do not need."
        )
    is_sum = format.aggregate_of(name) == "sum"
    first, steps = _resampled(
        starts, ends, values / (ends - starts) * step if is_sum else values, step
    )
    if not (is_sum or np.isin(values, (0, 1)).all()):
        _bridge_gaps(steps, _LONGEST_BRIDGED // step)
    return Track(first, steps.astype(np.float32))


def _calendar(rows: pl.DataFrame) -> pl.DataFrame:
    """A flag for each day of the years that a list of dates touches."""
    days = rows["time"].dt.truncate("1d").unique().sort()
    first, last = days[0].replace(month=1, day=1), days[-1].replace(month=12, day=31)
    every = pl.datetime_range(first, last, "1d", time_unit="us", eager=True)
    flags = every.is_in(days.implode()).cast(pl.Float64)
    return pl.DataFrame({"time": every, "is_local": rows["is_local"].any(), "value": flags})


def _stretches(
    source: Source, name: str, rows: pl.DataFrame, zone: str | None, format: SeriesFormat
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """When each value begins and ends to hold, in order and in microseconds, and the values."""
    keys, time = source.keys, pl.col("time")
    interval = keys.interval or _usual_interval(rows["time"])
    start, end = (time - interval, time) if keys.time_marks == "end" else (time, time + interval)
    if zone and interval >= DAY:  # a local day may have 23 hours, or 25
        start, end = (
            pl.when("is_local").then(day_start(t, zone)).otherwise(t) for t in (start, end)
        )
    elif zone:
        rules = format.model_copy(update={"timezone": zone, "time_marks": keys.time_marks})
        shift = pl.when("is_local").then(to_utc(time, rules) - time).otherwise(timedelta())
        start, end = start + shift, end + shift
    rows = rows.select("value", start=start.dt.epoch("us"), end=end.dt.epoch("us")).sort("start")
    if rows["start"].has_nulls():
        raise InputError(
            f"{source.name}: has a value at a time that the clocks of {zone} skip. Give the "
            f"file's own zone beside its path, like {{path: {source.name}, timezone: UTC}}."
        )
    times = rows["start"].to_numpy()
    starts, values, conflicts = merge_repeats(times, rows["value"].to_numpy(), Counter())
    if conflicts > 1 + _MOST_CONFLICTS * len(starts):
        raise InputError(
            f"{source.name}, column {name!r}: has several differing values for one time. If they "
            f"are those of several stations, choose one, like {{path: {source.name}, where: "
            "{station: NAME}}. If another column has the hour, write `time: [date, hour]` there."
        )
    ends = rows["end"].to_numpy()[np.searchsorted(times, starts)]
    return starts, np.minimum(ends, np.append(starts[1:], ends[-1])), values


def _usual_interval(times: pl.Series) -> timedelta:
    """The commonest gap between rows, but at most a day. A row without a clock is a whole day's."""
    if (times == times.dt.truncate("1d")).all():
        return DAY
    gaps = times.unique().sort().diff().drop_nulls()
    return min(gaps.mode().sort()[0], DAY) if len(gaps) else timedelta(hours=1)


def _resampled(
    starts: np.ndarray, ends: np.ndarray, values: np.ndarray, step: int
) -> tuple[int, np.ndarray]:
    """The first step, and the mean over time in each step of which at least half is covered.

    Each step is summed by itself, so further rows in the file change no bit of it.
    """
    first, last = int(starts[0] // step), int(-(-ends[-1] // step))
    cuts = np.unique(np.concatenate([np.arange(first, last + 1) * step, starts, ends]))
    owners = np.searchsorted(starts, cuts[:-1], "right") - 1
    shares = np.diff(cuts) / step * ((owners >= 0) & (cuts[:-1] < ends[owners]))
    steps = cuts[:-1] // step - first
    covered, totals = np.bincount(steps, shares), np.bincount(steps, shares * values[owners])
    return first, np.divide(
        totals, covered, out=np.full_like(totals, np.nan), where=covered > 0.499
    )


def _bridge_gaps(values: np.ndarray, longest: int) -> None:
    """Fill each gap of at most `longest` steps along a straight line."""
    known, missing = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values))
    if known.size:
        missing = missing[(missing > known[0]) & (missing < known[-1])]
        after = np.searchsorted(known, missing)
        missing = missing[known[after] - known[after - 1] - 1 <= longest]
        values[missing] = np.interp(missing, known, values[known])
