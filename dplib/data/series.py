"""Read files of readings into one table, on a complete grid of time for each unit."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from dplib.data.files import find_files
from dplib.data.grid import Grid, UnitError, microseconds, place_on_grid, too_coarse
from dplib.data.groups import folded, group_columns, join_groups, with_no_groups, with_one_spelling
from dplib.data.header import Wanted
from dplib.data.quality import Quality
from dplib.data.readings import scan_readings
from dplib.data.spelling import Clues
from dplib.errors import InputError
from dplib.params.datasets import SeriesDataset, SeriesFormat

# Readings wait in buckets of whole units, so that only one bucket is sorted at a time.
_BUCKETS = 64


@dataclass
class _Pile:
    """Everything read from the files, before any rule is applied."""

    buckets: dict[int, list[pl.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    labels: dict[str, list[pl.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    clues: Clues = field(default_factory=Clues)
    counts: Counter[str] = field(default_factory=Counter)


def read_series(
    path: str | Path, format: SeriesFormat, groups: tuple[str, ...] = ()
) -> tuple[pl.DataFrame, Quality]:
    """Read a file, a folder or a glob by the rules in docs/data.md.

    The table has `unit`, `time`, `value_0` and so on (null where missing), and `group:NAME` for
    each of the columns `groups`. It is sorted by unit and time, with a row for every step from
    each unit's first row to its last. Adding or removing a unit never changes another's readings,
    and neither the order of the rows nor their division into files changes a bit.
    """
    files = find_files(path)
    pile = _gather(files, Wanted(format, groups))
    if (settled := pile.clues.settle(format)) != format:
        pile.buckets.clear()
        format, pile = settled, _gather(files, Wanted(settled, groups))

    grids = _place_units(pile, files, format)
    if any(grid.seems_coarse for grid in grids.values()) and all(
        grid.seems_coarse or grid.values.shape[1] == 1 for grid in grids.values()
    ):
        raise InputError(f"{path}: {too_coarse(format)}")
    return _assemble(grids, _latest_groups(pile, sorted(grids)), format), Quality(**pile.counts)


def read_own_series(dataset: SeriesDataset) -> tuple[pl.DataFrame, Quality]:
    """Read a data set's `path`, with its groups from those files or from `group_path`."""
    table, quality = read_series(dataset.path, dataset.format, dataset.inline_groups)
    counts: Counter[str] = Counter()
    table = join_groups(table, dataset, counts)
    return table, replace(quality, **counts)


def add_public(table: pl.DataFrame, dataset: SeriesDataset) -> pl.DataFrame:
    """Append the readings of any `public_path`, with "public" in a column `side`."""
    if not dataset.public_path:
        return table
    find_files(dataset.public_path, "`public_path`")  # so that an error names this key
    public, _ = read_series(dataset.public_path, dataset.format)
    if public.is_empty():
        raise InputError(f"{dataset.public_path}: has no rows. Check `public_path`.")
    public = with_no_groups(public, dataset.groups)
    return pl.concat([table, public.with_columns(side=pl.lit("public"))], how="diagonal")


def summarize(table: pl.DataFrame) -> dict[str, Any]:
    """The figures by which a user can tell that their files were read as they meant."""
    start, end = table.select(start=pl.col("time").min(), end=pl.col("time").max()).row(0)
    return {
        "units": table["unit"].n_unique(),
        "rows": table.height,
        "missing": sum(table[name].null_count() for name in value_columns(table)),
        "start": start and start.isoformat(),
        "end": end and end.isoformat(),
        # polars' sum depends on how the column is chunked.
        "total": float(table["value_0"].fill_null(0).to_numpy().sum()),
    }


def value_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name.startswith("value_")]


def _gather(files: list[Path], wanted: Wanted) -> _Pile:
    pile = _Pile()
    for _, readings in scan_readings(files, wanted, pile.clues, pile.counts):
        for name in group_columns(readings):
            labelled = readings.group_by("unit", group=readings[name])
            pile.labels[name].append(labelled.agg(pl.col("time").max()))
        parts = readings.select(
            "unit", "time", *value_columns(readings), bucket=pl.col("unit").to_physical() % _BUCKETS
        ).partition_by("bucket", include_key=False, as_dict=True)
        for (bucket,), part in parts.items():
            pile.buckets[bucket].append(part)
    return pile


def _each_unit(pile: _Pile) -> Iterator[tuple[str, np.ndarray, list[np.ndarray]]]:
    while pile.buckets:
        bucket = pl.concat(pile.buckets.popitem()[1])
        codes, times = (bucket[name].to_physical().to_numpy() for name in ("unit", "time"))
        channels = [bucket[name].to_numpy() for name in value_columns(bucket)]
        order = np.lexsort((times, codes))
        for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            yield bucket["unit"][int(rows[0])], times[rows], [values[rows] for values in channels]


def _place_units(pile: _Pile, files: list[Path], format: SeriesFormat) -> dict[str, Grid]:
    grids = {}
    for unit, times, channels in _each_unit(pile):
        try:
            grids[unit] = place_on_grid(times, channels, format, pile.counts)
            continue
        except UnitError as error:
            message, time = str(error), error.time
        raise InputError(f"{_find_line(files, format, unit, time)}: {message}")
    return grids


def _find_line(files: list[Path], format: SeriesFormat, unit: str, time: int) -> str:
    """Read again to find a row, which costs less than keeping every reading's line."""
    for chunk, readings in scan_readings(files, Wanted(format), Clues(), Counter()):
        found = readings.filter(pl.col("unit") == unit, pl.col("time").to_physical() == time)
        if found.height:
            return chunk.place(found["row"][0], chunk.layout.time[0])
    return str(files[0])  # the files changed while they were read


def _latest_groups(pile: _Pile, units: list[str]) -> pl.DataFrame:
    """A row for each unit: its id and its groups."""
    table = pl.DataFrame({"unit": units}, schema={"unit": pl.String})
    mixed: set[str] = set()
    for name, parts in pile.labels.items():
        labels = pl.concat(parts).with_columns(
            pl.col("unit").cast(pl.String), folded=folded(pl.col("group"))
        )
        labels = labels.drop_nulls("folded").sort("time", "folded", "group")
        mixed.update(labels.filter(pl.col("folded").n_unique().over("unit") > 1)["unit"])
        latest = labels.group_by("unit").agg(pl.col("group").last().alias(name))
        table = table.join(latest, on="unit", how="left", maintain_order="left")
    pile.counts["mixed_groups"] = len(mixed)
    return with_one_spelling(table)


def _assemble(grids: dict[str, Grid], groups: pl.DataFrame, format: SeriesFormat) -> pl.DataFrame:
    units = groups["unit"].to_list()
    lengths = [grids[unit].values.shape[1] for unit in units]
    times = np.empty(sum(lengths), dtype=np.int64)
    values = np.empty((len(format.values), len(times)))
    for unit, end, length in zip(units, np.cumsum(lengths), lengths, strict=True):
        grid = grids.pop(unit)
        times[end - length : end] = np.arange(grid.first_step, grid.first_step + length)
        values[:, end - length : end] = grid.values
    times *= microseconds(format.frequency)

    owners = pl.Series(np.repeat(np.arange(len(units), dtype=np.uint32), lengths))
    columns = {
        "unit": groups["unit"].gather(owners),
        "time": pl.Series(times).cast(pl.Datetime("us")),
        **{f"value_{i}": pl.Series(row, nan_to_null=True) for i, row in enumerate(values)},
        **{name: groups[name].gather(owners) for name in group_columns(groups)},
    }
    return pl.DataFrame(columns)
