"""One ledger for each user, and no second charge, with the stages run in this process."""

import json
import shutil
import sqlite3
from contextlib import chdir, closing

import pytest

from dplib.data.hashes import SAMPLE_HASHES
from dplib.data.simulated.samples import write_samples
from dplib.errors import InputError
from dplib.ledger.budget import BudgetError
from dplib.release.folder import verify
from dplib.workspace.stamp import Stamp
from tests.support import stages
from tests.support.postgres import new_database
from tests.support.workloads import every_workload
from tests.workspace.habits import MAIN, configure, init, paid, shell, write_bills

pytestmark = pytest.mark.usefixtures("user_home")


def train(folder, name="main", bills=(), **keys):
    """Gives the model's id."""
    stages.prepare(folder, configure(folder, bills, **{name: keys}))
    stages.run(folder, "train", "release", name=name)
    return stages.read(folder, f"out/train/{name}/run.json")["id"]


@pytest.fixture
def study(dplib, tmp_path):
    """A workspace that has spent 3 of 7."""
    folder = init(dplib, tmp_path / "study", write_bills(tmp_path / "bills.csv"))
    train(folder)
    shell("git commit -am trained", folder)
    return folder


@pytest.fixture
def account(dplib):
    def account(folder):
        [only] = json.loads(dplib("budget", "--json", cwd=folder))["datasets"].values()
        return only

    return account


@pytest.mark.parametrize("habit", ["clone", "copy", "git clean", "second init"])
def test_no_ordinary_habit_gives_a_fresh_budget(study, habit, dplib, account, tmp_path):
    folder, spent = tmp_path / "other", account(study)["spent"]
    if habit == "second init":
        init(dplib, folder, tmp_path / "bills.csv")
    elif habit == "git clean":
        shell("git clean -xfd", folder := study)
    else:
        shell(f"{'git clone' if habit == 'clone' else 'cp -r'} study other", tmp_path)
    assert account(folder)["spent"] == spent
    assert account(folder)["budget"]["epsilon"] == 7  # and not init's 10

    write_bills(folder / "data/bills.csv")
    assert train(folder) == paid(study)[0]
    assert verify(folder / "release/main")[0].id == paid(study)[0]
    with pytest.raises(BudgetError):
        train(folder, privacy={"epsilon": 6.5, "delta": 1e-6})
    assert len(paid(study)) == 1


def test_strangers_with_the_same_name_and_path_have_their_own_budget(
    study, dplib, account, tmp_path
):
    other = init(dplib, tmp_path / "other", write_bills(tmp_path / "theirs/bills.csv", seed=1))
    train(other, privacy={"epsilon": 6.5, "delta": 1e-6})
    assert [account(each)["spent"]["runs"] for each in (study, other)] == [1, 1]
    assert verify(other / "release/main")[0].spent_before.runs == 0


def test_a_budget_of_ten_pays_for_eight_runs_of_three(dplib, tmp_path):
    folder = init(dplib, tmp_path / "study", write_bills(tmp_path / "bills.csv"))
    ten = {"budget": {"epsilon": 10, "delta": 1e-5}}
    for seed in range(8):
        train(folder, bills=ten, seed=seed)
        room = ["no more like this fit", "1 more like this fits", f"{7 - seed} more like this fit"]
        assert room[min(7 - seed, 2)] in dplib("budget", cwd=folder)
    with pytest.raises(BudgetError):
        train(folder, bills=ten, seed=8)
    assert verify(folder / "release/main")[0].spent_before.epsilon < 10


@pytest.mark.parametrize("fate", ["another home", "another file", "deleted", "an old backup"])
def test_a_workspace_trains_under_no_other_ledger(study, fate, user_home, tmp_path, monkeypatch):
    shell("git clone study clone", tmp_path)
    write_bills(tmp_path / "clone/data/bills.csv")
    backup, folders = (user_home / "ledger.db").read_bytes(), [study, tmp_path / "clone"]
    if fate == "another home":
        monkeypatch.setenv("DPLIB_HOME", str(tmp_path / "home"))
    elif fate == "another file":
        monkeypatch.setenv("DPLIB_LEDGER", str(tmp_path / "other.db"))
    elif fate == "deleted":
        shutil.rmtree(user_home)
    else:
        train(folders.pop(0), seed=1)
        (user_home / "ledger.db").write_bytes(backup)
        folders = [study]
    for folder in folders:
        with pytest.raises(InputError, match="DPLIB_LEDGER") as refusal:
            train(folder, seed=2)
        assert "copy" not in str(refusal.value)


