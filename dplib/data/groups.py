"""The groups by which results are broken down: a column for each, which training never sees."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.frames import Data, Tables, find_tables
from dplib.data.io.numbers import MISSING
from dplib.data.io.reader import read_records
from dplib.data.io.table import ColumnSpec, Dialect
from dplib.errors import InputError
from dplib.params.datasets import BaseDataset

GROUP_PREFIX = "group:"
# "None" is an answer, as for a disability or a tariff, more often than it is a gap.
_UNKNOWN = ["", *(word for word in MISSING if word != "none")]


class Grouping(NamedTuple):
    """The column by which units are to be summed, and how the caller spells it, for an error."""

    column: str
    table: Data | None  # of units, unless the readings have the column
    option: str
    table_option: str


def group_column(name: str) -> str:
    """The name of a declared group's column in an ingested table."""
    return f"{GROUP_PREFIX}{name}"


def group_columns(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name.startswith(GROUP_PREFIX)]


def folded(group: pl.Expr) -> pl.Expr:
    """Reduce a group to what matters: not its case or spacing. Null where it is unknown."""
    text = group.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"\s+", " ")
    return pl.when(~text.is_in(_UNKNOWN)).then(text.str.replace(r"^(-?\d+)[.,]0+$", "${1}"))


def with_one_spelling(table: pl.DataFrame) -> pl.DataFrame:
    """Write each group in its commonest spelling, and "" where it is unknown."""
    for name in group_columns(table):
        text = pl.col("text")
        seen = table[name].alias("text").drop_nulls().value_counts()
        usual = text.sort_by(-pl.col("count").cast(pl.Int64), text).first().over(folded(text))
        spelt = seen.filter(folded(text).is_not_null()).select(text, usual=usual)
        with_overrides = table[name].replace_strict(*spelt, default="", return_dtype=pl.String)
        table = table.with_columns(with_overrides)
    return table


def with_no_groups(table: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Add empty groups to public records, whose files often lack these columns."""
    return table.with_columns(pl.lit("").alias(group_column(name)) for name in names)


def join_groups(
    table: pl.DataFrame, dataset: BaseDataset, counts: Counter[str], roster: Roster
) -> pl.DataFrame:
    """Give each row the groups of its unit in any `group_path`, and count the unlisted units."""
    if not (dataset.group_path and dataset.unit):
        return table
    dialect = Dialect(getattr(dataset, "encoding", None))
    spec = ColumnSpec((("unit", dataset.unit),)).plus("group", dataset.groups)
    listed = read_groups(find_tables(dataset.group_path, "`group_path`"), spec, dialect, roster)
    units = table.select("unit").unique()
    counts["unlisted_units"] = units.join(listed, on="unit", how="anti").height
    return with_groups(table, listed)


def with_groups(table: pl.DataFrame, listed: pl.DataFrame) -> pl.DataFrame:
    """Give each row the groups that are listed for its unit, or else empty ones."""
    joined = table.join(listed, on="unit", how="left", maintain_order="left")
    return joined.with_columns(joined[name].fill_null("") for name in group_columns(listed))


def read_groups(files: Tables, spec: ColumnSpec, dialect: Dialect, roster: Roster) -> pl.DataFrame:
    """Each unit of a table, with its groups. `spec` names the ids' column, and then theirs."""
    names, tables = spec.names[1:], read_records(files, spec, dialect, Counter())
    rows = pl.concat(
        pl.DataFrame(
            {
                "line": pl.Series(map(records.line, range(len(records.rows))), dtype=pl.String),
                "unit": records.filled_ids(0),
                **{group_column(name): records.text(at) for at, name in enumerate(names, 1)},
            }
        )
        # A row that is nobody's is in nobody's way here.
        for records in (each.owned(roster, Counter(), strict=False) for each in tables)
    )
    units = rows.select("unit").unique()
    for name in names:
        units = units.join(_one_for_each_unit(rows, name), on="unit", how="left")
    roster.check()
    return with_one_spelling(units)


def _one_for_each_unit(rows: pl.DataFrame, name: str) -> pl.DataFrame:
    known = rows.select("line", "unit", text=rows[group_column(name)])
    known = known.with_columns(group=folded(pl.col("text"))).drop_nulls("group")
    conflicts = known.with_columns(earlier=pl.col("line").first().over("unit")).filter(
        pl.col("group") != pl.col("group").first().over("unit")
    )
    if conflicts.height:
        raise InputError(
            f"{conflicts['line'][0]}, column {name!r}: gives its unit another group than "
            f"{conflicts['earlier'][0]} does. Keep one row for each unit."
        )
    return known.group_by("unit").agg(pl.col("text").min().alias(group_column(name)))
