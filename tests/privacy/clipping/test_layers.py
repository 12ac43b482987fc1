"""Attention, bags, transposed convolutions and checkpoints: exact, and on the fast path."""

import pytest
import torch

from dplib.privacy.clipping import Clipper, hidden_matrices, stand_in_like
from tests.privacy.clipping.layer_models import LAYERS
from tests.privacy.clipping.models import built
from tests.privacy.clipping.reference import (
    clip_and_sum,
    distance,
    relative_error,
    unit_gradients,
    without,
)

UNITS = torch.tensor([7, 3, 7, 9, 5, 9])
CLIP_NORM = 1e-3


def fast_clipper(model, loss, batch, **options):
    clipper = Clipper(model, loss, stand_in_like(batch), clip_norm=CLIP_NORM, **options)
    assert clipper.path == "fast", clipper.reason
    return clipper


@pytest.mark.parametrize("name", LAYERS)
def test_the_sum_equals_the_float64_loop_and_a_unit_moves_it_at_most_clip_norm(name, caplog):
    model, batch, loss = built(*LAYERS[name])
    style = "per_matrix" if len(name) % 2 else "flat"
    clipper = fast_clipper(model, loss, batch, style=style)
    limit = 1e-6 if "T5" in name else 1e-9  # its norm runs in float32

    for units in (None, UNITS):
        gradients = list(unit_gradients(model, loss, batch, units))
        result = clipper(batch, units)
        expected = clip_and_sum(gradients, CLIP_NORM, style, hidden_matrices(model))
        assert relative_error(result.gradients, expected) < limit
        norms = torch.tensor([[g.norm() for g in unit.values()] for unit in gradients])
        assert (result.norms - norms).abs().max() < limit * norms.max()

    rest = clipper(without(batch, UNITS == 7), UNITS[UNITS != 7])
    assert 0.3 * CLIP_NORM < distance(result.gradients, rest.gradients) <= CLIP_NORM * (1 + limit)
    assert "one unit at a time" not in caplog.text
