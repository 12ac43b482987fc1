"""Write a table of results for the user."""

import io
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import polars as pl

from dplib.data.series.config import SeriesFormat
from dplib.files import write_file

# What a spreadsheet would run as a formula, in full-width signs too. A short negative number, such
# as the label -1, stays as it is there; +4930123 and -007 do not.
_FORMULA = r"^\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|^[\t\r]"
_NUMBER = r"^-([1-9]\d{0,8}|0)(\.\d{0,5}[1-9])?$"


class Clock(NamedTuple):
    """How a user's file writes its times."""

    format: SeriesFormat
    zones: dict[str, str]  # of each unit whose times became UTC: Europe/Berlin, or +01:00

    def retime(self, table: pl.DataFrame, path: Path) -> pl.DataFrame:
        """A table of `unit` and `time`, with its times written that way for the file `path`."""
        if self.format.time_marks == "end":
            table = table.with_columns(pl.col("time") + self.format.frequency)
        if not self.zones:
            return table
        zone, *others = zones = {*self.zones.values()}
        if _is_parquet(path):  # whose column has one zone, and one with a name
            if not table["unit"].is_in([*self.zones]).all():
                return table
            return table.with_columns(_in_zone("UTC" if others or zone[0] in "+-" else zone))
        own = pl.col("unit").replace_strict(self.zones, default=None)
        texts = (pl.when(own == each).then(_written_in(each)) for each in zones)
        return table.with_columns(time=pl.coalesce(*texts, pl.col("time").dt.to_string("%F %T")))


def _in_zone(zone: str) -> pl.Expr:
    return pl.col("time").dt.replace_time_zone("UTC").dt.convert_time_zone(zone)


def _written_in(zone: str) -> pl.Expr:
    if zone[0] not in "+-":
        return _in_zone(zone).dt.to_string("%F %T%:z")
    offset = datetime.strptime(zone, "%z").utcoffset()
    return (pl.col("time") + offset).dt.to_string("%F %T") + zone


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Write Parquet, with text as it is; or CSV, with an apostrophe before any formula."""
    buffer = io.BytesIO()
    if _is_parquet(path):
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
