"""Turn local times into UTC, across the days on which the clock skips an hour or repeats one."""

import numpy as np
import polars as pl

from dplib.data.series.config import SeriesFormat

_INSTANT = pl.duration(microseconds=1)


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
