"""Read a table's files into one row for each record."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.columns import Wanted, layouts_of
from dplib.data.io.dialect import FormatEvidence
from dplib.data.io.files import find_files
from dplib.data.io.formats import Dialect
from dplib.data.io.sheets import Sheet, read_sheets
from dplib.data.quality import TableQuality
from dplib.data.records.reader import RecordReader
from dplib.data.records.table import name_by_content, split_keys
from dplib.data.table.columns import parse_sheet
from dplib.data.table.config import TableDataset, TableFormat
from dplib.data.table.identity import table_hashes
from dplib.data.table.row_keys import refuse_numbered_inputs, whole_rows
from dplib.errors import InputError

_MANY_COPIES = 5

_Derived = Callable[[Sheet], pl.Series]  # a further column, made from all of a file's columns


class TableReader(RecordReader[TableDataset]):
    """Gives `number:NAME`, `category:NAME` and `label`, by the rules in docs/text-data.md."""

    quality = TableQuality

    def read_files(
        self, dataset: TableDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path = getattr(dataset, key)
        wanted = _wanted_labelled(dataset)
        if key != "public_path":
            wanted = wanted.plus("unit", [dataset.unit] if dataset.unit else [])
            wanted = wanted.plus("group", dataset.inline_groups)
        is_by_cells = key == "path" and dataset.is_split_by_cells
        by_cells = {"cells": partial(whole_rows, dataset=dataset)} if is_by_cells else {}

        def prepare(sheet: Sheet, found: Counter[str]) -> Sheet:
            if key == "path" and not dataset.unit:
                refuse_numbered_inputs(sheet)
            return sheet.owned(roster, found)

        files = find_files(path, f"`{key}`")
        table = _read_columns(files, wanted, dataset.format, counts, by_cells, prepare)
        counts["records"] += table.height
        if not table["label"].count():
            raise InputError(f"{path}: every record has an empty label. Check `label`.")
        table = table.drop_nulls("label")
        return name_by_content(table).drop("cells") if by_cells else table

    def read_public(self, dataset: TableDataset, path: str, table: pl.DataFrame) -> pl.DataFrame:
        if not dataset.unit:
            return super().read_public(dataset, path, table)
        wanted = _wanted_labelled(dataset)
        ids = partial(Sheet.any_column, name=dataset.unit)
        rows = _read_columns(find_files(path), wanted, dataset.format, Counter(), {"unit": ids})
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


def _wanted_labelled(dataset: TableDataset) -> Wanted:
    wanted = wanted_inputs(dataset).plus("label", [dataset.label])
    return replace(wanted, other_classes=dataset.other_classes)


def wanted_inputs(format: TableFormat, *spare: str) -> Wanted:
    """A file without a header may lack the `spare` columns."""
    wanted = Wanted((), layouts_of(format.columns, *spare))
    return wanted.plus("numbers", format.numbers).plus("categories", format.categories)


def _read_columns(
    files: list[Path],
    wanted: Wanted,
    format: TableFormat,
    counts: Counter[str],
    more: Mapping[str, _Derived],
    prepare: Callable[[Sheet, Counter[str]], Sheet] = lambda sheet, _: sheet,
) -> pl.DataFrame:
    clues, tables = FormatEvidence(), []
    found: Counter[str] = Counter()
    spelling = Dialect(format.encoding, format.quoted, format.decimal)
    for written in read_sheets(files, replace(wanted, whole=bool(more)), spelling, found):
        if not written.records:
            raise InputError(f"{written.file}: has no records. Export it again, or remove it.")
        if not (sheet := prepare(written, found)).records:
            continue
        derived = {name: derive(sheet) for name, derive in more.items()}
        tables.append(parse_sheet(sheet, format, clues, found).with_columns(**derived))
    if (settled := clues.settle(format)) != format:
        return _read_columns(files, wanted, settled, counts, more, prepare)
    if not tables:
        raise InputError(f"{files[0]}: every id is a total's or is missing. Check `unit`.")
    counts.update(found)
    return pl.concat(tables)
