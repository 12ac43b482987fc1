"""Models that magnify rounding on real rows, though not on the example batch, keep the bound."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dplib.privacy.clipping import Clipper, stand_in_like
from tests.privacy.clipping.models import Net, squares, stepwise
from tests.privacy.clipping.reference import distance, reference_sum, relative_error, without

CLIP_NORM = 0.01


def frozen(layer, **gains):
    for name, gain in gains.items():
        getattr(layer, name).data *= gain
    return layer.requires_grad_(False)


def reservoir():
    """The example batch's inputs calm it, and faint ones leave it chaotic."""
    return frozen(nn.RNN(4, 64, batch_first=True), weight_ih_l0=300, weight_hh_l0=8)


def own_steps(m, x, cut_every=None):
    state = x.new_zeros(len(x), 64)
    for place, step in enumerate(x.unbind(1)):
        state = state.detach() if cut_every and place % cut_every == 0 else state
        state = (m.a(step) + state @ m.b.weight.T).tanh()
    return state


def own(forward, trains=False, **parts):
    steps = {"a": frozen(nn.Linear(4, 64), weight=80), "b": frozen(nn.Linear(64, 64), weight=9)}
    return Net(forward, **{key: x.requires_grad_(trains) for key, x in steps.items()}, **parts)


def read_out(encoder):
    return nn.Sequential(encoder, nn.Linear(64, 4))


def burnt_in(m, x):
    with torch.no_grad():
        _, state = m.a(x[:, :-2])
    return m.a(x[:, -2:], state)[0]


def gated(m, x):
    return own_steps(m, x * m.gate(x[:, :1]).sigmoid().add(1))


def decoder(m, x):
    return m.a(x, m.first(x[:, 0])[None])[0]


def shifted(m, x):
    return m.a(F.pad(x + 1e-4 * m.offset(x), (0, 0, 1, 0)))[0]


RECURRENCES = {
    "frozen layer": ("loop", lambda: read_out(Net(lambda m, x: m.a(x)[0], a=reservoir()))),
    "frozen cell": (
        "loop",
        lambda: read_out(Net(stepwise, a=frozen(nn.RNNCell(4, 64), weight_ih=300, weight_hh=8))),
    ),
    "frozen steps": ("loop", lambda: read_out(own(own_steps))),
    "truncated steps": ("loop", lambda: own(lambda m, x: own_steps(m, x, 2), trains=True)),
    "burn-in": ("loop", lambda: Net(burnt_in, a=reservoir().requires_grad_())),
    "frozen steps after a gate": ("fast", lambda: own(gated, gate=nn.Linear(4, 4))),
    "frozen decoder": ("fast", lambda: Net(decoder, a=reservoir(), first=nn.Linear(4, 64))),
    "shifted inputs": ("fast", lambda: Net(shifted, a=reservoir(), offset=nn.Linear(4, 4))),
}


def moved_by_the_last_unit(clipper, batch):
    """Without the fourth unit, the third is alone in its micro-batch, and is rounded otherwise."""
    return distance(*(clipper(rows, None, 2).gradients for rows in (batch, without(batch, 3))))


def raised(model, batch):
    """A loss so large that only the watch on the steps can show their growth."""
    return squares(model, batch) + 1e12 * batch["far"]


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_frozen_or_truncated_recurrence_keeps_the_bound(name):
    path, build = RECURRENCES[name]
    batch = {"x": 1e-3 * torch.randn(4, 100, 4), "far": torch.ones(4)}
    example_batch = stand_in_like(batch) | {"far": torch.zeros(3)}
    clipper = Clipper(build(), raised, example_batch, clip_norm=CLIP_NORM)
    assert moved_by_the_last_unit(clipper, batch) == pytest.approx(CLIP_NORM, rel=1e-3)
    assert clipper.path == path, clipper.reason
    assert path == "fast" or "a recurrence passes on no gradient" in clipper.reason


