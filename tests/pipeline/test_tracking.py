"""MLflow: live curves, studies, the registry, a moved workspace, and a tracker that is down."""

import math
import multiprocessing
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest
import torch
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

import dplib
from dplib.release.folder import verify
from dplib.training import devices
from dplib.training.diagnostics import History
from tasks import live, signals, track
from tasks.tracker import open_tracker, ui_address
from tests.pipeline.servers import free_ports, until
from tests.support import stages
from tests.support.workloads import WORKLOADS

CASE = WORKLOADS["table"]
AFTER_TRAINING = ("diagnose", "evaluate", "release")


def runs_in(folder):
    with chdir(folder), open_tracker() as tracker:
        return tracker.client, {
            r.info.run_name: r for r in tracker.client.search_runs([tracker.experiment_id])
        }


def download(folder, uri, target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=target))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A study of a released arm, one without privacy, and one that misses its gate."""
    params = CASE.params(study="arms")
    params["experiments"]["plain"] = {"extends": "main", "privacy": "none"}
    params["experiments"]["gated"] = {"extends": "main", "require": {"accuracy": {"at_most": -1}}}
    folder = stages.lay_out(tmp_path_factory.mktemp("tracked"), CASE, params)
    for name in params["experiments"]:
        stages.run(folder, "train", *AFTER_TRAINING, name=name)
    with pytest.raises(dplib.InputError, match="gate"):
        stages.run(folder, "report")
    return folder


@pytest.fixture
def moved(recorded, tmp_path):
    """As a new process finds it. This one would remember where each run's artifacts were."""
    _artifact_repos_cache.clear()
    yield Path(shutil.copytree(recorded, tmp_path / "moved 50%"))
    _artifact_repos_cache.clear()


def test_a_study_is_the_parent_of_its_arms(recorded):
    stages.run(recorded, "track")
    _, runs = runs_in(recorded)
    parent = runs.pop("arms").info.run_id
    parents = {name: run.data.tags["mlflow.parentRunId"] for name, run in runs.items()}
    assert parents == dict.fromkeys(["main", "plain", "gated"], parent)


def test_the_device_that_trained_is_in_the_report_and_in_mlflow(recorded):
    tags = runs_in(recorded)[1]["main"].data.tags
    assert tags["device"] == stages.read(recorded, "out/train/main/run.json")["device"]
    assert "lacked_gpu" not in tags
    page = (recorded / "out/report/index.html").read_text()
    assert f"The training ran on {tags['device'].replace('cpu', 'the CPU')}" in page
    assert "found no GPU" not in page


def test_a_gpu_worker_without_a_gpu_says_so_everywhere(tmp_path, monkeypatch, capsys):
    folder = stages.lay_out(tmp_path / "study", CASE)
    monkeypatch.setattr(devices, "best_device", lambda: torch.device("cpu"))
    monkeypatch.setenv(signals.FOLDER, str(tmp_path))
    (tmp_path / signals.WANTS_GPU).touch()
    stages.run(folder, "train")
    printed = capsys.readouterr().err
    assert "finds no GPU" in printed
    assert ", on the CPU\n" in printed
    assert (tmp_path / signals.NO_GPU).exists()  # from which the worker warns in its run

    stages.run(folder, *AFTER_TRAINING, "report")
    page = (folder / "out/report/index.html").read_text()
    assert "The training ran on the CPU, because its GPU worker found no GPU." in page
    tags = runs_in(folder)[1]["main"].data.tags
    assert (tags["device"], tags["lacked_gpu"]) == ("cpu", "True")


def test_only_a_release_is_registered_and_it_loads_by_its_alias(recorded, tmp_path):
    stages.run(recorded, "track")
    [version] = runs_in(recorded)[0].search_model_versions()
    statement, _ = verify(recorded / "release/main")
    assert version.name == "main"
    assert version.tags == {"epsilon": str(statement.epsilon), "delta": "1e-06", "unit": "patient"}
    folder = download(recorded, "models:/main@released", tmp_path)
    assert verify(folder)[0] == dplib.load(folder).statement == statement


def test_a_file_that_a_user_saved_in_the_release_is_not_uploaded(moved):
    (saved := moved / "release/main/forecast.csv").write_text("saved by hand")
    stages.run(moved, "track")
    assert [*moved.rglob(saved.name)] == [saved]


