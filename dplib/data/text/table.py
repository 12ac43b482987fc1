"""What the columns of a table of texts are called, and how a record is put in one string."""

from collections.abc import Iterable

import polars as pl

# Starts the name of a record that is its own unit. Ids are trimmed, so none starts with a space.
RECORD_PREFIX = " "


def input_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name.startswith("input_")]


def content_columns(table: pl.DataFrame) -> list[str]:
    """The inputs, then the target or the label."""
    return [*input_columns(table), "target" if "target" in table.columns else "label"]


def text_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name != "label"]


def folded_texts(table: pl.DataFrame) -> pl.DataFrame:
    """The table without what another export may change in its texts: case and spacing."""
    return table.with_columns(
        pl.col(text_columns(table)).str.to_lowercase().str.replace_all(r"\s+", " ")
    )


def joined(columns: Iterable[str]) -> pl.Expr:
    """The cells of a row, each after its length, so that different rows never join alike."""
    cells = (pl.col(name).cast(pl.String) for name in columns)
    return pl.concat_str(pl.format("{}:{}", cell.str.len_bytes(), cell) for cell in cells)


def summarize_text(table: pl.DataFrame) -> dict[str, int]:
    """The figures by which a user can tell that their files were read as they meant."""
    # Without authors, a record's name is its own only within its side.
    named = table.filter(~pl.col("unit").str.starts_with(RECORD_PREFIX))
    return {"units": named["unit"].n_unique() + table.height - named.height, "rows": table.height}