def test_the_remedy_for_a_ledger_that_is_lost_for_good_works(study, user_home):
    shutil.rmtree(user_home)
    shutil.rmtree(study / "release")
    (study / ".dplib/last-ledger").unlink()
    Stamp(**stages.read(study, "dplib.json") | {"ledger": None}).write(study)
    assert [train(study, seed=1)] == paid(study)
    assert stages.read(study, "dplib.json")["ledger"]


@pytest.mark.parametrize("place", ["file", "server"])
def test_a_moved_budget_goes_on_in_one_place(study, place, dplib, account, tmp_path, monkeypatch):
    shell("cp -r study copy", tmp_path)
    before = account(study)
    assert "DPLIB_LEDGER" in dplib("move-ledger", cwd=study, fails=True)
    with new_database() if place == "server" else chdir(tmp_path) as url:
        monkeypatch.setenv("DPLIB_LEDGER", url or str(tmp_path / "shared/ledger.db"))
        assert "dplib move-ledger" in dplib("budget", cwd=study, fails=True)
        assert ": 1." in dplib("move-ledger", cwd=study)
        assert account(study) == before
        shutil.rmtree(study / "out")
        assert train(study) == before["charges"][0]["id"]
        train(tmp_path / "copy", seed=1)  # whose dplib.json still names the old ledger
        assert account(study)["spent"]["runs"] == 2

    monkeypatch.delenv("DPLIB_LEDGER")
    shell("git checkout dplib.json && git clean -xfd", study)
    assert "name that in DPLIB_LEDGER" in dplib("budget", cwd=study, fails=True)
    again = init(dplib, tmp_path / "again", tmp_path / "bills.csv")
    assert "was moved to" in dplib("budget", cwd=again, fails=True)


