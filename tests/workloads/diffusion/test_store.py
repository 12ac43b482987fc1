"""The memory-mapped store gives what the table would, piece by piece, and mends itself."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch

from dplib.data.io import parts
from dplib.data.series import panel
from dplib.data.series.panel import Panel
from dplib.stages.plan import planned
from dplib.stages.trained import ExperimentContext
from dplib.workloads.synthesis import measures, weeks
from dplib.workloads.synthesis.evaluation import gaussian_homes
from dplib.workloads.synthesis.weeks import PanelWeeks
from tests.support import stages
from tests.support.workloads import WORKLOADS

HOUR, START = timedelta(hours=1), datetime(1970, 1, 1)
SPANS = {"a": (5, 700), "b": (-30, 1), "c": (90, 1000), "d": (0, 100), "e": (3, 450)}
COLUMNS = ["unit", "time", "value_0", "value_1", "group:tariff"]


def reading(unit, step, channel):
    inside = 0 <= step - SPANS[unit][0] < SPANS[unit][1]
    return ord(unit) + step % 37 + channel / 2 if inside and step % 41 else None


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 350)  # one piece ends where a unit does
    rows = [
        (unit, START + step * HOUR, reading(unit, step, 0), reading(unit, step, 1), unit * 2)
        for unit, (first, length) in SPANS.items()
        for step in range(first, first + length)
    ]
    pl.DataFrame(rows, COLUMNS, orient="row").write_parquet(tmp_path / "train[1].parquet")
    return tmp_path / "train[1].parquet"


def assert_right_windows(split):
    panel = Panel.of(split, HOUR)
    assert panel.names == split.units["unit"].to_list()
    for number, unit in enumerate(panel.names):
        first, length = SPANS[unit]
        for start in (first - 1, first, first + length - 9, first + length - 8):
            expected = [[reading(unit, start + n, c) for n in range(9)] for c in (0, 1)]
            [window] = panel.windows(np.array([number]), np.array([start]), 9)
            np.testing.assert_array_equal(window, np.array(expected, dtype=float))


def test_any_choice_of_units_has_its_own_readings_and_never_a_neighbours(table, tmp_path):
    split = panel.open_series(table, tmp_path)
    assert split.units["group:tariff"].to_list() == [unit * 2 for unit in SPANS]
    shutil.rmtree(tmp_path / "series")  # the cache may go at any time
    assert_right_windows(split)
    assert_right_windows(replace(split, units=split.units[[4, 2]]))
    assert_right_windows(split.filter(pl.col("group:tariff") == "cc"))


def test_a_store_is_made_once_by_many_at_a_time(table, tmp_path, monkeypatch):
    with ThreadPoolExecutor(4) as threads:
        made = [*threads.map(lambda _: panel.open_series(table, tmp_path), range(4))]
    monkeypatch.setattr(panel, "_write", lambda *_: pytest.fail("it was made again"))
    for split in (*made, panel.open_series(table, tmp_path)):
        assert_right_windows(split)


@pytest.mark.parametrize("suffix", ["float32", "parquet"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 40)])
def test_a_damaged_store_is_made_again(suffix, damage, table, tmp_path):
    panel.open_series(table, tmp_path)
    damage(*tmp_path.glob(f"series/*.{suffix}"))
    assert_right_windows(panel.open_series(table, tmp_path))


def test_only_a_store_that_lay_unused_for_a_week_is_removed(table, tmp_path):
    pl.read_parquet(table, glob=False).head(9).write_parquet(earlier := tmp_path / "old.parquet")
    panel.open_series(table, tmp_path)
    [used] = tmp_path.glob("series/*.float32")
    panel.open_series(earlier, tmp_path)
    assert len([*tmp_path.glob("series/*.float32")]) == 2
    for file in tmp_path.glob("series/*"):
        os.utime(file, (0, 0))
    panel.open_series(table, tmp_path)
    assert [*tmp_path.glob("series/*.float32")] == [used]


def test_new_readings_and_new_groups_each_reach_the_stages(tmp_path, monkeypatch):
    case, seen = WORKLOADS["diffusion"], []
    monkeypatch.chdir(tmp_path)
    params = case.params()
    params["datasets"]["records"] |= {"group": "tariff", "group_path": "data/tariffs.csv"}
    (tmp_path / "data").mkdir()
    for days, tariff in ((9, "day"), (10, "day"), (10, "night")):
        rows = "".join(f"zebra-4471-{unit},{tariff}\n" for unit in range(12))
        (tmp_path / "data/tariffs.csv").write_text(f"meter,tariff\n{rows}")
        stages.lay_out(tmp_path, case, params, units=12, days=days)
        train = ExperimentContext(planned(), "main").splits()["train"]
        seen.append(({*Panel.of(train, HOUR).lengths}, {*train.units["group:tariff"]}))
    assert seen == [({216}, {"day"}), ({240}, {"day"}), ({240}, {"night"})]


def test_weeks_in_pieces_give_the_figures_of_all_at_once(table, monkeypatch):
    panel = Panel.from_table(pl.read_parquet(table, glob=False).drop("value_1"), HOUR)
    [whole] = PanelWeeks.of(panel, 24).pieces()
    monkeypatch.setattr(weeks, "_READINGS_AT_ONCE", 400)
    pieces = PanelWeeks.of(panel, 24)
    assert [len(each.counts) for each in pieces.pieces()] == [1, 1, 1]
    assert dict(measures.cut_by(120, pieces)) == pytest.approx(dict(measures.cut_by(120, whole)))
    homes = [gaussian_homes(each.capped(120), 120, None, 4, 1, 0) for each in (pieces, whole)]
    torch.testing.assert_close(*homes)
