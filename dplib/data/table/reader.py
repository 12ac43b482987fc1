"""Read a table's files into one row for each record."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.columns import ColumnSpec, headerless_columns
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import find_files
from dplib.data.io.records import FileRecords, read_records
from dplib.data.io.table import Dialect
from dplib.data.quality import TableQuality
from dplib.data.records.reader import RecordReader
from dplib.data.records.table import name_by_content, split_keys
from dplib.data.table.columns import parse_records
from dplib.data.table.config import TableDataset, TableFormat
from dplib.data.table.identity import table_hashes
from dplib.data.table.row_keys import refuse_numbered_inputs, whole_rows
from dplib.errors import InputError

_MANY_COPIES = 5

_Derived = Callable[[FileRecords], pl.Series]  # a further column, made from all of a file's columns


class TableReader(RecordReader[TableDataset]):
    """Gives `number:NAME`, `category:NAME` and `label`, by the rules in docs/reference/table-data.md."""

    quality = TableQuality

    def read_files(
        self, dataset: TableDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path = getattr(dataset, key)
        spec = _wanted_labelled(dataset)
        if key != "public_path":
            spec = spec.plus("unit", [dataset.unit] if dataset.unit else [])
            spec = spec.plus("group", dataset.inline_groups)
        is_by_cells = key == "path" and dataset.is_split_by_cells
        by_cells = {"cells": partial(whole_rows, dataset=dataset)} if is_by_cells else {}

        def prepare(records: FileRecords, found: Counter[str]) -> FileRecords:
            if key == "path" and not dataset.unit:
                refuse_numbered_inputs(records)
            return records.owned(roster, found)

        files = find_files(path, f"`{key}`")
        table = _read_columns(files, spec, dataset.format, counts, by_cells, prepare)
        counts["records"] += table.height
        if not table["label"].count():
            raise InputError(f"{path}: every record has an empty label. Check `label`.")
        table = table.drop_nulls("label")
        return name_by_content(table).drop("cells") if by_cells else table

    def read_public(self, dataset: TableDataset, path: str, table: pl.DataFrame) -> pl.DataFrame:
        if not dataset.unit:
            return super().read_public(dataset, path, table)
        spec = _wanted_labelled(dataset)
        ids = partial(FileRecords.any_column, name=dataset.unit)
        rows = _read_columns(find_files(path), spec, dataset.format, Counter(), {"unit": ids})
        return rows.drop_nulls("label")

    def validate(self, dataset: TableDataset, table: pl.DataFrame) -> None:
        from dplib.data.table.schema import validate_table  # pandera is slow to load

        validate_table(table, dataset.format)

    def split_table(self, dataset: TableDataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        if not (dataset.unit or dataset.test_path):
            copies = split_keys(table.filter(pl.col("side").is_null()), dataset).unique_counts()
            if 2 * copies.filter(copies >= _MANY_COPIES).sum() > copies.sum():
                print(
                    f"warning: most rows of {dataset.path} have many copies, and copies stay on "
                    "one side of the split, so the test figures will mislead. Name a column of "
                    "ids in `unit`, or give `test_path`",
                    file=sys.stderr,
                )
        return super().split_table(dataset, table)

    def content_hashes(
        self, dataset: TableDataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterable[str]:
        return table_hashes(dataset, rows, has_units, most)


READER = TableReader()


def read_inputs(
    path: str | Path, format: TableFormat, counts: Counter[str] | None = None
) -> pl.DataFrame:
    """Read `number:NAME` and `category:NAME`, with a row for every record, in file order."""
    files, counts = find_files(path, "the file's name"), Counter() if counts is None else counts
    return _read_columns(files, wanted_inputs(format, format.label), format, counts, {})


def _wanted_labelled(dataset: TableDataset) -> ColumnSpec:
    spec = wanted_inputs(dataset).plus("label", [dataset.label])
    return replace(spec, other_classes=dataset.other_classes)


def wanted_inputs(format: TableFormat, *spare: str) -> ColumnSpec:
    """A file without a header may lack the `spare` columns."""
    spec = ColumnSpec((), headerless_columns(format.columns, *spare))
    return spec.plus("numbers", format.numbers).plus("categories", format.categories)


def _read_columns(
    files: list[Path],
    spec: ColumnSpec,
    format: TableFormat,
    counts: Counter[str],
    more: Mapping[str, _Derived],
    prepare: Callable[[FileRecords, Counter[str]], FileRecords] = lambda records, _: records,
) -> pl.DataFrame:
    evidence, tables = FormatEvidence(), []
    found: Counter[str] = Counter()
    dialect = Dialect(format.encoding, format.quoted, format.decimal)
    for written in read_records(files, replace(spec, whole=bool(more)), dialect, found):
        if not written.rows:
            raise InputError(f"{written.file}: has no records. Export it again, or remove it.")
        if not (records := prepare(written, found)).rows:
            continue
        derived = {name: derive(records) for name, derive in more.items()}
        tables.append(parse_records(records, format, evidence, found).with_columns(**derived))
    if (settled := evidence.settle(format)) != format:
        return _read_columns(files, spec, settled, counts, more, prepare)
    if not tables:
        raise InputError(f"{files[0]}: every id is a total's or is missing. Check `unit`.")
    counts.update(found)
    return pl.concat(tables)
