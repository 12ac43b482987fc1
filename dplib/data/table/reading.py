"""Read a table's files into one row for each record."""

from collections import Counter
from pathlib import Path

import polars as pl

from dplib.data.files import find_files
from dplib.data.quality import TableQuality
from dplib.data.records.reader import RecordReader
from dplib.data.rows.columns import Wanted
from dplib.data.rows.sheets import read_sheets
from dplib.data.spelling import Clues
from dplib.data.table.columns import parse_sheet
from dplib.data.table.schema import validate_table
from dplib.errors import InputError
from dplib.params.tables import TableDataset, TableFormat


class TableReader(RecordReader[TableDataset]):
    """Gives `number:NAME`, `category:NAME` and `label`, by the rules in docs/data.md."""

    kind = "table"
    quality = TableQuality

    def read_files(self, dataset: TableDataset, key: str, counts: Counter[str]) -> pl.DataFrame:
        path = getattr(dataset, key)
        wanted = _inputs(dataset, dataset.columns).plus("label", [dataset.label])
        if key != "public_path":
            wanted = wanted.plus("unit", [dataset.unit] if dataset.unit else [])
            wanted = wanted.plus("group", dataset.inline_groups)
        table = _read_columns(find_files(path, f"`{key}`"), wanted, dataset.format, counts)
        counts["records"] += table.height
        counts["unlabelled_records"] += table["label"].null_count()
        if not table["label"].count():
            raise InputError(f"{path}: every record has an empty label. Check `label`.")
        return table.drop_nulls("label")

    def validate(self, dataset: TableDataset, table: pl.DataFrame) -> None:
        validate_table(table, dataset.format)


READER = TableReader()


def read_inputs(path: str | Path, format: TableFormat) -> pl.DataFrame:
    """Read `number:NAME` and `category:NAME`, with a row for every record, in file order."""
    unlabelled = tuple(name for name in format.columns or () if name != format.label)
    wanted = _inputs(format, format.columns, unlabelled)
    return _read_columns(find_files(path, "the file's name"), wanted, format, Counter())


def _inputs(format: TableFormat, *layouts: tuple[str, ...] | None) -> Wanted:
    wanted = Wanted((), layouts=tuple(names for names in layouts if names))
    return wanted.plus("numbers", format.numbers).plus("categories", format.categories)


def _read_columns(
    files: list[Path], wanted: Wanted, format: TableFormat, counts: Counter[str]
) -> pl.DataFrame:
    clues, tables = Clues(), []
    found: Counter[str] = Counter()
    for sheet in read_sheets(files, wanted, format.quoted, found):
        if not sheet.records:
            raise InputError(f"{sheet.file}: has no records. Export it again, or remove it.")
        tables.append(parse_sheet(sheet, format, clues, found))
    if (settled := clues.settle(format)) != format:
        return _read_columns(files, wanted, settled, counts)
    counts.update(found)
    return pl.concat(tables)
