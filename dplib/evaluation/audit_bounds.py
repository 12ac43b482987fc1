"""From a count of correct guesses to a lower bound on epsilon, at 95% confidence.

Of `canaries` that were each included by a fair coin, the auditor made `guesses` guesses, of which
`correct` were right. The bound is the largest claim under which that is too good to be chance.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtr, ndtri
from scipy.stats import binom

from dplib.privacy.accounting import gaussian_epsilon

_ERROR = 0.05


def approximate_dp_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """The (epsilon, delta) test of Steinke, Nasr and Jagielski (2023), valid for any mechanism."""

    def refuted(epsilon: float) -> bool:
        # Under the claim, the correct guesses are no more than those of randomised response.
        at_least = binom.sf(np.arange(correct, -1, -1) - 1, guesses, expit(epsilon))
        slack = np.max((at_least[1:] - at_least[0]) / np.arange(1, correct + 1), initial=0)
        return bool(at_least[0] + 2 * canaries * delta * slack < _ERROR)

    return _largest(refuted)


def gaussian_dp_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """The f-DP test of Mahloujifar, Melis and Chaudhuri (2025), for a Gaussian trade-off curve."""

    def refuted(mu: float) -> bool:
        # Suppose the outcome had a 5% chance, and add up the right and wrong guesses this forces.
        right, wrong = _ERROR * correct / canaries, _ERROR * (guesses - correct) / canaries
        for count in range(correct - 1, -1, -1):
            forced = max(wrong, float(ndtr(ndtri(right) - mu)))
            if forced == wrong:
                break
            right, wrong = min(1.0, right + (forced - wrong) * count / (guesses - count)), forced
        return right + wrong > guesses / canaries

    mu = _largest(refuted)
    return gaussian_epsilon(mu, delta) if mu else 0.0


def _largest(refuted: Callable[[float], bool]) -> float:
    low, high = 0.0, 64.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if refuted(middle) else (low, middle)
    return low
