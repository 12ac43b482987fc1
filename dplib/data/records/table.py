"""What the columns of a table of records are, and how a record is put in one string.

Beside `side`, `unit` and the groups, a table has its content: the inputs, then `label` or `target`.
"""

from collections.abc import Iterable
from hashlib import sha256

import polars as pl

from dplib.data.groups import group_columns

# Starts the name of a record that is its own unit. Ids are trimmed, so none starts with a space.
RECORD_PREFIX = " "


def content_columns(table: pl.DataFrame) -> list[str]:
    """The inputs, then the target or the label."""
    return table.drop("side", "unit", *group_columns(table), strict=False).columns


def input_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in content_columns(table) if name not in ("label", "target")]


def comparable(table: pl.DataFrame) -> pl.DataFrame:
    """The table with each array as its hash and each float as its bits, which never vary."""
    columns = []
    for column in table:
        if column.dtype == pl.Array:
            hashes = [sha256(row.tobytes()).hexdigest() for row in column.to_numpy()]
            columns.append(pl.Series(column.name, hashes, pl.String))
        elif column.dtype.is_float():
            bits = (column.to_numpy().astype("<f8") + 0.0).view("<i8")  # which makes -0.0 zero
            columns.append(pl.Series(column.name, bits).set(column.is_null(), None))
    return table.with_columns(columns)


def joined(table: pl.DataFrame, columns: Iterable[str]) -> pl.Series:
    """The cells of each row, each after its length, so that different rows never join alike."""
    table = comparable(table.select(columns))
    cells = (pl.nth(position).cast(pl.String) for position in range(table.width))
    parts = (pl.format("{}:{}", cell.str.len_bytes(), cell).fill_null("-") for cell in cells)
    return table.select(pl.concat_str(parts)).to_series()


def name_by_content(table: pl.DataFrame) -> pl.DataFrame:
    """Add a `unit` for each record: a hash of its content, and its number among its copies."""
    contents = joined(table, content_columns(table))
    hashes = pl.Series([sha256(content.encode()).hexdigest()[:32] for content in contents])
    # Copies are numbered by group, so that the order of the rows does not pair names and groups.
    number = pl.int_range(1, pl.len() + 1).over("unit", order_by=group_columns(table) or None)
    name = pl.format("{}{}-{}", pl.lit(RECORD_PREFIX), "unit", number)
    return table.with_columns(unit=hashes).with_columns(unit=name)


def summarize_records(table: pl.DataFrame) -> dict[str, int]:
    """The figures by which a user can tell that their files were read as they meant."""
    # Without ids, a record's name is its own only within its side.
    named = table["unit"].filter(~table["unit"].str.starts_with(RECORD_PREFIX))
    return {"units": named.n_unique() + table.height - len(named), "rows": table.height}
