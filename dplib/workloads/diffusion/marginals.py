"""The distribution of each hidden step, as its mean and a few of its quantiles."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LEVELS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def normal_scores(levels: Sequence[float]) -> Tensor:
    """The quantiles of the standard normal distribution."""
    return torch.special.ndtri(torch.tensor(levels, dtype=torch.float64)).float()


SCORES = normal_scores(LEVELS)


class Marginals(NamedTuple):
    """Between the quantiles, and past the outer ones, a value is linear in its normal score."""

    mean: Tensor  # (rows, channels, horizon)
    quantiles: Tensor  # (rows, channels, horizon, LEVELS), in rising order

    def at(self, levels: Sequence[float]) -> Tensor:
        """(rows, channels, horizon, levels) quantiles."""
        return self.values_of(normal_scores(levels).to(self.mean).expand(*self.mean.shape, -1))

    def values_of(self, scores: Tensor) -> Tensor:
        """The values that have these (rows, channels, horizon, any) normal scores."""
        return _interpolate(scores, SCORES.to(self.quantiles), self.quantiles)

    def scores_of(self, values: Tensor) -> Tensor:
        """The inverse of `values_of`."""
        return _interpolate(values, self.quantiles, SCORES.to(self.quantiles))


def _interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    piece = (x[..., None] > xs[..., None, 1:-1]).sum(-1)
    (x0, x1), (y0, y1) = (
        (each.gather(-1, piece), each.gather(-1, piece + 1))
        for each in torch.broadcast_tensors(xs, ys)
    )
    return y0 + (y1 - y0) * ((x - x0) / (x1 - x0)).where(x1 > x0, 0.5)
