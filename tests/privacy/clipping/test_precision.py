"""Whatever the precision, a row does not change the arithmetic of the rows beside it."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn

from dplib.privacy.clipping import Clipper, clipped_sum, stand_in_like
from tests.privacy.clipping.reference import distance, reference_sum, relative_error

HALVES = [torch.bfloat16, torch.float16]
CLIP_NORM = 0.01


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 4))


def squares(model, batch):
    return model(batch["x"]).float().square().flatten(1).mean(1)


def guarded(model, batch):
    """A row that is huge or not finite takes its whole micro-batch off the fast path."""
    x = batch["x"]
    return squares(model, {"x": x if (x < 100).all() else x.clamp(max=100)})


@pytest.mark.parametrize(
    ("dtype", "autocast", "scales"),
    [
        (torch.float32, True, [1e4]),
        (torch.bfloat16, False, [-1, math.nan]),
        (torch.float16, False, [-1, 1e4]),
    ],
)
def test_one_row_among_1023_alike_moves_the_sum_by_a_clip_norm(dtype, autocast, scales):
    model, row = network().to(dtype), torch.randn(1, 3, 32).to(dtype)
    alike, example_batch = row.expand(1023, -1, -1), stand_in_like({"x": row})
    clipper = Clipper(model, guarded, example_batch, clip_norm=CLIP_NORM, autocast=autocast)
    without = clipper({"x": alike}).gradients
    for scale in scales:
        moved = distance(clipper({"x": torch.cat([scale * row, alike])}).gradients, without)
        assert moved / CLIP_NORM == pytest.approx(0 if math.isnan(scale) else 1, abs=0.01)


def test_a_long_sum_does_not_drift_when_one_row_changes_its_order():
    model, row = network(), torch.randn(1, 1, 32)
    alike = row.expand(16_383, -1, -1)
    clipper = Clipper(model, guarded, stand_in_like({"x": row}), clip_norm=CLIP_NORM)
    without = clipper({"x": alike}, None, 128).gradients
    beside = clipper({"x": torch.cat([alike, math.nan * row])}, None, 128).gradients
    assert distance(beside, without) < 0.005 * CLIP_NORM


@pytest.mark.parametrize("cause", ["a halved micro-batch", "the loop"])
def test_a_large_microbatch_does_not_drift_when_one_row_regroups_the_others(cause):
    def looked_up(model, batch):
        ids = batch["ids"]
        return model(ids if (ids < 50).all() else ids.clamp(max=49)).sin().sum((1, 2))

    model, alike = nn.Embedding(50, 2), torch.ones(2048, 1, dtype=torch.long)
    clipper = Clipper(model, looked_up, {"ids": torch.arange(3)[:, None]}, clip_norm=CLIP_NORM)
    assert clipper.path == "fast"
    without = clipper({"ids": alike}, None, 4096).gradients
    row, size = (99 * alike[:1], 4096) if cause == "the loop" else (2 * alike[:1], 1024)
    beside = clipper({"ids": torch.cat([alike, row])}, None, size).gradients
    assert (beside["weight"] - without["weight"])[1].norm() < 0.005 * CLIP_NORM


def test_a_float32_model_that_rounds_to_half_precision_sees_one_unit_at_a_time():
    def rounding(model, batch):
        return squares(model[1:], {"x": model[0](batch["x"]).half().float()})

    clipper = Clipper(network(), rounding, {"x": torch.randn(3, 32)}, clip_norm=1)
    assert clipper.path == "loop"
    assert "half precision" in clipper.reason


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("casts", [False, True], ids=["plain", "with casts of its own"])
def test_half_weights_give_the_gradients_of_float32_and_are_left_as_they_were(dtype, casts):
    model, batch = network().to(dtype), {"x": torch.randn(6, 3, 32).to(dtype)}
    model[0].requires_grad_(False)
    before, identity = deepcopy(model.state_dict()), torch.eye(32, dtype=dtype)

    def casting(model, batch):
        hidden = model[0](batch["x"].to(dtype) @ identity)
        hidden = hidden.half() if dtype == torch.float16 else hidden.bfloat16()
        return squares(model[1:], {"x": hidden.to(dtype=dtype)})

    loss = casting if casts else squares
    assert Clipper(model, loss, stand_in_like(batch), clip_norm=1).path == "fast"
    computed = clipped_sum(model, loss, batch, CLIP_NORM)
    assert relative_error(computed, reference_sum(model, squares, batch, CLIP_NORM)) < 1e-5
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def precisions():
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    return [each.fp32_precision for each in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)]


def test_tf32_is_off_in_both_passes_and_back_on_after_them():
    seen = set()

    def watching(model, batch):
        with torch.backends.cudnn.flags(enabled=False):  # which fails if torch's flags disagree
            pass
        losses = squares(model, batch)
        seen.update(precisions())
        losses.register_hook(lambda _: seen.update(precisions()))
        return losses

    torch.set_float32_matmul_precision("medium")
    try:
        before = precisions()
        clipped_sum(network(), watching, {"x": torch.randn(4, 32)})
        assert precisions() == before == ["tf32", "tf32", "tf32", "bf16"]
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "ieee" in seen
    assert not seen & {"tf32", "bf16"}
