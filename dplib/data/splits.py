"""Hold data out so that no unit changes another's side, and fingerprint what is trained on."""

import hashlib

import numpy as np
import polars as pl

from dplib.errors import InputError
from dplib.params.datasets import HashSplit, SeriesDataset, Split


def split_series(table: pl.DataFrame, dataset: SeriesDataset) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return (train, test): whole units by a hash of their id, or a single series by time."""
    if dataset.unit:
        return _split_units(table, dataset.split)
    return _split_time(table, dataset.split)


def part_public(table: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Part an ingested table into the data set's own rows and those of its `public_path`."""
    if "side" not in table.columns:
        return table, table.clear()
    is_public, rows = table["side"].eq_missing("public"), table.drop("side")
    return rows.filter(~is_public), rows.filter(is_public)


def is_held_out(name: str, split: HashSplit) -> bool:
    """Whether a name falls on the test side, which depends on no other name."""
    return int.from_bytes(_hash(f"split:{split.seed}:{name}"), "big") < split.test_fraction * 2**64


def unit_id(name: str) -> int:
    """A signed 64-bit number for a unit, the same everywhere and unrelated to its split."""
    return int.from_bytes(_hash(f"unit:{name}"), "big", signed=True)


def digest(table: pl.DataFrame) -> str:
    """The SHA-256 of what training sees: units, times, and values as float32."""
    channels = [name for name in table.columns if name.startswith("value_")]
    sha = hashlib.sha256(f"series:{table.height}:{len(channels)}:".encode())
    for length, unit in table["unit"].rle().struct.unnest().select("len", "value").iter_rows():
        sha.update(f"{length}:{len(unit)}:{unit}".encode())
    sha.update(table["time"].dt.epoch("us").to_numpy().astype("<i8").data)
    for name in channels:
        values = table[name].to_numpy().astype("<f4")
        # Zero and NaN each have several bit patterns.
        values[values == 0] = 0
        values.view("<u4")[np.isnan(values)] = 0x7FC00000
        sha.update(values.data)
    return sha.hexdigest()


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


def _split_units(table: pl.DataFrame, split: Split) -> tuple[pl.DataFrame, pl.DataFrame]:
    units = table["unit"].unique().to_list()
    held_out = [unit for unit in units if is_held_out(unit, split)]
    if len(units) == 1:
        raise InputError(
            "The data has only one unit, so none can be held out. Add more, or remove `unit` to "
            "split the one series by time."
        )
    if len(held_out) in (0, len(units)):
        side, change = ("train on", "Lower") if held_out else ("test on", "Raise")
        raise InputError(
            f"The split leaves no unit to {side}. {change} `split.test_fraction`, change "
            "`split.seed`, or add units."
        )
    is_test = table["unit"].is_in(held_out)
    return table.filter(~is_test), table.filter(is_test)


def _split_time(table: pl.DataFrame, split: Split) -> tuple[pl.DataFrame, pl.DataFrame]:
    if split.train_end is None:
        # The settings allow this for public data only, since the cut depends on the length.
        cut = table.height - round(split.test_fraction * table.height)
        train, test = table[:cut], table[cut:]
        remedy = "Change `split.test_fraction`, or give a longer series."
    else:
        time = pl.col("time")
        train = table.filter(time < split.train_end)
        test = table.filter(time >= (split.test_start or split.train_end))
        if split.test_end:
            test = test.filter(time < split.test_end)
        remedy = "Move the dates in `split` inside the span that `dplib inspect` shows."
    for side, part in (("train on", train), ("test on", test)):
        if part.is_empty():
            raise InputError(f"The split leaves no time to {side}. {remedy}")
    return train, test
