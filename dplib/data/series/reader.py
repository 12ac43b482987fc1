"""Series as the stages see them: ingested in parts, split, and hashed for digest and identity."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timedelta
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from dplib.data.base import Ingested, Reader, UnitFilter, with_group_digest
from dplib.data.erased import leaving_out
from dplib.data.groups import Grouping, with_no_groups
from dplib.data.identity import file_hashes, id_hashes
from dplib.data.ids import folded_ids
from dplib.data.io.files import find_files
from dplib.data.io.frames import Data
from dplib.data.io.parts import in_parts, is_among, parquet_writer, prefetch
from dplib.data.schema import NO_ROWS, ColumnSchema, enforce
from dplib.data.series.config import SeriesDataset, SeriesFormat, Split
from dplib.data.series.covariates import Timeline, own_columns
from dplib.data.series.grid import microseconds
from dplib.data.series.header import SeriesSpec
from dplib.data.series.ingest import (
    Scan,
    read_with_zones,
    scan_own_series,
    scan_series,
    summarize,
    typical_days,
    value_columns,
)
from dplib.data.series.joining import Coverage, given_timeline, own_timeline
from dplib.data.series.origin import Origin
from dplib.data.series.readings import covariate_column
from dplib.data.splits import is_held_out, part_public
from dplib.errors import InputError

if TYPE_CHECKING:
    from dplib.data.series.panel import SeriesSplit


_TrainAndTest = Iterator[tuple[pl.DataFrame, pl.DataFrame]]
_SAMPLED_UNITS = 64
_WEEK, _READINGS_PER_HASH = timedelta(weeks=1), 24
_LARGEST = float(np.finfo(np.float32).max)


class SeriesReader(Reader[SeriesDataset]):
    def ingest(self, dataset: SeriesDataset, file: Path) -> Ingested:
        hashes: set[str] = set()
        public_hashes: set[str] = set()
        metadata: dict[str, str] = {}

        def stored(scan: Scan) -> Iterator[pl.DataFrame]:
            sampled = _sampled_units(scan.units["unit"])
            # The ledger may know these readings from before `similar_ids` rewrote their ids.
            written = scan.roster.spellings() if dataset.similar_ids == "same" else {}
            once = _sampled_units(written.values())
            written = {unit: id for unit, id in written.items() if id in once}
            for part in scan.parts():
                write(_in_split(part, None, dataset))
                rows = part.filter(is_among(part["unit"], sampled.__contains__))
                hashes.update(_week_hashes(rows))
                if written:
                    rows = part.filter(is_among(part["unit"], written.__contains__))
                    hashes.update(_week_hashes(rows.with_columns(pl.col("unit").replace(written))))
                yield part
            if dataset.meter:
                spellings = _spelt_meters(scan, dataset)
                hashes.update(_meter_hashes(scan, map(_sampled_meters, spellings)))

        with parquet_writer(file, metadata) as write, ThreadPoolExecutor(1) as thread:
            with scan_own_series(dataset, file.parent) as scan:
                # Reading keeps every core busy, and applying the rules only one.
                of_files = thread.submit(file_hashes, dataset.path)
                shared = own_timeline(dataset, scan.counts)
                metadata |= shared.as_metadata() if shared else {}
                coverage = Coverage(dataset, shared)
                summary = summarize(map(coverage.add, stored(scan)))
                coverage.refuse_absent()
                counts = {key: summary[key] for key in ("units", "rows", "missing")}
                counts |= scan.quality | coverage.counts()
            for part in _public_parts(dataset, file.parent):
                write(_in_split(part, "public", dataset))
                public_hashes |= self.all_hashes(dataset, part)
        if dataset.public_path:
            public_hashes.update(file_hashes(dataset.public_path))
        return Ingested(counts, sorted(hashes.union(of_files.result())), public_hashes)

    def inspect(self, dataset: SeriesDataset, path: str | None) -> dict[str, Any]:
        # Another file, such as one to forecast, need not have the group columns.
        spec = SeriesSpec(dataset.format, covariates=dataset.own_covariates, may_lack=True)
        days: list[pl.Series] = []

        def noted(part: pl.DataFrame) -> pl.DataFrame:
            days.append(typical_days(part, dataset))
            return part

        with scan_series(path, spec) if path else scan_own_series(dataset) as scan:
            coverage = Coverage(dataset, own_timeline(dataset, scan.counts))
            summary = summarize(map(coverage.add, map(noted, scan.parts())))
            if not path:
                coverage.refuse_absent()
            summary["typical_day"] = pl.concat(days).median()
            summary |= {"covariates": coverage.figures()} if dataset.covariates else {}
            return summary | scan.quality

    def split(self, dataset: SeriesDataset, file: Path, folder: Path) -> dict[str, str]:
        names = ["train", "test", "public"] if dataset.public_path else ["train", "test"]
        files = {name: folder / f"{name}.parquet" for name in names}
        shared = Timeline.stored_in(file)
        metadata = shared.as_metadata() if shared else None
        with ExitStack() as stack:
            writers = {n: stack.enter_context(parquet_writer(files[n], metadata)) for n in names}
            for name, part in prefetch(_split_parts(dataset, pl.scan_parquet(file, glob=False))):
                writers[name](part)
        splits = {name: pl.scan_parquet(files[name], glob=False) for name in names}
        with ThreadPoolExecutor() as threads:
            digests = dict(zip(names, threads.map(digest, splits.values()), strict=True))
        for name in names if dataset.covariates else ():
            digests[f"{name}_covariates"] = _covariate_digest(splits[name], shared, dataset)
        return with_group_digest(digests, dataset, splits.values())

    def open(self, file: Path, cache: Path) -> "SeriesSplit":
        from dplib.data.series.panel import open_series

        return open_series(file, cache)

    def period(self, dataset: SeriesDataset, split: "SeriesSplit") -> tuple[datetime, datetime]:
        ends = pl.col("time") + pl.col("length") * pl.lit(dataset.frequency)
        return split.units.select(pl.min("time"), end=ends.max()).row(0)

    def all_hashes(self, dataset: SeriesDataset, rows: pl.DataFrame) -> set[str]:
        stretches = _stretch_hashes(rows, dataset.frequency)
        return {*_week_hashes(rows), *stretches, *id_hashes(dataset, rows)}

    def identity_of_units(self, dataset: SeriesDataset, among: UnitFilter) -> set[str]:
        hashes: set[str] = set()
        with scan_series(dataset.path, SeriesSpec(dataset.format)) as scan:
            written = scan.roster.spellings()
            for part in scan.parts():
                rows = part.filter(among(part["unit"]))
                hashes.update(_week_hashes(rows))
                hashes.update(_week_hashes(rows.with_columns(pl.col("unit").replace(written))))
            if dataset.meter:
                own = (each.filter(among(each["unit"])) for each in _spelt_meters(scan, dataset))
                hashes.update(_meter_hashes(scan, own))
        return hashes


READER = SeriesReader()


def read_given(
    data: Data,
    format: SeriesFormat,
    covariates: Sequence[Any],
    option: str,
    origin: Origin | None = None,
    grouping: Grouping | None = None,
) -> tuple["SeriesSplit", dict[str, int], dict[str, str]]:
    """Read what a release is applied to: the series, the quality counts, and each unit's zone.

    Args:
        data: A path or a frame. Its columns may have any of the covariates.
        format: That of the release.
        covariates: Files of covariates, each as a path, a frame, or a block of keys.
        option: How the caller spells the option that gave those, for an error.
        origin: The time from which on only covariates are read.
        grouping: A group to read for each unit.
    """
    from dplib.data.series.panel import SeriesSplit

    table, quality, zones = read_with_zones(data, format, origin, grouping)
    if origin and not any(table[name].count() for name in value_columns(table)):
        raise origin.nothing_before()
    validate_series(table, format)
    shared = given_timeline(data, covariates, format, quality)
    coverage = Coverage(format, shared)
    coverage.add(table)
    if absent := coverage.absent:
        them = "them" if absent[1:] else "it"
        raise InputError(
            f"this release needs {' and '.join(map(repr, absent))}, and no reading has {them}. "
            f"Give {them} in a column of that name beside the readings or, for the period of the "
            f"readings and the time ahead, in a file with {option}"
        )
    return SeriesSplit.from_table(table, shared), quality, zones


def _public_parts(dataset: SeriesDataset, folder: Path) -> Iterator[pl.DataFrame]:
    if dataset.public_path:
        find_files(dataset.public_path, "`public_path`")  # so that an error names this key
        spec = SeriesSpec(dataset.format, covariates=dataset.own_covariates, may_lack=True)
        # Public readings are other people's, whatever their ids.
        with leaving_out(None), scan_series(dataset.public_path, spec, folder) as scan:
            yield from (with_no_groups(part, dataset.groups) for part in scan.parts())


def _in_split(part: pl.DataFrame, name: str | None, dataset: SeriesDataset) -> pl.DataFrame:
    return part.with_columns(side=pl.lit(name, pl.String)) if dataset.public_path else part


def _split_parts(dataset: SeriesDataset, table: pl.LazyFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield validated parts, each after its split's name. A later error voids them all."""
    own, public = part_public(table)
    parts, rows = validated(in_parts(own), dataset.format), own.select(pl.len()).collect().item()
    split = dataset.split
    pairs = _split_units(parts, split) if dataset.unit else _split_time(parts, rows, split)
    for train, test in pairs:
        yield from (("train", train), ("test", test))
    if dataset.public_path:
        try:
            yield from (("public", part) for part in validated(in_parts(public), dataset.format))
        except InputError as error:
            raise InputError(f"In `public_path`: {error}", error.remedies) from None


