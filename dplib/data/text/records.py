"""Turn the rows of any format into records: clean texts, a declared label, an author."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dplib.data.cells import PADDING
from dplib.data.files import open_sources
from dplib.data.text.columns import MAX_TEXT_CHARACTERS, Rows, Wanted
from dplib.data.text.formats import read_rows
from dplib.errors import InputError
from dplib.params.datasets import TextFormat, fold_label

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class _CellError(Exception):
    """What is wrong with a cell, before it is known where the cell is."""


def scan_records(
    files: list[Path], wanted: Wanted, format: TextFormat, counts: Counter[str]
) -> Iterator[list[Any]]:
    """Yield each record's wanted cells, in file order: texts, and an index for the label."""
    for file in files:
        for source in open_sources(file):
            counts["files"] += 1
            before = counts["records"]
            rows = read_rows(source, wanted, format.quoted, counts)
            yield from _clean_rows(rows, source.name, wanted, format, counts)
            if counts["records"] == before:
                raise InputError(f"{source.name}: has no records. Export it again, or remove it.")


def _clean_rows(
    rows: Rows, file: str, wanted: Wanted, format: TextFormat, counts: Counter[str]
) -> Iterator[list[Any]]:
    classes = {fold_label(name): index for index, name in enumerate(format.classes or ())}
    keys = wanted.keys
    may_skip = set(keys) != {"input"}  # else the answers would not line up with the records
    for number, row in rows.numbered:
        for cells in _one_for_each_reference(row, keys):
            counts["records"] += 1
            record: list[Any] = []
            try:
                for key, cell in zip(keys, cells, strict=True):
                    text = _as_text(cell)
                    if not text and key != "group":
                        if key != "unit" and may_skip and format.empty == "skip":
                            counts["empty_records"] += 1
                            break
                        raise _CellError(_explain_emptiness(key, may_skip))
                    record.append(_interpret(key, text, classes))
                else:
                    yield record
            except _CellError as error:
                column = wanted.columns[len(record)][1]
                place = f"{file}, {rows.counted_in} {number}, column {column!r}"
                raise InputError(f"{place}: {error}") from None


def _one_for_each_reference(row: list[Any], keys: list[str]) -> list[list[Any]]:
    if "target" not in keys or not isinstance(row[at := keys.index("target")], list):
        return [row]
    return [[*row[:at], reference, *row[at + 1 :]] for reference in row[at] or [None]]


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise _CellError("holds a list or an object. Write one text there; only `target` may list.")
    if isinstance(cell, float):
        # pandas writes NaN for an empty cell, and turns whole-number ids into floats.
        cell = None if math.isnan(cell) else str(cell).removesuffix(".0")
    text = "" if cell is None else str(cell).strip().strip(PADDING)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise _CellError(f"has over {MAX_TEXT_CHARACTERS:,} characters. Shorten it, or remove it.")
    if not text.isascii() and _HALF_A_CHARACTER.search(text):
        raise _CellError("has half of a \\u escape pair, as a cut emoji leaves. Remove that half.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _interpret(key: str, text: str, classes: dict[str, int]) -> str | int:
    if key == "label":
        if (index := classes.get(fold_label(text))) is None:
            raise _CellError("the label is not one of `classes`. Correct it, or declare it there.")
        return index
    # An accent may be typed as one character or as two, and the author is the same.
    return unicodedata.normalize("NFC", text) if key in ("unit", "group") else text


def _explain_emptiness(key: str, may_skip: bool) -> str:
    if key == "unit":
        return "the unit's id is empty. Each record must say whose it is: fill it in, or remove it."
    if not may_skip:
        return "the input is empty. Each record gets an answer: fill it in, or remove the record."
    return f"the {key} is empty. Fill it in, or set `empty: skip` to leave such records out."
