"""Find the columns of a series in a header, and lay out where each part of a reading is."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property

import polars as pl

from dplib.data.ids import is_summary
from dplib.data.io.parse_cache import PADDING
from dplib.data.io.table import ColumnSpec, Table, find_column
from dplib.data.series.config import SeriesFormat
from dplib.errors import InputError
from dplib.params.fields import fold

_UNNAMED = re.compile(r"(unnamed:\d+)?")
DAY = timedelta(days=1)
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))?(?:([ap])m)?")
_PERIOD = re.compile(r"(|h|hh|he|hr|hour|p|sp|q|qh|period|interval|kwh)(\d{1,3})")
_PERIODS_A_DAY = (24, 48, 96, 144, 288)


@dataclass(frozen=True)
class Layout:
    """Where each part of a reading is, by position in the header."""

    names: list[str]
    time: list[int]
    values: list[int]
    unit: int | None = None
    meter: int | None = None
    groups: dict[str, int] = field(default_factory=dict)  # by declared name
    covariates: dict[str, int | None] = field(default_factory=dict)  # None if the file lacks one
    spare_clock: int | None = None  # an unused column that may hold the time of day
    # With one day per row: each value column's time of day or, if they are numbered, the time
    # from midnight to its start. The two differ on a day when the clock changes.
    clocks: list[timedelta] = field(default_factory=list)
    is_numbered: bool = False
    ids: list[str] = field(default_factory=list)  # with one column per unit: each value column's

    @cached_property
    def readings_from(self) -> set[int]:
        return {at for at in (self.unit, self.meter, *self.time, *self.values) if at is not None}

    @property
    def used(self) -> list[int]:
        covariates = (at for at in self.covariates.values() if at is not None)
        return sorted({*self.readings_from, *self.groups.values(), *covariates})

    def column(self, position: int) -> str:
        """Point at a column, by its number where its name is an id."""
        if self.ids and position not in (*self.time, *self.covariates.values()):
            return f"column {position + 1} (a unit's, unless it is in `other_columns`)"
        return f"column {self.names[position]!r}"


@dataclass(frozen=True)
class Chunk:
    """A batch of a table's rows, with the layout that says what its columns hold."""

    file: str
    layout: Layout
    counted_in: str
    separator: str
    cells: pl.DataFrame  # `line`, and each used column under its position in the header
    text: str  # the rows of delimited text as written, unused columns included

    def column(self, position: int) -> pl.Series:
        return self.cells[str(position)]

    def place(self, row: int, position: int) -> str:
        """Point at a cell without quoting it."""
        return self.place_of_line(self.cells["line"][row], position)

    def place_of_line(self, line: int, position: int) -> str:
        return f"{self.file}, {self.counted_in} {line}, {self.layout.column(position)}"


