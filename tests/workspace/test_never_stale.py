"""What users do to a workspace between two runs of the real DVC."""

import json
import os
import shutil
import subprocess

import pytest

from dplib.release.folder import verify
from tests.erasure.workspaces import holders
from tests.support import stages
from tests.workspace.habits import BILLS, MAIN, configure, copy_study, paid, shell, write_bills

pytestmark = pytest.mark.slow

CHEAP = {"privacy": {"epsilon": 2, "delta": 1e-6}}
NO_TRACKER = {"MLFLOW_TRACKING_URI": "nowhere:"}  # which only warns, and spares making a database

AT_REST = {"watch@_calendar": ["always changed"]}  # `dvc status`, with nothing to do


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with a user's home, and a workspace after one whole run under a usual umask."""
    top, umask = tmp_path_factory.mktemp("habits"), os.umask(0o022)
    env = {"DPLIB_HOME": str(top / "home"), "DPLIB_LEDGER": ""}
    write_bills(top / "bills.csv")
    shell("dplib init study --data bills.csv --unit customer --label paid --confirm", top, **env)
    configure(top / "study")
    shell("dvc repro && git add -A && git commit -m trained", top / "study", **env)
    os.umask(umask)
    return top


@pytest.fixture
def study(first, user_home, tmp_path):
    return copy_study(first, user_home, tmp_path)


@pytest.fixture
def plan(dplib, study):
    return lambda name="main": json.loads(dplib("plan", "--json", cwd=study))["experiments"][name]


def rows(study):
    shell("dvc repro ingest@bills", study)
    return stages.read(study, "out/ingest/bills/quality.json")["rows"]


def test_private_files_are_for_their_owner_alone_and_a_release_is_not(first):
    def mode(path):
        return (first / path).stat().st_mode & 0o777

    files = ["data/bills.csv", "out/report/index.html", "mlflow.db", ".dplib/last-ledger"]
    assert {mode(f"study/{file}") for file in files} | {mode("home/ledger.db")} == {0o600}
    folders = ["", "data", "out", ".dvc/cache", "mlruns"]
    assert {mode(f"study/{folder}") for folder in folders} | {mode("home")} == {0o700}
    assert (mode("study/release/main"), mode("study/release/main/README.md")) == (0o755, 0o644)
    assert json.loads(shell("dvc status --json", first / "study")) == AT_REST


def test_without_dvcs_cache_or_by_force_the_paid_model_comes_back_free(study, plan):
    before, model = paid(study), stages.contents(study / "out/train")
    shutil.rmtree(study / ".dvc/cache")
    planned = plan()
    assert (planned["state"], planned["charges"]) == ("trained", [])
    assert "paid for already" in shell("dvc repro train@main", study)
    assert "paid for already" in shell("dvc repro -sf train@main", study)
    assert (paid(study), stages.contents(study / "out/train")) == (before, model)


def test_an_erased_id_is_in_no_file_and_the_next_run_charges_nothing(study, plan, dplib, user_home):
    gone, before, release = "C0000017", paid(study), stages.contents(study / "release")
    budget = json.loads(dplib("budget", "--json", cwd=study))["datasets"]
    assert {"data", "out", ".dvc"} <= {name.partition("/")[0] for name in holders(study, gone)}
    assert "release/main: epsilon" in dplib("erase", "bills", "--unit", gone, "--yes", cwd=study)
    assert holders(study, gone) == holders(user_home, gone) == []

    write_bills(study / "data/bills.csv")  # a later export has the unit again
    assert plan()["charges"] == []
    assert gone not in shell("dvc repro", study, **NO_TRACKER)
    assert stages.read(study, "out/ingest/bills/quality.json")["rows"] == 199
    assert (paid(study), stages.contents(study / "release")) == (before, release)
    assert json.loads(dplib("budget", "--json", cwd=study))["datasets"] == budget
    assert holders(study / "out", gone) == []


def test_a_refusal_deletes_nothing(study):
    before = [stages.contents(study / folder) for folder in ("out/train", "release")]
    configure(study, main={"privacy": {"epsilon": 6.5, "delta": 1e-6}})
    assert "over the budget" in shell("dvc repro", study, fails=True)
    assert [stages.contents(study / folder) for folder in ("out/train", "release")] == before


def test_files_outside_the_workspace_are_predicted_though_the_training_is_refused(study, tmp_path):
    def predicted():
        return len((study / "out/predict/main/inbox.csv").read_text().splitlines()) - 1

    first = write_bills(tmp_path / "inbox/a.csv", 5)
    rows = len(first.read_text().splitlines()) - 1
    configure(study, main={"privacy": {"epsilon": 6.5, "delta": 1e-6}, "predict": "../inbox"})
    assert "over the budget" in shell("dvc repro", study, fails=True)
    assert predicted() == rows
    shutil.copy(first, first.with_name("b.csv"))
    assert "train@" not in shell("dvc repro predict", study)
    assert predicted() == 2 * rows


