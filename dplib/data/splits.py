"""Hold data out by a hash, so that no unit changes another's split."""

import hashlib
from typing import TypeVar

import polars as pl

from dplib.params.datasets import HashSplit

Table = TypeVar("Table", pl.DataFrame, pl.LazyFrame)


def part_public(table: Table) -> tuple[Table, Table]:
    """Divide an ingested table into the data set's own rows and those of its `public_path`."""
    if "side" not in table.collect_schema():
        return table, table.clear()
    is_public = pl.col("side").eq_missing("public")
    return table.filter(~is_public).drop("side"), table.filter(is_public).drop("side")


def is_held_out(name: str, split: HashSplit) -> bool:
    """Whether a name is in the test split, which depends on no other name."""
    return (
        int.from_bytes(_short_hash(f"split:{split.seed}:{name}"), "big")
        < split.test_fraction * 2**64
    )


def unit_id(name: str) -> int:
    """A signed 64-bit number for a unit, the same everywhere and unrelated to its split."""
    return int.from_bytes(_short_hash(f"unit:{name}"), "big", signed=True)


def _short_hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]
