"""Parameters in calls that have no rule of their own, against a float64 loop over units."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dplib.errors import InputError
from dplib.privacy.clipping import Clipper, stand_in_like
from tests.privacy.clipping.models import ROWS, TOKENS, WIDTH, Net, bare, linear, sequences, squares
from tests.privacy.clipping.reference import distance, reference_sum, relative_error, without

UNITS = torch.tensor([7, 3, 7, 9, 5, 9])
SQUARE = (WIDTH, WIDTH)


def bins(x):
    return (x[:, :, 0] * 3).long() % 3


def added_in_place(x, p):
    x = x.clone()
    x += p
    x[:, 1:3].add_(p[0])
    return x


# The shape of the parameter, and its use.
USES = {
    "einsum": (SQUARE, lambda x, p: torch.einsum("btn,mn->btm", x, p)),
    "twice in one call": (SQUARE, lambda x, p: torch.einsum("btn,nk,km->btm", x, p, p)),
    "bilinear": ((WIDTH, *SQUARE), lambda x, p: F.bilinear(x, x.sin(), p)),
    "weight on the left": ((TOKENS, TOKENS), lambda x, p: p @ x),
    "a weight for each token": ((TOKENS, *SQUARE), lambda x, p: (x[:, :, None] @ p)[:, :, 0]),
    "time first": ((TOKENS, *SQUARE), lambda x, p: x.transpose(0, 1).bmm(p).transpose(0, 1)),
    "added in place": ((TOKENS, WIDTH), added_in_place),
    "difference": ((WIDTH,), lambda x, p: (x - p) * (p - x.sin())),
    "learnt temperature": ((), lambda x, p: x / p.exp()),
    "learnt power": ((WIDTH,), lambda x, p: x.sigmoid() ** p),
    "distances": (SQUARE, lambda x, p: torch.cdist(x, p)),
    "by keyword": ((WIDTH,), lambda x, p: torch.add(x, other=p, alpha=3).clamp(min=p.sin())),
    "indexed": ((3, 3, WIDTH), lambda x, p: x + p[bins(x), bins(x).flip(1)]),
    "learnt keys": (SQUARE, lambda x, p: F.scaled_dot_product_attention(x, p[None], p[None])),
    "checkpoint": ((WIDTH,), lambda x, p: checkpoint(torch.atan2, x, p, use_reentrant=False)),
}


def around(shape, use, copies=1):
    middle = [Net(lambda m, x: use(x, m.p).tanh(), p=bare(*shape)) for _ in range(copies)]
    return nn.Sequential(linear(), *middle, linear()).double()


def clipper_for(model, path="fast", loss=squares):
    clipper = Clipper(model, loss, stand_in_like(sequences()), clip_norm=0.01)
    assert clipper.path == path, clipper.reason
    return clipper


@pytest.mark.parametrize("name", USES)
def test_one_pass_equals_the_loop(name):
    model, batch, passes = around(*USES[name], copies=2), sequences(), []
    clipper = clipper_for(model, loss=lambda m, b: passes.append(len(b["x"])) or squares(m, b))
    for units in (None, UNITS):
        passes.clear()
        expected = reference_sum(model, squares, batch, 0.01, units)
        assert relative_error(clipper(batch, units).gradients, expected) < 1e-9
        assert passes == [ROWS]


@pytest.mark.parametrize("value", [1e30, math.inf, math.nan])
@pytest.mark.parametrize("name", ["einsum", "bilinear", "distances", "learnt temperature"])
@pytest.mark.usefixtures("_large_inputs_stay_fast")
def test_an_extreme_unit_moves_no_other(name, value):
    clipper, batch = clipper_for(around(*USES[name])), sequences()
    before = clipper(without(batch, 2))
    batch["x"][2] *= value
    after = clipper(batch)
    torch.testing.assert_close(after.norms[[0, 1, 3, 4, 5]], before.norms, rtol=1e-12, atol=0)
    assert distance(before.gradients, after.gradients) <= (0.01 if value == 1e30 else 0) + 1e-12


def test_a_parameter_that_mixes_the_rows_is_refused():
    def along_the_batch(x, p):
        return F.conv1d(x.permute(1, 2, 0), p, padding=1).permute(2, 0, 1)

    with pytest.raises(InputError, match="rest of the batch"):
        clipper_for(around((*SQUARE, 3), along_the_batch))


@pytest.mark.parametrize(
    ("shape", "use"),
    [
        ((WIDTH,), lambda x, p: x.clone().mul_(p)),
        ((), lambda x, p: x.index_fill(0, torch.arange(len(x)), p) + x),
        ((WIDTH,), lambda x, p: torch.broadcast_tensors(x, p)[1] * x),
        ((WIDTH,), lambda x, p: torch.einsum("btn,n->btn", [x, p])),
        ((2**22 + 1,), lambda x, p: x + p[bins(x)][:, :, None]),
    ],
    ids=["in place", "index of rows", "two results", "in a list", "large"],
)
def test_a_call_that_cannot_be_run_again_takes_the_loop(shape, use):
    model, batch = around(shape, use), {"x": sequences()["x"][:2]}
    computed = clipper_for(model, "loop")(batch).gradients
    assert relative_error(computed, reference_sum(model, squares, batch, 0.01)) < 1e-9


def test_a_call_that_draws_is_never_drawn_again():
    def attend(x, p):
        return F.scaled_dot_product_attention(x, p[None], p[None], dropout_p=0.5)

    model = around(SQUARE, attend)
    assert "scaled_dot_product_attention" in clipper_for(model, "loop").reason
