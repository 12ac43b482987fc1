"""Run a data set's reader as the stages do, and return what it wrote."""

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from dplib.data.kinds import reader_of
from dplib.data.series.header import SeriesSpec
from dplib.data.series.ingest import scan_own_series, scan_series


def ingest(dataset):
    """The ingested table and its figures."""
    with TemporaryDirectory() as folder:
        found = reader_of(dataset).ingest(dataset, file := Path(folder, "records.parquet"))
        return pl.read_parquet(file.read_bytes()), found.quality


def splits_of(dataset, table=None):
    """The splits of an ingested table, which by default is the data set's own."""
    return _split(dataset, table)[0]


def digests_of(dataset, table=None):
    return _split(dataset, table)[1]


def read_series(path, format, groups=()):
    """The table of any files of readings, and the quality counts."""
    with scan_series(path, SeriesSpec(format, groups)) as scan:
        return pl.concat(scan.parts(), rechunk=True), scan.quality


def read_own_series(dataset):
    with scan_own_series(dataset) as scan:
        return pl.concat(scan.parts(), rechunk=True), scan.quality


def read_text(dataset):
    return reader_of(dataset).read(dataset)


def _split(dataset, table):
    with TemporaryDirectory() as folder:
        file = Path(folder, "records.parquet")
        (ingest(dataset)[0] if table is None else table).write_parquet(file)
        digests = reader_of(dataset).split(dataset, file, file.parent)
        files = {name: file.with_stem(name) for name in digests if name != "groups"}
        return {name: pl.read_parquet(files[name].read_bytes()) for name in files}, digests