class SeriesSpec(ColumnSpec):
    """The columns of a series, whose header may also name units or times of day.

    The `covariates` are read too. If they `may_lack`, those that a file does not have are empty.
    `group_remedy` is what to tell a user whose file lacks a group, if no key has named it.
    """

    def __init__(
        self,
        format: SeriesFormat,
        groups: tuple[str, ...] = (),
        whole: bool = False,
        covariates: tuple[str, ...] = (),
        may_lack: bool = False,
        group_remedy: str = "",
    ) -> None:
        keys = {
            "unit": [format.unit] if format.unit and not format.is_by_file else [],
            "time": format.time_columns,
            "values": format.values,
            "meter": [format.meter] if format.meter else [],
            "group": groups,
            "covariates": () if may_lack else covariates,
        }
        super().__init__(
            tuple((key, name) for key in keys for name in keys[key]),
            whole=whole,
            where=format.where,
        )
        self.format, self.groups, self.group_remedy = format, groups, group_remedy
        self.covariates, self.may_lack = covariates, may_lack

    def in_format(self, format: SeriesFormat) -> "SeriesSpec":
        """The same columns, read with other keys."""
        return SeriesSpec(format, self.groups, self.whole, self.covariates, self.may_lack)

    def absent_from(self, names: list[str]) -> list[tuple[str, str]]:
        """The (key, column) pairs that a candidate header lacks."""
        if self.format.is_wide:
            present = {*map(fold, self._with_named_time(names))} if len(names) > 1 else set()
            named = (each for each in self.columns if each[0] in ("time", "covariates"))
            return [(key, name) for key, name in named if fold(name) not in present]
        by_day = len(self.format.values) == 1 and day_columns(names)
        absent = super().absent_from(names)
        return [(key, column) for key, column in absent if not (key == "values" and by_day)]

    def needed_cells(self, names: list[str]) -> int:
        """A row for each day may stop after 24 hours or, where the clock changes, after 23."""
        needed, periods = super().needed_cells(names), _period_columns(names)
        if self.format.layout or needed - 1 not in periods:
            return needed
        day = timedelta(hours=23 if self.format.timezone else 24)
        return 1 + max(at for at, start in periods.items() if start < day)

    def layout(self, table: Table) -> Layout:
        """Find each part of a reading in a table's header, or say which columns are missing."""
        layout, folded = self._layout(table.names, table.file), Counter(map(fold, table.names))
        covariates = {
            name: find_column(name, layout.names, table.file) if folded[fold(name)] else None
            for name in self.covariates
        }
        layout = replace(layout, covariates=covariates)
        # One record's keys must not decide how the others are read.
        if table.is_keyed and (layout.clocks or any(folded[fold(name)] > 1 for name in self.names)):
            raise InputError(
                f"{table.file}: has keys that are times of day, or that differ only in case "
                "or spacing. Write one record for each reading, with the same keys in each."
            )
        return layout

    def _layout(self, names: list[str], file: str) -> Layout:
        if self.absent_from(names):
            raise self._absence_error(names, file)
        format, names = self.format, [name.strip() for name in names]
        if format.is_wide:
            return self._by_unit(names, file)
        spare = [i for i, name in enumerate(names) if fold(name) in ("time", "hour")]
        time = [find_column(column, names, file) for column in format.time_columns]
        layout = Layout(
            names,
            time,
            values=[],
            unit=find_column(self.names[0], names, file) if self.keys[0] == "unit" else None,
            meter=find_column(format.meter, names, file) if format.meter else None,
            groups={column: find_column(column, names, file) for column in self.groups},
        )
        if len(format.values) == 1 and (by_day := self._by_day(layout, file)):
            return by_day
        values = [find_column(column, names, file) for column in format.values]
        return replace(
            layout, values=values, spare_clock=next((i for i in spare if i not in time), None)
        )

    def _by_day(self, layout: Layout, file: str) -> Layout | None:
        format = self.format
        keeps_ends = format.time_marks == "end" or format.cumulative
        # The clocks win over a column of the channel's name, which would be the day's total.
        if columns := _clock_columns(layout.names):
            clocks = [*columns.values()]
            if len(set(clocks)) < len(clocks) and not format.timezone:
                raise InputError(
                    f"{file}: two columns name the same time of day. Remove one or, if it is for "
                    "the day of 25 hours, set `timezone`."
                )
            if format.time_marks != "start" and (ends := _as_ends(clocks)):
                clocks = ends if keeps_ends else [end - min(ends) for end in ends]
            return replace(layout, values=[*columns], clocks=clocks)
        columns = _period_columns(layout.names)
        if not columns or fold(format.values[0]) in map(fold, layout.names):
            return None
        return replace(layout, values=[*columns], clocks=[*columns.values()], is_numbered=True)

    def _by_unit(self, names: list[str], file: str) -> Layout:
        named = self._with_named_time(names)
        time = [find_column(column, named, file) for column in self.format.time_columns]
        format = self.format
        others = {*map(fold, (*format.other_columns, *format.where, *format.covariate_names))}
        columns: dict[str, int] = {}
        for position, name in enumerate(names):
            unit = unicodedata.normalize("NFC", name.strip(PADDING))
            if position in time or fold(unit) in others or _UNNAMED.fullmatch(fold(unit)):
                continue
            if is_summary(unit):
                raise InputError(
                    f"{file}, column {position + 1}: is named like a total or an average, which "
                    "is no unit. List it in `other_columns`, or rename it."
                )
            if columns.setdefault(unit, position) != position:
                raise InputError(
                    f"{file}, column {position + 1}: has the id of column {columns[unit] + 1}. "
                    "Give each unit one column."
                )
        if not columns:
            raise InputError(f"{file}: no column is left for a unit. Check `other_columns`.")
        return Layout(names, time, [*columns.values()], ids=[*columns])

    def _with_named_time(self, names: list[str]) -> list[str]:
        """pandas and R write the times of such a table first, and without a name."""
        first, *rest = map(fold, names)
        time = self.format.time_columns[0]
        is_time = _UNNAMED.fullmatch(first) and 2 * sum(map(bool, rest)) > len(rest)
        return [time, *names[1:]] if is_time and fold(time) not in rest else names

    def _absence_error(self, names: list[str], file: str) -> InputError:
        def error(problem: str, **remedies: list[str]) -> InputError:
            return InputError(f"{file}: {problem}", remedies)

        absent = self.absent_from(names)
        if self.group_remedy and absent[0][0] == "group":
            return error(f"no column {absent[0][1]!r}. {self.group_remedy}")
        listed = " or ".join(f"{column!r} (`{key}`)" for key, column in absent)
        found = {key for key, column in self.columns if fold(column) in map(fold, names)}
        if self.format.is_wide and absent[0][0] == "covariates":
            return error(f"no column {listed}. Set the key to a name in the file's header.")
        if not found or self.format.is_wide:
            # Nothing shows that this row is a header without ids, so none of it may be quoted.
            return error(
                f"no header has a column {listed}. Add a header row, with commas, semicolons, "
                "tabs or bars between the names, or correct those keys."
            )
        key, column = absent[0]
        if key == "values" and _clock_columns(names):
            return error("with one day per row there is one channel. Give `values` a single name.")
        if key == "meter":
            return error(
                f"no column {listed}. Set the key to a name in the file's header or, if each unit "
                "has one meter, to `none`.",
                meter=["none"],
            )
        # A file with one column per meter has ids for a header, and no column for the unit.
        words = {fold(name): name.strip() for name in names if not re.search(r"\d|^\s*$", name)}
        if any(re.search(r"\d[-/.,]\d", name) for name in names):
            words = {}  # a date or a number: the header has run into a row of data
        near = difflib.get_close_matches(fold(column), words, n=1)
        if near and (key != "unit" or "values" in found):
            return error(f"no column {listed}. Did you mean {words[near[0]]!r}?")
        if words and "unit" in found:
            return error(f"no column {listed}. Choose from {', '.join([*words.values()][:30])}.")
        if "unit" in self.keys and found == {"time"}:
            return error(
                f"no column {listed}. If each unit has a column, set `layout: column-per-unit`.",
                layout=["column-per-unit"],
            )
        return error(f"no column {listed}. Set the key to a name in the file's header.")


