"""The whole pipeline, through the real Prefect, DVC and MLflow."""

import gzip
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, chdir
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

import polars as pl
import pytest
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from playwright.sync_api import sync_playwright
from ruamel.yaml import YAML
from websockets.exceptions import ConnectionClosed

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.release.folder import verify
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.sources import CALENDAR, OWN_CODE, list_watched
from tasks import live, tracker
from tests.pipeline import servers
from tests.support import browser, stages
from tests.support.postgres import new_database
from tests.support.workloads import MARKER_ID, MARKER_VALUE
from tests.support.workloads import WORKLOADS as ALL

pytestmark = pytest.mark.slow

# Each stage here starts two processes. test_markers.py takes every workload through them in one.
WORKLOADS = {name: ALL[name] for name in ("own-model", "table")}
FIRST = next(iter(WORKLOADS))
LONG = {"steps": 600, "batch_size": 4}
# With this variable, LONG takes a minute however fast the host is, so a kill after the first
# checkpoint finds it unfinished. The code goes at the end of the model's own module.
SLOWLY = {"DPLIB_TEST_SLOW_STEPS": "1"}
SLOW_STEPS = """
import os, time
if "DPLIB_TEST_SLOW_STEPS" in os.environ:
    from dplib.training.trainer import Trainer
    Trainer.step = lambda trainer, step=Trainer.step: time.sleep(0.1) or step(trainer)
"""
FOREIGN = [
    {"Origin": "https://site.example"},
    {"Origin": "http://127.0.0.1:1"},
    {"Origin": "null"},
    {"Host": "site.example"},
    {"Host": "site.example", "Origin": "http://site.example"},  # as after DNS rebinding
    {"Host": "127.0.0.1:1"},
    {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
]
FORECASTS = f"out/predict/{FIRST}/{FIRST}.csv"
WATCHES = [f"watch@{OWN_CODE}", f"watch@{CALENDAR}"]
AT_REST = {each: ["always changed"] for each in WATCHES}  # `dvc status`, with nothing to do
ENDED = ("COMPLETED", "FAILED", "CRASHED")


def shell(command, folder, fails=False, **env):
    done = subprocess.run(
        command.split(), cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    printed = done.stdout + done.stderr
    assert bool(done.returncode) == fails, printed
    assert "Traceback" not in printed, printed
    return printed


def repro(folder, command="dvc repro", **env):
    """The stages that ran, but for those that only pass settings on."""
    ran = re.findall(r"Running stage '(.+)'", shell(command, folder, **env))
    return set(ran) - {"plan", "fingerprint", "restore", *WATCHES}


def edit(folder, change):
    params = stages.read(folder, "params.yaml")
    change(params["datasets"], params["experiments"])
    (folder / "params.yaml").write_text(json.dumps(params))


def trainings(folder, name):
    with chdir(folder):
        account = account_of(load_params(), name)
        return named_ledger().balance(account).summary(account).model_dump()["charges"]


def tracked(folder):
    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("dplib").experiment_id])
    return client, [run for run in runs if "training_id" in run.data.tags]


def assert_no_marker(folder, printed, prefect):
    written = {
        "what was printed": printed.encode(),
        "mlflow.db": (folder / "mlflow.db").read_bytes(),
    }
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
        # Not as the seconds of a time, such as 09:28:50.731824.
        found = re.compile(rb"(?<!:\d\d:\d)" + re.escape(marker.encode()))
        assert [name for name, content in written.items() if found.search(content)] == []


