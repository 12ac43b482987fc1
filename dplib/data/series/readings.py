"""Turn the rows of any layout into readings: a unit, a time and a value for each channel."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from dplib.data.groups import group_column
from dplib.data.ids import (
    ROUNDED_ID,
    Roster,
    are_rounded,
    are_rounded_floats,
    digits_in_full,
    unquoted,
)
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import open_sources
from dplib.data.io.frames import Tables
from dplib.data.io.numbers import note_separator, parse_numbers
from dplib.data.io.parse_cache import ParseCache, trimmed
from dplib.data.io.parts import prefetch
from dplib.data.io.reader import open_tables
from dplib.data.io.table import Dialect, Table
from dplib.data.io.times import Calendar
from dplib.data.series.config import SeriesFormat
from dplib.data.series.header import DAY, Chunk, Layout, SeriesSpec
from dplib.data.series.meters import meter_codes
from dplib.data.series.timestamps import day_start, parse_times, to_utc
from dplib.data.series.unit_files import UnitFiles
from dplib.errors import InputError

_TIME = pl.col("time")
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "ja", "wahr", "oui", "vrai", "holiday"], "1")
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "nein", "falsch", "non", "faux"], "0")
_FLAGS["no holiday"] = "0"
_NOT_MEASURED = [-999.0, -999.9, -9999.0, -9999.9]  # as weather services mark a missing value


def scan_readings(
    files: Tables,
    spec: SeriesSpec,
    evidence: FormatEvidence,
    counts: Counter[str],
    roster: Roster,
    unit_files: UnitFiles | None = None,
) -> Iterator[tuple[Chunk, pl.DataFrame]]:
    """Yield each chunk with its `row`, `unit`, `time`, `value_N`, any `group:NAME` and `zone`.

    Each of the spec's covariates is in `covariate_N`, where N is its place among all of them.
    With the key `meter`, the column of that name has each row's code from `meter_codes`.
    """
    format = spec.format
    calendar = Calendar(format.date_order)
    owners = _Owners(roster, format)
    dialect = Dialect(format.encoding, decimal=format.decimal, interval=format.interval)
    unpack = unit_files.unpack if unit_files else open_sources
    for table in open_tables(files, spec, dialect, counts, unpack):
        has_rows = False
        owners.of_file = unit_files.unit_of(table) if unit_files else ""
        for written in prefetch(_chunks(table, spec, counts)):
            chunk, times = parse_times(written, calendar, format, evidence, counts)
            if times.height:
                has_rows = True
                chunk, keys = owners.assign(chunk, times, counts)
                if keys.height:
                    yield chunk, _readings(chunk, keys, format, evidence, counts)
        if not (has_rows or table.other_rows):
            raise InputError(f"{table.file}: has a header but no rows. Export it again.")


def _chunks(table: Table, spec: SeriesSpec, counts: Counter[str]) -> Iterator[Chunk]:
    layout = spec.layout(table)
    if layout.ids:
        counts["other_columns"] += len(table.names) - len(layout.used)
    positions = [*range(len(table.names))] if spec.whole else layout.used
    for cells, text in table.batches(positions, layout.column):
        yield Chunk(table.file, layout, table.counted_in, table.separator, cells, text)


def _readings(
    chunk: Chunk,
    keys: pl.DataFrame,
    format: SeriesFormat,
    evidence: FormatEvidence,
    counts: Counter[str],
) -> pl.DataFrame:
    layout = chunk.layout
    keys = keys.with_row_index("row").with_columns(
        chunk.column(at).alias(group_column(name)) for name, at in layout.groups.items()
    )
    note_separator(chunk.separator, chunk.text, chunk.file, evidence)
    values = _values(chunk, format.decimal, evidence)  # one column after another
    for name, at in layout.covariates.items():
        known = pl.lit(None, pl.Float64)
        if at is not None:
            known = pl.lit(read_covariate(chunk, at, format.decimal, evidence))
        if layout.clocks and format.aggregate_of(name) == "sum":  # the amount of the whole day
            known /= len(layout.clocks)
        keys = keys.with_columns(known.alias(covariate_column(format, name)))
    if layout.ids:
        readings = _from_unit_columns(chunk, keys, values, counts)
    elif layout.clocks:
        readings = _from_day_rows(chunk, keys, values, format)
    else:
        readings = keys.with_columns(
            values.slice(channel * keys.height, keys.height).alias(f"value_{channel}")
            for channel in range(len(layout.values))
        )
    if format.timezone and not layout.is_numbered:
        in_utc = pl.when("is_local").then(to_utc(_TIME, format)).otherwise(_TIME)
        readings = readings.with_columns(time=in_utc)
    return _without_skipped_times(chunk, readings, format, counts)


def _values(chunk: Chunk, decimal: str | None, evidence: FormatEvidence) -> pl.Series:
    positions, height = chunk.layout.values, chunk.cells.height
    columns = [chunk.column(position) for position in positions]
    if len({column.dtype for column in columns}) > 1:
        return pl.concat(
            parse_numbers(column, partial(chunk.place, position=at), decimal, evidence)
            for at, column in zip(positions, columns, strict=True)
        )

    def place(cell: int) -> str:
        return chunk.place(cell % height, positions[cell // height])

    return parse_numbers(pl.concat(columns, rechunk=True), place, decimal, evidence)


def covariate_column(format: SeriesFormat, name: str) -> str:
    """What a covariate is called in a table of series."""
    return f"covariate_{format.covariate_names.index(name)}"


def read_covariate(
    chunk: Chunk, position: int, decimal: str | None, evidence: FormatEvidence
) -> pl.Series:
    """A column of numbers or of flags, such as yes and no. Each cell is read by itself."""
    cells = chunk.column(position)
    if not cells.dtype.is_numeric():
        cells = cells.cast(pl.String)
        words = {each: _FLAGS.get(each.strip().lower()) for each in cells.unique().drop_nulls()}
        cells = cells.replace({word: flag for word, flag in words.items() if flag})
    numbers = parse_numbers(cells, partial(chunk.place, position=position), decimal, evidence)
    return numbers.set(numbers.is_in(_NOT_MEASURED).fill_null(False), None)


def _from_unit_columns(
    chunk: Chunk, keys: pl.DataFrame, values: pl.Series, counts: Counter[str]
) -> pl.DataFrame:
    """An empty cell is no row of its unit: the row may be there for the other units' sake."""
    filled = np.flatnonzero(np.isfinite(values.to_numpy()))
    for count in ("readings", "empty_cells"):
        counts[count] += len(values) - len(filled)
    column = filled // keys.height
    return keys[filled - column * keys.height].with_columns(
        unit=pl.Series(chunk.layout.ids, dtype=pl.Categorical).gather(column),
        value_0=values.gather(filled),
    )


