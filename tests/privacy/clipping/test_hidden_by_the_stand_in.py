"""Calls whose rules would pass the checks on made-up rows, and be wrong on real ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dplib.privacy.clipping import Clipper, stand_in_like
from dplib.privacy.clipping.batches import is_padding

CLIP_NORM = 0.01
IDS = torch.tensor([[3, 3, 7, 5], [9, 2, 9, 4], [6, 8, 1, 1], [5, 5, 0, 0]])


def check_against_autograd(model, forward, x):
    def loss(model, batch):
        return forward(model, batch["x"]).sub(1).square().sum(1)

    clipper = Clipper(model, loss, stand_in_like({"x": x}), clip_norm=CLIP_NORM)
    expected = 0
    for row in x.split(1):
        [grad] = torch.autograd.grad(loss(model, {"x": row}), model.weight)
        expected += grad * (CLIP_NORM / grad.norm()).clamp(max=1)
    found = clipper({"x": x}).gradients["weight"]
    assert float((found - expected).norm()) < 1e-3 * CLIP_NORM
    return clipper


def moved_by_a_long_row(model, loss, ids, after_checks=None, clip_norm=CLIP_NORM):
    batch = {"ids": torch.zeros(21, 30, dtype=torch.long), "length": torch.tensor([3] * 20 + [30])}
    batch["ids"][:, :3], batch["ids"][-1] = torch.tensor(ids), torch.tensor(ids * 10)
    ragged = {"ids": "length"}
    clipper = Clipper(model, loss, stand_in_like(batch, ragged), clip_norm=clip_norm, ragged=ragged)
    if after_checks:
        after_checks(model)
    every, short = (
        clipper({key: x[:rows] for key, x in batch.items()}).gradients["weight"]
        for rows in (21, 20)
    )
    return clipper, float((every - short).norm())


@pytest.mark.parametrize("weight_of", [lambda w: w[:, 0], torch.view_as_complex])
def test_a_weight_on_complex_rows(weight_of):
    clipper = check_against_autograd(
        nn.Linear(2, 16, bias=False),
        lambda model, x: (x * weight_of(model.weight)).abs(),
        torch.randn(4, 16, dtype=torch.complex64),
    )
    assert "complex numbers in mul. To make it fast, compute the real" in clipper.reason


def test_the_imaginary_part_of_an_input_alone_is_fast():
    x = torch.randn(4, 8, dtype=torch.complex64)
    clipper = check_against_autograd(nn.Linear(8, 2, bias=False), lambda m, x: m(x.imag), x)
    assert clipper.path == "fast", clipper.reason


@pytest.mark.parametrize("is_trained_first", [False, True])
def test_a_fixed_complex_recurrence_takes_the_loop(is_trained_first):
    mixing = torch.randn(4, 4, dtype=torch.complex64) / 2

    def forward(model, x):
        state = (model(x) if is_trained_first else x).to(mixing.dtype)
        for _ in range(10):
            state = state @ mixing
        return state.real if is_trained_first else model(state.real)

    clipper = check_against_autograd(nn.Linear(4, 4, bias=False), forward, torch.randn(4, 4))
    assert "a recurrence" in clipper.reason


def test_the_greatest_in_a_bag_from_part_of_a_table():
    def forward(model, ids):
        return F.embedding_bag(ids, model.weight[:20], mode="max", padding_idx=1)

    check_against_autograd(nn.Embedding(40, 4), forward, IDS)


def test_bags_by_offsets_that_scale_by_frequency():
    def forward(model, ids):
        return model(ids.flatten(), torch.arange(len(ids)) * ids.shape[1])

    bags = nn.EmbeddingBag(40, 4, padding_idx=1, scale_grad_by_freq=True)
    check_against_autograd(bags, forward, IDS)


@pytest.mark.parametrize("is_a_bag", [False, True])
def test_a_long_row_changes_no_count_of_the_ids_in_others(is_a_bag):
    def loss(model, batch):
        ids = batch["ids"]
        is_real = ~is_padding(ids, batch["length"])
        if is_a_bag:
            return model(ids.where(is_real, 1)).sub(1).square().sum(1)
        return (model(ids) * is_real[:, :, None]).sum(1).sub(1).square().sum(1)

    model = nn.Embedding(40, 4, scale_grad_by_freq=True)
    if is_a_bag:
        model = nn.EmbeddingBag(40, 4, padding_idx=1, scale_grad_by_freq=True)
    assert moved_by_a_long_row(model, loss, [0, 7, 8])[1] == pytest.approx(CLIP_NORM, rel=1e-3)


def test_a_long_row_drops_no_others_whose_padding_gives_nan():
    def loss(model, batch):
        vectors = model(batch["ids"])  # the padding's is zero, though not in the checks
        vectors = vectors / vectors.norm(dim=2, keepdim=True)
        is_real = ~is_padding(vectors, batch["length"])
        return (vectors * is_real[:, :, None]).sum(1).sub(1).square().sum(1)

    clipper, moved = moved_by_a_long_row(nn.Embedding(40, 4, padding_idx=0), loss, [4, 7, 8])
    assert moved == pytest.approx(CLIP_NORM, rel=1e-3)
    assert clipper.path == "fast", clipper.reason


@pytest.mark.parametrize(
    ("pool", "path"),
    [
        (lambda x: x.amax(1), "loop"),
        (lambda x: -torch.amin(-x.mT, dim=-1), "loop"),
        (lambda x: x.topk(2, dim=1).values.sum(1), "loop"),
        (lambda x: x.gather(1, x.detach().topk(2, dim=1).indices).sum(1), "loop"),
        (lambda x: x.sort(dim=1, stable=True).values[:, -2:].sum(1), "loop"),
        (lambda x: x.cummax(1).values[:, -1], "loop"),
        (lambda x: x.flip(1).max(1).values, "loop"),
        (lambda x: x.gather(1, x.long().topk(2, dim=1).indices).sum(1), "loop"),
        (lambda x: x.fliplr().max(1).values, "loop"),
        (lambda x: torch.ops.aten.sort.default(x, 1)[0][:, -1], "loop"),
        (lambda x: x.topk(min(64, x.shape[1]), dim=1).values[:, 0], "loop"),
        (lambda x: x.sum(1) @ torch.eye(4).fliplr(), "fast"),
        (lambda x: x.quantile(torch.linspace(0, 1, 400), dim=1)[-1], "loop"),
        (lambda x: x.scatter_reduce(1, x.long() * 0, x, "amax")[:, 0], "loop"),
        (lambda x: x.max(1).values, "fast"),
        (lambda x: x.topk(torch.tensor(2), dim=2).values.sum((1, 2))[:, None], "fast"),
        (lambda x: x.sort(2).values.sum(1), "fast"),
        (lambda x: x.amax(2, keepdim=True).sum(1), "fast"),
        (lambda x: x.sum(1) - x.detach().amax(1), "fast"),
    ],
)
def test_a_long_row_takes_no_share_of_the_others_ties(pool, path):
    def loss(model, batch):
        is_real = ~is_padding(batch["ids"], batch["length"])
        vectors = model(batch["ids"]).clamp(min=0) * is_real[:, :, None]
        return (pool(vectors) + model(batch["ids"][:, 0] + 20)).sub(1).square().sum(1)

    model = nn.Embedding(40, 4)
    nn.init.constant_(model.weight, 3)
    nn.init.constant_(model.weight[0], 6)  # so that the made-up rows differ in their maxima
    nn.init.zeros_(model.weight[4:9])  # new words, which the example batch lacks
    clipper, moved = moved_by_a_long_row(model, loss, [4, 7, 8])
    assert moved == pytest.approx(CLIP_NORM, rel=1e-3)
    assert clipper.path == path, clipper.reason
    assert path == "fast" or "use max(dim)" in clipper.reason


def test_a_long_row_changes_no_count_of_positions_that_begins_after_the_checks():
    def loss(model, batch):
        places = torch.arange(batch["ids"].shape[1])
        vectors = model(places // 8) * (1 + batch["ids"][:, :, None])
        return (vectors * (places < batch["length"][:, None])[:, :, None]).sum(1).square().sum(1)

    def turn_on(model):
        model.scale_grad_by_freq = True

    model = nn.Embedding(4, 4)
    clipper, moved = moved_by_a_long_row(model, loss, [4, 7, 8], turn_on, clip_norm=1e3)
    assert moved <= 1.001e3
    assert clipper.path == "fast", clipper.reason


def test_scaling_by_frequency_may_be_turned_on_after_the_checks():
    def loss(model, batch):
        return model(batch["x"]).sum(1).sub(1).square().sum(1)

    model, batch = nn.Embedding(40, 4), {"x": IDS}
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM)
    assert clipper.path == "fast", clipper.reason
    model.scale_grad_by_freq = True
    together, apart = (clipper(batch, None, size).gradients["weight"] for size in (4, 1))
    assert float((together - apart).norm()) < 1e-3 * CLIP_NORM