def digest(table: pl.DataFrame | pl.LazyFrame) -> str:
    """The SHA-256 of what training sees: units, times, and values as float32."""

    def column(name: str) -> Iterator[pl.Series]:
        return (part[name] for part in in_parts(table.select(name)))

    channels = [name for name in table.collect_schema() if name.startswith("value_")]
    rows = table.lazy().select(pl.len()).collect().item()
    sha = sha256(f"series:{rows}:{len(channels)}:".encode())
    runs = (run for units in column("unit") for run in units.rle().struct.unnest().iter_rows())
    for unit, own in groupby(runs, key=lambda run: run[1]):  # a unit may span several parts
        sha.update(f"{sum(length for length, _ in own)}:{len(unit)}:{unit}".encode())
    for times in column("time"):
        sha.update(times.dt.epoch("us").to_numpy().astype("<i8", copy=False).data)
    for name in channels:
        for part in column(name):
            sha.update(_canonical(part.to_numpy()))
    return sha.hexdigest()


def _covariate_digest(table: pl.LazyFrame, shared: Timeline | None, format: SeriesFormat) -> str:
    """The SHA-256 of a split's covariates. A side file counts only for the split's own period."""
    own = own_columns(table.collect_schema())
    sha = sha256(f"covariates:{len(format.covariate_names)}:{own}:".encode())
    for number in own:
        for part in in_parts(table.select(f"covariate_{number}")):
            sha.update(_canonical(part.to_series().to_numpy()))
    step = pl.col("time").dt.epoch("us") // microseconds(format.frequency)
    first, last = table.select(step.min(), last=step.max()).collect().row(0)
    for track in shared.tracks.values() if shared else ():
        sha.update(_canonical(track.at(np.arange(first, last + 1))))
    return sha.hexdigest()


