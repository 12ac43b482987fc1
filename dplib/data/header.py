"""Find the wanted columns in a header, and tell the layout from it alone."""

import difflib
import re
import unicodedata
from dataclasses import dataclass
from datetime import timedelta

from dplib.errors import InputError
from dplib.params.datasets import SeriesFormat

_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))?(?:([ap])m)?")
_DAY = timedelta(days=1)


@dataclass(frozen=True)
class Layout:
    """Where each part of a reading is, by position in the header."""

    names: list[str]
    unit: int | None
    time: list[int]
    values: list[int]
    groups: dict[str, int]  # by declared name
    clocks: list[timedelta]  # with one day per row, each value column's time of day
    spare_clock: int | None  # an unused column that may hold the time of day

    @property
    def used(self) -> list[int]:
        positions = [self.unit, *self.time, *self.values, *self.groups.values()]
        return sorted({position for position in positions if position is not None})


@dataclass(frozen=True)
class Wanted:
    """The columns that the settings name."""

    format: SeriesFormat
    groups: tuple[str, ...] = ()

    def absent_from(self, names: list[str]) -> list[tuple[str, str]]:
        """The (key, column) pairs that a candidate header lacks."""
        present = {fold(name) for name in names}
        by_day = len(self.format.values) == 1 and bool(_clock_columns(names))
        return [
            (key, column)
            for key, column in self._columns()
            if fold(column) not in present and not (key == "values" and by_day)
        ]

    def locate(self, names: list[str], file: str) -> Layout:
        """Lay the wanted columns over a header, or say which are missing."""
        if self.absent_from(names):
            raise InputError(f"{file}: {self._explain_absence(names)}")
        format = self.format
        # The clocks win over a column of the channel's name, which would be the day's total.
        clocks = _clock_columns(names) if len(format.values) == 1 else {}
        if len(set(clocks.values())) < len(clocks):
            raise InputError(f"{file}: two columns name the same time of day. Remove one.")
        spare = [i for i, name in enumerate(names) if fold(name) in ("time", "hour")]
        time = [find_column(column, names, file) for column in format.time_columns]
        return Layout(
            names=[name.strip() for name in names],
            unit=find_column(format.unit, names, file) if format.unit else None,
            time=time,
            values=[*clocks] or [find_column(column, names, file) for column in format.values],
            groups={column: find_column(column, names, file) for column in self.groups},
            clocks=_interval_starts([*clocks.values()]),
            spare_clock=next((i for i in spare if i not in time and not clocks), None),
        )

    def _columns(self) -> list[tuple[str, str]]:
        columns = [
            ("unit", self.format.unit),
            *(("time", column) for column in self.format.time_columns),
            *(("values", column) for column in self.format.values),
            *(("group", column) for column in self.groups),
        ]
        return [(key, column) for key, column in columns if column]

    def _explain_absence(self, names: list[str]) -> str:
        absent = self.absent_from(names)
        listed = " or ".join(f"{column!r} (`{key}`)" for key, column in absent)
        found = {key for key, column in self._columns() if fold(column) in map(fold, names)}
        if not found:
            # Nothing shows that this row is a header, so none of it may be quoted.
            return (
                f"no header has a column {listed}. Add a header row, with commas, semicolons, "
                "tabs or bars between the names, or correct those keys."
            )
        key, column = absent[0]
        if key == "values" and _clock_columns(names):
            return "with one day per row there is one channel. Give `values` a single name."
        # A file with one column per meter has ids for a header, and no column for the unit.
        words = {fold(name): name.strip() for name in names if not re.search(r"\d|^\s*$", name)}
        if any(re.search(r"\d[-/.,]\d", name) for name in names):
            words = {}  # a date or a number: the header has run into a row of data
        near = difflib.get_close_matches(fold(column), words, n=1)
        if near and (key != "unit" or "values" in found):
            return f"no column {listed}. Did you mean {words[near[0]]!r}?"
        if words and "unit" in found:
            return f"no column {listed}. Choose from {', '.join([*words.values()][:30])}."
        return f"no column {listed}. Set the key to a name in the file's header."


def fold(name: str) -> str:
    """Reduce a column's name to what matters: not its case, spaces or underscores."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_column(column: str, names: list[str], file: str) -> int:
    """The position of a column that the header has: by its exact name, or else its folded one."""
    exact = [i for i, name in enumerate(names) if name.strip() == column.strip()]
    found = exact or [i for i, name in enumerate(names) if fold(name) == fold(column)]
    if len(found) > 1:
        raise InputError(f"{file}: {len(found)} columns are named {column!r}. Rename all but one.")
    return found[0]


def _clock_columns(names: list[str]) -> dict[int, timedelta]:
    clocks = {}
    for position, name in enumerate(names):
        if match := _CLOCK.fullmatch(fold(name)):
            hours = int(match[1]) % 12 + 12 * (match[4] == "p") if match[4] else int(match[1])
            clock = timedelta(hours=hours, minutes=int(match[2]), seconds=int(match[3] or 0))
            if clock <= _DAY:
                clocks[position] = clock
    return clocks if len(clocks) > 1 else {}


def _interval_starts(clocks: list[timedelta]) -> list[timedelta]:
    """Columns that run from 00:30 to 24:00 (or to a last 00:00) name the ends of intervals."""
    ends = [*clocks[:-1], _DAY] if clocks[-1:] == [timedelta(0)] else sorted(clocks)
    if not ends or ends != [_DAY * (i + 1) / len(ends) for i in range(len(ends))]:
        return clocks
    return [(clock or _DAY) - ends[0] for clock in clocks]