def test_a_moved_workspace_keeps_its_artifacts_and_the_alias_follows_the_release(
    recorded, moved, tmp_path, monkeypatch
):
    left_behind, first = stages.contents(recorded / "mlruns"), verify(moved / "release/main")[0]
    stages.prepare(moved, CASE.params(seed=1))
    stages.run(moved, "train", *AFTER_TRAINING)
    with monkeypatch.context() as patch:  # the tracker is down, and then comes back
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        stages.run(moved, "report")
        assert not (moved / "out/report/tracked.json").exists()
    stages.run(moved, "track")

    assert stages.contents(recorded / "mlruns") == left_behind
    client, runs = runs_in(moved)
    assert all(moved.as_uri() in run.info.artifact_uri for run in runs.values())
    assert moved.as_uri() in client.get_model_version_download_uri("main", "1")
    assert verify(download(moved, "models:/main/1", tmp_path / "first"))[0] == first
    second = verify(download(moved, "models:/main@released", tmp_path / "second"))[0]
    assert first != second == verify(moved / "release/main")[0]


ODD_NAMES = [
    *("Usage (kWh)", "Usage [kWh]", "Usage _kWh_", "=age [y]", 'it\'s "so" `too`', "100%"),
    *("\u5e74\u9f62", "\u0906\u092f\u0941", "\U0001f4a1", "a\nb", "x" * 300 + "1", "x" * 300 + "2"),
    *("..", ".", "/", "../up", "a/../b", "a//b", "a/b", "a/b/", "/a/b", ""),
]


def record_again(folder, change):
    """Record what `change` makes of the result of `main` and of its data set."""
    with chdir(folder):
        results = track.finished()
        [main] = [each for each in results.experiments if each.name == "main"]
        track.record(results._replace(experiments=change(main, results.datasets["records"])))
    return runs_in(folder)


def test_a_table_with_odd_names_gets_its_run_and_its_registered_model(tmp_path):
    params = CASE.params(study="1")
    params["experiments"] = {"a..b": params["experiments"]["main"]}
    params["datasets"]["records"] |= {
        "numbers": {"Usage (kWh)": [0, 1]},
        "categories": {"=ward [it's]": ["a", "b"]},
        "group": "=ward [it's]",
        "classes": ["low", "\u9ad8 (>5)"],
    }

    def write(path):
        CASE.write(path)
        text = path.read_text().replace("dose,ward", "Usage (kWh),=ward [it's]")
        path.write_text(text.replace("high", "\u9ad8 (>5)"), encoding="utf-8")

    stages.lay_out(tmp_path, replace(CASE, write=write), params)
    stages.run(tmp_path, "train", *AFTER_TRAINING, "report", "track", name="a..b")
    client, runs = runs_in(tmp_path)
    assert runs.keys() == {"1", "a..b"}
    run = runs["a..b"]
    assert run.info.status == "FINISHED"
    assert [text for key, text in run.data.params.items() if "Usage _kWh_" in key] == ["[0.0, 1.0]"]
    assert client.get_model_version_by_alias("a..b", "released").run_id == run.info.run_id


def test_no_name_is_refused_or_taken_for_another_and_long_values_are_cut(moved):
    figures = {name: 1000.0 + number for number, name in enumerate(ODD_NAMES)}
    nested = {"a.b": 1, "a": {"b": 2}, "long": "\u5e74" * 7000}

    def change(main, _):
        config = {name: f"odd {value}" for name, value in figures.items()} | {"twins": nested}
        kept = {key: main.run.config[key] for key in ("workload", "data")}
        run = main.run.model_copy(update={"config": config | kept, "id": "new"})
        return [replace(main, run=run, metrics=figures, study='it\'s "100%" \\')]

    record_again(moved, change)
    client, runs = record_again(moved, change)
    assert len(client.search_runs([runs["arms"].info.experiment_id])) == 4 + 2
    [run] = client.search_runs([runs["arms"].info.experiment_id], "tags.training_id = 'new'")
    assert {*run.data.metrics.values()} >= {*figures.values()}
    assert {*run.data.params.values()} >= {f"odd {value}" for value in figures.values()}
    twins = [text for key, text in run.data.params.items() if key.startswith("twins.")]
    assert sorted(twins) == ["1", "2", "\u5e74" * 6000]
    for name in ("Usage _kWh_", "\u5e74\u9f62", "a/b"):  # which MLflow takes as they are
        assert run.data.metrics[name] == figures[name]


def test_two_names_of_one_training_each_have_a_run_and_a_model_and_an_old_run_is_found(moved):
    client, before = runs_in(moved)
    old = before["main"].info.run_id
    client.delete_tag(old, "experiment")  # as an earlier dplib left it
    for folder in ("out/diagnose", "out/evaluate", "release"):
        shutil.copytree(moved / folder / "main", moved / folder / "Main")

    def twins(main, _):
        return [replace(main, name="Main"), main]

    record_again(moved, twins)
    client.update_run(old, name="my best")
    _, runs = record_again(moved, twins)
    assert len(client.search_runs([before["main"].info.experiment_id])) == len(before) + 1
    models = {each.name: each.run_id for each in client.search_model_versions()}
    assert models == {"main": old, "Main": runs["Main"].info.run_id}
    assert runs["Main"].data.params == runs["my best"].data.params == before["main"].data.params