@pytest.fixture(scope="module", autouse=True)
def connections(tmp_path_factory):
    """The log of every try to reach, or to listen on, anything but loopback. Each is refused."""
    path, log = servers.cut_network(tmp_path_factory.mktemp("network"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", path)
        patch.setenv("PREFECT_WORKER_QUERY_SECONDS", "3")
        patch.setenv("PREFECT_SERVER_SERVICES_SCHEDULER_MAX_RUNS", "9")
        yield log


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A data set and an experiment for each workload, after the schedule has run them.

    The servers are up until the test of Ctrl-C, so the tests that ask them come before that one.
    """
    folder = tmp_path_factory.mktemp("pipeline") / "study"
    shell(f"dplib init {folder} --recipe two-patch", folder.parent)  # which has no files
    params = {"datasets": {}, "experiments": {}}
    for number, (name, case) in enumerate(WORKLOADS.items()):
        case.write(folder / f"data/{name}.csv", units=40 + number)
        for file in case.code:
            (folder / file.name).write_text(file.read_text() + SLOW_STEPS)
        params["datasets"][name] = case.dataset | {"path": f"data/{name}.csv"}
        own = {"study": "pair"} if name == FIRST else {"runtime": {"device": "cpu"}}
        params["experiments"][name] = case.params(dataset=name, **own)["experiments"]["main"]
    params["experiments"][FIRST]["predict"] = True
    (folder / "params.yaml").write_text(json.dumps(params))
    with chdir(folder):  # or the `watch` stage would wait for the second run
        list_watched(load_params())
    deployments = YAML(typ="safe").load(folder / "prefect.yaml")
    scheduled, gpu = deployments["deployments"]
    scheduled["schedules"][0]["cron"] = "* * * * * */5"  # every 5 seconds
    # The first run stays at work until this file exists, however fast the host is.
    go_on = folder.parent / "go-on"
    wait = {"script": f"sh -c 'until test -e {go_on}; do sleep 0.2; done'"}
    gpu["pull"] = [*deployments["pull"], {"prefect.deployments.steps.run_shell_script": wait}]
    (folder / "prefect.yaml").write_text(json.dumps(deployments))

    prefect, mlflow = servers.free_ports(2)
    command = ["-m", "flows.serve", "--prefect-port", prefect, "--mlflow-port", mlflow]
    with servers.started(command, folder, folder.parent / "serve.log") as process:
        served = servers.Served(process)
        servers.until(lambda: served.runs("scheduled", "CANCELLED", *ENDED), process)
        [deployment] = served.post(
            "deployments/filter", {"deployments": {"name": {"any_": ["scheduled"]}}}
        )
        served.post(f"deployments/{deployment['id']}/pause_deployment")
        go_on.touch()
        [served.run] = servers.until(lambda: served.runs("scheduled", *ENDED), process)
        served.folder = folder
        served.printed = b"".join(stages.contents(folder / ".dplib/logs").values()).decode()
        assert served.run["state_type"] == "COMPLETED", served.printed
        yield served


@pytest.fixture(scope="module")
def finished(served):
    return served.folder, served.printed


@pytest.fixture
def copy(finished, tmp_path):
    skipped = shutil.ignore_patterns("prefect")  # the database of the server
    return Path(shutil.copytree(finished[0], tmp_path / "study", ignore=skipped, symlinks=True))


def flow(served, folder, env=(), **parameters):
    """Start a flow run here, as a worker of the pool `cpu` would."""
    code = f"from flows.pipeline import pipeline; pipeline(**{parameters}, return_state=True)"
    env = dict(env, **served.env)
    return servers.started(["-c", code], folder, folder.parent / "flow.log", **env)


def ended(served, process):
    assert process.wait() == 0
    assert "Traceback" not in process.log.read_text(), process.log.read_text()
    return served.latest_run()


def test_the_schedule_trains_in_the_gpu_pool_and_runs_never_overlap(served):
    sent = served.runs("gpu", "COMPLETED")
    assert [(run["name"], run["work_pool_name"]) for run in sent] == [
        (f"{stage}@{FIRST}", "gpu") for stage in ("train", "evaluate")
    ]
    assert (served.run["work_pool_name"], served.run["auto_scheduled"]) == ("cpu", True)
    overlapping = served.runs("scheduled", "CANCELLED")
    assert {run["state"]["message"] for run in overlapping} == {
        "Deployment concurrency limit reached."
    }
    assert not any(map(served.tasks, overlapping))


def test_a_gpu_worker_without_a_gpu_says_so_in_both_runs(served):
    if stages.read(served.folder, f"out/train/{FIRST}/run.json")["device"] != "cpu":
        pytest.skip("there is a GPU")
    sent = served.runs("gpu", "COMPLETED")
    assert {run["state_name"] for run in sent} == {"RanOnCpu"}
    for run in (served.run, *sent):
        warnings = {"flow_run_id": {"any_": [run["id"]]}, "level": {"ge_": 30}}
        logs = served.post("logs/filter", {"logs": warnings})
        assert any("finds no GPU" in each["message"] for each in logs)


def test_the_schedule_writes_tomorrows_forecasts_and_names_them(served):
    readings = pl.read_csv(served.folder / f"data/{FIRST}.csv", try_parse_dates=True)
    forecasts = pl.read_csv(served.folder / FORECASTS, try_parse_dates=True)
    tomorrow = [readings["time"].max() + timedelta(hours=hour) for hour in range(1, 25)]
    expected = sorted(product(readings["meter"].unique(), tomorrow))
    assert sorted(forecasts.select("unit", "time").rows()) == expected
    assert forecasts["mean"].is_finite().sum() == len(expected)
    assert (served.folder / FORECASTS).stat().st_mode & 0o077 == 0
    for summary in (served.summary(served.run), served.printed):
        assert f"Predictions of {FIRST}: {FORECASTS}, from data/{FIRST}.csv" in summary


def test_every_stage_is_a_task_and_two_run_side_by_side(served):
    tasks = served.tasks(served.run)
    listed = shell("dvc stage list --name-only", served.folder).split()
    assert {name: task["state_name"] for name, task in tasks.items()} == dict.fromkeys(
        ["data.dvc", *listed], "Completed"
    )
    spans = [
        [datetime.fromisoformat(task[key]) for key in ("start_time", "end_time")]
        for task in tasks.values()
    ]
    assert max(sum(start <= now < end for start, end in spans) for now, _ in spans) == 2


def test_after_the_flow_dvc_has_nothing_to_do(finished):
    folder, _ = finished
    assert json.loads(shell("dvc status --json", folder)) == AT_REST
    assert re.findall(r"Running stage '(.+)'", shell("dvc repro", folder)) == WATCHES
    for name in WORKLOADS:
        verify(folder / "release" / name)


def test_the_summary_has_epsilon_the_metrics_and_a_link_to_each_run(served):
    _, runs = tracked(served.folder)
    [run] = [run for run in runs if run.info.run_name == FIRST]
    metrics = stages.read(served.folder, f"out/evaluate/{FIRST}/metrics.json")
    page = f"{served.mlflow.partition('?')[0]}/{run.info.run_id}"
    of_sum = "Sum's RMSE over seasonal naive's {sum_rmse_vs_seasonal_naive:#.3g}"
    shown = f"Pinball loss {{pinball:#.3g}}, {of_sum}, Forecast RMSE {{rmse:#.3g}}"
    figures = f"{{epsilon:g}} | {shown}".format(**metrics)
    row = f"| {FIRST} | {figures} | released | "
    [line] = [line for line in served.summary(served.run).splitlines() if line.startswith(row)]
    in_service, link = line.removeprefix(row).split(" | ")
    assert (in_service[:9], link) == ("v1 since ", f"[run]({page}) |")


@browser.needs_chromium
def test_the_printed_link_shows_the_runs_with_their_epsilon_and_the_report(served):
    _, runs = tracked(served.folder)
    [run] = [run for run in runs if run.info.run_name == "table"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1900, "height": 900},
            http_credentials={"username": served.user, "password": served.password},  # if asked
        )
        page.set_default_timeout(300_000)
        page.goto(served.mlflow)
        page.get_by_role("columnheader", name="epsilon").first.wait_for()
        page.get_by_role("gridcell", name=f"{run.data.metrics['epsilon']:g}").first.wait_for()
        page.get_by_role("link", name=FIRST).wait_for()
        page.goto(
            f"{served.mlflow.partition('?')[0]}/{run.info.run_id}/artifacts/report/index.html"
        )
        report = page.frame_locator("iframe")
        assert (
            report.locator("h1").inner_text()
            in (served.folder / "out/report/index.html").read_text()
        )
        assert report.locator("img").first.evaluate("picture => picture.naturalWidth") > 0


@browser.needs_chromium
def test_the_printed_link_and_password_open_prefects_pages(served):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(300_000)
        page.goto(served.prefect)
        page.locator("input[type=password]").fill(served.password)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Deployments", exact=True).click()
        page.get_by_role("link", name="scheduled", exact=True).wait_for()


def test_the_printed_command_asks_for_a_run(served):
    later = f"{served.run_now} --start-in '99 days' --flow-run-name pasted"  # not amid the tests
    subprocess.run(later, shell=True, cwd=served.folder.parent, check=True)
    assert "pasted" in [run["name"] for run in served.runs("scheduled", "SCHEDULED")]


@pytest.mark.parametrize("tool", ["prefect", "mlflow"])
def test_a_server_wants_its_password_its_own_origin_and_its_own_name(served, tool):
    url, user = {
        "prefect": (f"{served.api}/admin/version", ""),
        "mlflow": (f"{served.tracker}/api/2.0/mlflow/experiments/get?experiment_id=0", "me:"),
    }[tool]
    own, right = url.partition("/api")[0], servers.basic(user + served.password)
    by_name = own.replace("127.0.0.1", "localhost")
    for welcome in (
        {},
        {"Origin": own},
        {"Origin": by_name, "Host": by_name.removeprefix("http://")},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},  # a link in the summary
    ):
        assert servers.ask(url, right | welcome) == 200, welcome
    for wrong in (
        {},
        servers.basic(":"),
        servers.basic(user + served.password[:-1]),
        {"Authorization": "Basic a"},
    ):
        assert servers.ask(url, wrong) == 401, wrong
    for foreign in [*FOREIGN, {"Origin": by_name}]:
        for method in ("GET", "POST", "OPTIONS"):
            assert servers.ask(url, right | foreign, method) == 403, (method, foreign)


def test_prefects_websockets_want_the_same(served):
    url = f"{served.api}/events/in"
    assert servers.handshake(url, {"Origin": served.prefect.rstrip("/")}) == 101
    for foreign in FOREIGN:
        assert servers.handshake(url, servers.basic(served.password) | foreign) == 403, foreign

    def sign_in(token):
        with servers.websocket(url, {}) as opened:
            opened.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(opened.recv())["type"]

    assert sign_in(served.password) == "auth_success"
    for wrong in (None, "wrong"):
        with pytest.raises(ConnectionClosed):
            sign_in(wrong)


def test_the_password_is_in_its_file_alone_and_only_the_owner_reads_the_files(served):
    files = stages.contents(served.folder) | {"printed": served.process.log.read_bytes()}
    assert [name for name in files if served.password.encode() in files[name]] == [
        ".dplib/password"
    ]
    commands = [" ".join(each.cmdline()) for each in servers.family(served.process)]
    assert len(commands) >= 5
    assert served.password not in " ".join(commands)
    private = [".dplib/logs", ".dplib/prefect", ".dplib/password", "mlflow.db", "mlruns"]
    assert [name for name in private if (served.folder / name).stat().st_mode & 0o077] == []


@pytest.mark.parametrize(
    ("command", "password", "cause"),
    [("flows.deploy", "", "needs a password"), ("flows", "wrong", "refused the password")],
)
def test_a_bad_password_for_prefect_gets_one_line(served, command, password, cause):
    env = served.env | {"PREFECT_API_AUTH_STRING": password}
    [line] = shell(f"python -m {command}", served.folder, fails=True, **env).splitlines()
    assert f"{cause}; set PREFECT_API_AUTH_STRING" in line


def test_deploy_says_so_if_a_server_asks_for_no_password(served, copy):
    deployments = YAML(typ="safe").load(copy / "prefect.yaml")
    del deployments["deployments"][0]  # or its schedule would begin again
    (copy / "prefect.yaml").write_text(json.dumps(deployments))
    env = served.env | {"MLFLOW_TRACKING_URI": served.tracker}
    assert shell("python -m flows.deploy", copy, **env) == "Deployed: gpu\n"
    with (
        servers.without_password(served.api, served.password) as prefect,
        servers.without_password(served.tracker, f":{served.password}") as mlflow,
    ):
        env |= {"PREFECT_API_URL": f"{prefect}/api", "MLFLOW_TRACKING_URI": mlflow}
        printed = shell("python -m flows.deploy", copy, **env)
    for variable in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
        assert f"{variable} takes requests with no password" in printed


def test_prefects_own_deploy_needs_no_earlier_step(served, copy):
    deployments = YAML(typ="safe").load(copy / "prefect.yaml")
    new = {"name": "new", "work_pool": {"name": "new"}, "schedules": []}
    deployments["deployments"] = [deployments["deployments"][0] | new]
    (copy / "prefect.yaml").write_text(json.dumps(deployments))
    shell("prefect deploy --all", copy, **served.env)
    named = {"name": {"any_": ["new"]}}
    [pool] = served.post("work_pools/filter", {"work_pools": named})
    [deployment] = served.post("deployments/filter", {"deployments": named})
    assert (pool["type"], deployment["work_pool_name"]) == ("process", "new")


def test_another_host_records_runs_curves_and_files_with_mlflows_own_variables(
    served, copy, tmp_path, monkeypatch
):
    monkeypatch.setattr(tracker, "EXPERIMENT", "afar")  # whose files go through the server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", served.tracker)
    with pytest.raises(InputError, match="MLFLOW_TRACKING_PASSWORD"):
        stages.run(copy, "track")

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", served.user)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", served.password)
    monkeypatch.setattr(sys, "stdin", io.StringIO('[1, {"loss": 0.5}]\n'))
    statement, _ = verify(copy / "release/table")
    with chdir(copy):
        live.main("table", statement.id, "1.0")
    stages.run(copy, "track")
    client = MlflowClient(served.tracker)
    run = client.get_run(client.get_model_version_by_alias("table", "released").run_id)
    assert run.info.artifact_uri.startswith("mlflow-artifacts:")
    assert (run.data.metrics["live/loss"], run.data.metrics["epsilon"]) == (0.5, statement.epsilon)
    fetched = download_artifacts("models:/table@released", dst_path=tmp_path / "fetched")
    assert verify(Path(fetched))[0] == statement


def test_with_nothing_new_a_run_spends_nothing_and_fills_a_tracker_that_is_back(served, copy):
    before = [trainings(copy, name) for name in WORKLOADS]
    (copy / "mlflow.db").unlink()
    (copy / "out/report/tracked.json").unlink()  # as the report stage leaves it after a failure
    with flow(served, copy) as process:
        run = ended(served, process)
    states = {name: task["state_name"] for name, task in served.tasks(run).items()}
    assert {run["state_name"], *map(states.pop, ["track", *WATCHES])} == {"Completed"}
    assert set(states.values()) == {"Cached"}
    assert [trainings(copy, name) for name in WORKLOADS] == before
    assert len(tracked(copy)[1]) == len(WORKLOADS)


def test_a_missing_worker_and_a_spent_budget_are_named_and_stop_nothing_else(served, copy):
    def change(datasets, experiments):
        experiments[FIRST]["seed"] = experiments["table"]["seed"] = 1
        datasets["table"]["budget"]["epsilon"] = 1.5 * spent
        experiments["table"]["predict"] = "data/table.csv"
        experiments["plain"] = {"extends": "table", "privacy": "none"}
        experiments["later"] = {"extends": "plain", "seed": 2}

    [spent] = [each["epsilon"] for each in trainings(copy, "table")]
    before, releases = trainings(copy, FIRST), stages.contents(copy / "release" / "table")
    edit(copy, change)
    send = {"cmd": "cp out/predict/table/table.csv sent.csv", "meta": {"in_service": True}}
    with (copy / "dvc.yaml").open("a") as graph:
        print("  send:", json.dumps(send | {"deps": ["out/predict", "out/release"]}), file=graph)
    served.another_gpu_pool("idle")
    with flow(
        served, copy, experiments=[*WORKLOADS, "plain"], gpu="dplib-stage/idle", patience=1
    ) as process:
        run = ended(served, process)

    assert (run["state_type"], run["state_name"]) == ("FAILED", "OverBudget")
    states = {name: task["state_name"] for name, task in served.tasks(run).items()}
    assert [states[each] for each in (f"train@{FIRST}", "train@table", "release@plain")] == [
        "NoWorker",
        "OverBudget",
        "Completed",
    ]
    assert "train@later" not in states
    assert {states[each] for each in ("predict", "send", "report")} == {"Completed"}
    assert pl.read_csv(copy / "sent.csv").height == pl.read_csv(copy / "data/table.csv").height
    assert "out/predict/table/table.csv, from" in served.summary(run)
    assert (copy / FORECASTS).read_bytes() == (served.folder / FORECASTS).read_bytes()
    assert not served.runs("idle", "SCHEDULED")  # or a worker would train with nobody waiting
    for page in ((copy / "out/report/index.html").read_text(), served.summary(run)):
        for reason in ("no worker of the pool idle is online", "train@table failed", "not chosen"):
            assert reason in page
    assert trainings(copy, FIRST) == before
    assert stages.contents(copy / "release" / "table") == releases


def test_a_killed_worker_on_another_host_leads_to_one_model_and_one_charge(
    served, copy, tmp_path, monkeypatch
):
    """The hosts share a DVC remote and the ledger, which is on PostgreSQL where there is one."""
    WORKLOADS[FIRST].write(copy / f"data/{FIRST}.csv", units=45)
    edit(copy, lambda _, runs: runs[FIRST].update(training=LONG, predict="none"))
    old_version = (copy / "data.dvc").read_text()
    for command in (f"dvc remote add store {tmp_path}/store", "git add .", "git commit -m more"):
        shell(command, copy)
    shell(f"git clone . {(far := tmp_path / 'far')}", copy)
    served.another_gpu_pool("far")

    with ExitStack() as stack:
        env = {"DPLIB_LEDGER": str(copy / ".dplib/ledger.db"), **served.env}
        env["DPLIB_HOME"] = str(tmp_path / "home")  # whose ledger notes where this data is charged
        if os.environ.get("DPLIB_TEST_POSTGRES"):
            env["DPLIB_LEDGER"] = stack.enter_context(new_database())
            shell("dplib move-ledger", copy, **env)
        for name in ("DPLIB_HOME", "DPLIB_LEDGER"):
            monkeypatch.setenv(name, env[name])
        ledger = named_ledger()
        before = len(ledger.charges())

        def worker(env):
            command = ["-m", "prefect", "worker", "start", "--pool", "far", "--limit", "1"]
            return stack.enter_context(servers.started(command, far, tmp_path / "far.log", **env))

        def new_charges():
            return ledger.charges()[before:]

        first = worker(env | SLOWLY)
        servers.until(lambda: "started" in first.log.read_text(), first)
        settings = {"gpu": "dplib-stage/far", "remote": "store", "patience": 15}
        process = stack.enter_context(flow(served, copy, env, **settings))
        servers.until(
            lambda: any(each.checkpoint for each in new_charges()), process, first, pause=0.1
        )
        servers.kill(first)
        assert [each.result for each in new_charges()] == [None]
        second = worker(env)
        run = ended(served, process)
        [charge] = new_charges()

    assert run["state_name"] == "Completed", process.log.read_text()
    assert "continuing from its checkpoint" in second.log.read_text()
    assert verify(copy / "release" / FIRST)[0].id == charge.id
    assert [each["name"] for each in served.runs("far", "CRASHED")] == [f"train@{FIRST}"]
    assert json.loads(shell("dvc status --json", copy)) == AT_REST
    assert shell("git status --porcelain", far) == ""
    assert not [*far.glob("out/jobs/**/*.parquet")]

    assert (copy / "data.dvc").read_text() != old_version
    shutil.copy(copy / "data.dvc", far)
    shell("dvc pull --remote store data.dvc", far)
    assert stages.contents(far / "data") == stages.contents(copy / "data")


@pytest.mark.parametrize("sign", ["none", "still"])
def test_a_worker_spends_nothing_on_another_ledger_or_for_a_flow_that_is_gone(
    served, copy, monkeypatch, sign
):
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from flows.remote.file_transfer import upload
    from flows.remote.heartbeat import Heartbeat
    from flows.worker import one_stage

    monkeypatch.chdir(copy)
    before, heartbeat = named_ledger().charges(), Heartbeat(named_ledger())
    if sign == "still":
        heartbeat.beat()
    inputs = upload([Path("data.dvc"), Path("out")], Path(), None)
    with temporary_settings(
        {PREFECT_API_URL: served.api, PREFECT_API_AUTH_STRING: served.password}
    ):
        state = one_stage(f"train@{FIRST}", inputs, heartbeat.name, patience=1, return_state=True)
    assert {"none": "same DPLIB_LEDGER", "still": "no longer waits"}[sign] in state.message
    assert named_ledger().charges() == before


def test_ctrl_c_stops_every_server_and_worker(served):
    members = servers.family(served.process)
    assert len(members) >= 5
    served.process.send_signal(signal.SIGINT)
    assert served.process.wait(120) == 0
    assert [each for each in members if each.is_running() and each.status() != "zombie"] == []
    assert "Traceback" not in served.process.log.read_text()


def test_dvc_shows_metrics_and_plots_and_git_sees_no_private_file(copy):
    shown = json.loads(shell("dvc metrics show --json", copy))[""]["data"]
    figures = shown[f"out/evaluate/{FIRST}/metrics.json"]["data"]
    assert figures["epsilon"] == verify(copy / "release" / FIRST)[0].epsilon
    assert figures["rmse"] > 0
    shell("dvc plots show", copy)
    assert f"{FIRST}: training loss" in (copy / "dvc_plots/index.html").read_text()
    changed = {line[3:] for line in shell("git status --porcelain", copy).splitlines()}
    by_the_run = {"data.dvc", "dvc.lock", ".watched.yaml", "dplib.json"}  # which names the ledger
    assert changed == by_the_run | {"params.yaml", "prefect.yaml", "own_forecaster.py"}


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
    assert_no_marker(*finished, finished[0] / ".dplib/prefect")


def test_bad_data_fails_the_flow_quotes_nothing_and_keeps_the_releases(finished, copy, tmp_path):
    """On a temporary server, which is guarded like the lasting one."""
    releases = stages.contents(copy / "release")
    for name, case in WORKLOADS.items():
        case.spoil(copy / f"data/{name}.csv")
    prefect = shutil.copytree(finished[0] / ".dplib/prefect", tmp_path / "prefect")  # made already
    log = tmp_path / "flow.log"
    with servers.started(["-m", "flows"], copy, log, PREFECT_HOME=str(prefect)) as process:
        port = servers.until(lambda: servers.listening_port(process), process, pause=0.2)
        api = f"http://127.0.0.1:{port}/api"
        assert servers.ask(f"{api}/admin/version", {}) == 401
        assert {servers.ask(f"{api}/health", foreign) for foreign in FOREIGN} == {403}
        members = servers.family(process)
        assert process.wait() == 1
        assert not any(each.is_running() for each in members)
    printed = log.read_text()
    assert "Traceback" not in printed, printed
    assert all(re.search(rf"error: data/{name}\.csv, line \d+", printed) for name in WORKLOADS)
    assert stages.contents(copy / "release") == releases
    assert not (copy / FORECASTS).exists()
    assert_no_marker(copy, printed, prefect)


def test_a_change_reruns_one_experiment_and_going_back_costs_nothing(copy):
    before, release = trainings(copy, FIRST), stages.contents(copy / "release")
    shell("git add .", copy)
    shell("git commit -m first", copy)
    own = {f"{stage}@{FIRST}" for stage in ("train", "diagnose", "evaluate", "release")}
    # A tracker that is down costs nothing but a warning.
    (copy / "broken.db").write_text("not a database" * 100)
    trial = f"dvc exp run -S experiments.{FIRST}.privacy.noise_multiplier=3"
    last, forecasts = {"predict", "report"}, (copy / FORECASTS).read_bytes()
    assert repro(copy, trial, MLFLOW_TRACKING_URI="sqlite:///broken.db") == own | last
    assert stages.contents(copy / "release") != release
    assert (copy / FORECASTS).read_bytes() != forecasts
    assert "out/predict" not in shell("git log --all --name-only", copy)
    changed = json.loads(shell("dvc params diff --json", copy))["params.yaml"]
    assert changed == {
        f"experiments.{FIRST}.privacy.noise_multiplier": {"old": 2, "new": 3, "diff": 1}
    }
    [(file, moved)] = json.loads(shell("dvc metrics diff --json", copy)).items()
    assert file == f"out/evaluate/{FIRST}/metrics.json"
    assert moved["epsilon"]["old"] == before[-1]["epsilon"] > moved["epsilon"]["new"]

    shell("git checkout params.yaml", copy)
    assert repro(copy) == {f"release@{FIRST}", *last}
    assert (copy / FORECASTS).read_bytes() == forecasts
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
    edit(copy, lambda _, runs: runs[FIRST].update(training=LONG))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command, env = ["dvc", "repro", f"train@{FIRST}"], os.environ | SLOWLY
    with subprocess.Popen(command, cwd=copy, env=env, start_new_session=True, **quiet) as dvc:
        with chdir(copy):
            ledger = named_ledger()
            while dvc.poll() is None and not any(
                each.checkpoint and not each.result for each in ledger.charges()
            ):
                time.sleep(0.1)
        os.killpg(dvc.pid, signal.SIGKILL)
    assert stages.contents(copy / "release") == release

    assert "continuing from its checkpoint" in shell(f"dvc repro release@{FIRST}", copy)
    *earlier, charge = trainings(copy, FIRST)
    statement, _ = verify(copy / "release" / FIRST)
    assert (earlier, charge["id"], charge["epsilon"]) == (before, statement.id, statement.epsilon)


def test_nothing_tried_to_reach_beyond_loopback(finished, connections):
    assert connections.read_text() == ""
    code = "import socket; socket.getaddrinfo('example.invalid', 80)"  # which the hook stops
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert "example.invalid" in connections.read_text()
