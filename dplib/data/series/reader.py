"""Readings over time, as the stages see them. The table passes through in parts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from dplib.data.base import Ingested, Reader, with_group_digest
from dplib.data.groups import with_no_groups
from dplib.data.identity import file_marks, marked_units, series_marks, stretch_marks, week_marks
from dplib.data.io.files import find_files
from dplib.data.io.parts import in_parts, is_among, parquet_writer, prefetch
from dplib.data.series.config import SeriesDataset
from dplib.data.series.header import Wanted
from dplib.data.series.ingest import Scan, read_own_series, scan_own_series, scan_series, summarize
from dplib.data.splits import digest, part_public, split_parts
from dplib.errors import InputError

if TYPE_CHECKING:
    from dplib.data.series.panel import SeriesSplit


class SeriesReader(Reader[SeriesDataset]):
    def ingest(self, dataset: SeriesDataset) -> tuple[pl.DataFrame, dict[str, int]]:
        own, rules = read_own_series(dataset)
        public = (_on_side(part, "public", dataset) for part in _public_parts(dataset))
        return pl.concat([_on_side(own, None, dataset), *public]), _size(own) | rules.as_dict()

    def store(self, dataset: SeriesDataset, file: Path) -> Ingested:
        marks: set[str] = set()
        public_marks: set[str] = set()

        def stored(scan: Scan) -> Iterator[pl.DataFrame]:
            marked = marked_units(scan.units["unit"])
            # The ledger may know these readings from before `similar_ids` rewrote their ids.
            written = scan.roster.spellings() if dataset.similar_ids == "same" else {}
            once = marked_units(written.values())
            written = {unit: id for unit, id in written.items() if id in once}
            for part in scan.parts():
                write(_on_side(part, None, dataset))
                marks.update(week_marks(part.filter(is_among(part["unit"], marked.__contains__))))
                if written:
                    rows = part.filter(is_among(part["unit"], written.__contains__))
                    marks.update(week_marks(rows.with_columns(pl.col("unit").replace(written))))
                yield part

        with parquet_writer(file) as write, ThreadPoolExecutor(1) as thread:
            with scan_own_series(dataset, file.parent) as scan:
                # Reading keeps every core busy, and applying the rules only one.
                of_files = thread.submit(file_marks, dataset.path)
                counts = _size(stored(scan)) | scan.quality.as_dict()
            for part in _public_parts(dataset, file.parent):
                write(_on_side(part, "public", dataset))
                public_marks |= self.every_mark(dataset, part)
        if dataset.public_path:
            public_marks.update(file_marks(dataset.public_path))
        return Ingested(counts, sorted(marks.union(of_files.result())), public_marks)

    def inspect(self, dataset: SeriesDataset, path: str | None) -> dict[str, Any]:
        # Another file, such as one to forecast, need not have the group columns.
        scanning = scan_series(path, Wanted(dataset.format)) if path else scan_own_series(dataset)
        with scanning as scan:
            return summarize(scan.parts()) | scan.quality.as_dict()

    def split(self, dataset: SeriesDataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        splits = defaultdict(list)
        for side, part in _sides(dataset, table):
            splits[side].append(part)
        return {side: pl.concat(parts) for side, parts in splits.items()}

    def store_splits(self, dataset: SeriesDataset, file: Path, folder: Path) -> dict[str, str]:
        names = ["train", "test", "public"] if dataset.public_path else ["train", "test"]
        files = {side: folder / f"{side}.parquet" for side in names}
        with ExitStack() as stack:
            writers = {side: stack.enter_context(parquet_writer(files[side])) for side in names}
            for side, part in prefetch(_sides(dataset, pl.scan_parquet(file, glob=False))):
                writers[side](part)
        splits = {side: pl.scan_parquet(files[side], glob=False) for side in names}
        with ThreadPoolExecutor() as threads:
            digests = dict(zip(names, threads.map(digest, splits.values()), strict=True))
        return with_group_digest(digests, dataset, splits.values())

    def open(self, file: Path, cache: Path) -> "SeriesSplit":
        from dplib.data.series.store import open_series  # which loads torch

        return open_series(file, cache)

    def digest(self, side: pl.DataFrame) -> str:
        return digest(side)

    def marks(self, dataset: SeriesDataset, table: pl.DataFrame) -> list[str]:
        return series_marks(dataset.path, part_public(table)[0])

    def every_mark(self, dataset: SeriesDataset, rows: pl.DataFrame) -> set[str]:
        from dplib.data.overlap import id_marks

        stretches = stretch_marks(rows, dataset.frequency)
        return {*week_marks(rows), *stretches, *id_marks(dataset, rows)}

    def public_marks(self, dataset: SeriesDataset, path: str, table: pl.DataFrame) -> set[str]:
        return {*file_marks(path), *self.every_mark(dataset, part_public(table)[1])}


def _size(table: pl.DataFrame | Iterable[pl.DataFrame]) -> dict[str, int]:
    summary = summarize(table)
    return {key: summary[key] for key in ("units", "rows", "missing")}


def _public_parts(dataset: SeriesDataset, folder: Path | None = None) -> Iterator[pl.DataFrame]:
    if dataset.public_path:
        find_files(dataset.public_path, "`public_path`")  # so that an error names this key
        with scan_series(dataset.public_path, Wanted(dataset.format), folder) as scan:
            yield from (with_no_groups(part, dataset.groups) for part in scan.parts())


def _on_side(part: pl.DataFrame, side: str | None, dataset: SeriesDataset) -> pl.DataFrame:
    return part.with_columns(side=pl.lit(side, pl.String)) if dataset.public_path else part


def _sides(
    dataset: SeriesDataset, table: pl.DataFrame | pl.LazyFrame
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Validated parts of each side. They are sound only if this ends without error."""
    from dplib.data.series.schema import validated

    own, public = part_public(table)  # type: ignore[type-var]
    rows = own.lazy().select(pl.len()).collect().item()
    for train, test in split_parts(validated(in_parts(own), dataset.format), rows, dataset):
        yield from (("train", train), ("test", test))
    if dataset.public_path:
        try:
            yield from (("public", part) for part in validated(in_parts(public), dataset.format))
        except InputError as error:
            raise InputError(f"In `public_path`: {error}", error.remedies) from None


READER = SeriesReader()
