"""Write a table of results for the user."""

import io
from pathlib import Path

import polars as pl

from dplib.files import write_file

# What a spreadsheet would run as a formula, in full-width signs too. A short negative number, such
# as the label -1, stays as it is there; +4930123 and -007 do not.
_FORMULA = r"^\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|^[\t\r]"
_NUMBER = r"^-([1-9]\d{0,8}|0)(\.\d{0,5}[1-9])?$"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write Parquet, with text as it is; or CSV, with an apostrophe before any formula."""
    buffer = io.BytesIO()
    if is_parquet(path):
        table.write_parquet(buffer)
    else:
        texts = [name for name, kind in table.schema.items() if kind == pl.String]
        table = table.with_columns(_as_text(table[name]) for name in texts)
        table.columns = _as_text(pl.Series(table.columns)).to_list()
        table.write_csv(buffer, datetime_format="%F %T")
    write_file(path, buffer.getvalue())


def _as_text(text: pl.Series) -> pl.Series:
    runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return text.zip_with(~runs.fill_null(False), "'" + text)
