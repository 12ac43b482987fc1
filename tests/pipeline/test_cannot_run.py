"""A model that cannot run is refused before the charge. One that needs real rows is trained."""

import pytest
import torch
from torch import nn

import dplib
from tests.support import stages
from tests.support.workloads import MARKER_VALUE, WORKLOADS

AUTOCAST = {"runtime": {"autocast": True}, "training": {"steps": 1, "batch_size": 4}}
KEYS = {"population": 8, "epsilon": 1, "delta": 1e-3, "steps": 1, "progress": False}
DATA = {"x": torch.full((8, 2), 5.0)}


def test_a_training_that_would_crash_charges_nothing_and_runs_once_mended(tmp_path, monkeypatch):
    case = WORKLOADS["synthesis"]
    stages.lay_out(tmp_path, case, case.params(**AUTOCAST))

    def mixing_dtypes(module, x):
        return x @ module.weight.T.double()

    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", mixing_dtypes)
        with pytest.raises(dplib.InputError, match=r"cannot run.*turn `autocast` off"):
            stages.run(tmp_path, "train")
    assert stages.count_charges(tmp_path) == 0
    stages.run(tmp_path, "train")
    assert stages.count_charges(tmp_path) == 1


def test_a_backward_pass_that_fails_is_refused_too():
    def overwrites(model, batch):
        return model(batch["x"]).exp().mul_(2)

    with pytest.raises(dplib.InputError, match=r"cannot run.*inplace"):
        dplib.fit(nn.Linear(2, 1), overwrites, DATA, **KEYS)


def test_the_refusal_does_not_quote_the_error_on_real_rows():
    def failing(model, batch):
        raise ValueError(MARKER_VALUE if batch["x"].max() > 1 else "made up")

    with pytest.raises(dplib.InputError, match="ValueError: made up") as refusal:
        dplib.fit(nn.Linear(2, 1), failing, DATA, **KEYS)
    assert MARKER_VALUE not in str(refusal.value)


def test_a_model_that_fails_only_on_made_up_rows_is_trained():
    def picky(model, batch):
        if batch["x"].max() < 1:
            raise ValueError("these are not readings")
        return model(batch["x"])

    model = nn.Linear(2, 1)
    before = model.weight.clone()
    dplib.fit(model, picky, DATA, **KEYS)
    assert not torch.equal(model.weight, before)
