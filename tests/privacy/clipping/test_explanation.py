"""The line that explains a slow path names the layer, and a remedy that works."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from dplib.privacy.clipping import Clipper, stand_in_like
from tests.privacy.clipping.models import (
    TOKENS,
    WIDTH,
    Doubled,
    Net,
    bare,
    linear,
    sequences,
    squares,
    stepwise,
    time_major,
)


def layer(forward, **parts):
    return lambda: Net(forward, **{name: part() for name, part in parts.items()})


def plain(forward):
    return layer(lambda _, x: forward(x))


def hooked():
    module = linear()
    module.register_full_backward_hook(lambda *_: None)
    return module


def packing(lengths, **options):
    def forward(m, x):
        rows = pack_padded_sequence(x, lengths(2 + (x[:, 0, 0] > 9).long()), True, **options)
        return m.a(rows)[1][0, :, None]

    return layer(forward, a=lambda: nn.GRU(WIDTH, WIDTH))


def tokens(**options):
    table = nn.Embedding(2**19 + 1, WIDTH, **options)
    return Net(lambda m, x: x + m.a((x[:, :, 0] > 0).long()), a=table)


def masked(m, x):
    x = x.clone()
    x[:, 0] = m.p
    return x


def fails_on_small_values(x):
    return x + torch.distributions.Pareto(9.0, 1.0).log_prob(x)


# The slow layer, the place and remedy that the line must give, and the layer with that remedy.
CAUSES = {
    "no rule": (
        layer(lambda m, x: x * torch.broadcast_tensors(x, m.p)[1], p=lambda: bare(WIDTH)),
        ("1 (Net)", "freeze"),
        layer(lambda m, x: x * m.p, p=lambda: bare(WIDTH)),
    ),
    "in place": (
        layer(lambda m, x: x.clone().mul_(m.p), p=lambda: bare(WIDTH)),
        ("1 (Net)", "x = x * y"),
        None,
    ),
    "assignment": (
        layer(masked, p=lambda: bare(WIDTH)),
        ("1 (Net)", "torch.where"),
        layer(lambda m, x: torch.where(torch.eye(TOKENS, 1) > 0, m.p, x), p=lambda: bare(WIDTH)),
    ),
    "frequency": (lambda: tokens(scale_grad_by_freq=True), ("1.a (Embedding)", "freq"), tokens),
    "repeat": (
        layer(lambda m, x: x + m.p.repeat(len(x), 1, 1), p=lambda: bare(1, 1, WIDTH)),
        ("1 (Net)", "expand"),
        layer(lambda m, x: x + m.p.expand(len(x), 1, -1), p=lambda: bare(1, 1, WIDTH)),
    ),
    "layout": (
        layer(time_major, a=linear),
        ("1.a (Linear)", "first dimension"),
        layer(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=linear),
    ),
    "own backward": (
        layer(lambda m, x: Doubled.apply(x, m.w), w=lambda: bare(WIDTH, WIDTH)),
        ("1 (Net)", "autograd.Function"),
        layer(lambda m, x: 2 * F.linear(x, m.w), w=lambda: bare(WIDTH, WIDTH)),
    ),
    "script": (lambda: torch.jit.script(nn.Tanh()), ("1 (RecursiveScript", "plain"), nn.Tanh),
    "hook": (hooked, ("1 (Linear)", "remove the hook"), None),
    "half": (plain(lambda x: x.half().double()), ("1 (Net)", "remove the cast"), None),
    "read": (
        plain(lambda x: x / max(x.max().item(), 9)),
        ("1 (Net)", "torch.where"),
        plain(lambda x: torch.where(x > 9, 1, x / 9)),
    ),
    "pooling": (plain(lambda x: x / x.max().clamp(min=9)), ("1 (Net)", "row alone"), None),
    "selection": (plain(lambda x: x + len(x[x > 9])), ("1 (Net)", "mask"), None),
    "loop over rows": (
        plain(lambda x: torch.stack([r.sin() for r in x])),
        ("1 (Net)", "loop"),
        None,
    ),
    "shared draw": (
        plain(lambda x: x * torch.rand(())),
        ("1 (Net)", "for each row"),
        plain(lambda x: x * torch.rand(len(x), 1, 1)),
    ),
    "other draw": (
        plain(lambda x: x * x.detach().clone().exponential_()),
        ("1 (Net)", "randn"),
        None,
    ),
    "not finite": (plain(lambda x: (x - 9).log()), ("1 (Net)", "stand_in"), None),
    "no gradient": (
        layer(lambda m, x: x + m.a(x) * (x > 9), a=linear),
        ("1.a (Linear)", "stand_in"),
        None,
    ),
    "error": (plain(fails_on_small_values), ("1 (Net)", "stand_in"), None),
    "lengths in a list": (
        packing(torch.Tensor.tolist, enforce_sorted=False),
        ("1 (Net)", "as a tensor"),
        packing(torch.Tensor.cpu, enforce_sorted=False),
    ),
}


def clipper_around(middle, loss=squares, **options):
    model = nn.Sequential(linear(), middle, linear()).double()
    return Clipper(model, loss, stand_in_like(sequences()), clip_norm=1.0, **options)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:Full backward hook")
@pytest.mark.parametrize("cause", CAUSES)
def test_the_line_names_the_layer_and_the_remedy(cause, caplog):
    slow, (place, remedy), mended = CAUSES[cause]
    reason = clipper_around(slow()).reason
    assert reason.startswith(f"In {place}")
    assert remedy in reason.partition("To make it fast, ")[2]
    assert reason in caplog.text
    if mended:
        assert clipper_around(mended()).reason is None


def test_a_cause_outside_the_layers_is_placed_there():
    pooled = clipper_around(nn.Tanh(), lambda m, b: squares(m, b) / b["x"].max().clamp(min=1))
    assert pooled.reason.startswith("In loss_fn, max")
    reason = clipper_around(nn.Tanh(), autocast=True).reason
    assert reason.startswith("In the model (Sequential)")
    assert reason.endswith("turn autocast off.")


def test_another_number_of_calls_to_a_cell_is_explained(caplog):
    clipper = clipper_around(Net(stepwise, a=nn.GRUCell(WIDTH, WIDTH)))
    clipper({"x": sequences()["x"][:, :3]})
    assert "call each cell as often as on the stand-in" in caplog.text


def test_a_batch_that_leaves_the_route_is_explained_too(caplog):
    clipper = clipper_around(plain(lambda x: x.sin() if (x > 9).any() else x)())
    clipper({"x": 100 * sequences()["x"]})
    assert "In 1 (Net), the model took a branch" in caplog.text
    assert "pass a stand_in that takes that branch" in caplog.text
