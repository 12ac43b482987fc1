"""`dplib plan` against what the real stages then charge, and what the real DVC then keeps."""

import json
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
from dvc.repo import Repo

from dplib.ledger.budget import BudgetError
from dplib.training.trainer import Trainer
from tests.support import stages
from tests.support.workloads import WORKLOADS, write_visits

ROOT, CASE = Path(__file__).parents[2], WORKLOADS["table"]
QUIET = {"evaluation": {"robustness": {"records": 0}, "attack_records": 0}}


def settings(budget=None, **experiments):
    params = CASE.params(**QUIET)
    params["datasets"]["records"]["budget"] = {"epsilon": 20, "delta": 1e-4} | (budget or {})
    base = params["experiments"]["main"]
    return params | {"experiments": {name: base | keys for name, keys in experiments.items()}}


@pytest.fixture
def plan(dplib, tmp_path):
    CASE.write(tmp_path / "data/records.csv")
    (tmp_path / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")

    def planned(params):
        (tmp_path / "params.yaml").write_text(json.dumps(params))
        before = stages.contents(tmp_path)
        printed = dplib("plan", "--json", cwd=tmp_path)
        after = stages.contents(tmp_path)
        changed = {name for name in before.keys() | after if before.get(name) != after.get(name)}
        assert not [name for name in changed if not name.startswith(".dvc/tmp/")]
        return json.loads(printed)["experiments"]

    return planned


@pytest.fixture
def account(dplib, tmp_path):
    return lambda: json.loads(dplib("budget", "--json", cwd=tmp_path))["datasets"]["records"]


def paid(charges):
    return [
        [each[key] for key in ("kind", "epsilon", "delta")] for each in charges if each["epsilon"]
    ]


@pytest.mark.parametrize("budget", [{}, {"renyi_order": 4, "epsilon": 12}], ids=["either", "renyi"])
def test_each_charge_refusal_and_remainder_is_foreseen(plan, account, tmp_path, budget):
    params = settings(
        budget,
        main={"repeats": 2, "release": {"metrics_epsilon": 0.5}},
        greedy={"repeats": 50},
        twin={"privacy": "none"},
        last={"privacy": {"epsilon": 1, "delta": 1e-6}, "training": {"steps": 2, "batch_size": 40}},
    )
    preflight_findings = plan(params)
    assert [each["state"] for each in preflight_findings.values()] == [
        "new",
        "refused",
        "new",
        "new",
    ]
    assert [kind for kind, *_ in paid(preflight_findings["main"]["charges"])] == [
        *["training"] * 2,
        "metrics",
    ]
    stages.prepare(tmp_path, params)
    for name, expected in preflight_findings.items():
        earlier = len(account()["charges"])
        if expected["refusal"]:
            with pytest.raises(BudgetError) as refusal:
                stages.run(tmp_path, "train", name=name)
            assert expected["refusal"].split("After those")[1] in str(refusal.value)
        else:
            stages.run(tmp_path, "train", "release", name=name)
        assert paid(account()["charges"][earlier:]) == paid(expected["charges"])
        assert account()["left"] | {"runs": 0} == expected["left"] | {"runs": 0}
    for name in ("main", "last"):
        statement = stages.read(tmp_path, f"release/{name}/statement.json")
        stated = statement["mechanisms"][0] | statement
        for key in ("unit", "epsilon", "delta", "noise_multiplier", "steps", "sample_rate"):
            assert preflight_findings[name][key] == stated[key]


def test_public_data_without_a_population_is_counted_as_training_counts_it(plan, tmp_path):
    params = settings(main={"paired": True})
    params["datasets"]["records"] |= {"public": True, "budget": None, "population": None}
    preflight_findings = plan(params)["main"]
    stages.run(stages.prepare(tmp_path, params), "train")
    run = stages.read(tmp_path, "out/train/main/run.json")
    assert preflight_findings["sample_rate"] == run["mechanism"]["sample_rate"] < 1
    assert (preflight_findings["charges"], preflight_findings["left"]) == ([], None)


def test_an_interrupted_training_is_not_counted_twice(plan, account, tmp_path, monkeypatch):
    params = settings(main={"repeats": 2})
    stages.prepare(tmp_path, params)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stages.run(tmp_path, "train")
    assert len(plan(settings(main={"repeats": 2, "seed": 1}))["main"]["charges"]) == 2
    preflight_findings = plan(params)["main"]
    stages.run(tmp_path, "train")
    assert (preflight_findings["state"], len(preflight_findings["charges"])) == ("unfinished", 1)
    assert account()["left"] == preflight_findings["left"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:dvc")
def test_what_dvc_keeps_costs_nothing_until_its_settings_change(plan, tmp_path):
    def train(params):
        stages.run(stages.prepare(tmp_path, params), "train", "release")
        with chdir(tmp_path), Repo() as repo:
            repo.add("data")
            for stage in ("ingest@records", "validate@records", "train@main"):
                repo.commit(stage, force=True)

    def cost(params):
        found = plan(params)["main"]
        return found["state"], [each["kind"] for each in found["charges"]]

    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / ".dvc").mkdir()
    (tmp_path / "data.dvc").write_text("outs:\n- {path: data, hash: md5}\n")
    for name in ("dvc.yaml", ".watched.yaml", "dplib.json", ".dvc/config", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / name)
    published = {"release": {"metrics_epsilon": 0.5}}
    train(settings(main={}))
    assert cost(settings({"epsilon": 30}, main=published)) == ("trained", ["metrics"])
    assert cost(settings(main={"seed": 1})) == ("new", ["training"])
    train(second := settings(main=published | {"seed": 1}))
    assert cost(second) == ("trained", [])
    assert cost(settings(main={})) == ("trained", [])  # from DVC's cache

    file = tmp_path / "data/records.csv"
    file.write_text(file.read_text() + "\n")
    assert cost(second) == ("trained", [])
    write_visits(file, units=60)
    assert cost(second) == ("trained", [])  # new data waits for the schedule
    assert cost(settings(main=published | {"seed": 2})) == ("new", ["training", "metrics"])


def test_the_terminal_gets_the_findings_and_a_bad_gate(plan, dplib, tmp_path):
    loose = {"privacy": {"noise_multiplier": 0.5, "delta": 1e-6}}
    plan(settings({"epsilon": 100}, main=loose, gated={"require": {"bleu": 1}}))
    said = " ".join(dplib("plan", cwd=tmp_path).split())
    for words in (
        "main, on records, would be trained Protects each patient",
        "multiplier 0.5 over 6 steps, at a sampling rate of 0.75",
        "Finding Epsilon is weak",
        "Lower `privacy.epsilon`",
        "Refusal `require` names 'bleu'",
        "Experiments: 1 new, 1 refused",
    ):
        assert words in said
