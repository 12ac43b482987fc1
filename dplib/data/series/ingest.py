"""Read files of readings into one table, on a complete grid of time for each unit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import polars as pl

from dplib.data.groups import (
    Grouping,
    folded,
    group_columns,
    join_groups,
    read_groups,
    with_groups,
    with_one_spelling,
)
from dplib.data.ids import Roster
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.frames import FRAME, Data, find_tables
from dplib.data.io.parts import PART_ROWS
from dplib.data.io.table import ColumnSpec, Dialect
from dplib.data.quality import SERIES_COUNTS, all_counts
from dplib.data.series.config import SeriesDataset, SeriesFormat
from dplib.data.series.conflicts import (
    Conflicts,
    find_conflicts,
    refuse_mixed_rows,
    rows_in_conflict,
)
from dplib.data.series.grid import (
    MAX_STEPS_PER_ROW,
    Grid,
    UnitError,
    drop_missing,
    microseconds,
    place_on_grid,
    too_coarse,
)
from dplib.data.series.header import DAY, Chunk, SeriesSpec
from dplib.data.series.meters import UNNAMED, Meter, add_up, place_meters, split_meters
from dplib.data.series.origin import Origin
from dplib.data.series.readings import as_names, covariate_column, scan_readings
from dplib.data.series.timestamps import repeated_times, share_repeated
from dplib.data.series.unit_files import UnitFiles
from dplib.errors import InputError

# A table may always have this many rows; beyond it, only so many for each row that was read.
FREE_ROWS = 20_000_000
_IN_MEMORY_BYTES = 64_000_000
_LABELS_BETWEEN_MERGES = 16
_CONFLICTED_UNITS = 1000  # that are looked into
BATCH_CELLS = 1_000_000
_CELL_BYTES = 8  # of a time, and of a value


class Scan:
    """Files that have been read and sorted by unit. `parts` then applies the rules."""

    def __init__(
        self,
        path: Data,
        wanted: SeriesSpec,
        scratch: SpooledTemporaryFile[bytes],
        with_zones: bool = False,
        origin: Origin | None = None,
    ) -> None:
        self._files, self._with_zones, self._origin = find_tables(path), with_zones, origin
        named = FRAME if isinstance(path, pl.DataFrame) else path
        self._path = "`path`" if wanted.format.is_by_file else named  # which may hold an id
        self._covariates = wanted.covariates
        self._covariate_columns = [covariate_column(wanted.format, n) for n in wanted.covariates]
        clues = self._gather(wanted, scratch)
        self.doubtful_comma = clues.places.get("comma or thousands")
        if (settled := clues.settle(wanted.format)) != wanted.format:
            self._gather(wanted.in_format(settled), scratch)
        self._format = settled
        self._ids = self._pile.units()
        self.counts["empty_units"] = len(self._unit_columns.difference(self._ids))
        if self._ids.is_empty() and origin:
            raise origin.nothing_before()
        if self._ids.is_empty():
            raise InputError(f"{self._path}: has no reading at all. Export it again.")
        self.roster.check()
        self.units = self._with_latest_groups(self._ids.cast(pl.String).to_frame())

    @property
    def quality(self) -> dict[str, int]:
        """What each rule did, once `parts` has ended."""
        return all_counts(SERIES_COUNTS, self.counts)

    def parts(self) -> Iterator[pl.DataFrame]:
        """Yield the table, some whole units at a time. It is sound only if no error follows.

        It has `unit`, `time`, `value_0` and so on (null where missing), any `covariate_N`, and
        `group:NAME` for each group. It is sorted by unit and time, with a row for every step from
        each unit's first row to its last. Adding or removing a unit never changes another's
        readings, and neither the order of the rows nor their division into files changes a bit.
        """
        grids: list[Grid] = []
        done = rows = given = 0
        some_coarse, all_coarse = False, True
        for grid in self._grids():
            grids.append(grid)
            rows += grid.steps
            some_coarse |= grid.seems_coarse
            all_coarse &= grid.seems_coarse or grid.steps == 1
            if rows > max(FREE_ROWS, MAX_STEPS_PER_ROW * self._pile.rows):
                raise InputError(
                    f"{self._path}: the table would have over {FREE_ROWS:,} rows, nearly all of "
                    "them empty. Raise `frequency`, or correct the stray dates."
                )
            if rows - given >= PART_ROWS or done + len(grids) == self.units.height:
                units = self.units.slice(done, len(grids))
                yield _assemble(grids, units, self._format, self._covariate_columns)
                done, given, grids = done + len(grids), rows, []
        if some_coarse and all_coarse:
            raise InputError(f"{self._path}: {too_coarse(self._format)}")

    def readings(self) -> Iterator[list[Meter]]:
        """Each unit's meters, before any rule."""
        for rows in self._pile.rows_by_unit(self._ids):
            yield split_meters(*rows) if self._format.meter else [Meter(UNNAMED, *rows)]

    def named_meters(self) -> pl.DataFrame:
        """The `unit`, the code in `meter` and each written `id` of the meters that have one."""
        meters = pl.concat(self._meters).unique().filter(pl.col("meter") != UNNAMED)
        return meters.with_columns(pl.col("unit").cast(pl.String))

    def meter_parts(self, chosen: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Some rows of `named_meters`, each as a table whose unit is its `id`. Follows `parts`."""
        ids: dict[tuple[str, int], set[str]] = defaultdict(set)
        for unit, code, id in chosen.select("unit", "meter", "id").rows():
            ids[unit, code].add(id)
        for unit, meters in zip(self._ids, self.readings(), strict=True):
            for meter in meters:
                for id in ids.get((unit, meter.code), ()):
                    grid = place_on_grid(meter.times, meter.channels, self._format, Counter())
                    yield _assemble([grid], pl.DataFrame({"unit": [id]}), self._format, [])

    def zones(self) -> dict[str, str]:
        """Each unit's zone, if it has one: `timezone`, or else that of its latest row."""
        if zone := self._format.timezone:
            return dict.fromkeys(self._ids, zone)
        parts = self._labels.get("zone")
        return dict(_latest(parts).sort("time", "label").drop("time").rows()) if parts else {}

    def _gather(self, wanted: SeriesSpec, scratch: SpooledTemporaryFile[bytes]) -> FormatEvidence:
        scratch.seek(0)
        meter = ["meter"] if wanted.format.meter else []  # which is sorted as a last channel
        rest = [*self._covariate_columns, *meter]
        self._pile = ExternalSorter(scratch, len(wanted.format.values) + len(rest))
        clues = FormatEvidence()
        self.counts: Counter[str] = Counter()
        self._labels: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._meters: list[pl.DataFrame] = []
        self._unit_columns: set[str] = set()
        self.roster = Roster(wanted.format)
        self._unit_files = self._owners_of_files(wanted.format, self.roster)
        for chunk, rows in scan_readings(
            self._files, wanted, clues, self.counts, self.roster, self._unit_files
        ):
            readings = self._origin.cut(rows) if self._origin else rows
            self._pile.add(readings.select("unit", "time", *value_columns(readings), *rest))
            self._unit_columns.update(chunk.layout.ids)
            if (at := chunk.layout.meter) is not None:
                ids = chunk.column(at).gather(readings["row"])
                named = readings.select("unit", "meter", id=ids).unique()
                self._meters.append(named.with_columns(as_names(named["id"])))
                if len(self._meters) > _LABELS_BETWEEN_MERGES:
                    self._meters = [pl.concat(self._meters).unique()]
            zones = ["zone"] if self._with_zones and "zone" in readings else []
            for name in (*group_columns(readings), *zones):
                seen = _latest([readings.select("unit", "time", label=readings[name])])
                labels = self._labels[name]
                labels.append(seen.with_columns(as_names(seen["label"])).drop_nulls("label"))
                if len(labels) > _LABELS_BETWEEN_MERGES:
                    labels[:] = [_latest(labels)]
        return clues

    def _owners_of_files(self, format: SeriesFormat, roster: Roster) -> UnitFiles | None:
        if isinstance(self._files, list) and format.is_by_file:
            return UnitFiles(self._files, format, roster)
        return None

    def _read_again(self, whole: bool = False) -> Iterator[tuple[Chunk, pl.DataFrame]]:
        """Read again to explain an error, which costs less than keeping every reading's line."""
        wanted, roster = SeriesSpec(self._format, whole=whole), Roster(self._format)
        unit_files = self._owners_of_files(self._format, roster)
        return scan_readings(self._files, wanted, FormatEvidence(), Counter(), roster, unit_files)

    def _with_latest_groups(self, units: pl.DataFrame) -> pl.DataFrame:
        mixed: set[str] = set()
        for name in (name for name in self._labels if name != "zone"):
            labels = _latest(self._labels[name]).with_columns(
                pl.col("unit").cast(pl.String), folded=folded(pl.col("label"))
            )
            labels = labels.drop_nulls("folded").sort("time", "folded", "label")
            mixed.update(labels.filter(pl.col("folded").n_unique().over("unit") > 1)["unit"])
            latest = labels.group_by("unit").agg(pl.col("label").last().alias(name))
            units = units.join(latest, on="unit", how="left", maintain_order="left")
        self.counts["mixed_groups"] = len(mixed)
        return with_one_spelling(units)

    def _grids(self) -> Iterator[Grid]:
        slips: dict[tuple[str, int], Conflicts] = {}
        for unit, meters in zip(self._ids, self.readings(), strict=True):
            try:
                grids = place_meters(meters, self._format, self.counts, self._covariates)
            except UnitError as error:
                message, time = str(error), error.time
            else:
                for meter, grid in zip(meters, grids, strict=True):
                    for channel in grid.conflicted:
                        if found := self._conflicts(meter, channel):
                            if found.are_grave:
                                self._refuse_mixed_rows({(unit, meter.code): found})
                            if len(slips) < _CONFLICTED_UNITS:
                                slips[unit, meter.code] = found
                    if self._unit_files:
                        self._unit_files.refuse_copies(unit, grid)
                yield add_up(meters, grids, self.counts)
                continue
            raise InputError(f"{self._find_line(unit, time)}: {message}")
        if slips:
            self._refuse_mixed_rows(slips)

    def _conflicts(self, meter: Meter, channel: int) -> Conflicts | None:
        """By the exact times, since rounding may bring two different instants together."""
        format = self._format.of_column(self._format.values[channel])
        usable = drop_missing(meter.times, meter.channels[channel], format, Counter())
        twins = repeated_times(meter.times, format)
        return find_conflicts(*share_repeated(*usable, twins, format.cumulative)[:2])

    def _refuse_mixed_rows(self, found: dict[tuple[str, int], Conflicts]) -> None:
        try:
            rows = rows_in_conflict(self._read_again(whole=True), found, self._format)
        except InputError:  # an unused column holds lists, say, and need not be read
            rows = rows_in_conflict(self._read_again(), found, self._format)
        are_grave = any(each.are_grave for each in found.values())
        refuse_mixed_rows(*rows, are_grave, len(self._ids) == 1, self._format)

    def _find_line(self, unit: str, time: int | None = None) -> str:
        is_then = time is None or pl.col("time").to_physical() == time
        for chunk, readings in self._read_again():
            found = readings.filter((pl.col("unit") == unit) & is_then)
            if found.height:
                layout = chunk.layout
                if layout.ids:
                    return chunk.place(found["row"][0], layout.values[layout.ids.index(unit)])
                column = layout.time[0] if time is not None or layout.unit is None else layout.unit
                return chunk.place(found["row"][0], column)
        return str(self._path)  # the time was rounded, or the files changed meanwhile


@contextmanager
def scan_series(
    path: Data,
    wanted: SeriesSpec,
    folder: Path | None = None,
    with_zones: bool = False,
    origin: Origin | None = None,
) -> Iterator[Scan]:
    """Large data waits in a file without a name, in `folder` or else among temporary files."""
    most = 0 if isinstance(path, pl.DataFrame) else _IN_MEMORY_BYTES  # 0 keeps all in memory
    with SpooledTemporaryFile(most, dir=str(folder) if folder else None) as scratch:
        yield Scan(path, wanted, scratch, with_zones, origin)


@contextmanager
def scan_own_series(dataset: SeriesDataset, folder: Path | None = None) -> Iterator[Scan]:
    """Scan a data set's `path`, with its groups from those files or from `group_path`."""
    spec = SeriesSpec(dataset.format, dataset.inline_groups, covariates=dataset.own_covariates)
    with scan_series(dataset.path, spec, folder) as scan:
        if dataset.span_hours and not dataset.decimal and scan.doubtful_comma:
            # One day may hold all the evidence, and replacing it would change every other day.
            raise InputError(
                f"{scan.doubtful_comma}: its comma may mark decimals or thousands, and in a single "
                "series no other day may settle that. Set `decimal: comma` or `decimal: point`.",
                {"decimal": ["comma", "point"]},
            )
        scan.units = join_groups(scan.units, dataset, scan.counts, scan.roster)
        yield scan


def read_with_zones(
    path: Data, format: SeriesFormat, origin: Origin | None = None, grouping: Grouping | None = None
) -> tuple[pl.DataFrame, dict[str, int], dict[str, str]]:
    """Read a whole table, with the zone of each unit whose times became UTC, like +01:00.

    This is for answers that go back to the user, so each id is as the files first have it. The
    table has every covariate, which is empty unless the files have a column of its name. It has
    no reading from `origin` on, and it has the group of any `grouping`.
    """
    groups, remedy = _own_group(format, grouping)
    spec = SeriesSpec(
        format, groups, covariates=format.covariate_names, may_lack=True, group_remedy=remedy
    )
    with scan_series(path, spec, with_zones=True, origin=origin) as scan:
        if grouping and grouping.table is not None:
            columns = ColumnSpec((("unit", str(format.unit)), ("sum_by", grouping.column)))
            files = find_tables(grouping.table, grouping.table_option)
            listed = read_groups(files, columns, Dialect(format.encoding), scan.roster)
            scan.units = with_groups(scan.units, listed)
        table, zones = pl.concat(scan.parts(), rechunk=True), scan.zones()
    if format.unit and format.similar_ids == "same":
        written = scan.roster.spellings()
        table = table.with_columns(pl.col("unit").replace_strict(written)).sort("unit", "time")
        zones = {written[unit]: zone for unit, zone in zones.items()}
    return table, scan.quality, zones


def _own_group(format: SeriesFormat, grouping: Grouping | None) -> tuple[tuple[str, ...], str]:
    """The column that the readings need for a grouping, if any, and the remedy if they lack it."""
    if grouping and not format.unit:
        raise InputError(f"a single series has no units to group; leave out {grouping.option}")
    if not grouping or grouping.table is not None:
        return (), ""
    table = f"a table of units that has it in {grouping.table_option}"
    if format.is_wide:
        raise InputError(
            f"with a column for each unit, no column has the {grouping.column!r} of "
            f"{grouping.option}; give {table}"
        )
    return (grouping.column,), f"Correct {grouping.option}, or give {table}."


def summarize(parts: Iterable[pl.DataFrame]) -> dict[str, Any]:
    """The figures by which a user can tell that their files were read as they meant."""
    time = pl.col("time")
    each = pl.concat(
        part.select(
            units=pl.lit(part["unit"].rle().struct.field("value").n_unique(), pl.Int64),
            rows=pl.lit(part.height, pl.Int64),
            missing=pl.lit(sum(part[name].null_count() for name in value_columns(part)), pl.Int64),
            start=time.min(),
            end=time.max(),
            # polars' sum depends on how the column is chunked.
            total=pl.lit(float(part["value_0"].fill_null(0).to_numpy().sum())),
        )
        for part in parts
    )
    start, end = each.select(pl.col("start").min(), pl.col("end").max()).row(0)
    sizes = {name: sum(each[name]) for name in ("units", "rows", "missing")}
    span = {"start": start and start.isoformat(), "end": end and end.isoformat()}
    return sizes | span | {"total": sum(each["total"])}


def typical_days(part: pl.DataFrame, format: SeriesFormat) -> pl.Series:
    """What each unit uses in a day, by the mean of its steps. A level counts for each hour."""
    step = timedelta(hours=1) if format.aggregates[0] == "mean" else format.frequency
    return part.group_by("unit").agg(pl.col("value_0").mean() * (DAY / step))["value_0"]


def value_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name.startswith("value_")]


