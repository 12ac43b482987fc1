"""The contract that any table of records must meet before anything is trained on it."""

from collections.abc import Sequence

import pandera.polars as pa
import polars as pl

from dplib.data.groups import group_columns
from dplib.data.series.schema import enforce, holds


def validate_records(table: pl.DataFrame, content: dict[str, pa.Column], has_units: bool) -> None:
    """Refuse a table that has other `content` than this, or that no reader could have made."""
    known_side = pl.col("side").is_in(["train", "test", "public"])
    columns = {
        "side": pa.Column(pl.String, holds("known_side", known_side), nullable=True),
        "unit": pa.Column(pl.String, holds("named", pl.col("unit") != "")),
        **content,
        **{name: pa.Column(pl.String) for name in group_columns(table)},
    }
    one_each = holds("one_record_per_unit", pl.struct("side", "unit").is_unique())
    checks = [] if has_units else [one_each]
    enforce(pa.DataFrameSchema(columns, checks=checks, strict=True, name="table"), table)


def label_column(classes: Sequence[str]) -> pa.Column:
    """An index into the declared classes."""
    return pa.Column(pl.Int64, holds("declared", pl.col("label").is_between(0, len(classes) - 1)))
