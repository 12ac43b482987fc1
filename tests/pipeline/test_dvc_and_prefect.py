"""The whole pipeline, through the real Prefect, DVC and MLflow."""

import gzip
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from dplib.release.folder import verify
from tests import stages
from tests.workloads import MARKER_ID, MARKER_VALUE
from tests.workloads import WORKLOADS as ALL

# Each stage here starts two processes. test_markers.py takes every workload through them in one.
WORKLOADS = {name: ALL[name] for name in ("diffusion", "own-model", "table")}
FIRST = next(iter(WORKLOADS))


def shell(command, folder, fails=False, **env):
    done = subprocess.run(
        command.split(), cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    printed = done.stdout + done.stderr
    assert bool(done.returncode) == fails, printed
    assert "Traceback" not in printed, printed
    return printed


def repro(folder, **env):
    """The stages that ran, but for the two that only pass settings on."""
    ran = re.findall(r"Running stage '(.+)'", shell("dvc repro", folder, **env))
    return set(ran) - {"plan", "fingerprint"}


def edit(folder, change):
    params = stages.read(folder, "params.yaml")
    change(params["datasets"], params["experiments"])
    (folder / "params.yaml").write_text(json.dumps(params))


def trainings(folder, name):
    return json.loads(shell("dplib budget --json", folder))["datasets"][name]["charges"]


def tracked(folder):
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("dplib").experiment_id])


