"""`fit` on a second device: the CPU's weights under the same key, and no fault of its own."""

import copy
import logging
import warnings
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import dplib
from dplib.privacy.stream import SecretStream
from dplib.training import trainer
from dplib.training.checkpoints import load_state_dict, state_dict
from dplib.training.weights import to_bytes

DRAW = torch.Generator().manual_seed(0)
DATA = {"x": torch.randn(12, 3, 6, generator=DRAW), "y": torch.randint(2, (12,), generator=DRAW)}
PUBLIC = {"x": torch.randn(4, 3, 6, generator=DRAW), "y": torch.tensor([0, 1, 1, 0])}
UNITS = torch.arange(12) // 2
KEYS = {"population": 6, "delta": 1e-3, "noise_multiplier": 1.0, "steps": 3, "batch_size": 6}
CLIENTS = {"federated": {}, "optimizer": "sgd"}
LOCAL_STEPS = {"federated": {"local_steps": 2}, "optimizer": "sgd", "clip_norm": 1.0}


def mlp():
    return nn.Sequential(
        nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Flatten(), nn.Linear(24, 2)
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.RNN(6, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def fitted(device, model, loss=cross_entropy, data=DATA, **keys):
    """The weights of a copy of the model, after a training under a known key."""
    model, keys = copy.deepcopy(model), {"units": UNITS} | KEYS | keys
    known_key = patch.object(trainer, "SecretStream", lambda: SecretStream(b"same"))
    with known_key, warnings.catch_warnings(action="ignore"):  # of the weak guarantee
        dplib.fit(model, loss, data, device=device, progress=False, **keys)
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def on_both(device, model, loss=cross_entropy, data=DATA, *, moves_data=False, **keys):
    """Train on the device, through a checkpoint after each step, and then on the CPU."""
    step, devices = trainer.Trainer.step, set()

    def step_and_resume(self):
        step(self)
        devices.update(each.device.type for each in self.model.parameters())
        load_state_dict(self, safetensors.torch.load(to_bytes(state_dict(self))))

    moved = {}
    if moves_data:
        given = {"data": data} | ({"public_data": PUBLIC} if "public_data" in keys else {})
        moved = {name: {k: x.to(device) for k, x in rows.items()} for name, rows in given.items()}
        moved["units"] = UNITS.to(device)
    with patch.object(trainer.Trainer, "step", step_and_resume):
        there = fitted("auto", model, loss, **{"data": data} | keys | moved)
    assert devices == {device.type}
    return there, fitted("cpu", model, loss, data, **keys)


SETTINGS = {
    "adam": {},
    "sgd with ema and decay": {"optimizer": "sgd", "ema": 0.5, "weight_decay": 0.1},
    "adam_bc by matrix": {"optimizer": "adam_bc", "clipping": "per_matrix"},
    "muon": {"optimizer": "muon"},
    "muon_bc": {"optimizer": "muon_bc"},
    "automatic": {"clipping": "automatic"},
    "freezing": {"freeze": "smallest", "steps": 4},
    "a found clip norm": {"clip_norm": "auto"},
    "quantile": {"threshold": "quantile"},
    "dynamic": {"threshold": "dynamic"},
    "dp_clac": CLIENTS | {"threshold": "dp_clac"},
    "dp_lac": CLIENTS | {"threshold": "dp_lac", "public_data": PUBLIC},
    "local steps": LOCAL_STEPS | {"federated": {"local_steps": 2, "local_batch_size": 1}},
    "empty batches": {"batch_size": 1, "population": 10**6, "delta": 1e-8},
    "data on the device": {"moves_data": True, "threshold": "dp_lac", "public_data": PUBLIC},
    "a NaN row": {"data": DATA | {"x": DATA["x"].index_fill(0, torch.tensor([3]), torch.nan)}},
}


@pytest.fixture(autouse=True)
def same_initial_weights():
    torch.manual_seed(0)


@pytest.mark.parametrize("keys", SETTINGS.values(), ids=SETTINGS)
def test_fit_gives_the_weights_of_the_cpu(on_device, keys):
    there, here = on_device(on_both, mlp(), **keys)
    torch.testing.assert_close(there, here, rtol=1e-3, atol=1e-4)


def test_an_rnn_in_eval_mode_is_trained_through_the_loop(on_device):
    there, here = on_device(on_both, Recurrent().eval())
    torch.testing.assert_close(there, here, rtol=1e-3, atol=1e-4)


def at_last_step(model, batch):
    """Every real length is at least 1, and a made-up one may be 0."""
    return model(batch["x"])[..., 0].gather(1, batch["length"][:, None] - 1).square()


def test_a_model_may_fail_on_made_up_rows(on_device):
    data = DATA | {"length": torch.arange(12) % 3 + 1}
    there, here = on_device(on_both, nn.Linear(6, 1), at_last_step, data)
    torch.testing.assert_close(there, here, rtol=1e-3, atol=1e-4)


def binary_cross_entropy(model, batch):
    chance = model(batch["x"]).mean((1, 2)).sigmoid()
    return F.binary_cross_entropy(chance, batch["y"].float(), reduction="none")


def test_a_client_whose_local_steps_diverge_does_not_stop_the_training(on_device):
    model, x = nn.Linear(6, 1), DATA["x"].clone()
    nn.init.zeros_(model.weight)
    x[0] = 1e30 * torch.tensor([1.0, 1.0, -1.0])[:, None]  # at its moved weights, inf - inf
    keys = LOCAL_STEPS | {"steps": 1}
    there, here = on_device(on_both, model, binary_cross_entropy, DATA | {"x": x}, **keys)
    torch.testing.assert_close(there, here, rtol=1e-3, atol=1e-4)


def places_after_fit(device, starts_there, trains_on):
    model = mlp().to(device if starts_there else "cpu")
    model.register_buffer("constant", torch.ones(1, device=model[0].weight.device))
    before = model[0].weight.device
    release = dplib.fit(model, cross_entropy, DATA, device=trains_on, progress=False, **KEYS)
    assert release.model is model
    return {each.device == before for each in model.state_dict().values()}


@pytest.mark.parametrize(("starts_there", "trains_on"), [(False, "auto"), (True, "cpu")])
def test_the_model_comes_back_on_the_device_that_it_was_on(on_device, starts_there, trains_on):
    assert on_device(places_after_fit, starts_there, trains_on) == {True}


def refusal_of_class_weights(device):
    model, weights = mlp(), torch.tensor([1.0, 3.0])

    def loss(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"], weights, reduction="none")

    with pytest.raises(dplib.InputError) as refusal:
        dplib.fit(model, loss, DATA, progress=False, **KEYS)
    return str(refusal.value), model[0].weight.device.type


def test_a_loss_with_a_tensor_on_the_cpu_is_refused_with_the_remedy(on_device):
    message, place = on_device(refusal_of_class_weights)
    assert "must be on the GPU" in message
    assert place == "cpu"


class SmallMemory:
    """A loss whose backward pass runs out of memory above `rows` real rows."""

    def __init__(self, rows):
        self.rows, self.seen = rows, []

    def __call__(self, model, batch):
        # Only the clipper's own calls count towards its route, so these stay out of its sight.
        with torch._C.DisableTorchFunction():
            is_real = bool(batch["x"].min() < 0)
        if is_real:
            self.seen.append(len(batch["x"]))
            if len(self.seen) > 1 and len(batch["x"]) > self.rows:  # after some units are summed
                raise torch.OutOfMemoryError("tried to allocate 0.7318264 GiB")
        return cross_entropy(model, batch)


def test_a_lack_of_memory_halves_the_microbatch_and_leaves_the_sum_as_it_was(caplog):
    model, loss, keys = mlp(), SmallMemory(rows=2), {"optimizer": "sgd", "microbatch_size": 8}
    with caplog.at_level(logging.WARNING):
        halved = fitted("cpu", model, loss, **keys)
    torch.testing.assert_close(halved, fitted("cpu", model, **keys))
    assert loss.seen == [8, 4, 4, *[2] * 18]
    assert "`microbatch_size` is now 2 rows" in caplog.text


@pytest.mark.parametrize("keys", [{"autocast": True}, LOCAL_STEPS], ids=["bfloat16", "clients"])
def test_where_halving_could_change_other_units_the_error_names_the_key(keys):
    loss = SmallMemory(rows=1)
    with pytest.raises(torch.OutOfMemoryError, match="lower `microbatch_size`"):
        fitted("cpu", mlp(), loss, **keys)
    assert loss.seen == [2, 2]


@pytest.mark.parametrize("kind", ["parameter", "buffer", "attribute"])
def test_a_lack_of_memory_does_not_hide_that_the_model_stored_a_row(kind):
    model, peak = mlp(), torch.tensor(50.0)
    if kind == "buffer":
        model.register_buffer("peak", peak)
    else:
        model.peak = nn.Parameter(peak, requires_grad=False) if kind == "parameter" else peak
    tries = []

    def loss(model, batch):
        with torch._C.DisableTorchFunction():
            if batch["x"].max() > 100 and not tries:
                tries.append(model.peak.copy_(batch["x"].max()))
                raise torch.OutOfMemoryError
        return cross_entropy(model, batch)

    with pytest.raises(dplib.InputError, match=f"changes {kind} '?peak"):
        fitted("cpu", model, loss, DATA | {"x": 1000 * DATA["x"]})


def test_halving_ends_at_one_row():
    with pytest.raises(torch.OutOfMemoryError, match="lower `microbatch_size`"):
        fitted("cpu", mlp(), SmallMemory(rows=0), microbatch_size=4)


def most_rows_at_once(device, **keys):
    loss, data = SmallMemory(rows=600), {key: torch.cat([x] * 50) for key, x in DATA.items()}
    keys |= {"units": None, "population": 600, "batch_size": 600, "steps": 1, "delta": 1e-5}
    fitted(model=mlp(), loss=loss, data=data, **{"device": keys.pop("place")} | keys)
    return max(loss.seen)


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({"place": "cpu"}, 256),
        ({"place": "auto"}, 600),
        ({"place": "auto", "microbatch_size": 256}, 256),
    ],
)
def test_the_default_microbatch_is_larger_on_a_gpu(on_simulated, keys, rows):
    assert on_simulated(most_rows_at_once, **keys) == rows
