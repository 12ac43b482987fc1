import random

import pytest
import torch
from torch import nn

from dplib.privacy.clipping import Clipper, clipped_sum, hidden_matrices, stand_in_like
from tests.privacy.clipping import models
from tests.privacy.clipping.models import CASES, Net, bare, build, squares
from tests.privacy.clipping.reference import (
    clip_and_sum,
    reference_sum,
    relative_error,
    unit_gradients,
)

UNITS = torch.tensor([70, -3, 70, 2**40, 5, 2**40])
STYLES = ["flat", "per_matrix", "automatic"]


@pytest.mark.parametrize("name", CASES)
def test_the_sum_equals_the_float64_loop(name, caplog):
    path, model, batch, loss = build(name)
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=1.0)
    assert clipper.path == path, clipper.reason

    for units in (None, UNITS):
        gradients = list(unit_gradients(model, loss, batch, units))
        for clip_norm, style in [(c, s) for c in (0.01, 1, 100) for s in STYLES]:
            computed = clipped_sum(model, loss, batch, clip_norm, units, style=style)
            expected = clip_and_sum(gradients, clip_norm, style, hidden_matrices(model))
            assert relative_error(computed, expected) < 1e-9
    said = [record for record in caplog.records if record.name.startswith("dplib")]
    assert len(said) == (path == "loop")


@pytest.mark.parametrize("name", CASES)
def test_an_empty_batch_gives_zeros(name):
    _, model, batch, loss = build(name)
    computed = clipped_sum(model, loss, {key: x[:0] for key, x in batch.items()})
    trainable = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    assert {name: x.shape for name, x in computed.items()} == trainable
    assert not any(x.any() for x in computed.values())


def test_hugging_face_rms_norm_takes_the_fast_path():
    torch.manual_seed(0)
    model, batch = models.llama().double(), models.text(padded=True)
    clipper = Clipper(model, models.next_token, stand_in_like(batch), clip_norm=0.1)
    assert clipper.path == "fast", clipper.reason
    expected = reference_sum(model, models.next_token, batch, 0.1)
    assert relative_error(clipper(batch).gradients, expected) < 1e-6  # its norm runs in float32


@pytest.mark.parametrize("name", ["tied embeddings", "CNN", "Bilinear", "scaled in place"])
@pytest.mark.parametrize("microbatch_size", [1, 2, 3, 5, 100])
def test_the_microbatch_size_changes_nothing(name, microbatch_size):
    _, model, batch, loss = build(name)
    units = torch.tensor([9, 4, 9, 9, 1, 9])
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=0.1)
    result = clipper(batch, units, microbatch_size)

    gradients = list(unit_gradients(model, loss, batch, units))
    assert relative_error(result.gradients, clip_and_sum(gradients, 0.1)) < 1e-9
    norms = torch.stack([torch.stack([g.norm() for g in unit.values()]) for unit in gradients])
    torch.testing.assert_close(result.norms, norms, rtol=1e-9, atol=1e-12)
    losses = torch.stack([loss(model, batch)[units == unit].mean() for unit in (1, 4, 9)])
    torch.testing.assert_close(result.losses, losses, rtol=1e-9, atol=0)


def test_an_infinite_clip_norm_gives_the_plain_sum():
    _, model, batch, loss = build("CNN")
    computed = Clipper(model, loss, stand_in_like(batch), clip_norm=float("inf"))(batch).gradients
    loss(model, batch).sum().backward()
    assert relative_error(computed, {n: p.grad for n, p in model.named_parameters()}) < 1e-9


def random_block(choose, width, tokens):
    def dense():
        return nn.Linear(width, width, bias=choose([True, False]))

    def along_tokens(layer):
        return Net(lambda m, x: m.a(x.mT).mT, a=layer)

    return choose(
        [
            dense,
            lambda: nn.LayerNorm(width, bias=choose([True, False])),
            lambda: nn.RMSNorm(width),
            lambda: along_tokens(nn.GroupNorm(2, width)),
            lambda: along_tokens(nn.Conv1d(width, width, 3, padding=1, groups=choose([1, 2]))),
            lambda: along_tokens(nn.Linear(tokens, tokens)),
            lambda: Net(lambda m, x: x + m.a(m.a(x).tanh()), a=dense()),
            lambda: Net(lambda m, x: x * m.a(x.mean(1))[:, None].sigmoid(), a=dense()),
            lambda: Net(lambda m, x: m.a(x.flatten(0, 1)).relu_().view(x.shape) + x, a=dense()),
            lambda: Net(lambda m, x: x * m.s + m.p, s=bare(width), p=bare(tokens, width)),
            lambda: Net(lambda m, x: (m.a(x) @ x.mT).softmax(2) @ x, a=dense()),
            lambda: Net(lambda m, x: m.a(x)[0], a=nn.GRU(width, width, batch_first=True)),
        ]
    )()


@pytest.mark.parametrize("seed", range(60))
def test_randomly_composed_models_equal_the_float64_loop(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    rows, tokens, width = choose([2, 3, 4, 9]), choose([1, 3, 4, 30]), choose([4, 12, 32])
    blocks = [random_block(choose, width, tokens) for _ in range(choose([1, 2, 4]))]
    table, head = nn.Embedding(50, width, padding_idx=choose([None, 3])), nn.Linear(width, 50)
    if choose([True, False]):
        head.weight = table.weight
    model = nn.Sequential(table, *blocks, choose(blocks), head).double()
    for parameter in list(model.parameters())[:-1]:
        parameter.requires_grad_(choose([True, True, True, False]))
    batch, units = {"x": torch.randint(50, (rows, tokens))}, torch.randint(rows, (rows,))
    clip_norm, style = choose([0.01, 1, 100]), choose(STYLES)

    computed = clipped_sum(
        model, squares, batch, clip_norm, units, style=style, microbatch_size=choose([None, 2, 5])
    )
    assert (
        relative_error(computed, reference_sum(model, squares, batch, clip_norm, units, style))
        < 1e-9
    )