def assert_no_marker(folder, printed):
    written = {
        "what was printed": printed.encode(),
        "mlflow.db": (folder / "mlflow.db").read_bytes(),
    }
    prefect = Path(os.environ["PREFECT_HOME"])
    assert (prefect / "prefect.db").stat().st_size
    for place in (
        prefect,
        *(folder / name for name in ("release", "mlruns", "out/report", ".dplib")),
    ):
        files = stages.contents(place)
        assert files, place
        written |= {f"{place}/{name}": content for name, content in files.items()}
    for marker in (MARKER_ID, MARKER_VALUE[:7]):
        assert marker in (folder / f"data/{FIRST}.csv").read_text()
        assert [name for name, content in written.items() if marker.encode() in content] == []


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A workspace with a data set and an experiment for each of them, after the flow has run."""
    folder = tmp_path_factory.mktemp("pipeline") / "study"
    shell(f"dplib init {folder}", folder.parent)
    for sample in (folder / "data").iterdir():
        sample.unlink()
    params = {"datasets": {}, "experiments": {}}
    for number, (name, case) in enumerate(WORKLOADS.items()):
        case.write(folder / f"data/{name}.csv", units=40 + number)
        for file in case.code:
            shutil.copy(file, folder)
        params["datasets"][name] = case.dataset | {"path": f"data/{name}.csv"}
        params["experiments"][name] = case.params(dataset=name)["experiments"]["main"]
    (folder / "params.yaml").write_text(json.dumps(params))
    return folder, shell("python -m flows", folder)


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "study"))


def test_after_the_flow_dvc_has_nothing_to_do(finished):
    folder, _ = finished
    assert json.loads(shell("dvc status --json", folder)) == {}
    assert "Running stage" not in shell("dvc repro", folder)
    for name in WORKLOADS:
        verify(folder / "release" / name)


def test_prefect_has_a_task_run_for_every_stage(finished):
    with closing(sqlite3.connect(Path(os.environ["PREFECT_HOME"]) / "prefect.db")) as database:
        rows = database.execute("SELECT name FROM task_run WHERE state_type = 'COMPLETED'")
        recorded = {name for [name] in rows}
    assert recorded == {"data.dvc", *shell("dvc stage list --name-only", finished[0]).split()}


def test_dvc_shows_metrics_and_plots_and_git_sees_no_private_file(copy):
    shown = json.loads(shell("dvc metrics show --json", copy))[""]["data"]
    figures = shown[f"out/evaluate/{FIRST}/metrics.json"]["data"]
    assert figures["epsilon"] == verify(copy / "release" / FIRST)[0].epsilon
    assert figures["rmse"] > 0
    shell("dvc plots show", copy)
    assert f"{FIRST}: training loss" in (copy / "dvc_plots/index.html").read_text()
    changed = {line[3:] for line in shell("git status --porcelain", copy).splitlines()}
    assert changed == {"data.dvc", "dvc.lock", "params.yaml", "own_forecaster.py"}


def test_mlflow_has_one_whole_run_for_each_training(finished):
    folder, _ = finished
    shell("python -m tasks track", folder)
    client, runs = tracked(folder)
    assert sorted(run.info.run_name for run in runs) == sorted(WORKLOADS)
    [run] = [run for run in runs if run.info.run_name == FIRST]
    statement, _ = verify(folder / "release" / FIRST)
    assert (run.data.metrics["epsilon"], run.data.metrics["delta"]) == (statement.epsilon, 1e-6)
    assert run.data.metrics["budget/spent_epsilon"] >= statement.epsilon
    assert (run.data.params["noise_multiplier"], run.data.params["training.steps"]) == ("2.0", "6")
    assert run.data.tags["data_dvc_md5"] in (folder / "data.dvc").read_text()
    assert run.data.tags["mlflow.source.git.commit"] == shell("git rev-parse HEAD", folder).strip()
    curve = client.get_metric_history(run.info.run_id, "training/clip_rate")
    assert [point.step for point in curve] == [1, 2, 3, 4, 5, 6]
    artifacts = {each.path for each in client.list_artifacts(run.info.run_id)}
    assert artifacts == {"diagnose", "evaluate", "release", "report"}


def test_no_id_or_reading_is_written_after_a_good_run(finished):
    assert_no_marker(*finished)


def test_bad_data_fails_the_flow_quotes_nothing_and_keeps_the_releases(copy):
    releases = stages.contents(copy / "release")
    for name, case in WORKLOADS.items():
        case.spoil(copy / f"data/{name}.csv")
    printed = shell("python -m flows", copy, fails=True)
    assert all(re.search(rf"error: data/{name}\.csv, line \d+", printed) for name in WORKLOADS)
    assert stages.contents(copy / "release") == releases
    assert_no_marker(copy, printed)


def test_a_change_reruns_one_experiment_and_going_back_costs_nothing(copy):
    before, release = trainings(copy, FIRST), stages.contents(copy / "release")
    edit(copy, lambda _, experiments: experiments[FIRST].update(seed=1))
    own = {f"{stage}@{FIRST}" for stage in ("train", "diagnose", "evaluate", "release")}
    # A tracker that is down costs nothing but a warning.
    (copy / "broken.db").write_text("not a database" * 100)
    assert repro(copy, MLFLOW_TRACKING_URI="sqlite:///broken.db") == own | {"report"}
    assert stages.contents(copy / "release") != release

    edit(copy, lambda _, experiments: experiments[FIRST].pop("seed"))
    assert repro(copy) == {f"release@{FIRST}", "report"}
    assert stages.contents(copy / "release") == release
    assert len(trainings(copy, FIRST)) == len(before) + 1


def test_nothing_but_its_values_and_its_own_settings_retrains(copy):
    header, *rows = (copy / f"data/{FIRST}.csv").read_text().splitlines()
    again = "\r\n".join([header, *reversed(rows), *rows[:50]]).replace(",", ";")
    (copy / "data/again.csv.gz").write_bytes(gzip.compress(again.encode()))

    def change(datasets, experiments):
        datasets[FIRST].update(path="data/again.csv.gz", budget={"epsilon": 200, "delta": 1e-4})
        experiments[FIRST].update(study="new", runtime={"microbatch_size": 7})
        experiments[FIRST]["evaluation"]["seed"] = 5

    edit(copy, change)
    ran = repro(copy)
    assert {f"ingest@{FIRST}", f"evaluate@{FIRST}"} <= ran
    assert not [stage for stage in ran if stage.startswith("train")]
    assert len(tracked(copy)[1]) == len(WORKLOADS)


def test_a_temporary_experiment_draws_on_the_workspaces_ledger(copy):
    before = trainings(copy, FIRST)
    shell("git add .", copy)
    shell("git commit -m settings", copy)
    shell(f"dvc exp run --temp -S +experiments.{FIRST}.seed=2 train@{FIRST}", copy)
    assert len(trainings(copy, FIRST)) == len(before) + 1


def test_after_kill_9_the_next_repro_continues_under_the_same_charge(copy):
    before, release = trainings(copy, FIRST), stages.contents(copy / "release")
    edit(copy, lambda _, runs: runs[FIRST].update(training={"steps": 250, "batch_size": 4}))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["dvc", "repro"], cwd=copy, start_new_session=True, **quiet) as dvc:
        while not [*copy.glob(".dplib/checkpoints/*/*.safetensors")] and dvc.poll() is None:
            time.sleep(0.05)
        time.sleep(0.2)
        os.killpg(dvc.pid, signal.SIGKILL)
    assert stages.contents(copy / "release") == release

    assert "continuing from its checkpoint" in shell("dvc repro", copy)
    *earlier, charge = trainings(copy, FIRST)
    statement, _ = verify(copy / "release" / FIRST)
    assert (earlier, charge["id"], charge["epsilon"]) == (before, statement.id, statement.epsilon)
