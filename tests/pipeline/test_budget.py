"""What draws on one budget, and what the release says of it."""

import gzip
import json
import re
import shutil
import subprocess
from contextlib import chdir

import pytest

from dplib.errors import InputError
from dplib.ledger.budget import BudgetError
from dplib.release.folder import verify
from dplib.workspace.ledgers import named_ledger
from tests.support import stages
from tests.support.workloads import METERS, WORKLOADS, every_workload, meter_rows, write_csv

CASE = WORKLOADS["own-model"]
TIGHT = METERS | {"budget": {"epsilon": 4, "delta": 1e-5}}


def params(datasets, use, **keys):
    experiment = CASE.params(privacy={"epsilon": 3, "delta": 1e-6})["experiments"]["main"]
    return {"datasets": datasets, "experiments": {"main": experiment | {"dataset": use} | keys}}


@pytest.fixture
def spent(tmp_path):
    """A workspace that has spent 3 of 4."""
    stages.run(stages.lay_out(tmp_path, CASE, params({"a": TIGHT}, "a")), "train", "release")
    return tmp_path


@pytest.mark.parametrize(
    "change", ["new readings", "new name", "second entry", "copy", "all at once"]
)
def test_nothing_but_other_people_gives_a_fresh_budget(spent, change):
    file = spent / "data/records.csv"
    datasets, rows = {"b": TIGHT}, [*meter_rows(40)]
    later = [[unit, time.replace("2024-01", "2024-02"), value] for unit, time, value in rows]
    if change == "new readings":
        write_csv(file, later)
        datasets = {"a": TIGHT}
    elif change == "second entry":
        generous = {"path": "data/*.csv", "budget": {"epsilon": 50, "delta": 1e-5}}
        datasets = {"a": TIGHT, "b": TIGHT | generous}
    elif change == "copy":
        shutil.copy(file, spent / "data/copy.csv")
        datasets = {"b": TIGHT | {"path": "data/copy.csv", "frequency": "2h"}}
    elif change == "all at once":
        write_csv(file, [row for row in rows if row[1] >= "2024-01-03"] + later)
        (spent / "data/export.csv.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
        datasets = {"b": TIGHT | {"path": "data/export.csv.gz"}}
    stages.prepare(spent, params(datasets, [*datasets][-1], seed=1))
    with pytest.raises(BudgetError):
        stages.run(spent, "train")


def test_a_second_entry_cannot_call_the_same_data_public(spent):
    datasets = {"a": TIGHT, "b": TIGHT | {"path": "data", "budget": None, "public": True}}
    with pytest.raises(InputError, match="both public and private"):
        stages.run(stages.prepare(spent, params(datasets, "b")), "train")


def test_weights_are_not_released_under_a_unit_that_they_did_not_protect(spent):
    release = stages.contents(spent / "release")
    rows = [[*row, f"customer-{row[0].split('-')[-1]}"] for row in meter_rows(40)]
    write_csv(spent / "data/records.csv", rows, header="meter,time,kwh,customer")
    split = {"split": {"test_fraction": 0.5}, "unit": "customer"}
    with pytest.raises(InputError, match="another unit"):
        stages.run(stages.prepare(spent, params({"a": TIGHT | split}, "a")), "release")
    assert stages.contents(spent / "release") == release


def test_other_people_with_the_same_ids_have_their_own_budget(spent):
    rows = [[unit, time, f"{float(value) * 1.7:.3f}"] for unit, time, value in meter_rows(40)]
    write_csv(spent / "data/other.csv", rows)
    datasets = {"a": TIGHT, "b": TIGHT | {"path": "data/other.csv"}}
    stages.run(stages.prepare(spent, params(datasets, "b")), "train", "release")
    assert verify(spent / "release/main")[0].epsilon > 2.9  # beside the 3 of 4 spent on `a`


@pytest.mark.parametrize("fate", ["deleted", "emptied"])
def test_a_lost_ledger_is_an_error_while_releases_exist(spent, fate, dplib):
    ledger = spent / ".dplib/ledger.db"
    ledger.unlink() if fate == "deleted" else ledger.write_bytes(b"")
    with pytest.raises(InputError, match="Restore the ledger"):
        stages.run(spent, "train")
    assert "Restore the ledger" in dplib("budget", cwd=spent, fails=True)


def test_a_lost_ledger_is_an_error_as_soon_as_a_training_has_paid(tmp_path):
    stages.run(stages.lay_out(tmp_path, CASE, params({"a": TIGHT}, "a")), "train")
    (tmp_path / ".dplib/ledger.db").unlink()
    with pytest.raises(InputError, match="Restore the ledger"):
        stages.run(tmp_path, "train")


def test_a_run_without_privacy_is_listed_and_leaves_the_release(spent, dplib):
    release = stages.contents(spent / "release")
    stages.run(stages.prepare(spent, params({"a": TIGHT}, "a", privacy="none")), "train", "release")
    assert stages.contents(spent / "release") == release

    raised = {"a": TIGHT | {"budget": {"epsilon": 7, "delta": 1e-5}}}
    stages.prepare(spent, params(raised, "a", seed=1))
    with pytest.raises(BudgetError, match="dplib raise-budget a"):
        stages.run(spent, "train")
    assert "of 7 spent" in dplib("raise-budget", "a", cwd=spent)
    stages.run(spent, "train", "release")
    account = json.loads(dplib("budget", "--json", cwd=spent))["datasets"]["a"]
    assert [each["kind"] for each in account["charges"]] == ["training", "non-private", "training"]
    assert [each["budget"]["epsilon"] for each in account["budgets"]] == [4, 7]
    assert account["spent"]["epsilon"] + account["left"]["epsilon"] == pytest.approx(7)
    card = (spent / "release/main/README.md").read_text()
    assert f"charged epsilon {account['charges'][0]['epsilon']:g} and delta 1e-06" in card
    assert "1 run without privacy came before" in card
    assert "budget set to epsilon 7" in dplib("budget", cwd=spent)


@every_workload
def test_metrics_reach_the_card_only_when_paid_for_and_are_paid_for_once(case, tmp_path, dplib):
    stages.run(stages.lay_out(tmp_path, case), "train", "release")
    bare, _ = verify(tmp_path / "release/main")
    assert bare.metrics is None
    card = (tmp_path / "release/main/README.md").read_text()
    quality = card.partition("## Quality")[2].partition("\n## ")[0]  # what is not published
    assert not re.search(r"[\d|]", quality)
    assert "| Metric |" not in card

    published = []
    for epsilon in (0.5, 0.5, 2):
        stages.prepare(tmp_path, case.params(release={"metrics_epsilon": epsilon}))
        stages.run(tmp_path, "release")
        published.append(verify(tmp_path / "release/main")[0])
    assert published[0] == published[1] == published[2]
    assert published[0].epsilon == pytest.approx(bare.epsilon + 0.5)
    card = (tmp_path / "release/main/README.md").read_text()
    assert all(f"| {name} |" in card for name in published[0].metrics)
    account = json.loads(dplib("budget", "--json", cwd=tmp_path))["datasets"]["records"]
    assert account["spent"]["epsilon"] == published[0].epsilon


def test_git_worktrees_share_the_ledger(tmp_path):
    main = tmp_path / "main"
    main.mkdir()
    for command in ("init", "commit --allow-empty -m start", "worktree add ../linked"):
        subprocess.run(["git", *command.split()], cwd=main, check=True, capture_output=True)
    (tmp_path / "linked/study").mkdir()
    for workspace in (".", "study"):
        with chdir(tmp_path / "linked" / workspace):
            assert named_ledger().store.path == main.resolve() / workspace / ".dplib/ledger.db"
