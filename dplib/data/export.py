"""Write a table of results for the user."""

import io
from pathlib import Path

import polars as pl

from dplib.files import write_file

# What a spreadsheet would run as a formula. A plain negative number is safe.
_FORMULA, _NUMBER = r"^\s*[=+\-@]|^[\t\r]", r"^[+-]?\d+(\.\d+)?$"


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write Parquet, with text as it is; or CSV, with an apostrophe before any formula."""
    buffer = io.BytesIO()
    if path.suffix.lower() == ".parquet":
        table.write_parquet(buffer)
    else:
        texts = [name for name, kind in table.schema.items() if kind == pl.String]
        table.with_columns(map(_as_text, texts)).write_csv(buffer, datetime_format="%F %T")
    write_file(path, buffer.getvalue())


def _as_text(name: str) -> pl.Expr:
    text = pl.col(name)
    runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(runs).then("'" + text).otherwise(text).alias(name)
