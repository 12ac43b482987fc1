"""Layers of one shape are measured together, and give what they would give one by one."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.bound import accumulator
from dplib.privacy.clipping.fast import collector
from tests.privacy.clipping.models import Net, squares
from tests.privacy.clipping.reference import (
    distance,
    reference_sum,
    relative_error,
    unit_gradients,
    without,
)

WIDTH, TOKENS = 16, 3


@pytest.fixture(params=[True, False], ids=["stacked", "one by one"], autouse=True)
def _either_way(request, monkeypatch):
    monkeypatch.setattr(collector, "_SMALL_ON_CPU", 2**30 if request.param else 0)


def fast_clipper(model, loss, batch, **options):
    clipper = Clipper(model, loss, stand_in_like(batch), **options)
    assert clipper.path == "fast", clipper.reason
    return clipper


def batch_norm():
    layer = nn.BatchNorm1d(TOKENS).eval()
    layer.running_mean.normal_()
    return layer


def tables(**settings):
    layers = nn.ModuleList(nn.Embedding(20, WIDTH, **settings) for _ in range(2))
    return Net(
        lambda m, x: x * m.a[0]((x[..., 0] > 0.5).long()) + m.a[1]((x[..., 1] > 0.5) * 1), a=layers
    )


def positions(**settings):
    table = nn.Embedding(20, WIDTH, **settings)
    return Net(lambda m, x: x * m.a(torch.tensor([1, 4, 1])), a=table)


def used_twice():
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    return nn.Sequential(*layers, layers[1])


def also_transposed():
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    return Net(lambda m, x: F.linear(m.a(x), m.a[0].weight.T), a=layers)


MODELS = {
    "linear": lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(35))),
    "norms that differ in eps": lambda: nn.Sequential(
        *(nn.LayerNorm(WIDTH, eps=eps) for eps in (1.0, 1e-5, 1.0, 1e-5))
    ),
    "norms that differ in statistics": lambda: nn.Sequential(batch_norm(), batch_norm()),
    "convolutions that differ in dilation": lambda: nn.Sequential(
        *(nn.Conv1d(TOKENS, TOKENS, 3, padding="same", dilation=step) for step in (1, 2, 1, 2))
    ),
    "tables": tables,
    "tables with padding": lambda: tables(padding_idx=1),
    "shared positions": positions,
    "shared positions with padding": lambda: positions(padding_idx=1),
    "a layer used twice": used_twice,
    "a weight also used transposed": also_transposed,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_sum_equals_the_float64_loop(name):
    model, batch = MODELS[name]().double(), {"x": torch.randn(7, TOKENS, WIDTH).double()}
    units = torch.tensor([0, 1, 2, 1, 3, 2, 4])
    computed = fast_clipper(model, squares, batch, clip_norm=0.01, style="per_matrix")(batch, units)
    expected = reference_sum(model, squares, batch, 0.01, units, "per_matrix")
    assert relative_error(computed.gradients, expected) < 1e-9


def test_a_frozen_coordinate_counts_in_no_norm():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))).double()
    batch, live = {"x": torch.randn(4, TOKENS, WIDTH).double()}, torch.rand(WIDTH, WIDTH) < 0.5
    clipper = fast_clipper(model, squares, batch, clip_norm=1.0).bounded_by(1.0, {"1.weight": live})
    expected = [(unit["1.weight"] * live).norm() for unit in unit_gradients(model, squares, batch)]
    torch.testing.assert_close(clipper(batch).norms[:, 2], torch.stack(expected))


def side_by_side(model, batch):
    """A loss whose gradient at the output of layer k is batch["g"][:, k]."""
    outputs = torch.stack([layer(batch["x"][:, k]) for k, layer in enumerate(model)], 1)
    return (outputs * batch["g"]).flatten(1).sum(1)


def cancel(x, g):
    x[:] = x[0] + 1e-2 * x
    g.sub_(g.mean(0)).mul_(1e3)


HARMS = {
    "zero": lambda x, g: (x.mul_(1e37), g.zero_()),
    "overflow": lambda x, g: g.mul_(1e30),
    "underflow": lambda x, g: (x.mul_(1e-30), g.mul_(1e33)),
    "cancellation": cancel,
    "nan": lambda x, g: g[0, 0].fill_(math.nan),
    "inf": lambda x, g: x[0, 0].fill_(math.inf),
}


@pytest.mark.parametrize("style", ["per_matrix", "automatic"])
@pytest.mark.parametrize("tokens", [2, 40], ids=["ghost", "instantiated"])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.usefixtures("_large_inputs_stay_fast")
def test_a_unit_that_is_extreme_in_one_layer_keeps_the_bound(harm, tokens, style):
    model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    batch = {key: torch.randn(4, 3, tokens, WIDTH) for key in "xg"}
    HARMS[harm](batch["x"][2, 1], batch["g"][2, 1])
    clipper = fast_clipper(model, side_by_side, batch, clip_norm=1.0, style=style)
    whole, rest = clipper(batch).gradients, clipper(without(batch, 2)).gradients

    counted = without(batch, 2) if harm in ("nan", "inf") else batch
    assert distance(whole, rest) <= 1 + 1e-5
    assert relative_error(whole, reference_sum(model, side_by_side, counted, style=style)) < 1e-3


@pytest.mark.parametrize("tokens", [2, 40], ids=["ghost", "instantiated"])
@pytest.mark.parametrize("harm", [None, "cancellation", "nan"])
def test_a_microbatch_that_is_summed_in_runs_counts_each_unit_once(harm, tokens, monkeypatch):
    monkeypatch.setattr(accumulator, "_MOST_UNITS", 3)
    model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    batch = {key: torch.randn(8, 3, tokens, WIDTH) for key in "xg"}
    for unit in (2, 3) if harm else ():
        HARMS[harm](batch["x"][unit, 1], batch["g"][unit, 1])
    computed = fast_clipper(model, side_by_side, batch, clip_norm=1.0)(batch).gradients
    counted = without(batch, [2, 3]) if harm == "nan" else batch
    assert relative_error(computed, reference_sum(model, side_by_side, counted)) < 1e-3
