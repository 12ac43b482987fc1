"""Tell apart the rows of a table without ids, by nothing that another row could change."""

import json

import polars as pl

from dplib.data.io.numbers import MISSING, is_named_for_rows, numbers_rows
from dplib.data.io.records import FileRecords
from dplib.data.io.table import loose_text
from dplib.data.table.config import TableDataset
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

_ANY_NUMBER = r"(?i)^(?:row ?)?\d[\d.,'\s]*(?:e[+-]?\d+)?$"
_NUMBERS_ROWS = "numbers the rows, so removing one row would change the others"


def whole_rows(records: FileRecords, dataset: TableDataset) -> pl.Series:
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
                f"{records.file}, column {column!r}: {_NUMBERS_ROWS}, and their side of the split. "
                f"Set `row_numbers: {value}`. If these are lasting ids, name the column in `unit`.",
                {"row_numbers": [value]},
            )
        for row, text in zip(rows, texts, strict=True):
            if text and text.lower() not in MISSING:
                row.append((name, fold_label(text)))
    return pl.Series([ascii(sorted(row)) for row in rows])


def refuse_numbered_inputs(records: FileRecords) -> None:
    """Without a `unit`, the inputs name a record and decide its split."""
    for position, (key, name) in enumerate(records.spec.columns):
        if key == "numbers" and numbers_rows(records.text(position)):
            raise InputError(
                f"{records.file}, column {name!r}: {_NUMBERS_ROWS}. Remove it from `numbers`."
            )


def _is_an_index(name: str) -> bool:
    """What pandas and R call the index that they write, whatever it holds."""
    return name in ("", "indexlevel0") or name.partition(".")[0] == "unnamed:0"
