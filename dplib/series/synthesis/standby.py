"""A home on standby reads nearly the same from hour to hour, which a small denoiser cannot draw."""

import torch
from torch import Tensor

_REACHES = (0.0, 0.02, 0.04, 0.07, 0.1, 0.15, 0.25)  # in the units of a shape
_SWEEPS = 4


def stillness(shapes: Tensor) -> Tensor:
    """(B,) the logarithm of the mean of the smallest fifth of each week's changes."""
    changes = shapes.flatten(1).diff(dim=1).abs()
    smallest = changes.topk(max(changes.shape[1] // 5, 1), largest=False).values
    return (smallest.mean(1) + 0.003).log()


def settled(shapes: Tensor, wanted: Tensor) -> Tensor:
    """Even out each week's small changes, as far as brings its `stillness` nearest to `wanted`."""
    tried = torch.stack([_evened(shapes.flatten(1), reach) for reach in _REACHES])
    misses = torch.stack([(stillness(each) - wanted).abs() for each in tried])
    return tried[misses.argmin(0), torch.arange(len(shapes))].view_as(shapes)


def _evened(weeks: Tensor, reach: float) -> Tensor:
    """Neighbours that differ by less than `reach` move towards each other, and keep their sum."""
    for _ in range(_SWEEPS):
        changes = weeks.roll(-1, 1) - weeks
        flow = changes.where(changes.abs() < reach, 0) / 3
        weeks = weeks + flow - flow.roll(1, 1)
    return weeks