def test_a_ledger_may_be_named_after_init_and_clones_then_follow(dplib, tmp_path, monkeypatch):
    folder = init(dplib, tmp_path / "study", write_bills(tmp_path / "bills.csv"))
    shell("git clone study clone", tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("DPLIB_LEDGER", str(tmp_path / "shared.db"))
        assert [train(folder)] == paid(folder)
    assert "shared.db" in dplib("budget", cwd=tmp_path / "clone", fails=True)


def test_a_second_init_under_another_ledger_continues_the_budget_either_way(
    study, dplib, account, tmp_path, monkeypatch
):
    theirs = write_bills(tmp_path / "theirs/bills.csv", seed=1)
    with monkeypatch.context() as patch:
        patch.setenv("DPLIB_LEDGER", str(tmp_path / "team.db"))
        again = init(dplib, tmp_path / "again", tmp_path / "bills.csv")
        with pytest.raises(InputError, match="dplib move-ledger"):
            train(again, seed=1)
        dplib("move-ledger", cwd=again)
        assert account(again)["spent"]["runs"] == 1
        train(init(dplib, tmp_path / "team", theirs))
    with pytest.raises(InputError, match=r"team\.db; name that"):
        train(init(dplib, tmp_path / "forgetful", theirs), seed=1)


def test_a_backup_from_the_time_of_a_training_gives_no_second_model(study, user_home):
    with closing(sqlite3.connect(user_home / "ledger.db")) as database, database:
        database.execute("UPDATE charges SET result = NULL")
    with pytest.raises(InputError, match="Restore the ledger"):
        train(study, "renamed")


def test_a_model_from_another_workspace_counts_in_later_statements(study, dplib, tmp_path):
    again = init(dplib, tmp_path / "again", tmp_path / "bills.csv")
    train(again)
    train(again, seed=1)
    assert verify(again / "release/main")[0].spent_before.runs == 1


def test_plan_refuses_public_records_that_are_private_as_the_run_does(study, dplib):
    shutil.copy(study / "data/bills.csv", study / "data/open.csv")
    configure(study, {"public_path": "data/open.csv"}, main={"seed": 1})
    planned = json.loads(dplib("plan", "--json", cwd=study))["experiments"]
    assert "has a file of the private data set" in planned["main"]["refusal"]


def test_the_recorded_budget_and_unit_bind_until_a_command_changes_them(study, dplib):
    more = {"budget": {"epsilon": 20, "delta": 1e-5}}
    dear = {"privacy": {"epsilon": 6.5, "delta": 1e-6}}
    with pytest.raises(BudgetError, match="dplib raise-budget bills"):
        train(study, bills=more, **dear)
    assert "raise-budget" in dplib("plan", cwd=study)
    dplib("raise-budget", "bills", cwd=study)
    train(study, bills=more, **dear)

    file = study / "data/bills.csv"
    file.write_text(file.read_text().replace("customer", "account"))
    with pytest.raises(BudgetError, match="dplib relate-units bills --same"):
        train(study, bills=more | {"unit": "account"}, seed=1)
    assert "one unit" in dplib("relate-units", "bills", "--same", cwd=study)
    train(study, bills=more | {"unit": "account"}, seed=1)


def test_a_rename_a_twin_or_a_default_that_is_spelt_out_gets_the_paid_model(study, dplib):
    [first] = paid(study)
    spelt = {"training": MAIN["training"] | {"optimizer": "adam"}, "seed": 0, "repeats": 1}
    split = {"split": {"test_fraction": 0.2}}
    configure(study, split, renamed=spelt, other={"seed": 1}, twin={"seed": 1})
    planned = json.loads(dplib("plan", "--json", cwd=study))["experiments"]
    assert [(each["state"], len(each["charges"])) for each in planned.values()] == [
        ("trained", 0),
        ("new", 1),
        ("shared", 0),
    ]
    assert train(study, "renamed", split, **spelt) == first
    assert paid(study) == [first]


def test_raising_repeats_pays_only_for_the_new_ones(study):
    [first] = paid(study)
    assert train(study, repeats=3) == first
    folders = ["", "repeat-2/", "repeat-3/"]
    assert [stages.read(study, f"out/train/main/{f}run.json")["id"] for f in folders] == paid(study)
    assert train(study, repeats=2) == first
    assert (len(paid(study)), stages.read(study, "out/train/main/run.json")["repeats"]) == (3, 2)


def test_retrain_pays_once_however_often_it_is_asked_and_never_over_budget(study, dplib):
    for _ in range(2):
        assert "charged epsilon 2.9" in dplib("retrain", "main", cwd=study)
    assert train(study) == train(study) == train(study, "renamed") == paid(study)[1]
    train(study, repeats=3)
    stamp = (study / "dplib.json").read_text()
    assert "cannot be trained again" in dplib("retrain", "main", cwd=study, fails=True)
    assert (study / "dplib.json").read_text() == stamp
    assert "did you mean 'main'" in dplib("retrain", "mian", cwd=study, fails=True)


def test_a_paid_model_comes_back_from_the_workspace_and_a_lost_one_is_not_bought_unasked(
    study, dplib, user_home
):
    [first] = paid(study)
    (user_home / f"models/{first}.zip").write_bytes(b"torn")
    assert train(study) == first
    for folder in (user_home / "models", study / "out"):
        shutil.rmtree(folder)
    with pytest.raises(InputError, match="dplib retrain main"):
        train(study)
    dplib("retrain", "main", cwd=study)
    assert [first, train(study)] == paid(study)


@every_workload
def test_every_workload_is_found_again_under_another_name(case, tmp_path):
    stages.run(stages.lay_out(tmp_path, case), "train")
    params = case.params(seed=0)
    params["experiments"] = {"renamed": params["experiments"]["main"]}
    stages.run(stages.prepare(tmp_path, params), "train", name="renamed")
    trained = [stages.contents(tmp_path / "out/train" / name) for name in ("main", "renamed")]
    assert trained[0] == trained[1]
    assert len(paid(tmp_path)) == 1


def test_each_clone_of_dplib_has_its_own_budget_for_the_samples_alone(tmp_path, monkeypatch):
    def clone(name):
        file = write_bills(tmp_path / name / "data/bills.csv")
        Stamp(samples=True).write(tmp_path / name)
        (tmp_path / name / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
        return file.parents[1]

    dear = {"privacy": {"epsilon": 6.5, "delta": 1e-6}}
    sample = shell("sha256sum data/bills.csv", first := clone("first")).split()[0]
    with monkeypatch.context() as patch:
        patch.setattr("dplib.workspace.accounts.SAMPLE_HASHES", {sample})
        assert train(first, **dear) != train(clone("second"), **dear)
    assert stages.read(first, "dplib.json")["ledger"] is None
    train(first, seed=1, **dear)  # as real data, under the samples' name
    assert stages.read(first, "dplib.json")["ledger"]
    with pytest.raises(BudgetError):
        train(clone("third"), seed=2, **dear)


def test_the_samples_are_known_by_their_hashes(tmp_path):
    write_samples(tmp_path)
    assert {*shell("sha256sum homes.csv.gz notes.csv.gz", tmp_path).split()[::2]} == SAMPLE_HASHES


def test_a_ledger_that_a_group_shares_keeps_its_models_open_to_that_group(study, user_home):
    assert {path.stat().st_mode & 0o077 for path in (user_home, *user_home.rglob("*"))} == {0}
    (user_home / "ledger.db").chmod(0o660)
    assert (user_home / f"models/{train(study, seed=1)}.zip").stat().st_mode & 0o777 == 0o660
