import hashlib
import struct
from datetime import datetime, timedelta

import polars as pl
import pytest

from dplib.data.series.config import SeriesDataset
from dplib.data.series.reader import digest
from dplib.data.splits import unit_id
from dplib.errors import InputError
from tests.support.readers import splits_of

START = datetime(2024, 1, 1)


def dataset(unit=None, **split):
    return SeriesDataset(
        kind="series",
        path="x",
        unit=unit,
        time="t",
        values="v",
        frequency="1d",
        public=True,
        split=split,
    )


def meters(units, days=2):
    rows = [(str(unit), START + timedelta(days=i), 1.0 + i) for unit in units for i in range(days)]
    return pl.DataFrame(rows, schema=["unit", "time", "value_0"], orient="row").sort("unit", "time")


def held_out(units, **split):
    return set(splits_of(dataset("id", **split), meters(units))["test"]["unit"])


def test_whole_units_are_held_out_in_the_declared_share():
    train, test = splits_of(dataset("id", test_fraction=0.3), meters(range(5000))).values()
    assert not set(train["unit"]) & set(test["unit"])
    assert train.height + test.height == 10_000
    assert test.height / 10_000 == pytest.approx(0.3, abs=0.02)


def test_a_unit_keeps_its_side_whoever_else_is_there():
    some = range(0, 300, 3)
    assert held_out(some) == held_out(range(300)) & set(map(str, some))


def test_the_split_is_a_fixed_function_of_seed_and_id():
    # A change here would move people from the test side of old runs into training.
    below_half = {
        str(unit) for unit in range(99) if hashlib.sha256(b"split:7:%d" % unit).digest()[0] < 128
    }
    assert held_out(range(99), seed=7, test_fraction=0.5) == below_half
    assert held_out(range(99), seed=8, test_fraction=0.5) != below_half


def test_unit_ids_are_fixed_distinct_and_unrelated_to_the_split():
    assert unit_id("007") == struct.unpack(">q", hashlib.sha256(b"unit:007").digest()[:8])[0]
    assert unit_id("007") != unit_id("7")
    signs = [unit_id(unit) < 0 for unit in held_out(range(3000))]
    assert sum(signs) / len(signs) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(
    ("split", "train_days", "test_days"),
    [
        ({"test_fraction": 0.4}, [1, 2, 3], [4, 5]),
        ({"train_end": "2024-01-03"}, [1, 2], [3, 4, 5]),
        (
            {"train_end": "2024-01-02", "test_start": "2024-01-04", "test_end": "2024-01-05"},
            [1],
            [4],
        ),
    ],
)
def test_a_single_series_is_cut_by_time(split, train_days, test_days):
    splits = splits_of(dataset(**split), meters([""], days=5)).values()
    assert [side["time"].dt.day().to_list() for side in splits] == [train_days, test_days]


def test_with_units_too_training_keeps_to_the_dates_and_held_out_units_keep_their_history():
    dates = {"train_start": "2024-01-02", "train_end": "2024-01-04", "test_end": "2024-01-06"}
    train, test = splits_of(dataset("id", **dates), meters(range(30), days=7)).values()
    assert [{*side["time"].dt.day()} for side in (train, test)] == [{2, 3}, {1, 2, 3, 4, 5}]
    assert {*test["unit"]} == held_out(range(30)) == {*map(str, range(30))} - {*train["unit"]}


@pytest.mark.parametrize(
    ("units", "settings", "remedy"),
    [
        (["a"], dataset("id"), "remove `unit`"),
        (["a", "b"], dataset("id", test_fraction=1e-9), "test on. Raise `split.test_fraction`"),
        (["a", "b"], dataset("id", test_fraction=1 - 1e-9), "train on. Lower"),
        ([""], dataset(train_end="2020-01-01"), "train on. Move the dates"),
        (range(30), dataset("id", train_end="2020-01-01"), "train on. Move the dates"),
        (range(30), dataset("id", train_end="2030-01-01"), "test on. Move the dates"),
        ([""], dataset(train_end="2030-01-01"), "test on. Move the dates"),
    ],
)
def test_an_empty_side_is_refused_with_the_remedy(units, settings, remedy):
    with pytest.raises(InputError, match=remedy):
        splits_of(settings, meters(units))


def test_the_digest_is_of_a_fixed_layout_of_bytes():
    table = meters(["a"]).with_columns(value_0=pl.Series([0.5, None]))
    times = struct.pack("<2q", 1_704_067_200_000_000, 1_704_153_600_000_000)
    laid_out = b"series:2:1:2:1:a" + times + struct.pack("<fI", 0.5, 0x7FC00000)
    assert digest(table) == hashlib.sha256(laid_out).hexdigest()


def test_the_digest_changes_only_with_what_training_sees():
    table, value = meters("abc").with_columns(pl.col("value_0") - 1), pl.col("value_0")
    same = [
        pl.concat([table[:1], table[1:]], rechunk=False),
        table.with_columns(group=pl.lit("x")),
        table.with_columns(value * (1 + 1e-12)),
        table.with_columns(value_0=pl.Series([-0.0, 1.0] * 3)),
    ]
    different = [
        table[1:],
        table.with_columns(pl.col("unit") + "x"),
        table.with_columns(pl.col("time") + timedelta(hours=1)),
        table.with_columns(value * 1.000001),
        table.with_columns(value.replace(0.0, None)),
    ]
    assert {digest(other) for other in same} == {digest(table)}
    assert len({digest(other) for other in [table, *different]}) == 1 + len(different)
