"""Notice private people and records among those that are declared public."""

from collections.abc import Iterable
from hashlib import sha256

import polars as pl

from dplib.data.ids.folding import folded_ids
from dplib.params.datasets import BaseDataset
from dplib.params.fields import fold

_FEW_RECORDS = 10
_SLACK = 0.9  # people elsewhere may use stock phrases somewhat more
_CHANCE = 0.01  # of refusing strangers, at most; a miss would cost far more


def id_marks(dataset: BaseDataset, rows: pl.DataFrame) -> set[str]:
    """A mark of each id, in any spelling, under the name of its column if the data set has one."""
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
