"""Half-precision weights train through float32 copies, and broken weights are never released."""

import json
import math
from dataclasses import replace
from hashlib import sha256

import pytest
import safetensors.torch
import torch
from torch import nn

import dplib
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.release.folder import not_finite, verify
from dplib.training.checkpoints import load_state_dict, state_dict
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes, weights_bytes
from tests.support import stages
from tests.support.workloads import WORKLOADS

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
SETTINGS = {"population": 64, "noise_multiplier": 1, "delta": 1e-5, "steps": 2, "progress": False}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def error(model, batch):
    return (model(batch["x"])[:, 0] - batch["x"][:, 0]).square()


def trainer_of(model, **keys):
    training = Training(learning_rate=1e-4, clip_norm=1.0, **keys).with_defaults()
    plan = plan_training(Privacy(noise_multiplier=1, delta=1e-5), training, len(X))
    objective = Objective(model, error, TensorRecords({"x": X}, None))
    return Trainer(objective, plan, Runtime(device="cpu"), SecretStream(b"the same noise"))


def test_both_halves_learn_as_float32_does_at_a_small_rate():
    def loss_after_training(dtype):
        trainer_of(model := network().to(dtype), steps=150).run()
        assert {weight.dtype for weight in model.parameters()} == {dtype}
        return error(model.float(), {"x": X}).mean().item()

    start, expected = error(network(), {"x": X}).mean().item(), loss_after_training(torch.float32)
    assert expected < 0.9 * start
    for dtype in (torch.bfloat16, torch.float16):
        loss = loss_after_training(dtype)
        assert loss == pytest.approx(expected, abs=0.05 * min(expected, start - expected))


def with_a_spectral_norm():
    nn.utils.spectral_norm((model := network())[0])
    return model


@pytest.mark.parametrize(
    ("build", "optimizer"), [(network, "adam"), (network, "muon"), (with_a_spectral_norm, "adam")]
)
def test_a_checkpoint_keeps_the_digits_that_the_model_cannot(build, optimizer):
    whole, first, second = (
        trainer_of(build().bfloat16(), steps=8, ema=0.5, optimizer=optimizer) for _ in range(3)
    )
    whole.run()
    for _ in range(4):
        first.step()
    load_state_dict(second, safetensors.torch.load(to_bytes(state_dict(first))))
    second.run()
    torch.testing.assert_close(
        state_dict(second), state_dict(whole), rtol=0, atol=0, equal_nan=True
    )
    assert weights_bytes(second.model) == weights_bytes(whole.model) != weights_bytes(first.model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fit_gives_the_model_back_in_its_dtype_and_its_release_opens(dtype, tmp_path):
    release = dplib.fit(network().to(dtype), error, {"x": X.to(dtype)}, **SETTINGS)
    release.save(tmp_path / "release")
    verify(tmp_path / "release")
    model, _ = dplib.load(tmp_path / "release", network().to(dtype))
    torch.testing.assert_close(model.state_dict(), release.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]
)
def test_nan_and_infinity_are_found_in_any_dtype_and_a_mask_is_let_be(dtype):
    limits = torch.finfo(dtype)
    values = {
        "extremes": [limits.max, limits.min, limits.tiny, -0.0],
        "mask": [0, -math.inf],
        "nan": [0, math.nan],
        "above": [0, math.inf],
        "below": [1, 0, -math.inf],
        "all": [-math.inf],
    }
    tensors = {name: torch.tensor(x, dtype=torch.float64).to(dtype) for name, x in values.items()}
    stored = to_bytes(tensors | {"integer": torch.tensor(-1), "empty": torch.zeros(0)})
    assert not_finite(stored) == ["above", "all", "below", "nan"]


def test_fit_refuses_weights_that_end_or_begin_not_finite():
    model = network().half()
    with pytest.raises(dplib.InputError, match=r"left '.*' not finite"):  # past float16's range
        dplib.fit(model, error, {"x": X}, learning_rate=1e6, **SETTINGS)
    with pytest.raises(dplib.InputError, match="is not finite"):
        dplib.fit(model, error, {"x": X}, **SETTINGS)


def test_weights_that_are_not_finite_are_neither_saved_nor_verified(tmp_path):
    model = network()
    model.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
    model, statement = release = dplib.fit(model, error, {"x": X}, **SETTINGS)
    release.save(folder := tmp_path / "release")
    verify(folder)

    nn.init.constant_(model[2].bias, math.nan)
    hashes = {"model.safetensors": sha256(weights_bytes(model)).hexdigest()}
    with pytest.raises(dplib.InputError, match="not finite"):
        dplib.Release(model, statement.model_copy(update={"files": hashes})).save(tmp_path / "new")
    assert not (tmp_path / "new").exists()

    (folder / "model.safetensors").write_bytes(weights_bytes(model))  # as an earlier dplib would
    written = json.loads((folder / "statement.json").read_text())
    written["files"] |= hashes
    (folder / "statement.json").write_text(json.dumps(written))
    with pytest.raises(dplib.InputError, match=r"not finite, as in '2\.bias'"):
        verify(folder)


def test_the_pipeline_trains_evaluates_and_releases_a_model_in_bfloat16(tmp_path):
    (tmp_path / "halved.py").write_text(
        "import own_forecaster\n\n\n"
        "def build(shape):\n    return own_forecaster.build(shape, days=1).bfloat16()\n"
    )
    case = replace(WORKLOADS["own-model"], experiment={"workload": "halved:build"})
    stages.run(stages.lay_out(tmp_path, case), "train", "evaluate", "release")
    verify(tmp_path / "release/main")
    weights = safetensors.torch.load_file(tmp_path / "release/main/model.safetensors")
    assert weights["weigh.weight"].dtype == torch.bfloat16
