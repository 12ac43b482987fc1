"""Ways to the same sum that only large layers take, and that the checks' few rows may not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.fast import products
from dplib.privacy.clipping.fast.convolutions import Windows
from tests.privacy.clipping.layer_models import recomputed
from tests.privacy.clipping.models import Net, bare, built, floats, squares
from tests.privacy.clipping.reference import length, reference_sum, relative_error, without

UNITS = torch.tensor([7, 3, 7, 9, 5, 9])
CLIP_NORM = 1e-3


def clipper_of(model, loss, batch):
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason
    return clipper


def spy_on(monkeypatch, owner, name):
    """Return the list that gets the arguments of each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def twice():
    return Net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Conv1d(96, 96, 3, padding="same"))


def repeated():
    return nn.Sequential(*(nn.Conv1d(96, 96, 3, padding=1) for _ in range(2)))


CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(64, 32, 5, padding=1), (64, 12)),
    "2d": (lambda: nn.Conv2d(64, 96, (4, 3), (2, 1), (1, 0)), (64, 9, 8)),
    "3d": (lambda: nn.Conv3d(32, 32, (1, 2, 6), (1, 2, 3), (0, 0, 2)), (32, 2, 2, 18)),
    "transposed": (lambda: nn.ConvTranspose1d(32, 64, 6, 2, 2, output_padding=1), (32, 9)),
    "used twice": (twice, (96, 12)),
    "stacked": (repeated, (96, 12)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_overlapping_windows_give_the_sum_of_the_float64_loop(name, monkeypatch):
    build, shape = CONVOLUTIONS[name]
    model, batch, loss = built(build, lambda: floats(*shape), squares)
    clipper, made = clipper_of(model, loss, batch), spy_on(monkeypatch, Windows, "_covered")
    for units in (None, UNITS):
        expected = reference_sum(model, loss, batch, CLIP_NORM, units)
        assert relative_error(clipper(batch, units).gradients, expected) < 1e-9
        assert made
        made.clear()


@pytest.mark.parametrize("pixels", [12, 13], ids=["all seen", "the last unseen"])
def test_windows_keep_huge_tiny_and_broken_rows_to_themselves(pixels):
    def loss(model, batch):
        return model(batch["x"]).mean((1, 2)) * batch["scale"]

    model, batch, _ = built(lambda: nn.Conv1d(64, 32, 6, 2), lambda: floats(64, pixels), loss)
    batch["scale"] = torch.tensor([1, 1e25, 1e-25, 1, 1, 0])
    model, batch = model.float(), {key: x.float() for key, x in batch.items()}
    clean = without(batch, [3] if pixels == 12 else [])
    batch["x"][3, 0, -1] = math.nan
    expected = reference_sum(model, loss, clean, CLIP_NORM)
    assert relative_error(clipper_of(model, loss, batch)(batch).gradients, expected) < 1e-5


def wide():
    def forward(m, x):
        x = recomputed(m.a, m.first(x).relu_())
        return F.linear(x.transpose(0, 1), m.w[:, ::2], m.b[::2]).transpose(0, 1)

    parts = {"first": nn.Linear(8, 640), "a": nn.Linear(640, 512)}
    return Net(forward, w=bare(64, 1024), b=bare(128), **parts)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_gives_the_sum_of_the_float64_loop_from_the_same_shapes_in_any_batch(monkeypatch):
    model, batch, loss = built(wide, lambda: floats(100, 8), squares)
    model, batch = model.float(), {"x": batch["x"].float()}
    clipper, calls = clipper_of(model, loss, batch), spy_on(monkeypatch, products, "_by_onednn")
    shapes = []
    for rows in (batch, without(batch, [0])):
        expected = reference_sum(model, loss, rows, CLIP_NORM)
        assert relative_error(clipper(rows).gradients, expected) < 1e-4
        shapes.append({(inputs.shape, weight.shape) for inputs, weight, *_ in calls})
        calls.clear()
    assert shapes[0] == shapes[1]
    assert len(shapes[0]) >= 3  # a forward pass, a backward pass and a sum


def test_a_doubtful_gradient_is_added_as_it_was_measured_in_whatever_order_a_gpu_sums(monkeypatch):
    def loss(model, batch):
        return (model(batch["ids"])[..., 0] * batch["scales"]).sum(1)

    torch.manual_seed(0)
    index_add = torch.Tensor.index_add_

    def in_any_order(table, dim, ids, rows):
        order = torch.randperm(len(ids))
        return index_add(table, dim, ids[order], rows[order])

    scales = torch.tensor([[1e30, 1, -1e30], [0, 0, 0]])
    batch = {"ids": torch.ones(2, 3, dtype=torch.long), "scales": scales}
    clipper = clipper_of(nn.Embedding(50, 4), loss, batch)
    monkeypatch.setattr(torch.Tensor, "index_add_", in_any_order)
    assert max(length(clipper(batch).gradients) for _ in range(20)) <= CLIP_NORM
