"""A delta that means nothing, or that the noise cannot keep, is refused before it is paid for."""

import json
from contextlib import chdir

import pytest
import torch
from scipy.stats import norm

import dplib
from dplib.privacy.statement import Gaussian, check_delta
from dplib.release.folder import verify
from dplib.stages.preview import open_stored, preview
from dplib.training.trainer import Trainer
from tests.support import stages
from tests.support.workloads import WORKLOADS

CASE = WORKLOADS["table"]
TOO_LARGE = {"noise_multiplier": 2, "delta": 1 / 40}
TOO_SMALL = {"noise_multiplier": 0.15, "delta": 1e-6}
REFUSED = [(TOO_LARGE, "well below 1 / population"), (TOO_SMALL, "ends at 9.1 deviations")]


def test_the_least_delta_is_the_mass_past_the_tails_of_every_stage():
    noises = (0.3, 0.29)
    entries = [Gaussian(sample_rate=0.1, noise_multiplier=z, steps=50, clip_norm=1) for z in noises]
    least = sum(5 * norm.cdf(1 / z - 9.1) for z in noises)
    check_delta(1.1 * least, 1000, entries)
    with pytest.raises(dplib.InputError, match="supports no delta below"):
        check_delta(0.99 * least, 1000, entries)


@pytest.mark.parametrize(("privacy", "remedy"), REFUSED)
def test_fit_refuses_before_it_runs_the_model(privacy, remedy):
    def loss(model, batch):
        pytest.fail("the model was run")

    with pytest.raises(dplib.InputError, match=remedy):
        dplib.fit(torch.nn.Linear(2, 1), loss, {"x": torch.ones(40, 2)}, population=40, **privacy)


def settings(privacy, **dataset):
    params = CASE.params(privacy=privacy, training={"steps": 2, "batch_size": 40})
    params["datasets"]["records"] |= {"budget": {"epsilon": 1e4, "delta": 0.5}} | dataset
    return params


def planned(folder):
    with chdir(folder), open_stored() as stored:
        return preview(stored)[0]


@pytest.mark.parametrize(("privacy", "remedy"), REFUSED)
def test_the_pipeline_refuses_a_new_charge_and_honours_an_old_one(
    privacy, remedy, tmp_path, monkeypatch
):
    stages.lay_out(tmp_path, CASE, settings(privacy))
    assert remedy in planned(tmp_path).refusal
    with pytest.raises(dplib.InputError, match=remedy):
        stages.run(tmp_path, "train")
    assert planned(tmp_path).left.epsilon == 1e4

    with monkeypatch.context() as earlier:  # a dplib without the check pays, and is killed
        earlier.setattr("dplib.stages.planning.check_delta", lambda *_: None)
        earlier.setattr(Trainer, "step", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stages.run(tmp_path, "train")
    assert planned(tmp_path).state == "unfinished"
    stages.run(tmp_path, "train", "train", "release")
    assert verify(tmp_path / "release/main")[0].delta == privacy["delta"]


def test_public_data_may_have_any_noise(tmp_path):
    params = settings(TOO_SMALL, public=True)
    del params["datasets"]["records"]["budget"]
    stages.run(stages.lay_out(tmp_path, CASE, params), "train", "release")
    assert json.loads((tmp_path / "release/main/statement.json").read_text())["public_data"]