def _canonical(numbers: np.ndarray) -> memoryview:
    values = numbers.astype("<f4")
    # Zero and NaN each have several bit patterns.
    values += 0
    values.view("<u4")[np.isnan(values)] = 0x7FC00000
    return values.data


def _split_units(parts: Iterable[pl.DataFrame], split: Split) -> _TrainAndTest:
    """Held-out units keep their readings from before any dates, which forecasts start from."""
    held_out: dict[str, bool] = {}
    trained = tested = 0
    for part in parts:
        is_test = is_among(
            part["unit"], lambda unit: held_out.setdefault(unit, is_held_out(unit, split))
        )
        train = _between(part.filter(~is_test), split.train_start, split.train_end)
        test = _between(part.filter(is_test), None, split.test_end)
        trained += train.height
        tested += _between(test, split.test_start or split.train_end, None).height
        yield train, test
    if len(held_out) == 1:
        raise InputError(
            "The data has only one unit, so none can be held out. Add more, or remove `unit` to "
            "split the one series by time."
        )
    if len(set(held_out.values())) < 2:
        purpose, change = ("train on", "Lower") if any(held_out.values()) else ("test on", "Raise")
        raise InputError(
            f"The split leaves no unit to {purpose}. {change} `split.test_fraction`, change "
            "`split.seed`, or add units."
        )
    _check_time_is_left(trained, tested, split)


def _split_time(parts: Iterable[pl.DataFrame], rows: int, split: Split) -> _TrainAndTest:
    trained = tested = 0
    for part in parts:
        if split.train_end is None:
            # The settings allow this for public data only, since the cut depends on the length.
            cut = rows - round(split.test_fraction * rows) - trained
            train, test = part[:cut], part[cut:]
        else:
            train = _between(part, split.train_start, split.train_end)
            test = _between(part, split.test_start or split.train_end, split.test_end)
        trained, tested = trained + train.height, tested + test.height
        yield train, test
    _check_time_is_left(trained, tested, split)


def _between(part: pl.DataFrame, start: datetime | None, end: datetime | None) -> pl.DataFrame:
    part = part.filter(pl.col("time") >= start) if start else part
    return part.filter(pl.col("time") < end) if end else part


def _check_time_is_left(trained: int, tested: int, split: Split) -> None:
    remedy = (
        "Move the dates in `split` inside the span that `dplib inspect` shows."
        if split.train_end
        else "Change `split.test_fraction`, or give a longer series."
    )
    for purpose, size in (("train on", trained), ("test on", tested)):
        if not size:
            raise InputError(f"The split leaves no time to {purpose}. {remedy}")