@pytest.mark.parametrize("weights", [1, 7])
def test_a_few_steep_layers_keep_the_bound(weights):
    layers = [Net(lambda m, x: m.a(x).sin(), a=nn.Linear(64, 64)) for _ in range(weights)]
    model, batch = nn.Sequential(*layers * (7 // weights)), {"x": torch.randn(4, 64)}
    clipper = Clipper(model, squares, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast"
    for layer in layers:
        layer.a.weight.data *= 30  # as a training might
    assert moved_by_the_last_unit(clipper, batch) == pytest.approx(CLIP_NORM, rel=1e-3)


def test_calm_frozen_steps_that_pass_on_a_gradient_need_one_pass():
    def loss(model, batch):
        passes.append(len(batch["x"]))
        outputs = checkpoint(gated, model, batch["x"], use_reentrant=False)
        return torch.where(outputs > 0, outputs, outputs.square()).mean(1)

    steps = {"a": frozen(nn.Linear(4, 64)), "b": frozen(nn.Linear(64, 64))}
    model, passes = Net(None, gate=nn.Linear(4, 4), **steps).double(), []
    batch = {"x": torch.randn(4, 12, 4, dtype=torch.float64)}
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    expected = reference_sum(model, loss, batch, CLIP_NORM)
    passes.clear()
    assert relative_error(clipper(batch).gradients, expected) < 1e-9
    assert passes == [4]


def test_constants_and_draws_that_take_a_recurrences_shape_stay_on_the_fast_path():
    def loss(model, batch):
        mean, scale = torch.broadcast_tensors(model(batch["x"])[0], torch.tensor(0.5))
        return (mean + scale * torch.randn_like(mean)).square()

    example_batch = stand_in_like({"x": torch.randn(4, 3, 4)})
    clipper = Clipper(nn.GRU(4, 4, batch_first=True), loss, example_batch, clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason


def attending(m, x):
    return m.h(m.a(m.e(torch.cat([x, x[..., 1:2] * m.scale(x[..., 1:2])], 2))).mean(1))


def encoder():
    """Its input needs a gradient before it meets a weight, as one beside an embedding does."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    parts = {"scale": nn.Linear(1, 1), "e": nn.Linear(17, 32), "h": nn.Linear(32, 3)}
    return Net(attending, a=layer, **parts), torch.eye(16)[0].long() * 300_000


def normalised():
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 3)), 10**8


@pytest.mark.parametrize(
    ("build", "dtype"),
    [(encoder, torch.float32), (normalised, torch.float32), (normalised, torch.long)],
)
@pytest.mark.parametrize("first", [0, 2], ids=["every unit", "one unit"])
def test_unscaled_inputs_keep_the_bound(build, dtype, first):
    def loss(model, batch):
        return model(batch["x"].float()).sub(1).square()

    (model, offset), batch = build(), {"x": torch.randn(4, 8, 16).to(dtype)}
    batch["x"][first : 3 if first else 4] += offset
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason
    assert moved_by_the_last_unit(clipper, batch) == pytest.approx(CLIP_NORM, rel=1e-3)


@pytest.mark.parametrize(("offset", "spread"), [(100, 0.01), (30, 0.003), (1e7, 1)])
@pytest.mark.parametrize("has_gaps", [False, True], ids=["whole", "with gaps"])
def test_inputs_that_hardly_vary_keep_the_bound(offset, spread, has_gaps):
    def loss(model, batch):
        return model(batch["x"].nan_to_num(offset)).sub(1).square()

    layers = nn.Conv1d(8, 16, 3), nn.GroupNorm(16, 16), nn.Flatten(), nn.Linear(16 * 14, 3)
    batch = {"x": offset + spread * torch.randn(4, 8, 16)}
    if has_gaps:
        batch["x"][:, 0, 0] = torch.nan
    clipper = Clipper(nn.Sequential(*layers), loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason
    assert moved_by_the_last_unit(clipper, batch) == pytest.approx(CLIP_NORM, rel=1e-3)


@pytest.mark.parametrize("part", [torch.real, torch.imag, torch.abs])
def test_complex_inputs_that_hardly_vary_keep_the_bound(part):
    def loss(model, batch):
        return model(part(batch["x"])).sub(1).square()

    layers = nn.Conv1d(8, 16, 3), nn.GroupNorm(16, 16), nn.Flatten(), nn.Linear(16 * 14, 3)
    level, varied = 100 + 0.01 * torch.randn(4, 8, 16), 20 * torch.randn(4, 8, 16)
    ways = {
        torch.real: torch.complex(level, varied),
        torch.imag: torch.complex(varied, level),
        torch.abs: torch.polar(level, varied),
    }
    batch = {"x": ways[part]}
    clipper = Clipper(nn.Sequential(*layers), loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason
    assert moved_by_the_last_unit(clipper, batch) == pytest.approx(CLIP_NORM, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_nearly_blank_quantized_row_has_a_pass_of_its_own():
    def loss(model, batch):
        passes.append(len(batch["x"]))
        return model(batch["x"].dequantize()).square()

    def quantized(rows):
        return {"x": torch.quantize_per_tensor(torch.tensor(rows).float(), 1, 0, torch.quint8)}

    passes, stand_in = [], quantized([[1, 0, 2], [0, 2, 1], [2, 0, 0]])
    clipper = Clipper(nn.Linear(3, 1), loss, stand_in, clip_norm=CLIP_NORM)
    passes.clear()
    clipper(quantized([[0, 90, 255], [250, 251, 250], [7, 3, 0]]))
    assert passes == [3, 1]


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.uint64]
)
def test_a_nearly_blank_image_of_small_integers_has_a_pass_of_its_own(dtype):
    def loss(model, batch):
        passes.append(len(batch["x"]))
        return model(batch["x"].float()).square()

    batch, passes = {"x": torch.tensor([[0, 90, 255], [250, 251, 250], [7, 3, 0]], dtype=dtype)}, []
    clipper = Clipper(nn.Linear(3, 1), loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    passes.clear()
    clipper(batch)
    assert passes == [3, 1]


def test_inputs_may_be_stored_in_eight_bits():
    def loss(model, batch):
        return model(batch["x"].float()).square()

    model, batch = nn.Linear(4, 1), {"x": torch.randn(5, 4).to(torch.float8_e4m3fn)}
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason
    expected = reference_sum(
        model, lambda m, b: m(b["x"]).square(), {"x": batch["x"].float()}, CLIP_NORM
    )
    assert relative_error(clipper(batch).gradients, expected) < 1e-5


def test_only_a_large_value_that_reaches_a_layer_costs_a_pass():
    def loss(model, batch):
        passes.append(len(batch["x"]))
        return (model(batch["x"] / 1e4) - batch["y"]).abs()

    model, passes = nn.Linear(4, 1), []
    batch, units = (
        {"x": 1e4 * torch.randn(7, 4), "y": 1e6 * torch.randn(7, 1)},
        torch.arange(7) // 2,
    )
    batch["x"][3, 0] = 1e9
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    expected = reference_sum(model, loss, batch, CLIP_NORM, units)
    passes.clear()
    assert relative_error(clipper(batch, units).gradients, expected) < 1e-5
    assert passes == [7, 2]
