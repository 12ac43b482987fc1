"""Readings over time, as the stages see them. The table passes through in parts."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from dplib.data.base import Ingested, Reader, with_group_digest
from dplib.data.groups import with_no_groups
from dplib.data.identity import file_hashes, id_hashes
from dplib.data.io.files import find_files
from dplib.data.io.parts import in_parts, is_among, parquet_writer, prefetch
from dplib.data.series.config import SeriesDataset
from dplib.data.series.header import SeriesSpec
from dplib.data.series.identity import sampled_units, stretch_hashes, week_hashes
from dplib.data.series.ingest import Scan, scan_own_series, scan_series, summarize
from dplib.data.series.schema import validated
from dplib.data.series.splits import digest, split_parts
from dplib.data.splits import part_public
from dplib.errors import InputError

if TYPE_CHECKING:
    from dplib.data.series.panel import SeriesSplit


class SeriesReader(Reader[SeriesDataset]):
    def ingest(self, dataset: SeriesDataset, file: Path) -> Ingested:
        hashes: set[str] = set()
        public_hashes: set[str] = set()

        def stored(scan: Scan) -> Iterator[pl.DataFrame]:
            sampled = sampled_units(scan.units["unit"])
            # The ledger may know these readings from before `similar_ids` rewrote their ids.
            written = scan.roster.spellings() if dataset.similar_ids == "same" else {}
            once = sampled_units(written.values())
            written = {unit: id for unit, id in written.items() if id in once}
            for part in scan.parts():
                write(_in_split(part, None, dataset))
                hashes.update(
                    week_hashes(part.filter(is_among(part["unit"], sampled.__contains__)))
                )
                if written:
                    rows = part.filter(is_among(part["unit"], written.__contains__))
                    hashes.update(week_hashes(rows.with_columns(pl.col("unit").replace(written))))
                yield part

        with parquet_writer(file) as write, ThreadPoolExecutor(1) as thread:
            with scan_own_series(dataset, file.parent) as scan:
                # Reading keeps every core busy, and applying the rules only one.
                of_files = thread.submit(file_hashes, dataset.path)
                summary = summarize(stored(scan))
                counts = {key: summary[key] for key in ("units", "rows", "missing")}
                counts |= scan.quality.as_dict()
            for part in _public_parts(dataset, file.parent):
                write(_in_split(part, "public", dataset))
                public_hashes |= self.all_hashes(dataset, part)
        if dataset.public_path:
            public_hashes.update(file_hashes(dataset.public_path))
        return Ingested(counts, sorted(hashes.union(of_files.result())), public_hashes)

    def inspect(self, dataset: SeriesDataset, path: str | None) -> dict[str, Any]:
        # Another file, such as one to forecast, need not have the group columns.
        scanning = (
            scan_series(path, SeriesSpec(dataset.format)) if path else scan_own_series(dataset)
        )
        with scanning as scan:
            return summarize(scan.parts()) | scan.quality.as_dict()

    def split(self, dataset: SeriesDataset, file: Path, folder: Path) -> dict[str, str]:
        names = ["train", "test", "public"] if dataset.public_path else ["train", "test"]
        files = {name: folder / f"{name}.parquet" for name in names}
        with ExitStack() as stack:
            writers = {name: stack.enter_context(parquet_writer(files[name])) for name in names}
            for name, part in prefetch(_split_parts(dataset, pl.scan_parquet(file, glob=False))):
                writers[name](part)
        splits = {name: pl.scan_parquet(files[name], glob=False) for name in names}
        with ThreadPoolExecutor() as threads:
            digests = dict(zip(names, threads.map(digest, splits.values()), strict=True))
        return with_group_digest(digests, dataset, splits.values())

    def open(self, file: Path, cache: Path) -> "SeriesSplit":
        from dplib.data.series.store import open_series  # which loads torch

        return open_series(file, cache)

    def all_hashes(self, dataset: SeriesDataset, rows: pl.DataFrame) -> set[str]:
        stretches = stretch_hashes(rows, dataset.frequency)
        return {*week_hashes(rows), *stretches, *id_hashes(dataset, rows)}


def _public_parts(dataset: SeriesDataset, folder: Path) -> Iterator[pl.DataFrame]:
    if dataset.public_path:
        find_files(dataset.public_path, "`public_path`")  # so that an error names this key
        with scan_series(dataset.public_path, SeriesSpec(dataset.format), folder) as scan:
            yield from (with_no_groups(part, dataset.groups) for part in scan.parts())


def _in_split(part: pl.DataFrame, name: str | None, dataset: SeriesDataset) -> pl.DataFrame:
    return part.with_columns(side=pl.lit(name, pl.String)) if dataset.public_path else part


def _split_parts(dataset: SeriesDataset, table: pl.LazyFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield validated parts, each after its split's name. A later error voids them all."""
    own, public = part_public(table)
    rows = own.select(pl.len()).collect().item()
    for train, test in split_parts(validated(in_parts(own), dataset.format), rows, dataset):
        yield from (("train", train), ("test", test))
    if dataset.public_path:
        try:
            yield from (("public", part) for part in validated(in_parts(public), dataset.format))
        except InputError as error:
            raise InputError(f"In `public_path`: {error}", error.remedies) from None


READER = SeriesReader()
