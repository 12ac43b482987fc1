"""Registered versions, through MLflow's own loader, command and server."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path

import httpx
import mlflow
import pandas as pd
import polars as pl
import pytest

import dplib as api
from dplib.release.folder import verify
from tasks.registry import register_releases
from tasks.tracker import open_tracker
from tests.manual import ROOT
from tests.pipeline.servers import cut_network, free_ports, started, until
from tests.serving.cases import CASES, SHORT, assert_same, every_case
from tests.support import stages
from tests.support.workloads import MARKER_ID, MARKER_VALUE, OWN_MODEL, WORKLOADS

ADDED = {"MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt"}


@pytest.fixture(scope="module")
def registered(served):
    stages.provide_tracker(served / "mlflow.db")
    with chdir(served), open_tracker() as tracker:
        register_releases(tracker, [case.release for case in CASES], {})
    return served


@pytest.fixture
def use(monkeypatch):
    """Have MLflow's functions and commands use a workspace's registry."""

    def use(folder):
        monkeypatch.chdir(folder)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        return mlflow.MlflowClient()

    return use


@pytest.fixture
def registry(registered, here, use, monkeypatch):
    monkeypatch.setenv("DPLIB_WORKLOAD", OWN_MODEL)
    return use(registered)


def from_json(body, like):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    table = pl.DataFrame(json.loads(body, parse_constant=refuse)["predictions"])
    return table.with_columns(pl.col("^time$").str.to_datetime()).cast(like.schema)


def as_json(frame, **options):
    return {"dataframe_split": json.loads(frame.to_json(orient="split")), "params": options}


@every_case
def test_a_version_gives_the_commands_rows_as_its_signature_says(case, registry, dplib, tmp_path):
    model = mlflow.pyfunc.load_model(f"models:/{case.release}@released")
    answers = model.predict(case.frame(), params=case.options)
    assert_same(answers, case.written(dplib, tmp_path))
    outputs = model.metadata.signature.outputs
    assert outputs.input_names() == [name for name in answers if name != "given_label"]
    for column in outputs:
        kind = {"string": "O", "float": "f", "datetime": "M"}[column.type.name]
        assert answers[column.name].dtype.kind == kind
    assert {*case.frame()} & {*model.metadata.metadata["input_columns"]}
    assert model.metadata.saved_input_example_info is None


def test_a_version_forecasts_sums_and_opens_no_file_for_a_client(registry):
    model, frame = mlflow.pyfunc.load_model("models:/diffusion@released"), CASES[0].frame()
    release = api.load("release/diffusion")
    for options in ({"sum": True, "quantiles": [0.1]}, {"origin": "2024-01-09", "paths": True}):
        answers = model.predict(frame, params=SHORT | options)
        pd.testing.assert_frame_equal(answers, release.predict(frame, **SHORT | options))
    with pytest.raises(api.InputError, match="as columns of the input"):
        model.predict(frame, params={"sum_by": "a", "set": ["group_path=inputs/meters.csv"]})


@pytest.mark.parametrize("name", ["table", "generation"])
def test_a_downloaded_version_is_the_release_and_names_nothing_of_this_host(
    name, registry, registered, dplib, tmp_path
):
    uri, release = f"models:/{name}@released", registered / "release" / name
    folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=tmp_path))
    files, own = stages.contents(folder), stages.contents(release)
    assert {name: files[name] for name in own} == own
    assert files.keys() - own.keys() == ADDED
    assert "does not cover MLflow's files" in dplib("verify", folder)
    assert api.load(folder).statement == verify(release)[0]
    for file in ADDED:
        assert not re.search(r"/|\\|--|@", files[file].decode()), file
    lines = files["requirements.txt"].decode().splitlines()
    assert all(re.fullmatch(r"[\w\[\]-]+==[\w.]+", line) for line in lines)
    names = {line.partition("==")[0] for line in lines}
    extra = "[text]" if "tokenizer.json" in own else ""
    assert {"mlflow", "torch", f"dplib-pipeline{extra}"} <= names


def test_verify_passes_over_mlflows_files_and_no_others(registry, tmp_path):
    folder = Path(mlflow.artifacts.download_artifacts("models:/table/1", dst_path=tmp_path))
    (folder / "input_example.json").write_text("{}")
    with pytest.raises(api.InputError, match=r"'input_example\.json' was added"):
        verify(folder)
    (folder / "MLmodel").unlink()
    with pytest.raises(api.InputError, match=r"'requirements\.txt' was added"):
        verify(folder)


def test_a_request_can_name_neither_code_nor_a_file(registry, monkeypatch):
    model = mlflow.pyfunc.load_model("models:/table@released")
    with pytest.raises(api.InputError, match="should be a table"):
        model.predict("inputs/visits.csv")
    monkeypatch.delenv("DPLIB_WORKLOAD")
    with pytest.raises(api.InputError, match=f"set DPLIB_WORKLOAD={OWN_MODEL}"):
        mlflow.pyfunc.load_model("models:/own-model@released")


@pytest.fixture
def serve(registry, registered, tmp_path):
    """Start `mlflow models serve`, which may reach nothing but loopback. It gives a way to post."""
    path, refused = cut_network(tmp_path)

    def serve(name):
        [port] = free_ports(1)
        command = ["-m", "mlflow", "models", "serve", "-m", f"models:/{name}@released"]
        command += ["--env-manager", "local", "--port", port]
        path_to_code = os.pathsep.join([str(ROOT), path])
        process = stack.enter_context(started(command, registered, log, PYTHONPATH=path_to_code))
        until(lambda: "Uvicorn running on http://127.0.0.1" in log.read_text(), process, pause=0.2)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
        return partial(stack.enter_context(client).post, "/invocations")

    log = tmp_path / "server.log"
    with ExitStack() as stack:
        yield serve
    assert not refused.read_text()
    assert MARKER_ID not in log.read_text()


def test_a_real_server_takes_each_form_of_request(serve, dplib, tmp_path):
    post, frame = serve("diffusion"), CASES[0].frame()
    expected = CASES[0].written(dplib, tmp_path)
    records, columns = frame.to_dict("records"), frame.to_dict("list")
    forms = [{"dataframe_records": records}, {"inputs": records}, {"inputs": columns}]
    bodies = [each | {"params": SHORT} for each in (*forms, {"instances": records}, as_json(frame))]
    with ThreadPoolExecutor() as clients:
        for answer in clients.map(lambda body: post(json=body), bodies):
            assert_same(from_json(answer.text, expected), expected)
    answer = post(content=frame.to_csv(index=False), headers={"Content-Type": "text/csv"})
    assert_same(
        from_json(answer.text, expected), api.load("release/diffusion").predict(pl.DataFrame(frame))
    )

    too_short = post(json=as_json(frame[:2], **SHORT, set=["time_marks=end"]))
    assert from_json(too_short.text, expected)["mean"].to_list() == [None] * 4
    refusal = post(json=as_json(frame.assign(meter=MARKER_ID, kwh=f"{MARKER_VALUE}kWh")))
    assert refusal.status_code == 400
    assert "the frame, row 1, column 'kwh'" in refusal.text
    assert not re.search(f"{MARKER_ID}|{MARKER_VALUE}", refusal.text)


@pytest.mark.slow
@every_case
def test_a_real_server_gives_the_commands_rows(case, serve, dplib, tmp_path):
    answer = serve(case.release)(json=as_json(case.frame(), **case.options))
    expected = case.written(dplib, tmp_path)
    assert_same(from_json(answer.text, expected), expected)


@pytest.mark.slow
def test_mlflows_command_predicts_for_a_csv_file(registry, tmp_path):
    command = [sys.executable, "-m", "mlflow", "models", "predict", "--env-manager", "local"]
    command += ["-m", "models:/table@released", "-t", "csv", "-i", "inputs/visits.csv"]
    path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    subprocess.run(
        [*command, "-o", tmp_path / "out"], env=os.environ | {"PYTHONPATH": path}, check=True
    )
    expected = api.load("release/table").predict("inputs/visits.csv")
    assert_same(from_json((tmp_path / "out").read_text(), expected), expected)


def test_versions_of_an_earlier_dplib_become_loadable_and_keep_their_numbers(served, use, tmp_path):
    stages.provide_tracker(tmp_path / "mlflow.db")
    client, frame = use(tmp_path), pd.read_csv(served / "inputs/visits.csv")
    client.create_registered_model("main")
    with open_tracker() as tracker:
        for name in ("images", "federated", "table"):  # as dplib 0.1 registered them
            run = tracker.run_of_training(verify(served / "release" / name)[0].id, "main", 0).info
            client.log_artifacts(run.run_id, str(served / "release" / name), "release")
            client.create_model_version("main", f"{run.artifact_uri}/release", run.run_id)
            if name == "images":
                shutil.rmtree(run.artifact_uri.removeprefix("file://"))
        shutil.copytree(served / "release/table", "release/main")
        for _ in range(2):
            register_releases(tracker, ["main"], {})
    assert len(client.search_model_versions()) == 3
    assert int(client.get_model_version_by_alias("main", "released").version) == 3
    for version, name in ((2, "federated"), (3, "table")):
        answers = mlflow.pyfunc.load_model(f"models:/main/{version}").predict(frame)
        assert answers.equals(api.load(served / "release" / name).predict(frame))


def test_the_alias_names_the_model_in_service_though_no_run_recorded_it(use, tmp_path):
    case = WORKLOADS["table"]
    folder = stages.lay_out(tmp_path, case)
    stages.run(folder, "train", "release")
    in_service = verify(folder / "release/main")[0]
    (folder / "release/main/forecast.csv").write_text("saved by hand")
    stages.prepare(folder, case.params(seed=1, require={"accuracy": {"at_most": -1}}))
    stages.run(folder, "train", "diagnose", "evaluate", "release")
    with pytest.raises(api.InputError, match="gate"):
        stages.run(folder, "report")
    stages.run(folder, "track")
    assert [*folder.rglob("forecast.csv")] == [folder / "release/main/forecast.csv"]
    assert len(use(folder).search_model_versions()) == 1
    model = mlflow.pyfunc.load_model("models:/main@released")
    assert model.get_raw_model().statement == in_service
