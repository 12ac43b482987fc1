"""One unit moves the sum by at most the clip norm, whatever its values."""

import math

import pytest
import torch
from torch import nn

from dplib.privacy.clipping import Clipper, clipped_sum, stand_in_like
from tests.privacy.clipping.models import ROWS, Net, build, squares
from tests.privacy.clipping.reference import (
    distance,
    length,
    reference_sum,
    relative_error,
    unit_gradients,
    without,
)

STYLES = ["flat", "per_matrix", "automatic"]


def pulled(model, batch):
    """A loss whose gradient at the model's output is batch["g"]."""
    return (model(batch["x"]) * batch["g"]).flatten(1).sum(1)


def fast_clipper(model, loss, batch, **options):
    clipper = Clipper(model, loss, stand_in_like(batch), **{"clip_norm": 1.0} | options)
    assert clipper.path == "fast", clipper.reason
    return clipper


def true_norms(model, loss, batch):
    return torch.tensor(
        [length(unit) for unit in unit_gradients(model, loss, batch)], dtype=torch.float64
    )


@pytest.fixture(params=[1, 2], ids=["NumPy's Gram", "torch's Gram"])
def _either_gram(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "name", ["tied embeddings", "GPT-2 with padding", "CNN", "LSTM", "Bilinear", "scaled in place"]
)
def test_removing_a_unit_moves_the_sum_at_most_clip_norm(name, style):
    _, model, batch, loss = build(name)
    units = torch.tensor([0, 1, 0, 2, 3, 0])
    whole = clipped_sum(model, loss, batch, 0.01, units, style=style)
    for unit in range(4):
        rest = clipped_sum(
            model, loss, without(batch, units == unit), 0.01, units[units != unit], style=style
        )
        assert 0.005 < distance(whole, rest) <= 0.01 * (1 + 1e-9)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    "name",
    ["norms", "class token", "weight reused transposed", "CNN", "Bilinear", "scaled in place"],
)
def test_a_non_finite_unit_counts_as_zero(name, poison, style):
    _, model, batch, loss = build(name)
    units = torch.tensor([0, 1, 2, 1, 3, 2])
    batch["x"][3].view(-1)[:2] = torch.tensor([poison, -poison])
    batch["x"][3] *= poison
    result = Clipper(model, loss, stand_in_like(batch), clip_norm=0.1, style=style)(batch, units)
    expected = reference_sum(model, loss, without(batch, units == 1), 0.1, units[units != 1], style)
    assert relative_error(result.gradients, expected) < 1e-9
    assert result.norms.isfinite().all(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("microbatch_size", [1, None])
@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_either_a_bad_loss_or_a_bad_gradient_drops_the_whole_unit(broken, microbatch_size):
    def loss(model, batch):
        root = (model[0](batch["x"]).square().sum((1, 2)) * batch["scale"]).sqrt()
        return model[1](batch["x"]).sum((1, 2)) + root + batch["offset"]

    model = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)]).double()
    batch = {"x": torch.randn(4, 2, 16), "scale": torch.ones(4), "offset": torch.zeros(4)}
    batch = {key: x.double() for key, x in batch.items()}
    key, value = ("offset", math.inf) if broken == "loss" else ("scale", 0)
    batch[key][2] = value
    computed = clipped_sum(model, loss, batch, style="per_matrix", microbatch_size=microbatch_size)
    expected = reference_sum(model, loss, without(batch, 2), style="per_matrix")
    assert relative_error(computed, expected) < 1e-9


@pytest.mark.usefixtures("_either_gram")
@pytest.mark.parametrize("microbatch_size", [1, None])
@pytest.mark.parametrize("tokens", [2, 64], ids=["ghost", "instantiated"])
@pytest.mark.parametrize(
    ("activation", "gradient"),
    [
        (1e-30, 1e33),
        (1e33, 1e-30),
        (1e-22, 1e23),
        (1e15, 1e15),
        (1e25, 1),
        (1e-12, 1e-13),
        (1e38, 0),
    ],
)
@pytest.mark.usefixtures("_large_inputs_stay_fast")
def test_extreme_scales_are_measured_and_clipped(activation, gradient, tokens, microbatch_size):
    model = nn.Linear(64, 128, bias=False)
    nn.init.zeros_(model.weight)
    batch = {"x": torch.rand(4, tokens, 64), "g": torch.randn(4, tokens, 128)}
    batch["x"][1] *= activation
    batch["g"][1] *= gradient
    result = fast_clipper(model, pulled, batch, style="automatic")(batch, None, microbatch_size)
    expected = true_norms(model, pulled, batch)
    torch.testing.assert_close(result.norms[:, 0], expected, rtol=1e-5, atol=0)
    expected = reference_sum(model, pulled, batch, style="automatic")
    assert relative_error(result.gradients, expected) < 1e-5


