"""Ways of mixing rows that leave the stand-in's losses as they are, and show only on real rows."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from dplib.errors import InputError
from dplib.privacy.clipping import Clipper, clipped_sum, stand_in_like
from tests.privacy.clipping.reference import distance, reference_sum, relative_error, without

ROWS = 24


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = {"main": nn.Linear(4, 3), "side": nn.Linear(4, 2), "lstm": nn.LSTM(4, 4)}
    return nn.ModuleDict(layers).double()


@pytest.fixture
def batch():
    torch.manual_seed(1)
    x = torch.randn(ROWS, 3, 4).double()
    x[0] = 1e3 * x[0].abs() + 100
    return {"x": x, "y": torch.randint(3, (ROWS,)), "length": torch.randint(1, 4, (ROWS,))}


def classify(model, batch, x=None):
    x = batch["x"].mean(1) if x is None else x
    return F.cross_entropy(model.main(x), batch["y"], reduction="none")


def stacked_views(model, batch):
    first, second = model.side(torch.cat([batch["x"][:, 0], batch["x"][:, 1]])).chunk(2)
    return classify(model, batch) + (batch["y"] == 2) * (first - second).square().sum(1)


def time_major(model, batch):
    steps = model.side(batch["x"].transpose(0, 1).flatten(0, 1)).view(3, -1, 2)
    return torch.where(batch["y"] == 2, steps.square().sum((0, 2)), classify(model, batch))


def counted_by_shape(model, batch):
    return classify(model, batch) * len(batch["y"]) / max(len(batch["y"][batch["y"] != 2]), 1)


def trimmed_to_the_longest(model, batch):
    longest = 1 + (batch["x"][:, 0, 0] > 100).long().max()
    return classify(model, batch, batch["x"][:, :longest].mean(1))


def with_capacity(running_count):
    def loss(model, batch):
        chosen = (batch["x"][:, 0, :2] > 0).long()
        kept = (running_count(chosen) <= 5).double()
        return classify(model, batch) + (kept * model.side(batch["x"][:, 0])).square().sum(1)

    return loss


def shrink(gradient):
    return gradient * (50 / gradient.norm()).clamp(max=1)


def hooked(model, batch):
    hidden = model.side(batch["x"][:, 0])
    hidden.register_hook(shrink)
    return hidden.square().sum(1)


class Shrink(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: shrink(gradient))


def own_backward(model, batch):
    return Shrink.apply(model.side(batch["x"][:, 0])).square().sum(1)


def encode(model, batch):
    packed = pack_padded_sequence(batch["x"], batch["length"], True, enforce_sorted=False)
    return model.lstm(packed)[1][0][0]


@pytest.mark.parametrize(
    "loss",
    [
        stacked_views,
        time_major,
        counted_by_shape,
        trimmed_to_the_longest,
        with_capacity(lambda x: x.cumsum(axis=0)),
        with_capacity(lambda x: x.T.cumsum(1).T),
        with_capacity(lambda x: x[None].cumsum(1)[0]),
        hooked,
        own_backward,
        lambda model, batch: classify(model, batch, encode(model, batch)),
    ],
)
def test_it_is_still_exact(loss, model, batch):
    expected = reference_sum(model, loss, batch)
    assert relative_error(clipped_sum(model, loss, batch), expected) < 1e-9


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hook_added_after_the_checks_never_sees_a_whole_batch(model, batch):
    clipper, rows = Clipper(model, classify, stand_in_like(batch), clip_norm=1), []
    assert clipper.path == "fast"
    model.main.register_full_backward_pre_hook(lambda _, grads: rows.append(len(grads[0])))
    clipper(batch)
    assert rows == [1] * ROWS


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_what_one_unit_leaves_in_an_attribute_reaches_neither_another_nor_the_user(
    kind, model, batch
):
    def loss(model, batch):
        if batch["length"].max() > 1:  # never on the stand-in
            model.peak = kind(max(int(model.peak), int(batch["x"].abs().max())))
        return classify(model, batch, batch["x"].mean(1) / model.peak)

    batch["length"][:], sums = 2, []
    for rows in (batch, without(batch, 0)):
        model.peak = kind(1)
        sums.append(clipped_sum(model, loss, rows))
        assert model.peak == 1
    assert distance(*sums) <= 1 + 1e-9


@pytest.mark.parametrize("kind", ["attribute", "buffer"])
def test_state_that_a_later_unit_sets_back_is_still_refused(kind, model, batch):
    if kind == "buffer":
        model.register_buffer("scale", torch.ones((), dtype=torch.float64))
    else:
        model.scale = 1.0

    def loss(model, batch):
        losses = float(model.scale) * classify(model, batch)
        wanted = 0.01 if float(batch["x"].max()) > 100 else 1.0
        if wanted != float(model.scale):
            model.scale = model.scale.fill_(wanted) if kind == "buffer" else wanted
        return losses

    with pytest.raises(InputError, match=f"changes {kind} 'scale'"):
        clipped_sum(model, loss, batch)


def test_a_table_made_in_inference_mode_is_no_obstacle(model, batch):
    expected = clipped_sum(model, classify, batch)
    with torch.inference_mode():
        model.table = torch.ones(3)
    assert distance(clipped_sum(model, classify, batch), expected) == 0


def test_a_shared_draw_that_is_read_into_python_takes_the_loop(model, batch):
    def loss(model, batch):
        return classify(model, batch) * torch.rand(1).item()

    assert "random draw" in Clipper(model, loss, stand_in_like(batch), clip_norm=1).reason


def contrastive(model, batch):
    codes = encode(model, batch)
    return F.cross_entropy(codes @ codes.T, torch.arange(len(codes)), reduction="none")


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (contrastive, "rest of the batch"),
        (lambda m, b: classify(m, b) * (1 + (random.random() < 1e-9)), "other than torch's"),
        (lambda m, b: F.embedding(b["y"], m.main.weight, max_norm=1e9).sum(1), "max_norm=None"),
    ],
)
def test_it_is_refused(loss, message, model, batch):
    with pytest.raises(InputError, match=message):
        clipped_sum(model, loss, batch)
