"""Spectral norms: exact on the fast path, and with vectors that follow from the weights alone."""

import copy

import pytest
import torch
from torch import nn

import dplib
from dplib.privacy.clipping import Clipper, stand_in_like
from tests.privacy.clipping.models import ROWS, Net, built, floats, squares
from tests.privacy.clipping.reference import reference_sum, relative_error

NORMS = {"hook": nn.utils.spectral_norm, "parametrization": nn.utils.parametrizations.spectral_norm}
UNITS = torch.tensor([7, 3, 7, 9, 5, 9])

every_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)


def convolutions(norm):
    """A formed gradient, a ghost norm, and a matrix that is not along the first axis."""
    layers = [nn.Conv2d(2, 32, 2), nn.Conv2d(32, 32, 2), nn.ConvTranspose2d(32, 2, 2)]
    return nn.Sequential(*(part for layer in layers for part in (norm(layer), nn.Tanh())))


def used_twice(norm):
    return Net(lambda m, x: m.a(m.a(x).tanh()), a=norm(nn.Linear(32, 32), n_power_iterations=3))


CASES = {
    "convolutions": (convolutions, lambda: floats(2, 3, 4)),
    "used twice": (used_twice, lambda: floats(2, 32)),
    "table": (lambda norm: norm(nn.Embedding(40, 8)), lambda: {"x": torch.randint(40, (ROWS, 3))}),
}


def case(name, norm):
    model, batch = CASES[name]
    return built(lambda: model(norm), batch, squares)


def after_one_iteration(model, batch):
    """A copy whose vectors torch has moved once for each layer, and which then keeps them."""
    other = copy.deepcopy(model)
    for layer in other.modules():
        layer.register_forward_hook(lambda layer, *_: layer.eval() and None)
    with torch.no_grad():
        other(batch["x"])
    return other


@every_norm
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("units", [None, UNITS], ids=["rows", "units"])
def test_the_sum_equals_the_float64_loop_after_one_power_iteration(name, norm, units, caplog):
    model, batch, loss = case(name, norm)
    expected = reference_sum(after_one_iteration(model, batch), loss, batch, 1e-3, units)
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=1e-3)
    assert clipper.path == "fast", clipper.reason
    for microbatch_size in (None, 4):
        assert relative_error(clipper(batch, units, microbatch_size).gradients, expected) < 1e-9
    assert "one unit at a time" not in caplog.text


@every_norm
@pytest.mark.parametrize(("rows", "microbatch_size"), [(0, None), (ROWS, None), (ROWS, 1)])
def test_the_vectors_take_one_iteration_whatever_the_batch(norm, rows, microbatch_size):
    model, batch, loss = case("convolutions", norm)
    expected = dict(after_one_iteration(model, batch).named_buffers())
    assert relative_error(dict(model.named_buffers()), expected) > 0.01
    dplib.clipped_sum(model, loss, {"x": batch["x"][:rows]}, microbatch_size=microbatch_size)
    assert relative_error(dict(model.named_buffers()), expected) < 1e-12
