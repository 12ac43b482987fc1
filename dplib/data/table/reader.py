"""Read a table's files into a row for each record, of clamped numbers and category indices."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import polars as pl

from dplib.data.groups import group_column
from dplib.data.ids import Roster
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import find_files
from dplib.data.io.frames import Data, Tables, find_tables
from dplib.data.io.numbers import MISSING, is_named_for_rows, note_separator, numbers_rows
from dplib.data.io.reader import FileRecords, read_records
from dplib.data.io.table import ColumnSpec, Dialect, headerless_columns, loose_text
from dplib.data.quality import TABLE_COUNTS
from dplib.data.records import RecordReader, name_by_content, split_keys
from dplib.data.schema import ColumnSchema, label_column, validate_records
from dplib.data.table.config import TableDataset, TableFormat
from dplib.data.table.identity import table_hashes
from dplib.errors import InputError
from dplib.params.datasets import fold_label, label_index
from dplib.params.fields import fold

_MANY_COPIES = 5

_Derived = Callable[[FileRecords], pl.Series]  # a further column, made from all of a file's columns


class TableReader(RecordReader[TableDataset]):
    """Gives `number:NAME`, `category:NAME` and `label`; see docs/reference/table-data.md."""

    quality = TABLE_COUNTS

    def read_files(
        self, dataset: TableDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path = getattr(dataset, key)
        spec = _wanted_labelled(dataset)
        if key != "public_path":
            spec = spec.plus("unit", [dataset.unit] if dataset.unit else [])
            spec = spec.plus("group", dataset.inline_groups)
        is_by_cells = key == "path" and dataset.is_split_by_cells
        by_cells = {"cells": partial(_whole_rows, dataset=dataset)} if is_by_cells else {}

        def prepare(records: FileRecords, found: Counter[str]) -> FileRecords:
            if key == "path" and not dataset.unit:
                _refuse_numbered_inputs(records)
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
        inputs = {}
        for name, (low, high) in dataset.without_label.numbers.items():
            inputs[f"number:{name}"] = _within(f"number:{name}", pl.Float64, low, high)
        for name, values in dataset.categories.items():
            inputs[f"category:{name}"] = _within(f"category:{name}", pl.Int64, 0, len(values) - 1)
        label = label_column(dataset.classes)
        validate_records(table, inputs | {"label": label}, bool(dataset.unit))
        for name in inputs:
            if not table[name].count():
                raise InputError(
                    f"Column {name.partition(':')[2]!r} has no usable value: all are empty or "
                    "undeclared. Correct its entry under `numbers` or `categories`, or remove it."
                )

    def split_table(self, dataset: TableDataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        if not (dataset.unit or dataset.test_path):
            copies = split_keys(table.filter(pl.col("side").is_null()), dataset).unique_counts()
            if 2 * copies.filter(copies >= _MANY_COPIES).sum() > copies.sum():
                print(
                    f"warning: most rows of {dataset.path} have many copies, and copies stay in "
                    "one split, so the test figures will mislead. Name a column of "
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
    data: Data, format: TableFormat, counts: Counter[str] | None = None
) -> pl.DataFrame:
    """Read `number:NAME` and `category:NAME`, with a row for every record, in file order."""
    files, counts = find_tables(data, "the file's name"), Counter() if counts is None else counts
    return _read_columns(files, wanted_inputs(format, format.label), format, counts, {})


def _within(name: str, dtype: type[pl.DataType], low: float, high: float) -> ColumnSchema:
    return ColumnSchema(dtype, {"declared": pl.col(name).is_between(low, high)}, nullable=True)


def _wanted_labelled(dataset: TableDataset) -> ColumnSpec:
    spec = wanted_inputs(dataset).plus("label", [dataset.label])
    return replace(spec, other_classes=dataset.other_classes)


def wanted_inputs(format: TableFormat, *spare: str) -> ColumnSpec:
    """A file without a header may lack the `spare` columns."""
    spec = ColumnSpec((), headerless_columns(format.columns, *spare), where=format.where)
    return spec.plus("numbers", format.without_label.numbers).plus("categories", format.categories)


def _read_columns(
    files: Tables,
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
        if not (written.rows or written.table.other_rows):
            raise InputError(f"{written.file}: has no records. Export it again, or remove it.")
        if not (records := prepare(written, found)).rows:
            continue
        derived = {name: derive(records) for name, derive in more.items()}
        tables.append(_parse_records(records, format, evidence, found).with_columns(**derived))
    if (settled := evidence.settle(format)) != format:
        return _read_columns(files, spec, settled, counts, more, prepare)
    if not tables:
        raise InputError(f"{files[0]}: every id is a total's or is missing. Check `unit`.")
    counts.update(found)
    return pl.concat(tables)


def _parse_records(
    records: FileRecords, format: TableFormat, evidence: FormatEvidence, counts: Counter[str]
) -> pl.DataFrame:
    """A column for each wanted one. A label is null only where a key says to skip it."""
    note_separator(records.table.separator, records.table.text, records.file, evidence)
    columns = {}
    for position, (key, name) in enumerate(records.spec.columns):
        if key == "numbers":
            numbers = records.numbers(position, format.decimal, evidence)
            low, high = format.numbers[name]
            counts["missing_cells"] += numbers.null_count()
            counts["clamped_numbers"] += int(((numbers < low) | (numbers > high)).sum())
            columns[f"number:{name}"] = numbers.clip(low, high)
        elif key == "categories":
            columns[f"category:{name}"] = _categories(records, position, format, counts)
        elif key == "label":
            columns["label"] = _labels(records, position, format, evidence, counts)
        elif key == "unit":
            columns["unit"] = records.filled_ids(position)
        else:
            columns[group_column(name)] = records.text(position)
    return pl.DataFrame(columns)


def _categories(
    records: FileRecords, position: int, format: TableFormat, counts: Counter[str]
) -> pl.Series:
    text, name = records.text(position), records.spec.columns[position][1]
    indices = _indices(text, format.categories[name])
    is_missing = indices.is_null() & _says_missing(text)
    is_undeclared = indices.is_null() & ~is_missing
    if format.undeclared == "refuse":
        records.refuse(
            is_undeclared,
            position,
            "the category is not declared. Correct it, add it under `categories`, or set "
            "`undeclared: missing` to treat such cells as empty.",
            undeclared=["missing"],
        )
    counts["missing_cells"] += int(is_missing.sum())
    counts["undeclared_categories"] += int(is_undeclared.sum())
    return indices


def _labels(
    records: FileRecords,
    position: int,
    format: TableFormat,
    evidence: FormatEvidence,
    counts: Counter[str],
) -> pl.Series:
    if format.classes:
        labels = _indices(text := records.text(position), format.classes)
        is_missing = labels.is_null() & _says_missing(text)
    else:  # only training moves it into its range, so that errors are measured on the true value
        labels = records.numbers(position, format.decimal, evidence)
        is_missing = labels.is_null()
        counts["clamped_numbers"] += int((~labels.is_between(*format.numbers[format.label])).sum())
    if format.empty == "refuse":
        problem = "the label is empty. Fill it in, or set `empty: skip` to leave such records out."
        records.refuse(is_missing, position, problem, empty=["skip"])
    is_other = labels.is_null() & ~is_missing
    if records.spec.other_classes == "refuse":
        problem = "the label is not one of `classes`. Correct it, or declare it there."
        records.refuse(is_other, position, problem)
    counts["unlabelled_records"] += int(is_missing.sum())
    counts["other_classes"] += int(is_other.sum())
    return labels


def _indices(text: pl.Series, declared: tuple[str, ...]) -> pl.Series:
    index = label_index(declared)
    found = {cell: index.get(fold_label(cell)) for cell in text.unique()}
    return pl.Series([found[cell] for cell in text.to_list()], dtype=pl.Int64)


def _says_missing(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().is_in(["", *MISSING])


_ANY_NUMBER = r"(?i)^(?:row ?)?\d[\d.,'\s]*(?:e[+-]?\d+)?$"
_NUMBERS_ROWS = "numbers the rows, so removing one row would change the others"


def _whole_rows(records: FileRecords, dataset: TableDataset) -> pl.Series:
    """Each record's filled cells, declared or not, whatever the order of rows and columns.

    Row numbers are left out by their column's name. To leave them out because they run from 1 to
    n would let one more row move all the others, so that only gives an error.
    """
    declared = {fold(name) for name in (*dataset.categories, dataset.label)}
    left_out = {fold(name) for name in dataset.row_numbers or ()} - declared
    rows: list[list[tuple[str, str]]] = [[] for _ in records.rows]
    for written, (name, cells) in zip(records.table.names, records.all_columns(), strict=True):
        if name in left_out or _is_an_index(name):
            continue
        texts = pl.Series(map(loose_text, cells), dtype=pl.String)
        if name not in declared and is_named_for_rows(name):
            texts = texts.str.replace(_ANY_NUMBER, "")
        elif name not in declared and numbers_rows(texts):
            column = written.strip()
            # Without quotes, YAML takes `#` for a comment.
            value = column if column.isidentifier() else json.dumps(column, ensure_ascii=False)
            raise InputError(
                f"{records.file}, column {column!r}: {_NUMBERS_ROWS}, and their split. "
                f"Set `row_numbers: {value}`. If these are lasting ids, name the column in `unit`.",
                {"row_numbers": [value]},
            )
        for row, text in zip(rows, texts, strict=True):
            if text and text.lower() not in MISSING:
                row.append((name, fold_label(text)))
    return pl.Series([ascii(sorted(row)) for row in rows])


def _refuse_numbered_inputs(records: FileRecords) -> None:
    """Without a `unit`, the inputs name a record and decide its split."""
    for position, (key, name) in enumerate(records.spec.columns):
        if key == "numbers" and numbers_rows(records.text(position)):
            raise InputError(
                f"{records.file}, column {name!r}: {_NUMBERS_ROWS}. Remove it from `numbers`."
            )


def _is_an_index(name: str) -> bool:
    """What pandas and R call the index that they write, whatever it holds."""
    return name in ("", "indexlevel0") or name.partition(".")[0] == "unnamed:0"
