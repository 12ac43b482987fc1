"""Defaults that follow from the population and the budget, and the expected time."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from dplib.errors import InputError
from dplib.ledger.accounts import Account
from dplib.ledger.budget import Budget
from dplib.ledger.charges import Request
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.params.loading import Params
from dplib.params.recipes import Recipe
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.accounting import gaussian_mu
from dplib.stages import planning, timing, train
from dplib.stages.decision import Decision
from dplib.stages.dependencies import training_settings
from dplib.stages.paid import given_key
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from tests.support import stages
from tests.support.workloads import WORKLOADS

CASE = WORKLOADS["table"]
SGD = {"optimizer": "sgd", "momentum": 0.5, "schedule": "constant", "ema": 0.0}
HEAD = Recipe(SGD | {"batch_size": 50, "clip_norm": 0.1}, tau=2)


def planned(workload, population, name="main", **keys):
    params = WORKLOADS[workload].params()
    params["datasets"]["records"]["population"] = population
    params["datasets"]["records"].pop("split", None)
    main = params["experiments"]["main"] | {"privacy": {"epsilon": 3, "delta": 1e-6}}
    main.pop("class_counts", None)
    params["experiments"] = {
        "main": main | {"training": {}} | keys,
        "twin": main | {"extends": "main", "privacy": "none", "training": {}},
    }
    return planning.Training(Params.model_validate(params), name, lambda: None)


def test_tau_is_the_noise_that_a_run_leaves_in_a_weight():
    training = HEAD.fill(Training(steps=30), 50, gaussian_mu(3, 1e-6))
    model = torch.nn.Linear(4000, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    records = TensorRecords({"x": torch.zeros(50, 4000)}, None)
    objective = Objective(model, lambda model, batch: model(batch["x"])[:, 0], records)
    plan = plan_training(Privacy(epsilon=3, delta=1e-6), training, 50)
    Trainer(objective, plan, Runtime(device="cpu")).run()
    assert model.weight.std().item() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("keys", [{"learning_rate": 0.05}, {"optimizer": "adam"}])
def test_a_rate_or_an_optimiser_of_the_users_keeps_its_meaning(keys):
    assert HEAD.fill(Training(**keys), 50, 0.6) == Training(**keys)


@pytest.mark.parametrize("workload", ["diffusion", "synthesis", "generation"])
def test_the_batch_grows_with_the_population_and_cuts_the_noise(workload):
    few, many = planned(workload, 500), planned(workload, 50_000)
    fixed = planned(workload, 50_000, training={"batch_size": few.settings.batch_size})
    assert fixed.settings.batch_size == few.settings.batch_size
    noise = [
        each.plan.mechanism.noise_multiplier / each.plan.mechanism.expected_batch_size
        for each in (many, fixed)
    ]
    assert noise[0] < noise[1] / 2
    assert planned(workload, 50_000, "twin").settings == many.settings


def test_a_given_noise_multiplier_keeps_its_epsilon():
    given = planned("diffusion", 50_000, privacy={"noise_multiplier": 1.0, "delta": 1e-6})
    assert given.settings == given.experiment.training


@pytest.mark.parametrize("workload", ["table", "images", "classification"])
def test_no_default_statistic_adds_to_the_epsilon_of_a_given_noise_multiplier(workload):
    params = WORKLOADS[workload].params(model={})
    del params["experiments"]["main"]["class_counts"]
    plan = planning.Training(Params.model_validate(params), "main", lambda: None).plan
    assert plan.entries == plan.mechanism.entries


@pytest.mark.parametrize("workload", ["table", "images", "regression"])
def test_the_twin_of_a_given_noise_multiplier_has_the_same_model(workload):
    params = WORKLOADS[workload].params(model={})
    (main := params["experiments"]["main"]).pop("class_counts", None)
    params["experiments"]["twin"] = main | {"extends": "main", "privacy": "none"}
    arm, twin = (
        planning.Training(Params.model_validate(params), name, lambda: None)
        for name in ("main", "twin")
    )
    assert (twin.unstarted.config(), twin.settings) == (arm.unstarted.config(), arm.settings)


def test_few_homes_lower_the_rate():
    homes = (20, 100, 1000, 10_000, 100_000)
    rates = [planned("diffusion", each).settings.learning_rate for each in homes]
    assert rates[:3] == pytest.approx([3.9e-6 * each for each in homes[:3]], rel=0.02)
    assert rates[3:] == [0.006, 0.006]


def test_the_expected_time_counts_every_unit_of_every_step(monkeypatch, tmp_path, dplib):
    clock = [0.0]

    def clipped_sum(self, chosen, *others):
        clock[0] += 0.02 * len(chosen)

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing.LocalExecutor, "clipped_sum", clipped_sum)
    params = CASE.params(training={"steps": 100, "batch_size": 30}, repeats=2)
    CASE.write(tmp_path / "data/records.csv")
    (tmp_path / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    assert "Time      about 2 minutes of training" in dplib("plan", cwd=tmp_path)


@pytest.mark.parametrize(
    ("workload", "model", "earlier"),
    [
        ("classification", {}, {"pretrained": "distilbert/distilbert-base-uncased"}),
        ("classification", {"lora": "none", "pooling": "mean"}, {}),
        ("images", {"name": "pretrained"}, {}),
    ],
)
def test_an_unfinished_classifier_goes_on_as_it_was_paid_for(workload, model, earlier, tmp_path):
    plain = {"augmentation": "none"} if workload == "images" else {}
    now = planned(workload, 5000, model=model, **plain)
    batch = {"batch_size": now.experiment.training.batch_size}
    keys = {"class_counts": False, "paid_centring": False, "training": batch}
    keys |= plain or {"class_names": False}
    then = planned(workload, 5000, model=model | earlier, **keys)
    ledger = Ledger(LedgerFile(tmp_path / "ledger.db"))
    account = Account("records", frozenset("a"), frozenset("a"), Budget(10, 1e-5), "unit")
    keys = frozenset({given_key(training_settings(now.params, "main"), "digest", 0)})
    paid = ledger.reserve(account, Request("main", keys, "", then.charged()[0]))
    continued = Decision(now, account, "digest", frozenset(), Path, "").as_begun(ledger).training
    assert continued.charged()[0] == paid.cost
    assert continued.unstarted.config() == then.unstarted.config()
    assert continued.experiment.runtime.microbatch_size == then.experiment.runtime.microbatch_size


def test_no_repeat_is_paid_for_beside_those_of_other_defaults(tmp_path, monkeypatch):
    settings = {"privacy": {"epsilon": 1, "delta": 1e-6}, "training": {"steps": 2}, "model": {}}
    with monkeypatch.context() as patch:
        patch.setattr(train, "Training", partial(planning.Training, has_earlier_defaults=True))
        stages.run(stages.lay_out(tmp_path, CASE, CASE.params(**settings)), "train")
    stages.prepare(tmp_path, CASE.params(**settings, repeats=2))
    monkeypatch.setattr(Decision, "as_begun", lambda own, ledger: own)  # defaults it does not know
    with pytest.raises(InputError, match="dplib retrain main"):
        stages.run(tmp_path, "train")
    assert stages.count_charges(tmp_path) == 1
