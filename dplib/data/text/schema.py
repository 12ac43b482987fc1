"""The contract that a table of texts must meet before anything is trained on it."""

import pandera.polars as pa
import polars as pl

from dplib.data.io.table import MAX_CELL_CHARACTERS
from dplib.data.schema import holds, label_column, validate_records
from dplib.data.text.config import TextFormat


def validate_text(table: pl.DataFrame, format: TextFormat) -> None:
    """Refuse a table that the reader could not have made."""
    content = {f"input_{i}": _text(f"input_{i}") for i in range(len(format.input))}
    if format.classes:
        content["label"] = label_column(format.classes)
    else:
        content["target"] = _text("target")
    validate_records(table, content, bool(format.unit))


def _text(name: str) -> pa.Column:
    length = pl.col(name).str.len_chars()
    checks = [holds("not_empty", length > 0), holds("not_too_long", length <= MAX_CELL_CHARACTERS)]
    return pa.Column(pl.String, checks)
