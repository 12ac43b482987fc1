"""Turn the rows of any format into records: clean texts, a declared label, an author."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dplib.data.ids import Roster
from dplib.data.io.columns import ColumnSpec, headerless_columns
from dplib.data.io.reader import open_tables
from dplib.data.io.records import NO_UNIT, FileRecords
from dplib.data.io.table import CellError, Dialect, Row, Table, as_text
from dplib.data.text.config import TextFormat
from dplib.errors import InputError
from dplib.params.datasets import fold_label, label_index


def text_columns(format: TextFormat, **others: str | None) -> ColumnSpec:
    """The inputs, and then the column of each other key."""
    inputs = (("input", column) for column in format.input)
    named = ((key, column) for key, column in others.items() if column)
    answers = () if others else (format.label, format.target)
    return ColumnSpec((*inputs, *named), headerless_columns(format.columns, *answers))


def scan_records(
    files: list[Path], spec: ColumnSpec, format: TextFormat, counts: Counter[str], roster: Roster
) -> Iterator[list[Any]]:
    """Yield each record's cells, in file order: texts, and an index for the label."""
    for table in open_tables(files, spec, Dialect(format.encoding, format.quoted), counts):
        before = counts["records"] + counts["unowned_rows"]
        rows: Iterable[Row] = table.rows()
        if "unit" in spec.keys:
            rows = FileRecords(table, [*rows]).owned(roster, counts).rows
        yield from _clean_rows(rows, table, format, counts)
        if counts["records"] + counts["unowned_rows"] == before:
            raise InputError(f"{table.file}: has no records. Export it again, or remove it.")


def _clean_rows(
    rows: Iterable[Row], table: Table, format: TextFormat, counts: Counter[str]
) -> Iterator[list[Any]]:
    spec, classes = table.spec, label_index(format.classes or ())
    keys, skips_others = spec.keys, spec.other_classes == "skip"
    may_skip = set(keys) != {"input"}  # else the answers would not line up with the records
    for number, row in rows:
        for cells in _one_for_each_reference(row, keys):
            counts["records"] += 1
            record: list[Any] = []
            remedies: dict[str, list[str]] = {}
            try:
                for key, cell in zip(keys, cells, strict=True):
                    text = as_text(cell)
                    if not text and key != "group":
                        if key != "unit" and may_skip and format.empty == "skip":
                            counts["empty_records"] += 1
                            break
                        remedies = {"empty": ["skip"]} if key != "unit" and may_skip else {}
                        raise CellError(_explain_emptiness(key, may_skip))
                    if key == "label" and skips_others and fold_label(text) not in classes:
                        counts["other_classes"] += 1
                        break
                    record.append(_interpret(key, text, classes))
                else:
                    yield record
            except CellError as error:
                column = spec.columns[len(record)][1]
                place = f"{table.file}, {table.counted_in} {number}, column {column!r}"
                raise InputError(f"{place}: {error}", remedies) from None


def _one_for_each_reference(row: list[Any], keys: list[str]) -> list[list[Any]]:
    if "target" not in keys or not isinstance(row[at := keys.index("target")], list):
        return [row]
    return [[*row[:at], reference, *row[at + 1 :]] for reference in row[at] or [None]]


def _interpret(key: str, text: str, classes: dict[str, int]) -> str | int:
    if key == "label":
        if (index := classes.get(fold_label(text))) is None:
            raise CellError("the label is not one of `classes`. Correct it, or declare it there.")
        return index
    # An accent may be typed as one character or as two, and the group is the same.
    return unicodedata.normalize("NFC", text) if key == "group" else text


def _explain_emptiness(key: str, may_skip: bool) -> str:
    if key == "unit":
        return NO_UNIT
    if not may_skip:
        return "the input is empty. Each record gets an answer: fill it in, or remove the record."
    return f"the {key} is empty. Fill it in, or set `empty: skip` to leave such records out."
