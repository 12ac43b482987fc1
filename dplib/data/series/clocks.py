"""The columns of a file with one day per row: named like clocks, or numbered through the day."""

import re
from collections import defaultdict
from datetime import timedelta

from dplib.params.fields import fold

DAY = timedelta(days=1)
_CLOCK = re.compile(r"(\d{1,2}):([0-5]\d)(?::([0-5]\d))?(?:([ap])m)?")
_PERIOD = re.compile(r"(|h|hh|he|hr|hour|p|sp|q|qh|period|interval|kwh)(\d{1,3})")
_PERIODS_A_DAY = (24, 48, 96, 144, 288)


def day_columns(names: list[str]) -> dict[int, timedelta]:
    """The time of day of each such column, by its position. Empty for any other layout."""
    return clock_columns(names) or period_columns(names)


def clock_columns(names: list[str]) -> dict[int, timedelta]:
    """Columns such as 00:30 or 1:00 PM, if there are two or more."""
    clocks = {}
    for position, name in enumerate(names):
        if match := _CLOCK.fullmatch(fold(name)):
            hours = int(match[1]) % 12 + 12 * (match[4] == "p") if match[4] else int(match[1])
            clock = timedelta(hours=hours, minutes=int(match[2]), seconds=int(match[3] or 0))
            if clock <= DAY:
                clocks[position] = clock
    return clocks if len(clocks) > 1 else {}


def period_columns(names: list[str]) -> dict[int, timedelta]:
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


def as_ends(clocks: list[timedelta]) -> list[timedelta] | None:
    """Clocks that run from 00:30 to 24:00, or to a last 00:00, name the ends of intervals."""
    ends = [*clocks[:-1], DAY] if clocks[-1] == timedelta(0) else clocks
    in_order = ends if clocks[-1] == timedelta(0) else sorted(ends)
    distinct = [*dict.fromkeys(in_order)]  # a day of 25 hours repeats some
    is_even = distinct == [DAY * (i + 1) / len(distinct) for i in range(len(distinct))]
    return ends if is_even else None
