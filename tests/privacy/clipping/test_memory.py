import torch
from torch import nn
from torch.profiler import profile

from dplib.privacy.clipping import Clipper, stand_in_like
from tests.privacy.clipping.models import squares


def peak_bytes(work):
    """The most that torch's CPU allocator held at once."""
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def test_ten_times_the_batch_leaves_peak_memory_the_same():
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 32))
    small, large = ({"x": torch.randn(rows, 24, 32)} for rows in (32, 320))
    clipper = Clipper(model, squares, stand_in_like(small), clip_norm=1.0)
    peak = peak_bytes(lambda: clipper(small, None, 16))
    carried = 8 * sum(weight.numel() for weight in model.parameters())  # the sum, in float64
    assert peak_bytes(lambda: clipper(large, None, 16)) < 1.02 * peak + carried
    assert peak_bytes(lambda: clipper(large)) > 10 * peak