@pytest.mark.parametrize("microbatch_size", [1, None])
def test_float64_values_whose_squares_overflow_are_clipped(microbatch_size):
    model = nn.Linear(32, 32).double()
    batch = {key: torch.randn(3, 2, 32, dtype=torch.float64) for key in "xg"}
    expected = reference_sum(model, pulled, batch)
    batch["g"][0] *= 1e250
    computed = clipped_sum(model, pulled, batch, microbatch_size=microbatch_size)
    assert relative_error(computed, expected) < 1e-9


def test_a_weight_too_small_for_float32_is_not_rounded_up():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    for size in torch.linspace(1e38, 3e38, 20):
        batch = {"x": size.view(1, 1), "g": torch.ones(1, 1)}
        assert length(clipped_sum(model, pulled, batch, 3e-7)) <= 3e-7 * (1 + 1e-6)


@pytest.mark.usefixtures("_either_gram")
@pytest.mark.parametrize("tokens", [2, 16])
@pytest.mark.parametrize("spread", [1, 0.3, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6])
@pytest.mark.parametrize("kind", ["linear", "embedding", "twice"])
def test_cancelling_positions_are_never_underestimated(kind, spread, tokens):
    rows, width = 16, 256
    g = 1e3 * torch.randn(rows, tokens, width)
    x = torch.randn(rows, 1, width) + spread * torch.randn(rows, tokens, width)
    model = nn.Linear(width, width, bias=False)
    g -= g.mean(1, keepdim=True)
    if kind == "embedding":
        model, x = nn.Embedding(99, width), torch.full((rows, tokens), 7)
        g += 1e3 * spread * torch.randn_like(g)
    if kind == "twice":
        model = Net(lambda m, x: torch.cat([m.a(x[:, :1]), m.a(x[:, 1:])], 1), a=model)
    batch = {"x": x, "g": g}

    result = fast_clipper(model, pulled, batch, clip_norm=0.01)(batch)
    ratios = result.norms[:, 0] / true_norms(model, pulled, batch)
    assert ratios.min() > 1 - 1e-6
    assert ratios.max() < 1 + 1e-4
    assert relative_error(result.gradients, reference_sum(model, pulled, batch, 0.01)) < 1e-4


def test_the_norm_of_a_long_float32_gradient_does_not_drift():
    model = nn.Linear(2000, 2000, bias=False)
    batch = {"x": torch.full((1, 2000), 0.1), "g": torch.full((1, 2000), 1.1)}
    assert length(clipped_sum(model, pulled, batch)) == pytest.approx(1, rel=2e-6)


@pytest.mark.parametrize("name", ["GPT-2 with padding", "CNN", "norms", "LSTM"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_keeps_the_bound_to_float32_precision(name):
    _, model, batch, loss = build(name)
    model, batch = (
        model.float(),
        {k: x.float() if x.is_floating_point() else x for k, x in batch.items()},
    )
    if name == "LSTM":
        model = Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True))
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=0.01, autocast=True)
    assert clipper.path == "loop"
    computed = clipper(batch).gradients
    assert {gradient.dtype for gradient in computed.values()} == {torch.float32}
    assert 1e-4 < relative_error(computed, reference_sum(model, loss, batch, 0.01)) < 0.1

    twins = {key: x[[0, 0]] for key, x in batch.items()}
    assert length(clipper(twins).gradients) == pytest.approx(0.02, rel=2e-5)


def test_bfloat16_weights_are_summed_in_float32():
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4)).bfloat16()
    batch = {"x": torch.randn(1, 3, 32).bfloat16().expand(ROWS, -1, -1)}
    computed = fast_clipper(model, squares, batch, clip_norm=0.01)(batch).gradients
    assert length(computed) == pytest.approx(ROWS * 0.01, rel=2e-5)


def test_the_callers_autocast_does_not_reach_the_norms():
    model, batch = nn.Linear(32, 32), {"x": torch.randn(4, 2, 32)}
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        computed = clipped_sum(model, squares, batch, 0.01)
    assert relative_error(computed, reference_sum(model, squares, batch, 0.01)) < 1e-5