def test_plan_and_the_run_follow_a_switched_branch_a_collected_cache_and_a_retraining(study, plan):
    [three] = paid(study)
    configure(study, main=CHEAP)
    shell("git checkout -b two && dvc repro train@main && git commit -am two", study)
    shell("dvc gc -wf && git checkout -", study)
    planned = plan()
    assert (planned["state"], round(planned["epsilon"]), planned["charges"]) == ("trained", 3, [])
    shell("dvc repro train@main", study)
    assert (stages.read(study, "out/train/main/run.json")["id"], len(paid(study))) == (three, 2)

    shell("dplib retrain main && dvc repro train@main", study)
    assert stages.read(study, "out/train/main/run.json")["id"] == paid(study)[2]


def test_plan_finds_a_model_without_privacy_in_a_cache_that_was_moved(study, plan, tmp_path):
    configure(study, main={"privacy": "none"})
    assert plan()["state"] == "new"
    shell("dvc repro train@main", study)
    shell(f"mv .dvc/cache {tmp_path}/cache && dvc cache dir {tmp_path}/cache", study)
    assert plan()["state"] == "trained"


def test_a_link_to_a_file_is_refused_before_dvc_replaces_it(study, dplib, tmp_path):
    link = study / "data/bills.csv"
    link.unlink()
    link.symlink_to(write_bills(tmp_path / "export.csv", 300, seed=1))
    assert "is a link to a file" in dplib("plan", cwd=study, fails=True)
    assert "is a link to a file" in shell("dvc repro", study, fails=True)
    assert link.is_symlink()


@pytest.mark.parametrize("path", ["data/exports", "data/e*", "../exports/*.csv"])
def test_new_files_behind_a_link_or_outside_data_are_read(study, path, plan, tmp_path):
    shutil.copy(study / "data/bills.csv", write_bills(tmp_path / "exports/jan.csv"))
    (study / "data/exports").symlink_to(tmp_path / "exports")
    configure(study, {"path": path})
    assert (rows(study), plan()["state"]) == (200, "trained")
    write_bills(tmp_path / "exports/feb.csv", 50, seed=2)
    assert (plan()["state"], rows(study)) == ("trained", 250)
    assert "Running stage 'ingest" not in shell("dvc repro ingest@bills", study)


def test_a_link_to_a_folder_that_would_be_left_out_is_refused(study, dplib, tmp_path):
    (study / "data/more").symlink_to(write_bills(tmp_path / "exports/feb.csv").parent)
    configure(study, {"path": "data"})
    assert "like data/*" in dplib("plan", cwd=study, fails=True)


def test_a_deleted_release_is_put_back(study):
    release = stages.contents(study / "release")
    shutil.rmtree(study / "release")
    assert "Putting back" in shell("dvc repro", study)
    assert stages.contents(study / "release") == release
    assert json.loads(shell("dvc status --json", study)) == AT_REST


def test_an_unreadable_data_set_holds_back_only_those_that_share_its_budget(study, dplib):
    good, model = (study / "data/bills.csv").read_text(), stages.contents(study / "out/train/main")
    (study / "data/copy.csv").write_text(good)  # which only the ledger can tie to it now
    (study / "data/bills.csv").write_text(f"{good}C9,old,1,late\n")
    write_bills(study / "data/others.csv", seed=1)
    names = {"main": "bills", "tied": "copy", "free": "others"}
    params = {
        "datasets": {data: BILLS | {"path": f"data/{data}.csv"} for data in names.values()},
        "experiments": {name: MAIN | {"dataset": data} for name, data in names.items()},
    }
    params["experiments"]["tied"] |= CHEAP
    (study / "params.yaml").write_text(json.dumps(params))
    planned = json.loads(dplib("plan", "--json", cwd=study))["experiments"]
    assert [planned[name]["state"] for name in names] == ["refused", "refused", "new"]

    printed = shell("dvc repro", study, fails=True, **NO_TRACKER)
    assert "data/bills.csv, line 202" in printed.rpartition("cannot be read, so")[2]
    assert verify(study / "release/free")[0].id == paid(study)[1] == paid(study)[-1]
    assert model.items() <= stages.contents(study / "out/train/main").items()
    page = (study / "out/report/index.html").read_text()
    assert "shares a budget with bills" in page
    assert "release/main stays in service:</strong> v1" in page.partition("</header>")[0]

    (study / "data/bills.csv").write_text(good)
    shell("dvc repro train@main", study)
    assert stages.contents(study / "out/train/main") == model


def test_a_workspace_of_a_newer_dplib_stops_with_one_line(study, dplib):
    (study / "dplib.json").write_text(json.dumps({"format_version": 99, "retrain": {}}))
    done = subprocess.run(
        ["python", "-m", "tasks", "plan"], cwd=study, capture_output=True, text=True
    )
    for said in (
        done.stderr,
        *(dplib(each, cwd=study, fails=True) for each in ("plan", "upgrade")),
    ):
        [line] = said.splitlines()
        assert "pip install --upgrade" in line


def test_a_training_falls_due_under_dvc_though_no_file_has_changed(study):
    before = paid(study)
    assert "stage 'train@" not in shell("dvc repro train", study, DPLIB_TEST_DAYS_LATER="89")
    assert "its period is over" in shell("dvc repro train", study, DPLIB_TEST_DAYS_LATER="91")
    assert len(paid(study)) == len(before) + 1