def _from_day_rows(
    chunk: Chunk, keys: pl.DataFrame, values: pl.Series, format: SeriesFormat
) -> pl.DataFrame:
    layout = chunk.layout
    past_midnight = keys["time"] != keys["time"].dt.truncate("1d")
    if past_midnight.any():
        raise InputError(
            f"{chunk.place(past_midnight.arg_true()[0], layout.time[0])}: with one day per row, "
            "the date should have no time of day and no offset. Write it as YYYY-MM-DD."
        )
    column, row = np.tile(np.arange(len(layout.clocks)), keys.height), keys["row"].to_numpy()
    row = np.repeat(row, len(layout.clocks))
    clock = pl.lit(pl.Series(layout.clocks).gather(column))
    value = values.gather(column * keys.height + row)
    if not layout.is_numbered:
        return keys[row].with_columns(time=_TIME + clock, value_0=value)

    zone = format.timezone
    days = keys.with_columns(time=day_start(_TIME, zone), end=day_start(_TIME + DAY, zone))
    time: pl.Expr = pl.when(_TIME + clock < pl.col("end")).then(_TIME + clock)
    if format.time_marks == "end" or format.cumulative:
        time += sorted(layout.clocks)[1]
    return days[row].with_columns(time=time, value_0=value).drop("end")


def _without_skipped_times(
    chunk: Chunk, readings: pl.DataFrame, format: SeriesFormat, counts: Counter[str]
) -> pl.DataFrame:
    """Exports with a fixed number of cells a day leave a blank or a zero where there is no time."""
    if not readings["time"].has_nulls():
        return readings
    skipped = readings.filter(_TIME.is_null())
    filled = skipped.filter(pl.any_horizontal(pl.col(r"^value_\d+$").fill_nan(0) != 0))
    if filled.height:
        remedy = (
            "Correct `timezone`, or remove it if the file keeps one offset all year."
            if format.timezone
            else "For the day of 25 hours, set `timezone`."
        )
        raise InputError(
            f"{chunk.place(filled['row'][0], chunk.layout.time[0])}: has a reading at a time that "
            f"this day does not have. {remedy}"
        )
    for count in ("readings", "skipped_times"):
        counts[count] += skipped.height * len(format.values)
    return readings.drop_nulls("time")


