"""Split series by unit or by time, and take the digest of what is trained on."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import polars as pl

from dplib.data.io.parts import in_parts, is_among
from dplib.data.series.config import SeriesDataset, Split
from dplib.data.splits import is_held_out
from dplib.errors import InputError

_TrainAndTest = Iterator[tuple[pl.DataFrame, pl.DataFrame]]


def split_parts(parts: Iterable[pl.DataFrame], rows: int, dataset: SeriesDataset) -> _TrainAndTest:
    """Split each part of a table of so many `rows`. At the end, refuse an empty split."""
    if dataset.unit:
        return _split_units(parts, dataset.split)
    return _split_time(parts, rows, dataset.split)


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


def _split_units(parts: Iterable[pl.DataFrame], split: Split) -> _TrainAndTest:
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
        purpose, change = ("train on", "Lower") if any(held_out.values()) else ("test on", "Raise")
        raise InputError(
            f"The split leaves no unit to {purpose}. {change} `split.test_fraction`, change "
            "`split.seed`, or add units."
        )


def _split_time(parts: Iterable[pl.DataFrame], rows: int, split: Split) -> _TrainAndTest:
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
    for purpose, size in (("train on", trained), ("test on", tested)):
        if not size:
            raise InputError(f"The split leaves no time to {purpose}. {remedy}")
