"""Present Australian NEM12 as a row for each interval reading.

A 200 record names a meter's data stream, each 300 record below it holds a day of readings, and
400 records give the quality of parts of that day. No library is used: those that exist log the
readings, or read an empty one as zero.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from dplib.data.io.files import Source, join_blocks
from dplib.data.io.table import ColumnSpec, Dialect, Row, Table
from dplib.errors import InputError

# Retailers' portals often leave out the 100 record.
_START = re.compile(r'(?i)\s*"?(100"?,"?NEM12\b|200"?,.*\n\s*"?300"?,"?\d{8}"?,)')
_UNIT = re.compile(r"(?i)([km]?)(wh|varh|vah|w|var|va)")
_POWERS_OF_KILO = {"": -3, "k": 0, "m": 3}
_MINUTES_A_DAY = 1440
_BAD_RECORD = (ArithmeticError, IndexError, ValueError, csv.Error)
_PROBLEMS = {
    "200": "this 200 record lacks its NMI, its suffix or an interval length that divides a day",
    "300": "this 300 record should follow a 200 record, and have a date, a number for each of the "
    "day's intervals and a quality flag",
    "400": "this 400 record should follow a 300 record, and name intervals of that day",
}


class _Stream(NamedTuple):
    nmi: str
    suffix: str
    unit: str
    power_of_ten: int
    minutes: int


class _Day(NamedTuple):
    line: int
    stream: _Stream
    date: datetime
    values: list[Decimal | None]
    flags: list[str]


def open_nem12(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    if _START.match(source.head):
        with source.text() as stream:
            text = join_blocks(iter(partial(stream.read, 10**7), ""), source.name)
        source.allowance.add(text.count("\n"), "rows")
        source.allowance.add(text.count(",") // 2, "rows")
        yield Nem12Table(source.name, text.split("\n"), spec, dialect)


class Nem12Table(Table):
    """Times are in market time, and energy is in kWh. A reading of quality N is missing."""

    counted_in = "line"

    def __init__(self, file: str, lines: list[str], spec: ColumnSpec, dialect: Dialect) -> None:
        names = ["meter", "register", "start_time", "value", "uom", "quality"]
        super().__init__(file, names, spec, dialect)
        self._lines = lines

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        # A declared interval decides alone, since in a single series no day may change another.
        declared = self.dialect.interval and self.dialect.interval // timedelta(minutes=1)
        intervals = {} if declared else self._common_intervals()
        for line, stream, date, values, flags in self._days():
            size, rest = divmod(declared or intervals[stream[:2]], stream.minutes)
            size = size if size and not rest and stream.unit.endswith("h") else 1
            for at in range(0, len(values), size):
                time = (date + timedelta(minutes=at * stream.minutes)).isoformat(" ")
                parts, quality = values[at : at + size], flags[at : at + size]
                is_missing = None in parts or "N" in quality
                number = None if is_missing else float(sum(filter(None, parts)))
                row = (stream.nmi, stream.suffix, time, number, stream.unit, max(quality))
                yield line, [row[position] for position in positions]

    def _common_intervals(self) -> dict[tuple[str, str], int]:
        """A series has one interval, but many meters went from 30 minutes to 5."""
        intervals: dict[tuple[str, str], int] = {}
        for line in self._lines:
            with suppress(*_BAD_RECORD):  # `_days` says where
                if _kind(line) == "200":
                    stream = _stream(_cells(line))
                    intervals[stream[:2]] = math.lcm(intervals.get(stream[:2], 1), stream.minutes)
        return intervals

    def _days(self) -> Iterator[_Day]:
        """Each day, once the 400 records below it have been applied."""
        stream: _Stream | None = None
        day: _Day | None = None
        for number, line in enumerate(self._lines, 1):
            kind = _kind(line)
            if day and kind not in ("400", ""):
                yield day
                day = None
            if kind in ("100", "500", "900") or not line.strip(", "):
                continue
            with suppress(*_BAD_RECORD):
                cells = _cells(line)
                if kind == "200":
                    stream = _stream(cells)
                    continue
                if kind == "300" and stream:
                    day = _day(number, cells, stream)
                    continue
                if kind == "400" and day and 0 < int(cells[1]) <= int(cells[2]) <= len(day.flags):
                    for at in range(int(cells[1]) - 1, int(cells[2])):
                        day.flags[at] = cells[3][0].upper()
                    continue
            problem = _PROBLEMS.get(kind, "is no NEM12 record")
            raise InputError(f"{self.file}, line {number}: {problem}. Export the file again.")
        if day:
            yield day


def _kind(line: str) -> str:
    return line.partition(",")[0].strip().strip('"')


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line]))]


def _stream(cells: list[str]) -> _Stream:
    nmi, suffix, unit, minutes = cells[1], cells[4].upper(), cells[7], int(cells[8])
    if not (nmi and suffix and minutes > 0) or _MINUTES_A_DAY % minutes:
        raise ValueError
    if not (match := _UNIT.fullmatch(unit)):
        return _Stream(nmi, suffix, unit, 0, minutes)
    base = match[2].lower().replace("w", "W").replace("va", "VA")
    return _Stream(nmi, suffix, f"k{base}", _POWERS_OF_KILO[match[1].lower()], minutes)


def _day(line: int, cells: list[str], stream: _Stream) -> _Day:
    count = _MINUTES_A_DAY // stream.minutes
    # The flag is a letter, so a reading too many or too few shows here.
    if not (flag := cells[2 + count][0].upper()).isalpha() or len(cells[1]) != len("YYYYMMDD"):
        raise ValueError
    written = cells[2 : 2 + count]
    values = [Decimal(cell).scaleb(stream.power_of_ten) if cell else None for cell in written]
    return _Day(line, stream, datetime.strptime(cells[1], "%Y%m%d"), values, [flag] * count)
