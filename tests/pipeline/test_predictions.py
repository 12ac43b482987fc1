"""The `predict` key. test_dvc_and_prefect.py has it on a schedule, and after a refused training."""

import json
import shutil
from contextlib import chdir

import polars as pl
import pytest

from dplib.data.erased import ErasedUnits, id_hashes
from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.stages.dependencies import are_twins
from dplib.stages.predict import outcomes
from dplib.workloads.common.predictor import Predictor
from dplib.workspace import erasures
from tests.support import stages
from tests.support.workloads import MARKER_ID, MARKER_VALUE, WORKLOADS, write_meters

CASE = WORKLOADS["diffusion"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = stages.lay_out(tmp_path_factory.mktemp("predictions"), CASE)
    stages.run(folder, "train", "diagnose", "evaluate", "release")
    for name in ("a", "b"):
        write_meters(folder / f"inbox/{name}.csv", units=2)
    return folder


@pytest.fixture
def study(released, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(released, tmp_path / "study"))
    return tmp_path / "study"


def run(study, predict, **keys):
    """Plan and predict, and return the files that are there afterwards."""
    (study / "params.yaml").write_text(json.dumps(CASE.params(predict=predict, **keys)))
    stages.run(study, "plan", "predict")
    return stages.contents(study / "out/predict/main")


def parsed(folder, **experiments):
    params = CASE.params(predict="a.csv")
    params["experiments"] |= {name: {"extends": "main"} | own for name, own in experiments.items()}
    (folder / "params.yaml").write_text(json.dumps(params))
    return load_params(folder / "params.yaml")


def test_each_output_is_what_the_command_writes(study, dplib):
    (study / "inbox/b.csv").write_text((study / "inbox/a.csv").read_text().replace("meter", "id"))
    own = {"path": "inbox/b.csv", "output": "b.parquet", "options": {"horizon": "2d", "unit": "id"}}
    written = run(study, ["inbox/a.csv", own])
    dplib("forecast", "release/main", "inbox/a.csv", "-o", "a.csv")
    options = ["--horizon", "2d", "--set", "unit=id"]
    dplib("forecast", "release/main", "inbox/b.csv", "-o", "b.parquet", *options)
    assert written == {name: (study / name).read_bytes() for name in ("a.csv", "b.parquet")}
    assert pl.read_parquet("b.parquet").height == 2 * 48


def test_the_data_sets_own_files_are_read_as_it_describes_them_now(study):
    (study / "data/new.csv").write_text((study / "inbox/a.csv").read_text().replace("meter", "id"))
    params = CASE.params(predict=[True, "inbox/a.csv"])
    params["datasets"]["records"] |= {"path": "data/new.csv", "unit": "id"}
    (study / "params.yaml").write_text(json.dumps(params))
    stages.run(study, "plan", "predict")
    written = stages.contents(study / "out/predict/main")
    assert written["new.csv"] == written["a.csv"]


def test_only_an_output_whose_files_or_options_changed_is_made_again(study, capsys):
    def remade(predict):
        capsys.readouterr()
        run(study, predict)
        return [line.rpartition("/")[2] for line in capsys.readouterr().out.splitlines()]

    both = ["inbox/a.csv", "inbox/b.csv"]
    assert remade(both) == ["a.csv", "b.csv"]
    (study / "inbox/a.csv").touch()
    write_meters(study / "inbox/b.csv", units=1)
    assert remade(both) == ["b.csv"]
    (study / "out/predict/main/a.csv").write_text("edited")
    assert remade(both) == ["a.csv"]
    assert remade([{"path": "inbox/a.csv", "options": {"horizon": "1h"}}]) == ["a.csv"]
    assert [*stages.contents(study / "out/predict/main")] == ["a.csv"]
    assert run(study, "none") == {}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(CASE.spoil, r"inbox/a\.csv, line \d+"), (lambda file: file.unlink(), "no such file")],
)
def test_a_bad_file_loses_its_forecast_and_fails_the_run_last(
    study, spoil, cause, capsys, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere:")  # which spares filling a database
    before = run(study, ["inbox/a.csv", "inbox/b.csv"])
    spoil(study / "inbox/a.csv")
    assert run(study, ["inbox/a.csv", "inbox/b.csv"]) == {"b.csv": before["b.csv"]}
    with pytest.raises(InputError, match=rf"out/predict/main/a\.csv was not written: .*{cause}"):
        stages.run(study, "report")
    assert (study / "out/report/index.html").is_file()
    printed = "".join(capsys.readouterr())
    assert "Predictions of main: out/predict/main/b.csv, from inbox/b.csv" in printed
    assert MARKER_ID not in printed
    assert MARKER_VALUE not in printed


def test_a_crash_quotes_nothing_and_is_tried_again(study, monkeypatch, capsys):
    def crash(*_, **__):
        raise RuntimeError(MARKER_ID)

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "write", crash)
        assert run(study, "inbox/a.csv") == {}
    [outcome] = outcomes()
    assert outcome.has_failed
    assert "RuntimeError" in outcome.text
    assert MARKER_ID not in outcome.text + "".join(capsys.readouterr())
    assert [*run(study, "inbox/a.csv")] == ["a.csv"]


