"""Trainings that a dplib with other defaults began keep the settings that they were paid for."""

import json
from contextlib import chdir, suppress
from datetime import timedelta
from functools import partial
from unittest.mock import Mock

import pytest

from dplib import clock
from dplib.errors import InputError
from dplib.params.loading import Params, load_params
from dplib.stages import planning, train
from dplib.stages.dependencies import with_defaults
from dplib.stages.paid import standing_keys
from dplib.stages.planning import Training
from dplib.stages.trained import RUN, WEIGHTS
from dplib.training.trainer import Trainer
from tests.support import stages
from tests.support.workloads import LABELLED_NOTES, METERS, PAPER, PICTURES, VISITS, WORKLOADS

MAIN = {
    "dataset": "records",
    "workload": "classification",
    "privacy": {"epsilon": 3, "delta": 1e-6},
}
QUICK = MAIN | {"training": {"steps": 2}}


def training_of(dataset, is_earlier, **keys):
    params = {"datasets": {"records": dataset}, "experiments": {"main": MAIN | keys}}
    return Training(Params.model_validate(params), "main", list, has_earlier_defaults=is_earlier)


def test_the_earlier_default_for_texts_is_adapters_on_distilbert():
    earlier = training_of(LABELLED_NOTES, True, model={"max_input_tokens": 64})
    model = earlier.experiment.model
    assert (model.pretrained, model.lora.rank) == ("distilbert/distilbert-base-uncased", 4)
    assert (model.pooling, model.max_input_tokens) == (None, 64)
    assert earlier.experiment.runtime.microbatch_size == 48


@pytest.mark.parametrize(
    ("dataset", "model"),
    [
        (LABELLED_NOTES, {"lora": "none", "pooling": "mean"}),
        (PICTURES, {"name": "pretrained"}),
    ],
    ids=["texts", "images"],
)
def test_an_earlier_head_pays_for_no_statistic_and_has_no_new_key(dataset, model):
    keys = {"model": model, "privacy": {"epsilon": 3, "delta": 1e-6}}
    earlier, present = (training_of(dataset, each, **keys).unstarted for each in (True, False))
    assert (earlier.statistics(), len(present.statistics())) == ({}, 2)
    assert not earlier.config().keys() & {"paid_centring", "class_names", "class_counts"}


