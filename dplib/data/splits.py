"""Hold data out so that no unit changes another's side, and fingerprint what is trained on."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeVar

import numpy as np
import polars as pl

from dplib.data.io.parts import in_parts, is_among
from dplib.data.series.config import SeriesDataset, Split
from dplib.errors import InputError
from dplib.params.datasets import HashSplit

Table = TypeVar("Table", pl.DataFrame, pl.LazyFrame)
_Sides = Iterator[tuple[pl.DataFrame, pl.DataFrame]]


def split_series(table: pl.DataFrame, dataset: SeriesDataset) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return (train, test): whole units by a hash of their id, or a single series by time."""
    (splits,) = split_parts([table], table.height, dataset)
    return splits


def split_parts(parts: Iterable[pl.DataFrame], rows: int, dataset: SeriesDataset) -> _Sides:
    """Split each part of a table of so many `rows`. At the end, refuse a side that is empty."""
    if dataset.unit:
        return _split_units(parts, dataset.split)
    return _split_time(parts, rows, dataset.split)


def part_public(table: Table) -> tuple[Table, Table]:
    """Part an ingested table into the data set's own rows and those of its `public_path`."""
    if "side" not in table.collect_schema():
        return table, table.clear()
    is_public = pl.col("side").eq_missing("public")
    return table.filter(~is_public).drop("side"), table.filter(is_public).drop("side")


def is_held_out(name: str, split: HashSplit) -> bool:
    """Whether a name falls on the test side, which depends on no other name."""
    return int.from_bytes(_hash(f"split:{split.seed}:{name}"), "big") < split.test_fraction * 2**64


def unit_id(name: str) -> int:
    """A signed 64-bit number for a unit, the same everywhere and unrelated to its split."""
    return int.from_bytes(_hash(f"unit:{name}"), "big", signed=True)


def digest(table: pl.DataFrame | pl.LazyFrame) -> str:
    """The SHA-256 of what training sees: units, times, and values as float32."""

    def column(name: str) -> Iterator[pl.Series]:
        return (part[name] for part in in_parts(table.select(name)))

    channels = [name for name in table.collect_schema() if name.startswith("value_")]
    rows = table.lazy().select(pl.len()).collect().item()
    sha = hashlib.sha256(f"series:{rows}:{len(channels)}:".encode())
    runs = (run for units in column("unit") for run in units.rle().struct.unnest().iter_rows())
    for unit, own in groupby(runs, key=lambda run: run[1]):  # a unit may span several parts
        sha.update(f"{sum(length for length, _ in own)}:{len(unit)}:{unit}".encode())
    for times in column("time"):
        sha.update(times.dt.epoch("us").to_numpy().astype("<i8", copy=False).data)
    for name in channels:
        for part in column(name):
            values = part.to_numpy().astype("<f4")
            # Zero and NaN each have several bit patterns.
            values += 0
            values.view("<u4")[np.isnan(values)] = 0x7FC00000
            sha.update(values.data)
    return sha.hexdigest()


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


def _split_units(parts: Iterable[pl.DataFrame], split: Split) -> _Sides:
    held_out: dict[str, bool] = {}
    for part in parts:
        is_test = is_among(
            part["unit"], lambda unit: held_out.setdefault(unit, is_held_out(unit, split))
        )
        yield part.filter(~is_test), part.filter(is_test)
    if len(held_out) == 1:
        raise InputError(
            "The data has only one unit, so none can be held out. Add more, or remove `unit` to "
            "split the one series by time."
        )
    if len(set(held_out.values())) < 2:
        side, change = ("train on", "Lower") if any(held_out.values()) else ("test on", "Raise")
        raise InputError(
            f"The split leaves no unit to {side}. {change} `split.test_fraction`, change "
            "`split.seed`, or add units."
        )


def _split_time(parts: Iterable[pl.DataFrame], rows: int, split: Split) -> _Sides:
    time, trained, tested = pl.col("time"), 0, 0
    for part in parts:
        if split.train_end is None:
            # The settings allow this for public data only, since the cut depends on the length.
            cut = rows - round(split.test_fraction * rows) - trained
            train, test = part[:cut], part[cut:]
        else:
            train = part.filter(time < split.train_end)
            if split.train_start:
                train = train.filter(time >= split.train_start)
            test = part.filter(time >= (split.test_start or split.train_end))
            if split.test_end:
                test = test.filter(time < split.test_end)
        trained, tested = trained + train.height, tested + test.height
        yield train, test
    remedy = (
        "Move the dates in `split` inside the span that `dplib inspect` shows."
        if split.train_end
        else "Change `split.test_fraction`, or give a longer series."
    )
    for side, size in (("train on", trained), ("test on", tested)):
        if not size:
            raise InputError(f"The split leaves no time to {side}. {remedy}")
