"""Turn a file's cells into numbers within their range, and indices into the declared lists."""

from collections import Counter
from decimal import Decimal
from functools import partial

import polars as pl

from dplib.data.groups import group_column
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.numbers import MISSING, note_separator, parse_numbers
from dplib.data.io.records import FileRecords
from dplib.data.table.config import TableFormat
from dplib.params.datasets import fold_label, label_index


def parse_records(
    records: FileRecords, format: TableFormat, evidence: FormatEvidence, counts: Counter[str]
) -> pl.DataFrame:
    """A column for each wanted one. A label is null only where a key says to skip it."""
    note_separator(records.table.separator, records.table.text, records.file, evidence)
    columns = {}
    for position, (key, name) in enumerate(records.spec.columns):
        if key == "numbers":
            numbers = _numbers(records, position, format.decimal, evidence)
            low, high = format.numbers[name]
            counts["missing_cells"] += numbers.null_count()
            counts["clamped_numbers"] += int(((numbers < low) | (numbers > high)).sum())
            columns[f"number:{name}"] = numbers.clip(low, high)
        elif key == "categories":
            columns[f"category:{name}"] = _categories(records, position, format, counts)
        elif key == "label":
            columns["label"] = _labels(records, position, format, counts)
        elif key == "unit":
            columns["unit"] = records.filled_ids(position)
        else:
            columns[group_column(name)] = records.text(position)
    return pl.DataFrame(columns)


def _numbers(
    records: FileRecords, position: int, decimal: str | None, evidence: FormatEvidence
) -> pl.Series:
    # JSON and Parquet hold true numbers, to which no decimal mark applies.
    is_typed = pl.Series([type(cell) in (int, float, Decimal) for cell in records.cells(position)])
    text, place = (
        records.text(position).replace("", None),
        partial(records.place, position=position),
    )
    spelt = parse_numbers(text.clone().set(is_typed, None), place, decimal, evidence)
    numbers = text.cast(pl.Float64, strict=False).zip_with(is_typed, spelt)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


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
    records: FileRecords, position: int, format: TableFormat, counts: Counter[str]
) -> pl.Series:
    text = records.text(position)
    labels = _indices(text, format.classes)
    is_missing = labels.is_null() & _says_missing(text)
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
    return pl.Series([found[cell] for cell in text], dtype=pl.Int64)


def _says_missing(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().is_in(["", *MISSING])