def _latest(labels: list[pl.DataFrame]) -> pl.DataFrame:
    """The last time at which each unit has each label."""
    return pl.concat(labels).group_by("unit", "label").agg(pl.col("time").max())


def _assemble(
    grids: list[Grid], units: pl.DataFrame, format: SeriesFormat, covariates: list[str]
) -> pl.DataFrame:
    step, stacked = microseconds(format.frequency), [grid.stacked() for grid in grids]
    steps = [
        (grid.first_step + np.arange(rows.shape[1])) * step
        for grid, rows in zip(grids, stacked, strict=True)
    ]
    times, values = np.concatenate(steps), np.concatenate(stacked, axis=1)
    names = [*(f"value_{channel}" for channel in range(len(format.values))), *covariates]
    owners = pl.Series(np.repeat(np.arange(len(grids), dtype=np.uint32), [*map(len, steps)]))
    columns = {
        "unit": units["unit"].gather(owners),
        "time": pl.Series(times).cast(pl.Datetime("us")),
        **{name: pl.Series(row, nan_to_null=True) for name, row in zip(names, values, strict=True)},
        **{name: units[name].gather(owners) for name in group_columns(units)},
    }
    return pl.DataFrame(columns)


@dataclass(frozen=True)
class _Run:
    """A stretch of the file that holds each column in turn, in the order of the units' ids."""

    offset: int
    units: pl.Series  # Categorical
    bounds: np.ndarray  # the row at which each unit begins, and then the end


