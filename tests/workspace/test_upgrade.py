"""The stored workspace of format 1, which every later dplib has to open whole and for nothing."""

import csv
import json
import shutil
import sqlite3
import tarfile
from contextlib import closing, suppress
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from dplib import clock
from dplib.release.folder import verify
from dplib.workspace.format import FORMAT_VERSION
from tests.manual import ROOT
from tests.support import stages
from tests.workspace.habits import copy_study, paid, shell

STORED = Path(__file__).with_name("stored")
THEN = json.loads((STORED / "format-1.json").read_text())


def unpack(folder):
    with tarfile.open(STORED / "format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    shell("git init && git add . && git commit -m stored", folder)
    return folder


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    top = tmp_path_factory.mktemp("upgraded")
    env = {"DPLIB_HOME": str(top / "home"), "DPLIB_LEDGER": ""}
    shell("dplib upgrade", unpack(top / "study"), **env)
    return top


@pytest.fixture
def study(upgraded, user_home, tmp_path):
    return copy_study(upgraded, user_home, tmp_path)


@pytest.fixture
def old(user_home, tmp_path):
    return unpack(tmp_path / "old")


def edit(folder, name, rename=None, **keys):
    params = YAML(typ="safe").load(folder / "params.yaml")
    experiments = params["experiments"]
    experiments[rename or name] = experiments.pop(name) | keys
    (folder / "params.yaml").write_text(json.dumps(params))
    return params


def accounts(dplib, folder):
    return json.loads(dplib("budget", "--json", cwd=folder))["datasets"]


def test_an_old_workspace_stops_with_one_line_that_says_what_to_run(old, dplib):
    commands = ["python -m tasks plan", "python -m tasks train table", "python -m flows.serve"]
    said = [shell(command, old, fails=True) for command in commands]
    for each in (*said, *(dplib(name, cwd=old, fails=True) for name in ("plan", "budget"))):
        [line] = each.splitlines()
        assert "run `dplib upgrade`" in line


def test_every_charge_and_budget_is_as_it_was(study, dplib):
    now = accounts(dplib, study)
    for name, then in THEN["budget"]["datasets"].items():
        for key in ("budget", "spent", "charges", "budgets"):
            assert now[name][key] == then[key], (name, key)
        assert now[name]["rules"] == ["renyi" if then["budget"]["renyi_order"] else "adding"]
    assert dplib("upgrade", cwd=study).strip() == "This workspace is up to date."
    assert accounts(dplib, study) == now
    assert sum(len(file.read_text().splitlines()) for file in study.glob("[ft]*s/*.py")) < 20


def test_no_training_is_stale_and_the_unfinished_one_resumes_free(study):
    before = paid(study)
    printed = shell("dvc repro train", study)
    assert printed.count("Running stage 'train@") == 1
    assert "continuing from its checkpoint" in printed
    for name, charge in THEN["ids"].items():
        assert stages.read(study, f"out/train/{name}/run.json")["id"] == charge
    stages.run(study, "diagnose", "evaluate", "release", name="unfinished")
    releases = stages.contents(study / "release")
    stages.run(study, "report")
    assert stages.contents(study / "release") == releases
    for name in THEN["releases"]:
        history = stages.read(study, f".dplib/history/{name}.json")
        assert (history["serving"], history["problem"]) == (THEN["ids"][name], None)
        assert history["points"], name
    assert paid(study) == before


@pytest.mark.parametrize("name", THEN["releases"])
def test_each_release_verifies_and_predicts_as_before(upgraded, name, dplib, tmp_path):
    def figure(cell):
        with suppress(ValueError):
            return pytest.approx(float(cell), rel=1e-3, abs=1e-5)
        return cell

    then, folder = THEN["releases"][name], upgraded / "study"
    assert verify(folder / "release" / name)[0].id == THEN["ids"][name]
    dplib(*then["arguments"], "-o", tmp_path / "out.csv", cwd=folder)
    lines = (tmp_path / "out.csv").read_bytes().decode().splitlines()
    assert len(lines) == then["lines"]
    for now, was in zip(csv.reader(lines), csv.reader(then["head"]), strict=False):
        assert [getattr(figure(cell), "expected", cell) for cell in now] == [*map(figure, was)]


def test_the_old_models_outlive_dvcs_cache_and_their_names(study, dplib):
    shell("git commit -m upgraded && git clean -xfd -e data", study)
    assert {
        each["state"]
        for each in json.loads(dplib("plan", "--json", cwd=study))["experiments"].values()
    } == {"trained", "unfinished", "new"}
    before, earlier = paid(study), THEN["earlier"]["table"]
    stages.prepare(study, edit(study, "table", rename="other", **earlier["settings"]))
    for name, charge in (THEN["ids"] | {"other": earlier["id"]}).items():
        if name not in ("table", "twin", "unfinished"):
            stages.run(study, "train", name=name)
            assert stages.read(study, f"out/train/{name}/run.json")["id"] == charge
    assert paid(study) == before


def test_an_old_account_adds_until_it_is_converted_and_knows_its_unit(study, dplib):
    assert accounts(dplib, study)["visits"]["left"]["runs"] == 1
    assert "--yes" in dplib("convert-budget", "visits", cwd=study, fails=True)
    assert "delta 2e-05, in place of 1e-05" in dplib("convert-budget", "visits", "--yes", cwd=study)
    assert accounts(dplib, study)["visits"]["left"]["runs"] == 6

    params = edit(study, "table", seed=5)
    del params["datasets"]["visits"]["unit"]
    (study / "params.yaml").write_text(json.dumps(params))
    planned = json.loads(dplib("plan", "--json", cwd=study))["experiments"]
    assert "protecting each patient" in planned["table"]["refusal"]


def test_the_upgrade_stops_at_edited_files_and_keeps_them_when_forced(old, dplib):
    schedule = (old / "prefect.yaml").read_text().replace("0 2", "0 5")
    (old / "prefect.yaml").write_text(schedule)
    (old / "tasks/mine.py").write_text("mine")
    lock = (old / "dvc.lock").read_text()
    (old / "dvc.lock").write_text(lock.replace("out/plan/train/table.json", "mine.py"))
    (old / "dvc.yaml").write_text((old / "dvc.yaml").read_text() + "# mine\n")
    (old / "tasks/plan.py").write_bytes(
        (old / "tasks/plan.py").read_bytes().replace(b"\n", b"\r\n")
    )
    before = stages.contents(old)
    assert "own: dvc.yaml, tasks/mine.py. " in dplib("upgrade", cwd=old, fails=True)
    assert stages.contents(old) == before
    dplib("upgrade", "--force", cwd=old)
    assert stages.contents(old / "before-upgrade") == {
        name: before[name] for name in ("dvc.yaml", "tasks/mine.py")
    }
    assert (old / "prefect.yaml").read_text() == schedule


def test_old_copies_and_clones_come_to_one_budget_with_each_charge_once(old, dplib, tmp_path):
    shell("cp -r old copy && git clone old clone && cp -r old/out old/data clone", tmp_path)
    assert "--ledger-lost" in dplib("upgrade", cwd=tmp_path / "clone", fails=True)
    with closing(sqlite3.connect(tmp_path / "copy/.dplib/ledger.db")) as database, database:
        database.execute("UPDATE charges SET result = 'x' WHERE id = ?", [THEN["ids"]["table"]])
    for name in ("old", "copy", "clone"):
        dplib("upgrade", cwd=tmp_path / name)
    shutil.rmtree(tmp_path / "clone/data")
    then, now = THEN["budget"]["datasets"], accounts(dplib, tmp_path / "clone")
    more = {name: len(now[name]["charges"]) - len(then[name]["charges"]) for name in then}
    assert more == dict.fromkeys(then, 0) | {"visits": 1}  # which each gave a model of its own


def test_a_ledger_that_was_named_is_migrated_where_it_is(old, dplib, tmp_path, monkeypatch):
    shared = shutil.move(old / ".dplib/ledger.db", tmp_path / "shared.db")
    note = stages.read(old, ".dplib/last-ledger") | {"ledger": str(shared)}
    (old / ".dplib/last-ledger").write_text(json.dumps(note))
    assert "name that in DPLIB_LEDGER" in dplib("upgrade", cwd=old, fails=True)
    monkeypatch.setenv("DPLIB_LEDGER", str(shared))
    dplib("upgrade", cwd=old)
    shell("rm -r data out", old)  # so that only the names can tie it
    for name, now in accounts(dplib, old).items():
        assert now["charges"] == THEN["budget"]["datasets"][name]["charges"]


def test_a_stored_release_is_left_as_it_is_when_its_stage_runs_again(study):
    release = stages.contents(study / "release/table")
    stages.run(study, "plan", "release", name="table")
    assert stages.contents(study / "release/table") == release


def test_a_workspace_of_format_2_gets_the_new_graph_and_keeps_the_rest(study, dplib):
    before, stamp = accounts(dplib, study), stages.read(study, "dplib.json")
    (study / "dplib.json").write_text(json.dumps(stamp | {"format_version": 2}))
    shutil.copy(STORED / "graph-2.yaml", study / "dvc.yaml")
    assert "dplib upgrade" in dplib("budget", cwd=study, fails=True)
    assert "is upgraded" in dplib("upgrade", cwd=study)
    assert (study / "dvc.yaml").read_bytes() == (ROOT / "dvc.yaml").read_bytes()
    assert (stages.read(study, "dplib.json"), accounts(dplib, study)) == (stamp, before)


def test_no_model_is_trained_again_for_data_that_came_before_the_upgrade(old, dplib, monkeypatch):
    for file in {*(old / "data").glob("*.csv")} - {old / "data/pictures.csv"}:
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    monkeypatch.setattr(clock, "now", lambda: datetime(2040, 1, 1, tzinfo=UTC))
    dplib("upgrade", cwd=old)
    planned = json.loads(dplib("plan", "--json", cwd=old))["experiments"]
    states = {name: planned[name]["state"] for name in THEN["ids"].keys() - {"twin", "unfinished"}}
    assert states == dict.fromkeys(states, "trained")


def test_a_changed_graph_needs_a_new_format_since_workspaces_hold_a_copy():
    graph = sha256((ROOT / "dvc.yaml").read_bytes()).hexdigest()[:12]
    assert (FORMAT_VERSION, graph) == (3, "f02a421ecc90")
