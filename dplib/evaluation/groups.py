"""Which groups there are, which of them may be named, and who is in each."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dplib.data import Split, Splits
from dplib.results.evaluation import CLASS

if TYPE_CHECKING:
    import polars as pl

UNKNOWN, OTHER = "(unknown)", "(other)"

FEWEST_SHOWN = 5  # units; a rarer value could be as good as somebody's id, or a figure their own
_MOST_NAMED = 30


def group_columns(table: "pl.DataFrame") -> list[str]:
    """The columns of the declared groups."""
    from dplib.data import groups  # which loads the readers

    return groups.group_columns(table)


def group_names(splits: "Splits", column: str) -> list[str]:
    """The column's common values in order, then OTHER for all the rest, then UNKNOWN."""
    import polars as pl

    pairs = pl.concat(splits[split].select("unit", column).unique() for split in ("train", "test"))
    counts = dict(pairs.unique().group_by(column).len().iter_rows())
    has_unknown = counts.pop("", 0) + counts.pop(UNKNOWN, 0)
    common = [name for name in counts if counts[name] >= FEWEST_SHOWN and name != OTHER]
    named = sorted(sorted(common, key=lambda name: (-counts[name], name))[:_MOST_NAMED])
    return named + [OTHER] * (len(named) < len(counts)) + [UNKNOWN] * bool(has_unknown)


def group_number(grouping: str, names: Sequence[str]) -> "pl.Expr":
    """Each row's group, as a position in `names`."""
    import polars as pl

    if grouping == CLASS:
        return pl.col("label").cast(pl.Int64).alias("number")
    numbers = {name: number for number, name in enumerate(names)}
    values = pl.col(grouping).replace("", UNKNOWN).alias("number")
    return values.replace_strict(numbers, default=numbers.get(OTHER), return_dtype=pl.Int64)


def group_units(table: "pl.DataFrame", grouping: str, names: Sequence[str]) -> list["pl.Series"]:
    """For each group, the sorted units that have a record in it."""
    pairs = table.select("unit", "label" if grouping == CLASS else grouping).unique()
    pairs = pairs.select("unit", group_number(grouping, names)).unique().sort("unit")
    return [pairs["unit"].filter(pairs["number"] == number) for number in range(len(names))]


def rows_of(split: "Split") -> "pl.DataFrame":
    """The table of a split's units and groups, with a row for each record or for each series."""
    import polars as pl

    return split if isinstance(split, pl.DataFrame) else split.units
