import csv
import json

import polars as pl
import pytest
import torch

import dplib as api
from tests.support import stages
from tests.support.workloads import OWN_MODEL, WORKLOADS, meter_rows, write_csv


@pytest.fixture
def answer(release, dplib, tmp_path):
    def answer(command, rows, *options, model=release):
        write_csv(tmp_path / "in.csv", rows)
        printed = dplib(command, model, tmp_path / "in.csv", "-o", tmp_path / "out.csv", *options)
        with (tmp_path / "out.csv").open() as file:
            return [*csv.DictReader(file)], printed

    return answer


def home(name, scale=1):
    return [[name, time, f"{float(value) * scale:.3f}"] for _, time, value in meter_rows(1)]


def test_forecast_continues_each_unit_after_its_own_last_reading(answer):
    homes = home("007") + home("7", scale=1000)[:-5]
    rows, _ = answer("forecast", homes, "--horizon", "2d", "--set", "similar_ids=different")
    assert [*rows[0]] == ["unit", "time", "channel", "mean", "q05", "q50", "q95"]
    assert [(row["unit"], row["time"], row["channel"]) for row in (rows[0], rows[48])] == [
        ("007", "2024-01-11 00:00:00", "kwh"),
        ("7", "2024-01-10 19:00:00", "kwh"),
    ]
    assert len(rows) == 96
    assert all(0 <= float(row["q05"]) <= float(row["q50"]) <= float(row["q95"]) for row in rows)
    small, large = (sum(float(row["mean"]) for row in half) for half in (rows[:48], rows[48:]))
    assert 700 < large / small < 1400


def test_impute_gives_the_gaps_and_nothing_else(answer):
    readings = home("a")
    readings[100][2] = ""
    rows, _ = answer("impute", readings[:30] + readings[32:] + home("whole"))
    assert [row["time"] for row in rows] == [readings[step][1] for step in (30, 31, 100)]
    assert answer("impute", home("whole"))[0] == []


def test_a_unit_with_too_little_history_is_reported_and_not_dropped(answer):
    rows, printed = answer("forecast", home("a") + home("new")[:5])
    assert {(row["unit"], bool(row["mean"])) for row in rows} == {("a", True), ("new", False)}
    assert "1 of the units have too little history" in printed


def test_an_id_that_looks_like_a_formula_stays_text(answer):
    rows, _ = answer("forecast", home("=1+1") + home("-5"))
    assert {row["unit"] for row in rows} == {"'=1+1", "-5"}


def test_ambiguous_dates_are_settled_by_an_option(answer):
    day_first = [[u, f"{t[8:10]}/01/2024{t[10:]}", v] for u, t, v in home("a")]
    settled = answer("forecast", day_first, "--date-order", "day-first")[0]
    assert settled == answer("forecast", home("a"))[0]


def test_nothing_is_overwritten_or_run_from_an_altered_release(release, trained, dplib):
    data = trained / "data/records.csv"
    assert "is an input" in dplib("forecast", release, data, "-o", data, fails=True)
    assert "outside" in dplib("forecast", release, data, "-o", release / "out.csv", fails=True)
    (release / "config.json").write_text("{}")
    assert "altered" in dplib("forecast", release, data, "-o", trained / "out.csv", fails=True)


def test_load_builds_the_released_model(release, trained):
    model, statement = api.load(release)
    assert statement.id == stages.read(trained, "out/train/main/run.json")["id"]
    assert torch.count_nonzero(model.denoiser.skip.weight)  # it starts at zero


def test_a_users_own_model_runs_only_when_the_caller_names_it(answer, dplib, tmp_path):
    folder = stages.lay_out(tmp_path / "own", WORKLOADS["own-model"])
    stages.run(folder, "train", "release")
    own, data = folder / "release/main", folder / "data/records.csv"
    assert f"--workload {OWN_MODEL}" in dplib(
        "forecast", own, data, "-o", tmp_path / "o", fails=True
    )
    rows, _ = answer("forecast", home("a"), "--workload", OWN_MODEL, model=own)
    assert len(rows) == 24


def test_inspect_prints_the_sizes_of_the_data_or_of_another_file(trained, dplib, tmp_path):
    summary = json.loads(dplib("inspect", "records", "--json", cwd=trained))
    assert (summary["units"], summary["rows"], summary["missing"]) == (40, 40 * 240, 0)
    assert (summary["start"], summary["end"]) == ("2024-01-01T00:00:00", "2024-01-10T23:00:00")
    assert summary["total"] == pytest.approx(sum(float(row[2]) for row in meter_rows(40)))
    write_csv(tmp_path / "one.csv", home("a"))
    assert "units: 1\n" in dplib("inspect", "records", "--path", tmp_path / "one.csv", cwd=trained)
    assert "did you mean 'records'" in dplib("inspect", "record", cwd=trained, fails=True)


def test_init_keeps_what_is_there_and_leaves_nothing_when_it_fails(dplib, tmp_path):
    (tmp_path / "mine.txt").touch()
    assert "not an empty folder" in dplib("init", tmp_path, fails=True)
    assert "did you mean 'london'" in dplib("init", tmp_path / "a", "--recipe", "londn", fails=True)
    failed = dplib("init", tmp_path / "a", "--recipe", "ett", "--data-from", tmp_path, fails=True)
    assert "has no ett/ETTh1.csv" in failed
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_times_keep_their_zone_and_the_end_that_they_name(answer, release, dplib, tmp_path):
    with_offset = [[unit, f"{time}+05:30", value] for unit, time, value in home("a")]
    on_the_hour = [[unit, time.replace(":00:00+", ":30:00+"), v] for unit, time, v in with_offset]
    rows, _ = answer("forecast", on_the_hour + home("plain"))
    assert [rows[0]["time"], rows[24]["time"]] == [
        "2024-01-11 00:30:00+05:30",
        "2024-01-11 00:00:00",
    ]
    rows, _ = answer("forecast", home("a"), "--set", "time_marks=end")
    assert rows[0]["time"] == "2024-01-11 00:00:00"

    march = [[unit, time.replace("01-0", "03-2"), value] for unit, time, value in home("a")[:216]]
    zone = ["--set", "timezone=Europe/Berlin"]
    rows, _ = answer("forecast", march, *zone, "--horizon", "2d")
    assert [row["time"][11:] for row in rows[25:27]] == ["01:00:00+01:00", "03:00:00+02:00"]
    dplib("forecast", release, tmp_path / "in.csv", "-o", tmp_path / "out.parquet", *zone)
    assert pl.read_parquet(tmp_path / "out.parquet")["time"][0].isoformat() == (
        "2024-03-30T00:00:00+01:00"
    )


def test_a_key_that_would_mend_the_file_is_offered_as_an_option(release, dplib, tmp_path):
    write_csv(tmp_path / "in.csv", home("Zoë"))
    (tmp_path / "in.csv").write_bytes((tmp_path / "in.csv").read_text().encode("cp1252"))
    command = ["forecast", release, tmp_path / "in.csv", "-o", tmp_path / "out.csv"]
    assert "--set encoding=cp1252" in dplib(*command, fails=True)
    assert "cannot change 'frequency'" in dplib(*command, "--set", "frequency=1d", fails=True)
    dplib(*command, "--set", "encoding=cp1252")
    assert set(pl.read_csv(tmp_path / "out.csv")["unit"]) == {"Zoë"}