class Workspace:
    """A table's workspace, in which a dplib with the earlier defaults has trained."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.dataset, self._monkeypatch = folder, dict(VISITS), monkeypatch

    def configure(self, units=40, **experiments):
        whole = {
            name: keys if "extends" in keys else QUICK | keys for name, keys in experiments.items()
        }
        self.params = {"datasets": {"records": self.dataset}, "experiments": whole}
        stages.lay_out(self.folder, WORKLOADS["table"], self.params, units=units)

    def train_earlier(self, dies=False, **keys):
        self.configure(main=keys)
        with self._monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(train, "Training", partial(Training, has_earlier_defaults=True))
            if dies:
                patch.setattr(Trainer, "close", Mock(side_effect=KeyboardInterrupt))
            stages.run(self.folder, "train")

    def train(self, name="main"):
        stages.run(self.folder, "train", name=name)
        return stages.read(self.folder, f"out/train/{name}/run.json")

    @property
    def charges(self):
        return stages.count_charges(self.folder)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return Workspace(tmp_path, monkeypatch)


def is_earlier(run):
    return "standardize" not in run["config"]["model"] and run["training"]["learning_rate"] == 0.1


@pytest.mark.parametrize("privacy", [MAIN["privacy"], "none"], ids=["private", "same-cost"])
def test_an_unfinished_training_is_continued_under_another_name(workspace, dplib, privacy):
    workspace.train_earlier(dies=True, privacy=privacy)
    workspace.configure(other={"privacy": privacy})
    planned = json.loads(dplib("plan", "--json", cwd=workspace.folder))["experiments"]["other"]
    assert (planned["state"], planned["charges"]) == ("unfinished", [])
    assert is_earlier(workspace.train("other"))
    assert workspace.charges == 1


def test_more_repeats_and_a_twin_are_like_the_first_and_other_trainings_are_not(workspace):
    workspace.train_earlier()
    twin = {"extends": "main", "privacy": "none"}
    workspace.configure(main={"repeats": 2}, twin=twin, other={"seed": 1})
    assert is_earlier(workspace.train())
    assert is_earlier(stages.read(workspace.folder, "out/train/main/repeat-2/run.json"))
    assert is_earlier(workspace.train("twin"))
    assert not is_earlier(workspace.train("other"))


def test_a_training_that_replaces_an_earlier_one_takes_the_present_defaults(workspace, dplib):
    workspace.train_earlier()
    dplib("retrain", "main", cwd=workspace.folder)
    workspace.configure(main={})
    assert not is_earlier(workspace.train())
    workspace.configure(main={"repeats": 2})
    workspace.train()
    assert not is_earlier(stages.read(workspace.folder, "out/train/main/repeat-2/run.json"))
    assert workspace.charges == 3


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    ("given", "earlier", "present"),
    [
        ({"optimizer": "muon"}, "per_matrix", "flat"),
        ({"optimizer": "muon", "clipping": "flat"}, "flat", "flat"),
        ({"optimizer": "muon", "threshold": "automatic"}, "automatic", "automatic"),
        ({"optimizer": "adam"}, "flat", "flat"),
    ],
)
def test_muon_used_to_clip_each_matrix(workload, given, earlier, present):
    main = Params.model_validate(WORKLOADS[workload].params(training=given)).experiments["main"]
    assert main.with_earlier_defaults().training.clipping == earlier
    assert main.training.clipping == present


@pytest.mark.parametrize("dies", [False, True])
def test_a_paid_training_by_muon_keeps_its_clipping(workspace, dies):
    keys = {"model": {"name": "mlp"}, "training": {"steps": 2, "optimizer": "muon"}}
    workspace.train_earlier(dies, **keys)
    assert workspace.train()["training"]["clipping"] == "per_matrix"
    assert workspace.charges == 1


@pytest.mark.parametrize("given", [{}, {"clipping": "flat"}])
@pytest.mark.parametrize("key", ["calibration", "pretraining"])
def test_the_runs_before_a_training_by_muon_are_as_its_paid_config_has_them(given, key):
    keys = PAPER | {"training": {"optimizer": "muon"} | given, "pretraining": {"steps": 2}}
    assert training_of(METERS, True, **keys).unstarted.config()[key]["clipping"] == "per_matrix"


@pytest.mark.parametrize("units", [40, 50], ids=["same-data", "new-data"])
@pytest.mark.parametrize(
    ("given", "key"),
    [({}, "learning_rate"), ({"optimizer": "muon"}, "clipping")],
)
def test_an_earlier_default_that_is_spelt_out_costs_nothing(workspace, dplib, units, given, key):
    keys = {"model": {"name": "mlp"}, "training": QUICK["training"] | given, "repeats": 2}
    workspace.train_earlier(**keys)
    paid = stages.contents(workspace.folder / "out/train/main")
    default = {key: json.loads(paid[RUN])["training"][key]}
    workspace.configure(units, main=keys | {"training": keys["training"] | default})
    planned = json.loads(dplib("plan", "--json", cwd=workspace.folder))["experiments"]["main"]
    workspace.train()
    assert stages.contents(workspace.folder / "out/train/main") == paid
    assert (planned["charges"], workspace.charges) == ([], 2)


@pytest.mark.parametrize("cause", ["asked", "period"])
def test_spelling_out_an_earlier_default_brings_back_no_replaced_model(
    workspace, dplib, monkeypatch, cause
):
    workspace.train_earlier()
    if cause == "asked":
        dplib("retrain", "main", cwd=workspace.folder)
    else:
        monkeypatch.setattr(clock, "now", lambda now=clock.now: now() + timedelta(weeks=14))
        workspace.configure(30, main={})
        workspace.train()
    arm = {"extends": "main", "retrain": "never", "training": {"learning_rate": 0.1}}
    workspace.configure(30, main={}, arm=arm)
    present = stages.read(workspace.folder, "out/validate/records/digests.json")["train"]
    assert workspace.train("arm")["data_digest"] == present


def test_a_value_that_no_earlier_training_had_pays_for_a_model_of_the_new_data(workspace):
    workspace.train_earlier()
    workspace.configure(50, main={"training": QUICK["training"] | {"learning_rate": 0.2}})
    assert workspace.train()["training"]["learning_rate"] == 0.2
    assert workspace.charges == 2


def test_a_present_training_with_the_earlier_values_is_not_taken_for_the_defaults(workspace):
    workspace.configure(main={})
    with chdir(workspace.folder):
        earlier = with_defaults(load_params(), "main", is_earlier=True)
    workspace.configure(main={key: earlier[key] for key in ("model", "training", "class_counts")})
    assert is_earlier(workspace.train())
    workspace.configure(50, main={})
    assert not is_earlier(workspace.train())


@pytest.mark.parametrize(("model", "is_warm"), [("cnn", True), ("pretrained", False)])
def test_a_warm_start_takes_only_weights_that_fit(monkeypatch, model, is_warm):
    keys = {"model": {"name": model}, "privacy": {"epsilon": 3, "delta": 1e-6}}
    earlier, present = (training_of(PICTURES, each, **keys) for each in (True, False))
    stored = {RUN: json.dumps({"config": earlier.unstarted.config()}), WEIGHTS: b"weights"}
    monkeypatch.setattr(planning, "paid_model", lambda *_: stored)
    present.start_warm(Mock(), Mock())
    assert present.initial == (b"weights" if is_warm else None)


def test_repeats_of_two_default_models_are_refused(workspace, dplib):
    workspace.train_earlier(repeats=2)
    workspace.configure(main={})
    dplib("retrain", "main", cwd=workspace.folder)
    workspace.configure(main={})
    workspace.train()
    workspace.configure(main={"repeats": 2})
    with pytest.raises(InputError, match="dplib retrain main"):
        workspace.train()
    assert workspace.charges == 3


def test_asking_for_the_present_default_model_replaces_an_earlier_one(workspace):
    workspace.train_earlier()
    workspace.configure(main={})
    workspace.configure(main={"model": {"standardize": True}})
    assert not is_earlier(workspace.train())


def test_settings_share_a_standing_key_only_if_their_recipes_agree():
    def keys(**training):
        privacy = {"epsilon": 3, "delta": 1e-6}
        params = training_of(VISITS, False, privacy=privacy, training=training).params
        return standing_keys(params, "main", "digest", 0)

    assert keys() & keys(momentum=0.8)  # the recipe's
    assert not keys() & keys(momentum=0.9)  # the fixed default


def test_a_search_shares_no_standing_key_with_steps_that_it_does_not_take():
    def searching(**training):
        head = {"model": {"name": "pretrained"}, "search": {"training.learning_rate": [0.1, 1]}}
        return training_of(PICTURES, False, training=training, **head)

    def keys(**training):
        return standing_keys(searching(**training).params, "main", "digest", 0)

    unsearched = training_of(PICTURES, False, model={"name": "pretrained"}).settings.steps
    assert searching().settings.steps != unsearched
    assert not keys() & keys(steps=unsearched)
    assert keys() & keys(steps=searching().settings.steps)
