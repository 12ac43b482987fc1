"""Read each row's time, drop the rows without one, and turn local times into UTC."""

import re
from collections import Counter
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from dplib.data.ids import is_summary
from dplib.data.io.evidence import Evidence, FormatEvidence
from dplib.data.io.parse_cache import PADDING, trimmed
from dplib.data.io.times import DATE_CLOCK_MARK, Calendar, if_plausible
from dplib.data.series.config import SeriesFormat
from dplib.data.series.header import Chunk
from dplib.errors import InputError
from dplib.params.fields import fold

# A row with another separator lands in one cell, and is no note.
_WHOLE_ROW = re.compile(r"[,;\t|]-?[\d.,]+$")
_MOST_NOTES = 50_000  # in one batch of rows, each of which is judged alone
_INSTANT = pl.duration(microseconds=1)


def _without_filler(chunk: Chunk, is_untimed: pl.Series, counts: Counter[str]) -> Chunk:
    """Drop and count blanks, repeated headers and notes. Other untimed rows stay, to be refused."""
    layout = chunk.layout
    dropped: list[int] = []
    header = {at: fold(layout.names[at].strip(PADDING)) for at in layout.used}
    text = pl.all().cast(pl.String).fill_null("").str.strip_chars(PADDING)
    untimed = chunk.cells.filter(is_untimed).select(map(str, header)).select(text)
    is_blank = untimed.select(pl.all_horizontal(pl.all() == "")).to_series()
    blanks, others = (is_untimed.arg_true().filter(each) for each in (is_blank, ~is_blank))
    counts["skipped_rows"] += len(blanks)
    for row, written in zip(others, untimed.filter(~is_blank).iter_rows(), strict=True):
        cells = dict(zip(header, written, strict=True))
        time = layout.time[0]
        if len(dropped) == _MOST_NOTES:
            raise InputError(
                f"{chunk.place(row, time)}: follows {_MOST_NOTES:,} rows without a time. Remove "
                "them, or correct `time`."
            )
        if header[time] and fold(cells[time]) == header[time]:  # files joined end to end
            if [*map(fold, written)] != [*header.values()]:
                raise InputError(
                    f"{chunk.place(row, time)}: a second header has other columns than the "
                    "first. Keep each table in a file of its own."
                )
            counts["skipped_rows"] += 1
        elif _is_note(cells, chunk):
            counts["note_rows"] += 1
        else:
            break
        dropped.append(row)
    is_kept = pl.repeat(True, chunk.cells.height, eager=True).scatter(dropped, False)
    is_kept.scatter(blanks, False)
    return replace(chunk, cells=chunk.cells.filter(is_kept))


def _is_note(cells: dict[int, str], chunk: Chunk) -> bool:
    layout = chunk.layout
    labels = [cells[at] for at in (layout.unit, *layout.time) if at is not None]
    if any(map(is_summary, labels)):
        return True
    has_reading = any(re.match(r"\W*\d", cells[at]) for at in layout.values)
    return not has_reading and not any(map(_WHOLE_ROW.search, cells.values()))


def parse_times(
    chunk: Chunk,
    calendar: Calendar,
    format: SeriesFormat,
    evidence: FormatEvidence,
    counts: Counter[str],
) -> tuple[Chunk, pl.DataFrame]:
    """The chunk without its filler rows, and each row's `time` and, if some have one, `zone`.

    Times are naive: those with a zone are in UTC, and the others as they are written. With a
    `timezone`, `is_local` marks those that are still to be converted.
    """
    times = _look_up(chunk, calendar)
    if times["time"].has_nulls():
        chunk = _without_filler(chunk, times["time"].is_null(), counts)
        times = _look_up(chunk, calendar)
    if times["time"].has_nulls():
        row = times["time"].is_null().arg_true()[0]
        problem = _explain(chunk, row, format.date_order)
        raise InputError(f"{chunk.place(row, chunk.layout.time[0])}: {problem}")
    if "cache_row" in times and times.height:
        _check_formats(chunk, times["cache_row"], calendar.parsed, format, evidence, counts)
    if "zone" in times:
        counts["offset_times"] += times["zone"].count()
    if format.timezone:  # Unix time is not local, though it names no zone
        is_local = pl.col("zone").is_null() if "zone" in times else pl.col("time").is_not_null()
        is_local &= ~pl.col("is_unix") if "is_unix" in times else True
        times = times.with_columns(is_local=is_local)
        counts["offset_times"] += int(times["is_local"].sum())
    return chunk, times.drop("cache_row", "is_unix", strict=False)


def _look_up(chunk: Chunk, calendar: Calendar) -> pl.DataFrame:
    position, *clock = chunk.layout.time
    cells = chunk.column(position)
    if isinstance(cells.dtype, pl.Datetime) and not clock:
        instant = pl.col("time").dt.epoch("us").cast(pl.Datetime("us"))
        times, zone = cells.to_frame("time").select(if_plausible(instant)), cells.dtype.time_zone
        return times.with_columns(zone=pl.lit(zone)) if zone else times
    text = cells.cast(pl.String)
    if clock:
        text = text + DATE_CLOCK_MARK + chunk.column(clock[0]).cast(pl.String)
    rows = calendar.rows_of(text)
    known = calendar.parsed
    columns = ["time", "zone"] if known["zone"].count() else ["time"]
    columns += ["is_unix"] if known["is_unix"].any() else []
    return pl.DataFrame({"cache_row": rows} | {name: known[name].gather(rows) for name in columns})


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