class ExternalSorter:
    """Takes frames of `unit` (Categorical), `time` and values, and gives each unit's rows back.

    It is a merge sort through a scratch file, so memory stays bounded.
    """

    def __init__(self, scratch: SpooledTemporaryFile[bytes], channels: int) -> None:
        self._scratch = scratch
        self._columns = 1 + channels
        self._batch_rows = BATCH_CELLS // channels + 1
        self._waiting: list[pl.DataFrame] = []
        self._waiting_rows = 0
        self._runs: list[_Run] = []
        self.rows = 0

    def add(self, readings: pl.DataFrame) -> None:
        self._waiting.append(readings)
        self._waiting_rows += readings.height
        self.rows += readings.height
        if self._waiting_rows >= self._batch_rows:
            self._write_run()

    def units(self) -> pl.Series:
        """Every id, in order. Nothing may be added after this."""
        self._write_run()
        none = pl.Series("unit", dtype=pl.Categorical)
        return pl.concat([none, *(run.units for run in self._runs)]).unique().sort()

    def rows_by_unit(self, units: pl.Series) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of `units` in turn: its sorted times, and its values as (channels, times)."""
        rank = _ranks(units)
        ranks = [rank[run.units.to_physical().to_numpy()] for run in self._runs]
        sizes = np.zeros(len(units), dtype=np.int64)
        for run, own in zip(self._runs, ranks, strict=True):
            sizes[own] += np.diff(run.bounds)
        batch = (np.cumsum(sizes) - sizes) // self._batch_rows
        firsts = np.flatnonzero(np.diff(batch, prepend=-1))
        for first, end in zip(firsts, [*firsts[1:], len(units)], strict=True):
            cells = np.empty((self._columns, sizes[first:end].sum()), np.int64)
            owners, filled = [], 0
            for run, own in zip(self._runs, ranks, strict=True):
                low, high = np.searchsorted(own, np.array([first, end]))
                if low < high:
                    bounds = run.bounds[low : high + 1]
                    owners.append(np.repeat(own[low:high], np.diff(bounds)))
                    self._read(run, bounds[0], cells[:, filled : filled + len(owners[-1])])
                    filled += len(owners[-1])
            cells = _sorted_by(np.concatenate(owners), cells)
            for unit in np.split(cells, np.cumsum(sizes[first : end - 1]), axis=1):
                in_order = _sorted_by(unit[0], unit)
                yield in_order[0], in_order[1:].view(np.float64)

    def _read(self, run: _Run, start: int, cells: np.ndarray) -> None:
        for number, column in enumerate(cells):
            self._scratch.seek(run.offset + (number * run.bounds[-1] + start) * _CELL_BYTES)
            self._scratch.readinto(column.data)

    def _write_run(self) -> None:
        if not self._waiting_rows:
            return
        units, *columns = pl.concat(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        codes = units.to_physical().to_numpy()
        sizes = np.bincount(codes)
        present = pl.Series("unit", np.flatnonzero(sizes), pl.UInt32).cat.to(units.dtype).sort()
        bounds = np.append(0, np.cumsum(sizes[present.to_physical().to_numpy()]))
        self._runs.append(_Run(self._scratch.tell(), present, bounds))
        order = _order(_ranks(present).take(codes))
        for column in columns:
            cells = column.to_physical().to_numpy()
            self._scratch.write((cells if order is None else cells.take(order)).data)


def _ranks(units: pl.Series) -> np.ndarray:
    """Each category's place among `units`, in the smallest type, which NumPy sorts by radix."""
    codes = units.to_physical().to_numpy()
    ranks = np.zeros(codes.max(initial=0) + 1, np.min_scalar_type(len(units)))
    ranks[codes] = np.arange(len(units))
    return ranks


def _order(keys: np.ndarray) -> np.ndarray | None:
    """None if they are in order already, as in most files."""
    return None if (keys[1:] >= keys[:-1]).all() else np.argsort(keys, kind="stable")


def _sorted_by(keys: np.ndarray, cells: np.ndarray) -> np.ndarray:
    order = _order(keys)
    return cells if order is None else cells.take(order, axis=1)
