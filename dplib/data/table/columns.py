"""Turn a file's cells into numbers within their range, and indices into the declared lists."""

from collections import Counter
from decimal import Decimal
from functools import partial

import polars as pl

from dplib.data.groups import group_column
from dplib.data.io.dialect import FormatEvidence
from dplib.data.io.numbers import MISSING, note_separator, parse_numbers
from dplib.data.io.sheets import Sheet
from dplib.data.table.config import TableFormat
from dplib.params.datasets import fold_label, label_index


def parse_sheet(
    sheet: Sheet, format: TableFormat, clues: FormatEvidence, counts: Counter[str]
) -> pl.DataFrame:
    """A column for each wanted one. A label is null only where a key says to skip it."""
    note_separator(sheet.rows.separator, sheet.rows.text, sheet.file, clues)
    columns = {}
    for position, (key, name) in enumerate(sheet.wanted.columns):
        if key == "numbers":
            numbers = _numbers(sheet, position, format.decimal, clues)
            low, high = format.numbers[name]
            counts["missing_cells"] += numbers.null_count()
            counts["clamped_numbers"] += int(((numbers < low) | (numbers > high)).sum())
            columns[f"number:{name}"] = numbers.clip(low, high)
        elif key == "categories":
            columns[f"category:{name}"] = _categories(sheet, position, format, counts)
        elif key == "label":
            columns["label"] = _labels(sheet, position, format, counts)
        elif key == "unit":
            columns["unit"] = sheet.filled_ids(position)
        else:
            columns[group_column(name)] = sheet.text(position)
    return pl.DataFrame(columns)


def _numbers(sheet: Sheet, position: int, decimal: str | None, clues: FormatEvidence) -> pl.Series:
    # JSON and Parquet hold true numbers, to which no decimal mark applies.
    is_typed = pl.Series([type(cell) in (int, float, Decimal) for cell in sheet.cells(position)])
    text, place = sheet.text(position).replace("", None), partial(sheet.place, position=position)
    spelt = parse_numbers(text.clone().set(is_typed, None), place, decimal, clues)
    numbers = text.cast(pl.Float64, strict=False).zip_with(is_typed, spelt)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def _categories(
    sheet: Sheet, position: int, format: TableFormat, counts: Counter[str]
) -> pl.Series:
    text, name = sheet.text(position), sheet.wanted.columns[position][1]
    indices = _indices(text, format.categories[name])
    is_missing = indices.is_null() & _says_missing(text)
    is_undeclared = indices.is_null() & ~is_missing
    if format.undeclared == "refuse":
        sheet.refuse(
            is_undeclared,
            position,
            "the category is not declared. Correct it, add it under `categories`, or set "
            "`undeclared: missing` to treat such cells as empty.",
            undeclared=["missing"],
        )
    counts["missing_cells"] += int(is_missing.sum())
    counts["undeclared_categories"] += int(is_undeclared.sum())
    return indices


def _labels(sheet: Sheet, position: int, format: TableFormat, counts: Counter[str]) -> pl.Series:
    text = sheet.text(position)
    labels = _indices(text, format.classes)
    is_missing = labels.is_null() & _says_missing(text)
    if format.empty == "refuse":
        problem = "the label is empty. Fill it in, or set `empty: skip` to leave such records out."
        sheet.refuse(is_missing, position, problem, empty=["skip"])
    is_other = labels.is_null() & ~is_missing
    if sheet.wanted.other_classes == "refuse":
        problem = "the label is not one of `classes`. Correct it, or declare it there."
        sheet.refuse(is_other, position, problem)
    counts["unlabelled_records"] += int(is_missing.sum())
    counts["other_classes"] += int(is_other.sum())
    return labels


def _indices(text: pl.Series, declared: tuple[str, ...]) -> pl.Series:
    index = label_index(declared)
    found = {cell: index.get(fold_label(cell)) for cell in text.unique()}
    return pl.Series([found[cell] for cell in text], dtype=pl.Int64)


def _says_missing(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().is_in(["", *MISSING])
