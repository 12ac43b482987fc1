import json
import re
import subprocess

import pytest
from mlflow import MlflowClient
from pydantic import TypeAdapter

from dplib.errors import InputError
from dplib.params.experiments import Gate, failures, parse_gates
from dplib.registry import find_workload
from tasks.tracker import tracking_uri
from tests.support import stages

DATASETS = {"patches": {"kind": "two_patch", "test_records": 10}}
MAIN = {
    "dataset": "patches",
    "workload": "classification",
    "privacy": {"noise_multiplier": 8, "delta": 1e-5},
    "training": {"steps": 3},
    "evaluation": {"attack_records": 0, "robustness": {"records": 0}},
}


def gates(given, workload="classification"):
    parse = TypeAdapter(dict[str, Gate]).validate_python
    return parse_gates(given, parse, find_workload(workload).load_metrics())


def test_a_bare_number_is_a_floor_or_a_ceiling_by_its_metric_and_its_end_passes():
    required = gates({"Worst_Group_Accuracy": 0.7, "group_gap": 0.1})
    assert failures(required, {"worst_group_accuracy": 0.7, "group_gap": 0.1}) == []
    assert failures(required, {"worst_group_accuracy": 0.69, "group_gap": 0.11}) == [
        "worst_group_accuracy is 0.69, and at least 0.7 is required",
        "group_gap is 0.11, and at most 0.1 is allowed",
    ]
    assert gates("none") == {}


@pytest.mark.parametrize("metrics", [{}, {"rmse": None}, {"rmse": float("nan")}])
def test_a_metric_without_a_value_never_passes(metrics):
    assert failures(gates({"rmse": 1}, "diffusion"), metrics)
    assert failures(gates({"rmse": {"at_least": 0}}), metrics)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"accuracy": 90}, "write 90% as 0.9"),
        ({"coverage": 0.9}, "say which way coverage should go"),
        ({"acuracy": 0.9}, "did you mean 'accuracy'"),
        ({"nll": {}}, "give at_least, at_most or both"),
        ({"nll": {"at_least": 2, "at_most": 1}}, "no model could pass"),
    ],
)
def test_a_gate_that_makes_no_sense_is_refused(given, said):
    with pytest.raises(ValueError, match=said):
        gates(given, "diffusion" if "coverage" in given else "classification")


def test_a_failed_gate_is_recorded_fails_the_pipeline_and_can_be_lowered(
    tmp_path, monkeypatch, capsys
):
    main = MAIN.copy()
    (tmp_path / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    monkeypatch.setattr("dplib.report.page.draw", lambda _: "")
    monkeypatch.chdir(tmp_path)

    def run(*names, **keys):
        main.update(keys)
        stages.prepare(tmp_path, {"datasets": DATASETS, "experiments": {"main": main}})
        stages.run(tmp_path, *names)

    def recorded():
        own = f"tags.training_id = '{stages.read(tmp_path, 'out/train/main/run.json')['id']}'"
        [found] = MlflowClient(tracking_uri()).search_runs(["1"], own)
        tags = {key: text for key, text in found.data.tags.items() if key.startswith("gates")}
        return tags, (tmp_path / "out/report/index.html").read_text(), capsys.readouterr().out

    run("train", "release")
    earlier = stages.contents(tmp_path / "release")
    require = {"nll": 1e-6, "macro_f1": {"at_most": -1}, "accuracy": 0}
    run("train", "diagnose", "evaluate", "release", seed=1, require=require)
    reasons = r"nll is \S+, and at most 1e-06 is allowed.*macro_f1 is \S+, and at most -1"
    for _ in range(2):
        with pytest.raises(InputError, match=re.compile(reasons, re.DOTALL)):
            stages.run(tmp_path, "report")
    tags, page, printed = recorded()
    assert tags["gates"] == "failed"
    for text in (tags["gates.reasons"], page[: page.index("<table")], printed):
        assert re.search(reasons, text)
    assert ">withheld<" in page
    assert ">no privacy<" not in page
    assert stages.contents(tmp_path / "release") == earlier

    training = stages.read(tmp_path, "out/train/main/run.json")["id"]
    run("release", "report", require={"accuracy": 0})
    tags, page, printed = recorded()
    assert tags == {"gates": "passed", "gates.required": "accuracy"}
    assert all("Gates passed" in text and "withheld" not in text for text in (page, printed))
    assert stages.read(tmp_path, "release/main/statement.json")["id"] == training

    run("release", "report", require="none")
    tags, page, _ = recorded()
    assert (tags, re.search("Gates (passed|failed)", page)) == ({}, None)
    assert ">none set<" in page


def test_dvc_fails_at_a_missed_gate_keeps_the_report_and_would_run_again(tmp_path, dplib):
    def dvc(*arguments):
        return subprocess.run(["dvc", *arguments], cwd=folder, capture_output=True, text=True)

    dplib("init", folder := tmp_path / "study", "--recipe", "two-patch")
    main = MAIN | {"require": {"nll": 1e-6}}
    stages.prepare(folder, {"datasets": DATASETS, "experiments": {"main": main}})
    stages.run(folder, "train", "diagnose", "evaluate")
    assert dvc("repro", "--single-item", "release@main").returncode == 0
    assert dvc("repro", "--single-item", "setup", "predict").returncode == 0
    done = dvc("repro", "--single-item", "report")
    assert done.returncode
    assert re.search(r"error: a gate failed.*\n  main: nll is \S+, and at most 1e-06", done.stderr)
    assert "Traceback" not in done.stderr
    assert "Gates failed" in (folder / "out/report/index.html").read_text()
    assert not (folder / "release/main").exists()
    assert [*json.loads(dvc("status", "--json", "release@main", "report").stdout)] == ["report"]