def test_a_run_follows_its_repeats_its_settings_and_its_budget_there_and_back(moved):
    def more(main, dataset):
        dataset.budget.left.runs = 3
        metrics = main.metrics | {"repeats": 2, "accuracy_sd": 0.1}
        run = main.run.model_copy(update={"repeats": 2, "population": 41})
        return [replace(main, run=run, metrics=metrics)]

    def as_before(main, dataset):
        dataset.budget.left.runs = None
        return [main]

    keys, first = ("repeats", "accuracy_sd", "budget/left_runs"), runs_in(moved)[1]["main"]
    run = record_again(moved, more)[1]["main"]
    assert [run.data.metrics[key] for key in keys] == [2, 0.1, 3]
    assert (run.data.params["population"], run.data.tags["changed.population"]) == ("40", "41")
    run = record_again(moved, as_before)[1]["main"]
    assert all(math.isnan(run.data.metrics[key]) for key in keys)
    assert (run.info.run_id, run.data.tags) == (first.info.run_id, first.data.tags)


def test_a_large_report_is_stored_once_and_linked_to(moved, monkeypatch):
    monkeypatch.setattr(track, "_MOST_REPORT_BYTES", 10)
    stages.run(moved, "track")
    _, runs = runs_in(moved)
    whole, holder = (moved / "out/report/index.html").read_bytes(), runs.pop("arms").info.run_id
    copies = moved.glob("mlruns/*/artifacts/report/index.html")
    assert [each.parts[-4] for each in copies if each.read_bytes() == whole] == [holder]
    assert all(
        f"/runs/{holder}/artifacts" in r.data.tags["mlflow.note.content"] for r in runs.values()
    )


def test_processes_that_all_find_no_database_make_one_run(tmp_path):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def record():
        start.wait()
        with chdir(tmp_path), open_tracker() as tracker:
            tracker.run_of_training("same", "main", began=1.0)

    racers = [context.Process(target=record) for _ in range(4)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 4
    with chdir(tmp_path), open_tracker() as tracker:
        assert len(tracker.client.search_runs([tracker.experiment_id])) == 1


def test_curves_appear_while_a_training_runs_and_in_the_run_that_it_keeps(moved, monkeypatch):
    monkeypatch.setattr(live, "_SHORTEST", 0)
    monkeypatch.setattr(live, "_INTERVAL", 0)
    monkeypatch.setenv("PYTHONPATH", str(Path(live.__file__).parents[1]))
    stages.prepare(moved, CASE.params(seed=1))
    seen, show = [], live._Sender.show

    def show_and_look(sender, history):
        show(sender, history)
        if not seen and "loss" in history.pieces and len(history.pieces["loss"][-1]):
            seen.extend([until(running), float(history.pieces["loss"][-1].mean())])

    def running():
        with open_tracker() as tracker:
            found = tracker.client.search_runs([tracker.experiment_id], "status = 'RUNNING'")
        return next((run for run in found if "live/loss" in run.data.metrics), None)

    monkeypatch.setattr(live._Sender, "show", show_and_look)
    stages.run(moved, "train", *AFTER_TRAINING, "report")
    early, loss = seen
    assert early.data.metrics["live/loss"] == pytest.approx(loss)
    final = runs_in(moved)[0].get_run(early.info.run_id)
    assert final.info.status == "FINISHED"
    assert {"epsilon", "training/loss"} <= final.data.metrics.keys()


def test_a_sender_that_is_stuck_or_dead_never_holds_up_a_step(monkeypatch):
    monkeypatch.setattr(live, "_SHORTEST", 0)
    monkeypatch.setattr(live, "_INTERVAL", 0)
    columns = {name: [torch.ones(2).double()] for name in ("step", "loss", "kept", "norm/all")}
    sender = live._Sender([])
    sender.command = ["sleep", "600"]
    for _ in range(1000):  # more than a pipe holds
        sender.show(History(str, columns))
    assert sender.process.poll() is None
    sender.process.kill()
    sender.process.wait()
    sender.show(History(str, columns))
    sender.close()


def test_a_link_to_the_tracker_has_no_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://me:se@same@127.0.0.1:8443/team/")
    assert ui_address() == "https://127.0.0.1:8443/team"
