"""Means over units that may be published: clipped, rounded to integers, and noised exactly.

Floating-point noise has gaps that can give away the value beneath it (Mironov 2012). The sampler
here uses integers alone (Canonne, Kamath and Steinke 2020), drawn from the operating system.
"""

import math
import secrets
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from dplib.privacy.statement import NoisyMean

_LEVELS = 1000  # a unit's value is rounded to a whole number from -_LEVELS to _LEVELS


def clipped_totals(
    values: Mapping[str, NDArray[np.float64]], caps: Mapping[str, float]
) -> tuple[int, dict[str, int]]:
    """The count of units and each metric's sum, all of which one unit moves by at most _LEVELS.

    Each unit has one value of each metric, which is clipped to [0, cap]; NaN counts as the cap.
    Centring the range on 0 halves the noise that it needs.
    """
    totals = {}
    for name, by_unit in values.items():
        share = np.clip(np.nan_to_num(by_unit / caps[name], nan=1.0), 0, 1)
        totals[name] = int(np.rint((2 * share - 1) * _LEVELS).astype(np.int64).sum())
    return len(next(iter(values.values()))) * _LEVELS, totals


def noisy_means(
    values: Mapping[str, NDArray[np.float64]], caps: Mapping[str, float], epsilon: float
) -> dict[str, NoisyMean]:
    """The clipped mean of each metric, under pure `epsilon`-DP for adding or removing a unit."""
    count, totals = clipped_totals(values, caps)
    scale = (len(totals) + 1) * _LEVELS / Fraction(str(epsilon))  # the count is noised too
    count = max(count + discrete_laplace(scale), _LEVELS)
    means = {}
    for name, total in totals.items():
        centred = min(max((total + discrete_laplace(scale)) / count, -1), 1)
        # Laplace noise passes 3 scales 5% of the time; the count's noise adds to the total's.
        margin = min(3 * float(scale) * math.hypot(1, centred) / count / 2, 1)
        cap = caps[name]
        means[name] = NoisyMean(value=cap * (centred + 1) / 2, cap=cap, margin=cap * margin)
    return means


def discrete_laplace(scale: Fraction) -> int:
    """An integer k with probability proportional to exp(-|k| / scale)."""
    return _geometric(scale) - _geometric(scale)


def _geometric(scale: Fraction) -> int:
    """An integer k >= 0 with probability proportional to exp(-k / scale)."""
    remainder = secrets.randbelow(scale.numerator)
    while not _exponential_coin(Fraction(remainder, scale.numerator)):
        remainder = secrets.randbelow(scale.numerator)
    wholes = 0
    while _exponential_coin(Fraction(1)):
        wholes += 1
    return (wholes * scale.numerator + remainder) // scale.denominator


def _exponential_coin(rate: Fraction) -> bool:
    """True with probability exp(-rate), for a rate in [0, 1], by its alternating series."""
    term = 1
    while secrets.randbelow(rate.denominator * term) < rate.numerator:
        term += 1
    return term % 2 == 1
