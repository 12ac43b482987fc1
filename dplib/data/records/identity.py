"""Hashes by which the ledger recognizes records that were exported again or added to."""

import heapq
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256

import polars as pl

from dplib.data.records.table import input_columns, joined

HASHES_PER_KIND = 1024
RECORDS_PER_RUN = 8
_FEW_RECORDS = 20


def record_hashes(
    rows: pl.DataFrame, is_distinctive: pl.Series, has_units: bool, most: int | None
) -> Iterator[str]:
    """Hashes of the records' inputs: all, or at `most` so many of each kind.

    A record that unrelated data sets may have too is never hashed alone, but together with its
    unit's id, with its neighbours, or with all the records.
    """
    inputs = joined(rows, input_columns(rows))
    passages = {
        "record": without_boilerplate(inputs.filter(is_distinctive).to_list()),
        "unit": rows["unit"] + "\n" + inputs if has_units else [],
        "run": runs(inputs.filter(~is_distinctive).to_list()),
        "all": whole(inputs),
    }
    for kind, found in passages.items():
        yield from lowest_hashes(kind, found, most)


def without_boilerplate(records: list[str]) -> list[str]:
    """Drop the records that repeat more than is usual, like a notice that others have too."""
    copies = Counter(records)
    usual = statistics.median_low(copies.values()) if copies else 0
    return [record for record, count in copies.items() if count <= usual]


def runs(records: list[str]) -> Iterator[str]:
    """Each stretch of neighbours, as one passage."""
    for start in range(len(records) - RECORDS_PER_RUN + 1):
        run = records[start : start + RECORDS_PER_RUN]
        # Among few stock records, the same run comes up by chance, above all in sorted files.
        if len(set(run)) == RECORDS_PER_RUN and run != sorted(run):
            yield "\n".join(run)


def whole(records: Iterable[str]) -> list[str]:
    """All the records as one passage, unless they are too few to tell data sets apart."""
    distinct = sorted(set(records))
    return ["\n".join(distinct)] if len(distinct) > _FEW_RECORDS else []


def lowest_hashes(kind: str, passages: Iterable[str], most: int | None) -> list[str]:
    # The lowest, so that two data sets that share many passages pick some of the same.
    hashes = {sha256(passage.encode()).hexdigest() for passage in passages}
    return [f"{kind}:{each}" for each in heapq.nsmallest(most or len(hashes), hashes)]
