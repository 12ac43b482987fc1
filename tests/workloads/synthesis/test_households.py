"""From readings to synthetic households, on a population that is unlike the simulator's."""

import shutil
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from dplib.data.simulated.homes import simulate_load
from dplib.workloads.synthesis.population import TEXTURED_SHARES
from tests.support import stages
from tests.support.workloads import METERS, WORKLOADS, Case

HOMES, HOURS = 600, 14 * 24


def heated():
    """(homes, hours): five times the simulator's use, of which half heats bricks at night."""
    load = 2.5 * simulate_load(HOMES, HOURS // 24, timedelta(hours=1), seed=5)
    return load + load.mean(1, keepdims=True) * 4 * (np.arange(HOURS) % 24 < 6)


def write_heated(path):
    path.parent.mkdir()
    times = np.datetime64("2024-01-01", "us") + np.arange(HOURS).astype("m8[h]")
    columns = {"meter": np.arange(HOMES).repeat(HOURS), "time": np.tile(times, HOMES)}
    pl.DataFrame(columns | {"kwh": heated().ravel()}).write_csv(path, float_precision=3)


HEATED = Case(
    {
        "workload": "synthesis",
        "privacy": {"epsilon": 20, "delta": 1e-6},  # a test should not hang on the noise's luck
        "model": {"width": 8},
        "pretraining": {"steps": 120, "batch_size": 16},
        "training": {"steps": 4, "batch_size": 32},
        "evaluation": {"households": 200, "weeks": 2},
    },
    METERS | {"population": HOMES},
    write_heated,
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = stages.lay_out(tmp_path_factory.mktemp("heated"), HEATED)
    stages.run(folder, "train", "release")
    return folder


@pytest.fixture
def synthesize(workspace, dplib, tmp_path):
    """With the release alone."""
    release = shutil.copytree(workspace / "release/main", tmp_path / "release")
    output = tmp_path / "homes.csv"

    def run(options, fails=False):
        printed = dplib("synthesize", release, "-o", output, *options.split(), fails=fails)
        return printed if fails else pl.read_csv(output, try_parse_dates=True)

    return run


def test_the_statement_lists_each_statistic(workspace, dplib):
    statement = stages.read(workspace, "release/main/statement.json")
    assert [each["statistic"] for each in statement["mechanisms"]] == [None, *TEXTURED_SHARES]
    assert 19.8 < statement["epsilon"] <= 20
    dplib("verify", workspace / "release/main")


def test_homes_use_as_much_and_as_late_as_the_real_ones_and_keep_their_ways(synthesize):
    made = synthesize("--units 500 --weeks 2")["value"].to_numpy().reshape(500, 2, 7, 24)
    real = heated().reshape(-1, 24).mean(0)
    assert np.abs(made.mean((0, 1, 2)) - real).mean() < 0.15 * real.mean()
    assert made.mean() == pytest.approx(real.mean(), rel=0.08)
    assert made.min() >= 0
    np.testing.assert_allclose(made, made.round(3), atol=1e-5)  # as the file had them
    assert np.corrcoef(np.log(made.mean((2, 3))).T)[0, 1] > 0.9
    shapes = made.mean(2) / made.mean((2, 3))[..., None]
    habits = shapes - shapes.mean(0)
    assert np.corrcoef(habits[:, 0].ravel(), habits[:, 1].ravel())[0, 1] > 0.15


def test_the_file_is_long_and_a_seed_decides_it(synthesize):
    rows = synthesize("--units 2 --start 2025-03-03")
    assert rows.columns == ["unit", "time", "channel", "value"]
    hours = [datetime(2025, 3, 3) + timedelta(hours=step) for step in range(168)]
    assert rows["time"].to_list() == 2 * hours
    assert (rows["unit"].n_unique(), *rows["channel"].unique()) == (2, "kwh")
    assert synthesize("--units 3")["value"][:336].equals(rows["value"])
    other = synthesize("--units 2 --seed 1")
    assert not other["value"].equals(rows["value"])
    assert not {*other["unit"]} & {*rows["unit"]}


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--units 1 --start 2025-03-05", "try 2025-03-03"),
        ("--units 1 --start March", "like 2024-01-01"),
        ("--units 1000000", "ask for fewer"),
    ],
)
def test_bad_options_are_refused_with_the_remedy(synthesize, options, remedy):
    assert remedy in synthesize(options, fails=True)


def test_a_cap_that_cuts_off_much_is_flagged_before_training_and_in_the_report(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("dplib.workloads.synthesis.network.CROWD", 40)  # of which 10 are scored
    case = WORKLOADS["synthesis"]
    stages.lay_out(tmp_path, case, case.params(cap=0.3))
    stages.run(tmp_path, "train", "diagnose", "evaluate", "release", "report")
    readings = pl.read_parquet(tmp_path / "out/validate/records/train.parquet")
    values = readings["value_0"]
    warning = f"cuts off {(values - 0.3).clip(0).sum() / values.sum():.0%} of the data"
    assert warning in capsys.readouterr().err
    assert warning in (tmp_path / "out/report/index.html").read_text()
