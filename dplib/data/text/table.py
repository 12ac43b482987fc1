"""The texts of a table of records."""

import polars as pl

from dplib.data.records.table import content_columns


def text_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name != "label"]


def folded_texts(table: pl.DataFrame) -> pl.DataFrame:
    """The table without what another export may change in its texts: case and spacing."""
    return table.with_columns(
        pl.col(text_columns(table)).str.to_lowercase().str.replace_all(r"\s+", " ")
    )
