"""Steps of an evaluation that all workloads on separate records share."""

import numpy as np
import polars as pl

from dplib.data import Splits
from dplib.data.groups import group_columns
from dplib.evaluation.bootstrap import Floats, Integers


def units_of(table: pl.DataFrame) -> Integers:
    """Each record's unit, as a number."""
    return table["unit"].rank("dense").to_numpy().astype(np.int64)


def sample(
    splits: Splits, records: int, members: int, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Held-out records to score, and training records for the membership attack."""
    random, test, train = np.random.default_rng(seed), splits["test"], splits["train"]
    return (
        test[random.permutation(len(test))[:records]],
        train[random.permutation(len(train))[:members]],
    )


def as_both_splits(table: pl.DataFrame) -> Splits:
    """For scoring with no training data, where a baseline is fitted to the scored records."""
    return dict.fromkeys(("train", "test"), table.drop(group_columns(table)))


def unit_means(values: Floats, units: Integers) -> Floats:
    _, numbers, counts = np.unique(units, return_inverse=True, return_counts=True)
    return np.bincount(numbers, values) / counts