def _check_formats(
    chunk: Chunk,
    rows: pl.Series,
    known: pl.DataFrame,
    format: SeriesFormat,
    evidence: FormatEvidence,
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
    orders: list[Evidence] = ["day-first", "month-first", "either order"]
    for kind in orders if format.date_order is None and known["order"].count() else ():
        if kind not in evidence.places and len(found := where(known["order"] == kind)):
            evidence.places[kind] = chunk.place(found[0], date)


def to_utc(local: pl.Expr, format: SeriesFormat) -> pl.Expr:
    """The first instant at which the clock shows each time; null if it never does."""
    instant = _instant(local, format.timezone, "earliest")
    if format.time_marks != "end":
        return instant
    # An interval may end at 02:00, though the clock then jumps to 03:00.
    return instant.fill_null(_instant(local - _INSTANT, format.timezone, "earliest") + _INSTANT)


def day_start(date: pl.Expr, zone: str | None) -> pl.Expr:
    """When a local day begins, also where the clock skips midnight."""
    after_yesterday = _instant(date - _INSTANT, zone, "latest") + _INSTANT
    return _instant(date, zone, "earliest").fill_null(after_yesterday)


def repeated_times(times: np.ndarray, format: SeriesFormat) -> list[tuple[int, int]]:
    """Each of one unit's times that has several rows, and a twin on the clock that has none."""
    several = np.unique(times[1:][times[1:] == times[:-1]]) if format.timezone else times[:0]
    if not several.size:
        return []
    time = pl.col("time").cast(pl.Datetime("us"))
    twin = _twin(time, format.timezone)
    if format.time_marks == "end":
        twin = twin.fill_null(_twin(time - _INSTANT, format.timezone) + 1)
    pairs = pl.DataFrame({"time": several}).with_columns(twin=twin).drop_nulls()
    return pairs.filter(~np.isin(pairs["twin"].to_numpy(), times)).rows()


def share_repeated(
    times: np.ndarray, values: np.ndarray, pairs: list[tuple[int, int]], is_register: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """Give each twin a reading, and count those.

    Only the order of the rows tells which reading came first, and that order must not matter.
    So both times get the mean, which keeps the total. A register's lower reading is its first.
    """
    shared = 0
    for time, twin in pairs:
        start, end = np.searchsorted(times, [time, time + 1])
        if end - start < 2:
            continue
        seen = np.unique(values[start:end])
        both = seen[[0, -1]] if is_register else np.full(2, seen.mean())
        times = np.concatenate([times[:start], sorted([time, twin]), times[end:]])
        values = np.concatenate([values[:start], both, values[end:]])
        order = np.argsort(times, kind="stable")
        times, values, shared = times[order], values[order], shared + 1
    return times, values, shared


def _instant(local: pl.Expr, zone: str | None, which: str) -> pl.Expr:
    aware = local.dt.replace_time_zone(zone, ambiguous=pl.lit(which), non_existent="null")
    return aware.dt.epoch("us").cast(pl.Datetime("us"))


def _twin(instant: pl.Expr, zone: str | None) -> pl.Expr:
    """The other instant at which the clock shows the same, in microseconds; null if none."""
    local = instant.dt.convert_time_zone(zone or "UTC").dt.replace_time_zone(None)
    first, last = (_instant(local, zone, which).dt.epoch("us") for which in ("earliest", "latest"))
    return pl.when(first != last).then(first + last - instant.dt.epoch("us"))


class Clock(NamedTuple):
    """How a user's file writes its times."""

    format: SeriesFormat
    zones: dict[str, str]  # of each unit whose times became UTC: Europe/Berlin, or +01:00

    def retime(self, table: pl.DataFrame, as_text: bool) -> pl.DataFrame:
        """A table of `unit` and `time`, with its times on that clock: typed, or `as_text`."""
        if self.format.time_marks == "end":
            table = table.with_columns(pl.col("time") + self.format.frequency)
        if not self.zones:
            return table
        zone, *others = zones = {*self.zones.values()}
        if not as_text:  # a typed column has one zone, and one with a name
            if not table["unit"].is_in([*self.zones]).all():
                return table
            return table.with_columns(_in_zone("UTC" if others or zone[0] in "+-" else zone))
        own = pl.col("unit").replace_strict(self.zones, default=None)
        texts = (pl.when(own == each).then(_written_in(each)) for each in zones)
        return table.with_columns(time=pl.coalesce(*texts, pl.col("time").dt.to_string("%F %T")))


def _in_zone(zone: str) -> pl.Expr:
    return pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone(zone)


def _written_in(zone: str) -> pl.Expr:
    if zone[0] not in "+-":
        return _in_zone(zone).dt.to_string("%F %T%:z")
    offset = datetime.strptime(zone, "%z").utcoffset()
    return (pl.col("time") + offset).dt.to_string("%F %T") + zone
