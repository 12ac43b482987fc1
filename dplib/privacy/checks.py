"""Noised sums over the held-out units, by which a model is gated, promoted or found stale.

Each unit gives numbers that depend on its own data alone. No figure here uses the exact number of
units: a mean divides by a noised count, and a threshold follows from the declared population.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class HeldOutSums:
    """The statistics of one check. Each call draws new noise, and is one charge."""

    noise_multiplier: float

    def total(self, by_unit: Floats, bound: float) -> float:
        """The sum of one number from each unit, cut to within `bound` of 0. NaN counts as 0."""
        noise = GaussianSum(bound, self.noise_multiplier)
        return noise.privatize_scalars("total", torch.from_numpy(by_unit), SecretStream())

    def means(self, by_unit: Mapping[str, Floats]) -> dict[str, float]:
        """The mean over the units of each figure, cut to lie from 0 to 1. NaN counts as 1."""
        columns = [np.nan_to_num(each, nan=1.0).clip(0, 1) - 0.5 for each in by_unit.values()]
        rows = torch.from_numpy(np.column_stack([np.full(len(columns[0]), 0.5), *columns]))
        noise = GaussianSum(0.5 * math.sqrt(rows.shape[1]), self.noise_multiplier)
        half, *sums = noise.privatize_vectors("means", rows, SecretStream()).tolist()
        means = (np.array(sums) / max(2 * half, 1) + 0.5).clip(0, 1)
        return dict(zip(by_unit, means.tolist(), strict=True))