def test_a_changed_release_is_refused_and_a_missing_one_is_waited_for(study):
    assert run(study, "inbox/a.csv")
    (study / "release/main/config.json").write_text("{}")
    assert run(study, "inbox/a.csv") == {}
    assert [each.has_failed for each in outcomes()] == [True]
    shutil.rmtree(study / "release/main")
    assert run(study, "inbox/a.csv") == {}
    [outcome] = outcomes()
    assert not outcome.has_failed
    assert "waits for a first release/main" in outcome.text


@pytest.mark.parametrize("workload", ["diffusion", "table"])
def test_an_erased_unit_is_left_out(study, workload, monkeypatch):
    case, folder = WORKLOADS[workload], study
    if case is not CASE:
        folder = stages.lay_out(study / "table", case)
        stages.run(folder, "train", "evaluate", "release")
    case.write(folder / "new.csv", units=2)
    erased = ErasedUnits({"key": id_hashes("key", [f"{MARKER_ID}-0"])})
    monkeypatch.setattr(erasures, "erased_units", lambda *_: erased)
    (folder / "params.yaml").write_text(json.dumps(case.params(predict="new.csv")))
    stages.run(folder, "plan", "predict")
    assert set(pl.read_csv(folder / "out/predict/main/new.csv")["unit"]) == {f"{MARKER_ID}-1"}


def test_a_temporary_trial_predicts_nothing(study, released, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(released))
    assert run(study, "inbox/a.csv") == {}
    assert [each.has_failed for each in outcomes()] == [False]


def test_the_key_reaches_no_other_stage(study):
    before = stages.contents(study / "out/plan")
    run(study, "inbox/a.csv")
    after = stages.contents(study / "out/plan")
    assert {name for name in after if after[name] != before[name]} == {
        "params.json",
        "predict.json",
    }


def test_an_arm_does_not_inherit_the_key_and_still_shares_the_model(tmp_path):
    params = parsed(tmp_path, arm={})
    assert params.experiments["arm"].predict == ()
    assert are_twins(params, "main", "arm")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (True, "records.csv"),
        ("data/homes.csv.gz", "homes.csv"),
        ("~/new readings/", "new_readings.csv"),
        ("/srv/inbox/*/day-?.csv", "inbox.csv"),
        ("*.csv", "predictions.csv"),
        ("..", "predictions.csv"),
    ],
)
def test_an_output_is_named_after_its_input(tmp_path, path, name):
    [entry] = parsed(tmp_path, arm={"predict": path}).experiments["arm"].predict
    assert entry.output_name == name


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"predict": ["x/a.csv", "y/A.parquet"]}, "would be written to a.csv"),
        ({"predict": {"path": "a", "output": "../../data/a.csv"}}, "with no folder"),
        ({"predict": {"path": "a", "option": {}}}, "did you mean 'options'"),
        ({"predict": ""}, "predict"),
        ({"predict": "a", "workload": "synthesis"}, "dplib synthesize"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, keys, message):
    params = CASE.params(**keys)
    params["experiments"]["main"].pop("evaluation")
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    with chdir(tmp_path), pytest.raises(InputError, match=message):
        load_params()


def test_sums_follow_the_data_sets_table_of_groups(study, monkeypatch):
    erased = ErasedUnits({"key": id_hashes("key", ["7"])})  # whose id is also a feeder's name
    monkeypatch.setattr(erasures, "erased_units", lambda *_: erased)
    options = {"sum_by": "feeder", "origin": "2024-01-09", "quantiles": [0.1, 0.9]}
    params = CASE.params(predict={"path": "inbox/a.csv", "options": options})
    params["datasets"]["records"] |= {"group": ["feeder"], "group_path": "units.csv"}
    (study / "params.yaml").write_text(json.dumps(params))
    for feeder in (7, 8):
        (study / "units.csv").write_text(f"meter,feeder\n{MARKER_ID}-0,1\n{MARKER_ID}-1,{feeder}\n")
        stages.run(study, "plan", "predict")
        rows = pl.read_csv("out/predict/main/a.csv")
        assert rows["unit"].to_list() == [1] * 24 + [feeder] * 24
        assert (rows["time"][0], rows.columns[4:]) == ("2024-01-09 00:00:00", ["q10", "q90"])
