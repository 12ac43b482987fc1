"""Training leaves out later time, and forecasts are scored in it."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch

from dplib.data.series.panel import SeriesSplit
from dplib.errors import InputError
from dplib.params.loading import Params
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.registry import workload_of as workload_of_experiment
from dplib.stages.dependencies import training_settings, with_defaults
from dplib.workloads.diffusion.backtests import rolling_origins, spread_windows
from dplib.workloads.diffusion.windows import WindowShape
from tests.support import stages
from tests.support.workloads import METERS, QUICK, WORKLOADS
from tests.workloads.diffusion.test_model import HOUR, panel_of, table_of, workload_of

START = (datetime(2024, 1, 1) - datetime(1970, 1, 1)) // HOUR
SHAPE = WindowShape(channels=1, period=24, context=48, horizon=24)
WINDOWS = {"context": "2d", "held_out": "2w"}


def clocks(**days):
    """Series whose readings are their own step numbers, counted from 1."""
    return {name: np.arange(1.0, 24 * length + 1)[:, None] for name, length in days.items()}


def split_of(series):
    return SeriesSplit.from_table(table_of(series))


def latest_read(workload, series):
    """For each unit, the largest reading in many of the rows that training draws."""
    records = workload.training_objective(workload.build(), split_of(series)).records
    units, latest = np.arange(len(series)), torch.zeros(len(series))
    for step in range(40):
        draws = UnitDraws(SecretStream(b"test").child(step), records.unit_ids)
        batch, of_row = records.rows(units, draws)
        read = torch.maximum(batch["values"].amax((1, 2)), batch["target"].amax((1, 2)))
        latest = latest.scatter_reduce(0, of_row, read, "amax")
    return latest.tolist()


def test_training_never_reads_the_end_of_a_series_and_no_unit_moves_anothers_cut():
    workload, _ = workload_of(windows=WINDOWS | {"per_unit": 200})
    series = clocks(long=60, shorter=20, short=4)
    assert latest_read(workload, series) == [24 * (60 - 14), 24 * 15, 24 * 4]
    assert latest_read(workload, series | clocks(later=99))[:3] == latest_read(workload, series)


def test_a_training_without_the_key_reads_everything_and_keeps_its_config():
    workload, _ = workload_of(windows={"context": "2d", "held_out": "none", "per_unit": 200})
    assert latest_read(workload, clocks(a=20)) == [24 * 20]
    assert "held_out" not in workload.config()


def params_of(dataset=None, **windows):
    main = QUICK | {"workload": "diffusion", "windows": {"context": "2d"} | windows}
    return Params.model_validate(
        {"datasets": {"records": METERS | (dataset or {})}, "experiments": {"main": main}}
    )


def test_two_weeks_are_held_out_unless_an_earlier_dplib_began_the_training():
    params = params_of()
    dataset, main = params.datasets["records"], params.experiments["main"]
    now, then = (workload_of_experiment(dataset, e) for e in (main, main.with_earlier_defaults()))
    assert (now.config()["held_out"], "held_out" in then.config()) == (14 * 24, False)
    assert "held_out" not in with_defaults(params, "main", is_earlier=True)["windows"]


def test_turning_the_key_off_calls_for_another_training():
    plain, off = (training_settings(params_of(**k), "main") for k in ({}, {"held_out": "none"}))
    assert plain["windows"] == {"context": "2d"} != off["windows"]


@pytest.mark.parametrize(
    ("dataset", "held_out", "message"),
    [
        ({}, "3h", "at least the horizon"),
        ({}, "soon", "not a length of time"),
        ({"split": {"train_end": "2024-01-20"}}, "2w", "already holds out later time"),
        (
            {"split": {"train_start": "2024-01-02", "train_end": "2024-01-20"}, "span": "2d"},
            "none",
            "single series",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(dataset, held_out, message):
    with pytest.raises(ValueError, match=message):
        params_of(dataset, held_out=held_out)


def test_declared_dates_protect_the_unit_and_call_for_no_retraining():
    params = params_of({"split": {"train_start": "2024-01-02", "train_end": "2024-01-20"}})
    dataset, main = params.datasets["records"], params.experiments["main"]
    assert (dataset.span_hours, dataset.protected_units) == (None, METERS["population"])
    assert (main.retraining(dataset), main.windows.held_out) == ("never", None)


def test_the_attack_reads_the_same_dates_of_held_out_units_as_training_read():
    dates = {"train_start": "2024-01-03", "train_end": "2024-01-11"}
    workload, _ = workload_of({"split": dates}, windows={"context": "2d"})
    part = workload.trained_part(split_of(clocks(a=20)))
    assert part.units["time"].to_list() == [datetime(2024, 1, 3)]
    read = workload.panel(part).windows(np.array([0]), np.array([START]), 24 * 20)
    assert read[read.isfinite()].tolist() == [*range(24 * 2 + 1, 24 * 10 + 1)]


@pytest.mark.parametrize(
    ("dataset", "windows", "first_days"),
    [
        ({}, WINDOWS, {"long": 46, "shorter": 15, "short": 2}),
        (
            {"split": {"train_end": "2024-01-11", "test_start": "2024-01-13"}},
            {"context": "2d"},
            {"long": 12, "shorter": 12},
        ),
    ],
)
def test_noised_scores_are_of_each_units_own_later_time(dataset, windows, first_days):
    workload, _ = workload_of(dataset, windows=windows)
    panel = panel_of(clocks(long=60, shorter=20, short=4))
    later = workload.holdout.later_windows(workload.records(panel))
    origins = (later.first + 48 - START) / 24
    assert {panel.names[n]: day for n, day in zip(later.series, origins, strict=True)} == first_days
    assert (later.first + later.counts - 1 + 72 == START + panel.lengths[later.series]).all()


def test_dates_that_leave_nothing_to_score_are_refused_before_training():
    workload, _ = workload_of(
        {"split": {"train_end": "2024-01-10T12:00"}}, windows={"context": "2d"}
    )
    splits = {"train": split_of(clocks(a=9)), "test": split_of(clocks(b=10))}
    with pytest.raises(InputError, match=r"whole horizon after `split\.train_end`"):
        workload.check(workload.build(), splits)


def test_origins_are_shared_by_a_hundred_homes_at_every_hour_despite_a_stray_series():
    series = clocks(**{f"home-{n}": 20 for n in range(130)}, stray=900)
    since, generator = START + 24 * 10, torch.Generator().manual_seed(0)
    found = rolling_origins(panel_of(series), SHAPE, 4800, generator, since)
    origins, homes = np.unique(found.batch["start"] + 48, return_counts=True)
    assert (np.bincount(origins % 24).tolist(), set(homes)) == ([2] * 24, {100})
    assert {*((origins - START) // 24)} >= {*range(10, 19)}
    assert since <= origins.min() <= origins.max() <= START + 24 * 19
    assert {*np.bincount(found.units)} == {36, 37}  # the homes take turns


@pytest.mark.parametrize("task", ["forecast", "gaps", "scattered"])
def test_no_reading_from_before_the_later_time_is_scored(task):
    generator = torch.Generator().manual_seed(0)
    batch = spread_windows(panel_of(clocks(a=9)), SHAPE, task, 99, generator, START + 24 * 6).batch
    assert batch["target"][batch["wanted"]].min() == pytest.approx(24 * 6 + 1, abs=2)
    assert batch["target"][batch["wanted"]].min() > 24 * 6


@pytest.mark.parametrize(("held_out", "overlap"), [("2w", 0.05), ("none", 0.55)])
def test_the_share_of_training_units_that_saw_the_scored_dates(held_out, overlap):
    workload, _ = workload_of(windows=WINDOWS | {"held_out": held_out})
    days = {f"early-{n}": 10 for n in range(9)} | {f"usual-{n}": 20 for n in range(10)}
    table = table_of(clocks(**days, late=20))
    later = pl.when(pl.col("unit") == "late").then(timedelta(days=3)).otherwise(timedelta())
    train = workload.panel(SeriesSplit.from_table(table.with_columns(time=pl.col("time") + later)))
    since = workload.holdout.first_origin(train, panel_of(clocks(a=20)))
    assert since == (START + 24 * 15 if held_out == "2w" else None)
    found = workload.holdout.describe(np.array([START + 24 * 16]), train, bool(since))
    assert (found.start, found.overlap) == (datetime(2024, 1, 17), overlap)


def test_declared_dates_reach_the_training_the_scores_and_a_gate(tmp_path):
    case, evaluation = WORKLOADS["diffusion"], QUICK["evaluation"] | {"robustness": {"records": 0}}
    params = case.params(windows={"context": "2d"}, evaluation=evaluation, require={"pinball": 9})
    params["datasets"]["records"]["split"] = {"train_end": "2024-01-06", "test_start": "2024-01-08"}
    stages.run(stages.lay_out(tmp_path, case, params), "train", "evaluate", "release")
    assert stages.read(tmp_path, "out/train/main/run.json")["period"][1] == "2024-01-06T00:00:00"
    scored = stages.read(tmp_path, "out/evaluate/main/scores.json")["time"]
    assert (scored["start"] >= "2024-01-08", scored["overlap"]) == (True, 0)
    assert stages.read(tmp_path, "release/main/statement.json")["unit"] == "meter"
