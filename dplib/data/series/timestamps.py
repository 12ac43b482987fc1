"""Read each row's time, and drop the rows without one: blanks, repeated headers and notes."""

import re
from collections import Counter
from dataclasses import replace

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


def _without_filler(chunk: Chunk, is_untimed: pl.Series, counts: Counter[str]) -> Chunk:
    """Drop and count such rows. Any other row without a time stays, to be refused."""
    layout, dropped = chunk.layout, []
    header = {at: fold(layout.names[at].strip(PADDING)) for at in layout.used}
    text = pl.all().cast(pl.String).fill_null("").str.strip_chars(PADDING)
    untimed = chunk.cells.filter(is_untimed).select(map(str, header)).select(text)
    for row, written in zip(is_untimed.arg_true(), untimed.iter_rows(), strict=True):
        cells = dict(zip(header, written, strict=True))
        time = layout.time[0]
        if not any(written):
            counts["skipped_rows"] += 1
        elif header[time] and fold(cells[time]) == header[time]:  # files joined end to end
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
