import copy
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from dplib.optim import muon
from dplib.optim.muon import MuonOptimizer, extrapolate, orthogonalize
from dplib.optim.scheduled import ScheduledOptimizer, lr_factor
from dplib.params.training import Muon, Training


def network(*hidden):
    return nn.Sequential(*hidden, nn.Linear(2, 2))


def random_gradients(model):
    return {name: torch.randn_like(weight) for name, weight in model.named_parameters()}


def normal_quadrature(dimensions, points):
    """Gauss-Hermite nodes and weights for a standard normal vector."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    grid = np.array([*itertools.product(range(points), repeat=dimensions)])
    return torch.tensor(nodes[grid]), torch.tensor((weights / weights.sum())[grid].prod(1))


def test_halving_the_noise_divides_the_bias_by_4_and_the_corrected_bias_by_16():
    clean = torch.tensor([[[0.4, 0, 0], [0, 0.2, 0]]], dtype=torch.float64)
    nodes, weights = normal_quadrature(6, 3)  # exact up to the fifth power of rho
    draws = nodes.view(-1, 2, 3)
    noise, probe = draws.repeat_interleave(len(draws), 0), draws.repeat(len(draws), 1, 1)

    def bias(values, weights):
        return float((weights @ values.flatten(1) - orthogonalize(clean, Muon()).flatten()).norm())

    plain, corrected = [], []
    for rho in (0.01, 0.005):
        plain.append(bias(orthogonalize(clean + rho * draws, Muon()), weights))
        estimates = extrapolate(clean + rho * noise, [rho * probe], Muon())
        corrected.append(bias(estimates, weights.outer(weights).flatten()))
    assert plain == pytest.approx([1.64e-3, 4.10e-4], rel=0.01)
    assert corrected == pytest.approx([5.10e-6, 3.13e-7], rel=0.05)
    assert plain[0] / plain[1] == pytest.approx(4, abs=0.05)
    assert corrected[0] / corrected[1] == pytest.approx(16, abs=0.7)


def test_iterations_and_probes_are_as_many_as_the_settings_ask(monkeypatch):
    once = orthogonalize(torch.full((1, 1, 1), 0.5), Muon(degree=1, iterations=1))
    assert once.item() == pytest.approx(1.5 * 0.5 - 0.5 * 0.5**3)
    drawn = []
    monkeypatch.setattr(muon, "extrapolate", lambda m, probes, _: drawn.extend(probes) or m)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    with torch.no_grad():
        MuonOptimizer(model, Muon(probes=3), True).step({"0.weight": torch.ones(3, 3)}, 0.1, 1.0)
    assert len({probe.sum().item() for probe in drawn}) == 3


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_probes_are_as_large_as_the_noise_that_q_meets(nesterov, monkeypatch):
    met = []
    monkeypatch.setattr(muon, "orthogonalize", lambda m, _: met.append(m.clone()) or 0 * m)
    model = network(nn.Linear(200, 200))
    rule = MuonOptimizer(model, Muon(nesterov=nesterov), corrected=True)
    for noise_std in (0.5, 0.5, 2.0, 0.1, 1.0, 1.0):
        rho = rule.probe_std(noise_std)
        with torch.no_grad():
            rule.step({"0.weight": noise_std * torch.randn(200, 200)}, 0.1, noise_std)
        plus, minus, centre = met[-3:]
        assert_close(plus + minus, 2 * centre)
        for measured in (centre.std(), (plus - centre).std()):
            assert measured == pytest.approx(rho, rel=0.015)
        assert abs(torch.cosine_similarity(centre.flatten(), (plus - centre).flatten(), 0)) < 0.02
        assert rule.momenta["0.weight"].var() == pytest.approx(float(rule.variance), rel=0.03)


@pytest.mark.parametrize("t", [1, 2, 30])
def test_constant_noise_gives_the_closed_forms(t):
    def probe_std(**options):
        model = network(nn.Linear(2, 2))
        rule = MuonOptimizer(model, Muon(momentum=beta, **options), corrected=True)
        for _ in range(t - 1):
            with torch.no_grad():
                rule.step(random_gradients(model), 0.1, s)
        return rule.probe_std(s)

    beta, s = 0.9, 0.3
    assert probe_std() == pytest.approx(s * math.sqrt((1 - beta ** (2 * t)) / (1 - beta**2)))
    earlier = beta**4 * (1 - beta ** (2 * t - 2)) / (1 - beta**2)
    assert probe_std(nesterov=True) == pytest.approx(s * math.sqrt((1 + beta) ** 2 + earlier))
    assert probe_std(probe_scale="fresh") == pytest.approx(s)


@pytest.mark.parametrize("noise_std", [0.0, 0.5])
def test_the_correction_needs_noise_and_never_reaches_the_momentum(noise_std):
    model = network(nn.Linear(3, 5), nn.Conv2d(2, 4, 3))
    twin = copy.deepcopy(model)
    plain = ScheduledOptimizer(model, Training(optimizer="muon"))
    corrected = ScheduledOptimizer(twin, Training(optimizer="muon_bc", muon=Muon(probes=2)))
    for step in range(4):
        gradients = random_gradients(model)
        for updater in (plain, corrected):
            updater.step(step, gradients, noise_std)
    assert_close(plain.muon.momenta, corrected.muon.momenta, rtol=0, atol=0)
    for name, weight in plain.weights.items():
        same = noise_std == 0 or name not in ("0.weight", "1.weight")
        assert torch.equal(weight, corrected.weights[name]) == same


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
def test_with_matching_options_it_follows_torch(nesterov, scaling):
    model = network(*(nn.Linear(*shape) for shape in [(8, 32), (32, 8), (8, 32), (12, 16)]))
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    options = Muon(
        polynomial="jordan",
        normalization="plain",
        nesterov=nesterov,
        shape_scaling=scaling,
        adam_learning_rate=0.003,
    )
    training = Training(steps=8, optimizer="muon", weight_decay=0.5, muon=options)
    ours, matrices = ScheduledOptimizer(model, training), [layer.weight for layer in twin[:-1]]
    rest = [*(layer.bias for layer in twin), twin[-1].weight]
    theirs = {
        0.01: torch.optim.Muon(matrices, weight_decay=0.5, nesterov=nesterov, adjust_lr_fn=scaling),
        0.003: torch.optim.AdamW(rest, weight_decay=0.5),
    }
    for step in range(8):
        gradients = random_gradients(model)
        for name, weight in twin.named_parameters():
            weight.grad = gradients[name].clone()
        ours.step(step, gradients)
        for rate, optimizer in theirs.items():
            optimizer.param_groups[0]["lr"] = rate * lr_factor(step, 8)
            optimizer.step()
    for got, expected, first in zip(*(m.parameters() for m in (model, twin, start)), strict=True):
        # torch iterates in bfloat16
        assert (got - expected).norm() < 0.02 * (expected - first).norm()


def test_gpt2s_layout_takes_the_same_step_as_a_linear_layer():
    gradient, steps = torch.randn(12, 3), []
    for layer, turn in ((nn.Linear(3, 12), torch.clone), (Conv1D(12, 3), torch.t)):
        nn.init.zeros_(layer.weight)
        rule = MuonOptimizer(network(layer), Muon(shape_scaling="original"), corrected=False)
        with torch.no_grad():
            rule.step({"0.weight": turn(gradient)}, 1.0, 0.0)
        steps.append(turn(layer.weight))
    assert_close(*steps)
    assert torch.linalg.svdvals(steps[0]).tolist() == pytest.approx([2, 2, 2], abs=0.01)
