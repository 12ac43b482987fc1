"""The contract that a table of texts must meet before anything is trained on it."""

import pandera.polars as pa
import polars as pl

from dplib.data.schema import enforce, holds
from dplib.data.text.columns import MAX_TEXT_CHARACTERS
from dplib.params.datasets import TextFormat


def validate_text(table: pl.DataFrame, format: TextFormat) -> None:
    """Refuse a table that `read_text` could not have made."""
    enforce(_schema(format), table)


def _schema(format: TextFormat) -> pa.DataFrameSchema:
    known_side = pl.col("side").is_in(["train", "test", "public"])
    unit_checks = [holds("named", pl.col("unit") != "")]
    columns = {
        "side": pa.Column(pl.String, holds("known_side", known_side), nullable=True),
        "unit": pa.Column(pl.String, unit_checks),
        **{f"input_{i}": _text(f"input_{i}") for i in range(len(format.input))},
    }
    if format.classes:
        declared = pl.col("label").is_between(0, len(format.classes) - 1)
        columns["label"] = pa.Column(pl.Int64, holds("declared", declared))
    else:
        columns["target"] = _text("target")
    columns["group"] = pa.Column(pl.String, required=False)
    one_each = (
        [] if format.unit else [holds("one_record_per_unit", pl.struct("side", "unit").is_unique())]
    )
    return pa.DataFrameSchema(columns, checks=one_each, strict=True, name="table")


def _text(name: str) -> pa.Column:
    length = pl.col(name).str.len_chars()
    checks = [holds("not_empty", length > 0), holds("not_too_long", length <= MAX_TEXT_CHARACTERS)]
    return pa.Column(pl.String, checks)
