import re
import runpy

import numpy as np
import pytest
import torch
from torch import nn

import dplib
from dplib.release.folder import verify
from dplib.training.objective import TensorRecords
from tests.support.workloads import EXAMPLES

DATA = {"x": torch.randn(60, 4, generator=torch.Generator().manual_seed(0))}
SETTINGS = {"population": 60, "epsilon": 3, "delta": 1e-5, "steps": 2, "progress": False}


def squared(model, batch):
    return model(batch["x"]).square().sum(1)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def test_the_example_learns_and_its_release_verifies(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "fit_digits.py"))
    assert float(re.search(r"accuracy (\S+)", capsys.readouterr().out)[1]) > 0.7
    statement, epsilon = verify(tmp_path / "digits-release")
    assert 2.99 < epsilon <= 3
    assert (statement.unit, statement.mechanisms[0].sample_rate) == ("record", 128 / 1500)


def test_a_release_loads_into_a_model_of_the_same_form_and_no_other(tmp_path):
    release = dplib.fit(tied(), squared, DATA, units=torch.arange(60) // 3, **SETTINGS)
    release.save(tmp_path / "release")
    model, statement = dplib.load(tmp_path / "release", tied())
    assert torch.equal(model(DATA["x"]), release.model.eval()(DATA["x"]))
    assert statement.id == release.statement.id
    for other, message in ((None, "pass it"), (nn.Linear(4, 4), "not the one that was trained")):
        with pytest.raises(dplib.InputError, match=message):
            dplib.load(tmp_path / "release", other)


def test_saving_neither_overwrites_nor_covers_changed_weights(tmp_path):
    release = dplib.fit(tied(), squared, DATA, **SETTINGS)
    (tmp_path / "mine.txt").touch()
    with pytest.raises(dplib.InputError, match="in use"):
        release.save(tmp_path)
    nn.init.zeros_(release.model[0].bias)
    with pytest.raises(dplib.InputError, match="have changed"):
        release.save(tmp_path / "release")


def test_torchs_seed_decides_nothing_of_a_training_and_is_left_alone():
    draws = []

    def noisy(model, batch):
        draws.append(torch.rand(1).item())
        return squared(model, batch)

    last = []
    for _ in range(2):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        state = torch.get_rng_state()
        dplib.fit(model, noisy, DATA, **SETTINGS)
        assert torch.equal(state, torch.get_rng_state())
        last.append(draws[-1])
    assert last[0] != last[1]


def test_a_sampled_unit_gives_all_its_rows_and_no_others():
    units = torch.tensor([7, -2, 7, 5, -2, 7])
    records = TensorRecords({"row": torch.arange(6)}, units)
    batch, owners = records.rows(np.array([0, 2]), draws=None)
    assert (batch["row"].tolist(), owners.tolist()) == ([1, 4, 0, 2, 5], [0, 0, 2, 2, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": float("nan")}, "epsilon"),
        ({"epsilon": None}, "either"),
        ({"population": 0}, "population"),
        ({"clip_norm": float("inf")}, "clip_norm"),
        ({"units": torch.arange(3)}, "as many rows"),
        ({"units": torch.zeros(60)}, "integer"),
        ({"units": ["ann"] * 60}, "integer"),
        ({"optimizer": "adma"}, "'adam', 'adam_bc'"),
        ({"muon": {"nestrov": True}}, "did you mean 'nesterov'"),
        ({"optimizer": "muon"}, "Use the optimizer adam"),
        ({"device": "cuda:99"}, "no such GPU"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, message):
    with pytest.raises(dplib.InputError, match=message):
        dplib.fit(tied(), squared, DATA, **SETTINGS | change)