class _Owners:
    """Finds whose each reading is. Each id is read once, however many rows and files have it."""

    def __init__(self, roster: Roster, format: SeriesFormat) -> None:
        self._roster = roster
        self._meters = ParseCache(lambda ids: meter_codes(as_names(ids), format).to_frame("code"))
        self.of_file: str | None = ""  # the unit of rows that name none, if they are anybody's
        self._unseen: list[pl.Series] = []
        self._ids = ParseCache(self._read)
        self._header: Layout | None = None
        self._columns: dict[int, str] = {}

    def assign(
        self, chunk: Chunk, times: pl.DataFrame, counts: Counter[str]
    ) -> tuple[Chunk, pl.DataFrame]:
        """The chunk without what is nobody's, and its times with each row's `unit` and `meter`."""
        if chunk.layout.ids:
            return self._with_unit_columns(chunk, counts), times
        if (position := chunk.layout.unit) is None:
            keys = times.with_columns(unit=pl.lit(self.of_file, pl.Categorical))
        else:
            keys = times.with_columns(unit=self._of_rows(chunk, position))
        if (position := chunk.layout.meter) is not None:
            rows = self._meters.rows_of(_as_text(chunk.column(position)).fill_null(""))
            codes = self._meters.parsed["code"].gather(rows)
            keys = keys.with_columns(meter=codes, unit=pl.when(codes.is_not_null()).then("unit"))
        if not keys["unit"].has_nulls():
            return chunk, keys
        counts["unowned_rows"] += keys["unit"].null_count()
        is_owned = keys["unit"].is_not_null()
        return replace(chunk, cells=chunk.cells.filter(is_owned)), keys.filter(is_owned)

    def _read(self, text: pl.Series) -> pl.DataFrame:
        self._unseen.append(text)
        names = as_names(text)
        units = self._roster.units(names).cast(pl.Categorical)
        facts = {"is_named": names.is_not_null(), "is_rounded": are_rounded(unquoted(names))}
        return pl.DataFrame({"unit": units, "digits": digits_in_full(names), **facts})

    def _of_rows(self, chunk: Chunk, position: int) -> pl.Series:
        cells, self._unseen = chunk.column(position), []
        text = _as_text(cells)
        rows = self._ids.rows_of(text)
        parsed = self._ids.parsed
        if rows.has_nulls() or not parsed["is_named"].all():
            is_named = parsed["is_named"].gather(rows).fill_null(False)
        else:
            is_named = parsed["is_named"]
        if not is_named.all():
            raise InputError(
                f"{chunk.place((~is_named).arg_true()[0], position)}: the unit's id is empty. "
                "Every row must say whose it is: fill it in, or remove the row."
            )
        if cells.dtype.is_float() and (is_rounded := are_rounded_floats(cells)).any():
            raise InputError(f"{chunk.place(is_rounded.arg_true()[0], position)}: {ROUNDED_ID}")
        # Most files keep a unit's rows together, and the first of each run speaks for the rest.
        codes = rows.to_numpy()
        starts = pl.Series(np.flatnonzero(np.append(True, codes[1:] != codes[:-1])))
        heads = rows.gather(starts) if 8 * len(starts) < len(rows) else rows
        # Whether an id like 1.5e+07 is exact is decided for each file that has it.
        self._roster.note_digits(parsed["digits"].gather(heads), chunk.file)
        if self._unseen or parsed["is_rounded"].any():
            firsts = rows.arg_unique() if heads is rows else starts.gather(heads.arg_unique())
            is_new = text.gather(firsts).is_in(pl.concat([text.clear(), *self._unseen]).implode())
            firsts = firsts.filter(is_new | parsed["is_rounded"].gather(rows.gather(firsts)))
            ids, lines = as_names(text.gather(firsts)), chunk.cells["line"].gather(firsts)
            # The roster outlives the chunk, and must not keep its cells in memory.
            empty = replace(chunk, cells=pl.DataFrame(), text="")
            place = partial(empty.place_of_line, position=position)
            self._roster.refuse_nobodies(ids, lines, place)
            self._roster.add(ids, lines, place, chunk.file)
        return parsed["unit"].gather(rows)

    def _with_unit_columns(self, chunk: Chunk, counts: Counter[str]) -> Chunk:
        layout, file = chunk.layout, chunk.file
        if layout is not self._header:
            self._header = layout
            ids, positions = pl.Series(layout.ids), pl.Series(layout.values)

            def place(position: int) -> str:
                return f"{file}, column {position + 1}"

            self._roster.refuse_nobodies(ids, positions, place)
            self._roster.add(ids, positions, place, file)
            units = zip(layout.values, self._roster.units(ids), strict=True)
            self._columns = {position: unit for position, unit in units if unit is not None}
            counts["other_columns"] += len(ids) - len(self._columns)
            if not self._columns:
                raise InputError(f"{file}: no column is left for a unit. Check its header.")
        owned = replace(layout, values=[*self._columns], ids=[*self._columns.values()])
        return replace(chunk, layout=owned)


def as_names(cells: pl.Series) -> pl.Series:
    """Ids or groups as trimmed text, null where they are empty."""
    names = trimmed(_as_text(cells))
    # An accent may be typed as one character or as two.
    return names.str.normalize("NFC") if names.str.contains("[^[:ascii:]]").any() else names


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():
        # pandas turns whole-number ids into floats; the household stays the same one.
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String)
