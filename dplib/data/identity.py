"""Hashes by which the ledger recognizes a data set that was renamed, moved or added to."""

import heapq
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256

import polars as pl

from dplib.data.hashes import true_path
from dplib.data.ids import folded_ids
from dplib.data.io.files import find_files
from dplib.params.datasets import BaseDataset
from dplib.params.fields import fold

_FEW_RECORDS = 10
_SLACK = 0.9  # people elsewhere may use stock phrases somewhat more
_CHANCE = 0.01  # of refusing strangers, at most; a miss would cost far more
HASHES_PER_KIND = 1024
RECORDS_PER_RUN = 8
_TOO_FEW_TO_TELL = 20


def file_hashes(path: str) -> list[str]:
    """The path and the hash of each file."""
    hashes = []
    for file in find_files(path):
        hashes.append(f"file:{true_path(file)}")
        with file.open("rb") as content:
            hashes.append(f"content:{file_digest(content, 'sha256').hexdigest()}")
    return hashes


def id_hashes(dataset: BaseDataset, rows: pl.DataFrame) -> set[str]:
    """A hash of each id, in any spelling, with its column's name. Without `unit` there is none."""
    if not dataset.unit:
        return set()
    ids = rows["unit"].unique().cast(pl.String)
    spellings = {*ids, *(() if dataset.similar_ids == "different" else folded_ids(ids))}
    named = (f"{fold(dataset.unit)}|{unit}" for unit in spellings)
    return {f"id:{sha256(name.encode()).hexdigest()}" for name in named}


def is_beyond_chance(
    public: set[str], known: Iterable[str], private: pl.Series, units: pl.Series
) -> bool:
    """Whether more of the `public` records are `known` than strangers would share.

    A stranger's record is new about as often as a `private` one has a single unit (Good-Turing).
    """
    from scipy.special import bdtr

    new = public.difference(known)
    owners = pl.col("unit").n_unique().over("record")
    novelty = pl.DataFrame({"unit": units, "record": private}).select((owners == 1).mean()).item()
    is_unlikely = bdtr(len(new), len(public), _SLACK * novelty) < _CHANCE
    return len(public - new) > _FEW_RECORDS and bool(is_unlikely)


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
    return ["\n".join(distinct)] if len(distinct) > _TOO_FEW_TO_TELL else []


def lowest_hashes(kind: str, passages: Iterable[str], most: int | None) -> list[str]:
    # The lowest, so that two data sets that share many passages pick some of the same.
    hashes = {sha256(passage.encode()).hexdigest() for passage in passages}
    return [f"{kind}:{each}" for each in heapq.nsmallest(most or len(hashes), hashes)]