def _sampled_units(units: Iterable[str]) -> set[str]:
    """Pick units by hash, so that two data sets that share many units pick some of the same."""
    return set(sorted(units, key=_hash)[:_SAMPLED_UNITS])


def _spelt_meters(scan: Scan, dataset: SeriesDataset) -> list[pl.DataFrame]:
    """The meters, under each spelling of their ids that would be hashed if they were the units."""
    written = scan.named_meters()
    if dataset.similar_ids != "same":
        return [written]
    return [written, written.with_columns(id=folded_ids(written["id"])).unique()]


def _sampled_meters(meters: pl.DataFrame) -> pl.DataFrame:
    """Pick meters as units are picked. Every unit may have a meter 1, so each counts apart."""
    keys = pl.Series([_hash(id) + _hash(unit) for id, unit in meters["id", "unit"].rows()])
    return meters[keys.cast(pl.String).arg_sort().head(_SAMPLED_UNITS)]


def _meter_hashes(scan: Scan, meters: Iterable[pl.DataFrame]) -> Iterator[str]:
    """The hashes that reading by meter gives, so that a change of `unit` is no fresh budget."""
    for part in scan.meter_parts(pl.concat(meters)):
        yield from _week_hashes(part)


def _week_hashes(table: pl.DataFrame) -> Iterator[str]:
    """A hash of each unit's id with the first readings of each of its weeks.

    Exports that overlap by a week share one. Ids alone would not do: many have a unit called 1.
    """
    for unit, week, values in _beginnings(table, _WEEK):
        yield f"week:{_hash(f'{unit}|{week}|{_rounded(values)}')}"


def _stretch_hashes(table: pl.DataFrame, frequency: timedelta) -> Iterator[str]:
    """A hash of each stretch of steps with no gap, which is the same under another id."""
    for _, stretch, values in _beginnings(table, _READINGS_PER_HASH * frequency):
        if len(values) == _READINGS_PER_HASH:
            yield f"stretch:{_hash(f'{stretch}|{_rounded(values)}')}"


def _beginnings(table: pl.DataFrame, period: timedelta) -> Iterator[tuple[str, int, list[float]]]:
    number = pl.col("time").dt.epoch("us") // microseconds(period)
    periods = table.drop_nulls("value_0").group_by("unit", number)
    rows = periods.agg(pl.col("value_0").head(_READINGS_PER_HASH)).iter_rows()
    return (row for row in rows if len(set(row[2])) > 4)  # flat stretches are alike everywhere


def _rounded(values: list[float]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


def _hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def validate_series(table: pl.DataFrame, format: SeriesFormat) -> None:
    """Refuse a table that the reader could not have made, or that has nothing to learn from."""
    deque(validated([table], format), maxlen=0)


def validated(parts: Iterable[pl.DataFrame], format: SeriesFormat) -> Iterator[pl.DataFrame]:
    """Pass on the parts of such a table, and refuse it as soon as that can be told."""
    last_row: list[pl.DataFrame] = []  # so that order is checked from one part to the next
    usable = np.zeros(len(format.values), dtype=np.int64)
    for part in parts:
        enforce(pl.concat([*last_row, part]), _schema(format, part.columns), {})
        usable += [part[f"value_{channel}"].count() for channel in range(len(usable))]
        last_row = [part.tail(1)] if part.height else last_row
        yield part
    if not last_row:
        raise InputError(NO_ROWS)
    for name, readings in zip(format.values, usable, strict=True):
        if not readings:
            raise InputError(
                f"Column {name!r} has no usable reading: all are empty, negative, or too few to "
                "complete a step. Check `values`, `negative`, `interval` and `aggregate`."
            )


def _schema(format: SeriesFormat, present: list[str]) -> dict[str, ColumnSchema]:
    unit, time = pl.col("unit"), pl.col("time")
    naming = {"named": unit != ""} if format.unit else {"single_series": unit == ""}
    timing = {
        "on_the_grid": time == time.dt.truncate(format.frequency),
        "one_row_per_step": (unit != unit.shift()) | (time.diff() == format.frequency),
    }
    columns = {
        "unit": ColumnSchema(pl.String, {"sorted": unit >= unit.shift(), **naming}),
        "time": ColumnSchema(pl.Datetime("us"), timing),
    }
    measured = {f"value_{channel}": name for channel, name in enumerate(format.values)}
    for column in format.covariate_names:
        if (name := covariate_column(format, column)) in present:
            measured[name] = column
    for name, column in measured.items():
        rules = {"finite": pl.col(name).is_between(-_LARGEST, _LARGEST)}
        if not format.of_column(column).keeps_negatives:
            rules["not_negative"] = pl.col(name) >= 0
        columns[name] = ColumnSchema(pl.Float64, rules, nullable=True)
    return columns
