"""The optimisers inside the private loop: their settings, their noise and their epsilon."""

import json
import math

import dp_accounting
import pytest
import torch
from torch import nn

from dplib import fit
from dplib.optim.scheduled import ScheduledOptimizer
from dplib.params.training import Training
from dplib.privacy.accounting import GaussianSteps, renyi_divergence
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream

RATE, STEPS, DELTA = 1024 / 42_061, 410, 1e-5  # ten epochs of E2E
E2E = ["epsilon", "--sample-rate", RATE, "--steps", STEPS, "--delta", DELTA, "--json"]
ORDERS = [1 + tenths / 10 for tenths in range(1, 60)]


@pytest.fixture(autouse=True)
def _known_key(monkeypatch):
    monkeypatch.setattr("dplib.training.trainer.SecretStream", lambda: SecretStream(b"test"))


def independent_epsilon(accountant, rate, noise_multiplier, steps):
    noise = dp_accounting.GaussianDpEvent(noise_multiplier)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, noise), steps)
    return accountant.get_epsilon(DELTA)


def pld():
    return dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)


def network():
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 8))


def error(model, batch):
    return (model(batch["x"]) - batch["x"]).square().mean(1)


@pytest.mark.parametrize(("each", "by_rdp"), [(2.34, 69), (5.0, 8)])
def test_49_blocks_of_one_batch_are_one_mechanism(each, by_rdp, dplib):
    printed = json.loads(dplib(*E2E, "--noise-multiplier", each, "--blocks", 49))
    effective = printed["effective_noise_multiplier"]
    assert (printed["noise_multiplier"], effective) == pytest.approx((each, each / 7))

    divergences = [renyi_divergence(GaussianSteps(RATE, effective, STEPS), a) for a in ORDERS]
    epsilon, _ = dp_accounting.rdp.compute_epsilon(ORDERS, divergences, DELTA)
    assert epsilon == pytest.approx(by_rdp, rel=0.01)
    tight = independent_epsilon(pld(), RATE, each / 7, STEPS)
    assert tight <= printed["epsilon"] <= min(1.005 * tight, epsilon)


def test_the_noise_found_for_blocks_is_that_of_each(dplib):
    unsampled = ["epsilon", "--sample-rate", 1, "--steps", 1, "--delta", DELTA, "--json"]
    printed = json.loads(dplib(*unsampled, "--epsilon", 8, "--blocks", 49))
    assert 7.97 < independent_epsilon(pld(), 1, printed["noise_multiplier"], steps=49) <= 8
    assert "blocks" in dplib(*E2E, "--epsilon", 8, "--blocks", 0, fails=True)


def test_the_statement_of_a_per_matrix_fit_prices_the_noise_that_each_block_got(monkeypatch):
    sums, noises, told = [], [], []
    privatize, step = GaussianSum.privatize, ScheduledOptimizer.step

    def listen(mechanism, clipped_sum, stream):
        sums.append({name: total.clone() for name, total in clipped_sum.items()})
        return privatize(mechanism, clipped_sum, stream)

    def listen_to_step(updater, number, gradients, noise_std):
        noises.append({name: 5 * gradients[name] - sums[-1][name] for name in gradients})
        told.append(noise_std)
        step(updater, number, gradients, noise_std)

    monkeypatch.setattr(GaussianSum, "privatize", listen)
    monkeypatch.setattr(ScheduledOptimizer, "step", listen_to_step)
    settings = {"population": 10, "batch_size": 5, "steps": 40, "clip_norm": 1e-3}
    settings |= {"noise_multiplier": 3, "delta": DELTA, "optimizer": "muon_bc", "progress": False}
    settings["clipping"] = "per_matrix"
    _, statement = fit(network(), error, {"x": torch.randn(1, 8)}, **settings)

    def block(tensors, name):
        return torch.cat([x.flatten() for key, x in tensors.items() if key in name])

    rest = ["0.bias", "2.bias", "3.weight", "3.bias"]
    multipliers = [  # the one record is far over the clip norm, so it shows each sensitivity
        torch.cat([block(each, names) for each in noises]).std().item()
        / max(block(each, names).norm().item() for each in sums)
        for names in (["0.weight"], ["2.weight"], rest)
    ]
    assert multipliers == pytest.approx([3 * math.sqrt(3)] * 3, rel=0.03)
    [stated] = statement.mechanisms
    assert stated.noise_multiplier == pytest.approx(sum(m**-2 for m in multipliers) ** -0.5, 0.02)
    assert 0 <= statement.epsilon - independent_epsilon(pld(), 0.5, 3, 40) < 0.02
    assert told == pytest.approx([3 * 1e-3 / 5] * 40)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adam_bc", "muon", "muon_bc"])
def test_each_optimizer_learns_through_fit(optimizer):
    model, data = network(), {"x": torch.randn(256, 8)}
    before = error(model, data).mean()
    settings = {"population": 256, "noise_multiplier": 0.5, "delta": DELTA, "steps": 30}
    rate = 0.3 if optimizer == "sgd" else 0.01
    fit(model, error, data, optimizer=optimizer, learning_rate=rate, progress=False, **settings)
    assert error(model.cpu(), data).mean() < 0.3 * before


@pytest.mark.parametrize(
    ("given", "clipping"),
    [
        ({}, "flat"),
        ({"optimizer": "muon_bc"}, "flat"),
        ({"optimizer": "muon", "clipping": "per_matrix"}, "per_matrix"),
        ({"threshold": {"rule": "automatic"}}, "automatic"),
    ],
)
def test_a_default_clipping_does_not_count_as_set(given, clipping):
    training = Training(**given)
    assert training.clipping == training.model_dump(mode="json")["clipping"] == clipping
    assert training.model_dump(exclude_unset=True) == given
    assert Training(**training.model_dump()).model_dump() == training.model_dump()