def day_columns(names: list[str]) -> dict[int, timedelta]:
    """With one day per row, the time of day of each column, by its position. Otherwise empty."""
    return _clock_columns(names) or _period_columns(names)


def _clock_columns(names: list[str]) -> dict[int, timedelta]:
    """Columns such as 00:30 or 1:00 PM, if there are two or more."""
    clocks = {}
    for position, name in enumerate(names):
        if match := _CLOCK.fullmatch(fold(name)):
            hours = int(match[1]) % 12 + 12 * (match[4] == "p") if match[4] else int(match[1])
            clock = timedelta(hours=hours, minutes=int(match[2]), seconds=int(match[3] or 0))
            if clock <= DAY:
                clocks[position] = clock
    return clocks if len(clocks) > 1 else {}


def _period_columns(names: list[str]) -> dict[int, timedelta]:
    """Columns such as hh_0 to hh_47 or H1 to H25, by how long after midnight each begins."""
    numbered: dict[str, dict[int, int]] = defaultdict(dict)
    for position, name in enumerate(names):
        if match := _PERIOD.fullmatch(fold(name)):
            numbered[match[1]][position] = int(match[2])
    for numbers in numbered.values():
        first = min(numbers.values())
        if first > 1 or sorted(numbers.values()) != [*range(first, first + len(numbers))]:
            continue
        for periods in _PERIODS_A_DAY:
            if len(numbers) in (periods, periods * 25 // 24):
                return {at: DAY / periods * (number - first) for at, number in numbers.items()}
    return {}


def _as_ends(clocks: list[timedelta]) -> list[timedelta] | None:
    """Clocks that run from 00:30 to 24:00, or to a last 00:00, name the ends of intervals."""
    ends = [*clocks[:-1], DAY] if clocks[-1] == timedelta(0) else clocks
    in_order = ends if clocks[-1] == timedelta(0) else sorted(ends)
    distinct = [*dict.fromkeys(in_order)]  # a day of 25 hours repeats some
    is_even = distinct == [DAY * (i + 1) / len(distinct) for i in range(len(distinct))]
    return ends if is_even else None
