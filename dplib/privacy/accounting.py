"""Epsilon for Poisson-sampled Gaussian steps, under adding or removing one unit.

Every figure is an upper bound. Renyi DP always answers, and is loose; the PRV accountant (Gopi et
al. 2021) is tight, but its grid can outgrow memory and its FFT loses a tiny delta in rounding. So
RDP runs first, PRV runs where it is safe, and the smaller bound is given with its method.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

from dplib.errors import InputError

_RDP_ORDERS = [1 + n / 10 for n in range(1, 100)] + [*range(11, 64), 64, 128, 256, 512, 1024]
# Opacus ends its series at the first term under e^-30. From about order 43 that can be the very
# first, and the divergence then comes out far too low, or negative.
_LARGEST_FRACTIONAL_ORDER = 20
_PRV_MOST_POINTS = 1_200_000  # about 250 MB and two seconds
_PRV_LARGEST_EPSILON = 100  # beyond it nothing is guaranteed, and exp(epsilon) nears overflow
_PRV_ROUNDING_PER_STEP = 1e-13  # float64's 1e-16, kept under the delta / 1000 that PRV allows
LEAST_EPSILON = 1e-3  # below it, a sum would need more noise than can be accounted
_NOISE_RANGE = (1e-3, 1e6)
_MOST_STEPS = 10**9
_MOST_STAGES = 8  # of falling noise; each unlike mechanism costs PRV half a second


@dataclass(frozen=True)
class GaussianSteps:
    """`steps` noised sums, each over a Poisson sample of the units: all that decides epsilon."""

    sample_rate: float
    noise_multiplier: float
    steps: int

    def __post_init__(self) -> None:
        least, most = _NOISE_RANGE
        # Each test is for the valid range, so that NaN fails it.
        if not 0 < self.sample_rate <= 1:
            raise InputError(f"sample_rate is {self.sample_rate}; it should be in (0, 1]")
        if not least <= self.noise_multiplier <= most:
            raise InputError(
                f"noise_multiplier is {self.noise_multiplier}; it should be {least:g} to {most:g}"
            )
        if not 1 <= self.steps <= _MOST_STEPS:
            raise InputError(f"steps is {self.steps}; it should be 1 to {_MOST_STEPS:,}")


class Guarantee(NamedTuple):
    """An epsilon, and the accountant that proved it."""

    epsilon: float
    accountant: Literal["gaussian", "prv", "rdp"]


def account(mechanisms: Sequence[GaussianSteps], delta: float) -> Guarantee:
    """The epsilon of all `mechanisms` together at `delta`, rounded up to five digits."""
    if not 0 < delta < 1:
        raise InputError(f"delta is {delta}; pick a value in (0, 1), well below 1 / population")
    if not mechanisms:
        raise InputError("there is no Gaussian mechanism to account for")
    return _account(tuple(mechanisms), delta)


def stages(sample_rate: float, noise: float, steps: int, decay: float = 1.0) -> list[GaussianSteps]:
    """Steps whose noise multiplier follows noise * decay^(t / steps), held level in stages."""
    whole = GaussianSteps(sample_rate, noise, steps)
    if decay == 1:
        return [whole]
    edges = sorted({steps * stage // _MOST_STAGES for stage in range(_MOST_STAGES + 1)})
    return [
        GaussianSteps(sample_rate, round_up(noise * decay ** (first / steps), 4), last - first)
        for first, last in pairwise(edges)
    ]


def calibrate(
    epsilon: float,
    delta: float,
    sample_rate: float,
    steps: int,
    decay: float = 1.0,
    beside: Sequence[GaussianSteps] = (),
) -> float:
    """Return the least first noise multiplier, to about 0.1%, that costs at most `epsilon`.

    The cost is that of the `stages`, together with the mechanisms `beside` them.
    """
    from scipy.optimize import brentq

    if not 0 < epsilon < math.inf:
        raise InputError(f"epsilon is {epsilon}; it should be a finite number above 0")
    enough: list[float] = []

    def excess(log_noise: float) -> float:
        noise = round_up(math.exp(log_noise), digits=4)
        spent = account([*stages(sample_rate, noise, steps, decay), *beside], delta).epsilon
        if spent <= epsilon:
            enough.append(noise)
        return math.log((spent + 1e-12) / epsilon)

    # Step until the target is crossed, then close in on it. Stages are slow to account for, so
    # their search starts from the level noise that would do, which is near.
    start, stride = 0.0, 1.0
    if decay != 1:
        start = math.log(calibrate(epsilon, delta, sample_rate, steps))
        stride = max(-math.log(decay), 0.01)
    direction = stride if excess(start) > 0 else -stride
    log_noise = start
    while excess(log_noise) * direction > 0:
        log_noise += direction
        if not _NOISE_RANGE[0] <= math.exp(log_noise) <= _NOISE_RANGE[1]:
            if enough:
                return min(enough)
            raise InputError(f"no noise reaches epsilon {epsilon}; raise epsilon or delta")
    if log_noise != start:
        brentq(excess, log_noise - direction, log_noise, xtol=1e-3)
    return min(enough)  # a value that was itself accounted, whatever the root finder returned


def noise_for_share(share: float, epsilon: float, delta: float) -> float:
    """The multiplier of one unsampled sum that takes a share of a budget, in squared mu."""
    return round_up(1 / (gaussian_mu(epsilon, delta) * math.sqrt(share)), digits=4)


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The inverse of `gaussian_epsilon`, within the range of noise that can be accounted."""
    from scipy.optimize import brentq

    least, most = _NOISE_RANGE
    if gaussian_epsilon(1 / least, delta) <= epsilon:
        return 1 / least
    return float(brentq(lambda mu: gaussian_epsilon(mu, delta) - epsilon, 0.01 / most, 1 / least))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of a Gaussian of sensitivity `mu` deviations (Balle and Wang 2018)."""
    from scipy.special import log_ndtr

    def holds(epsilon: float) -> bool:
        # delta(epsilon) = Phi(mu/2 - epsilon/mu) - e^epsilon Phi(-mu/2 - epsilon/mu), in logs
        first = log_ndtr(mu / 2 - epsilon / mu)
        second = epsilon + log_ndtr(-mu / 2 - epsilon / mu)
        return second < first and first + math.log(-math.expm1(second - first)) <= math.log(delta)

    low, high = 0.0, mu**2 / 2 + mu * math.sqrt(-2 * math.log(delta))  # Chernoff: `high` holds
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


@cache
def renyi_divergence(mechanism: GaussianSteps, order: float) -> float:
    """The Renyi DP of the steps at one order. At a fixed order, these add up over runs."""
    from dplib.privacy.accountants import compute_rdp

    rate, noise, steps = mechanism.sample_rate, mechanism.noise_multiplier, mechanism.steps
    if order > _LARGEST_FRACTIONAL_ORDER:  # a divergence grows with its order, so this bounds it
        order = math.ceil(order)
    found = float(compute_rdp(q=rate, noise_multiplier=noise, steps=steps, orders=float(order)))
    return max(found, 0.0) if found > -1e-9 else math.inf  # beyond rounding, or NaN: no bound


def group_guarantee(epsilon: float, delta: float, size: int) -> tuple[float, float]:
    """The epsilon and delta for adding or removing `size` units. A delta of 1 says nothing."""
    if size * epsilon > 700:  # exp would overflow
        return round_up(size * epsilon, digits=5), 1.0
    growth = math.expm1(size * epsilon) / math.expm1(epsilon) if epsilon else size
    return round_up(size * epsilon, digits=5), min(round_up(delta * growth, digits=2), 1.0)


def attack_ceiling(false_positive_rate: float, epsilon: float, delta: float) -> float:
    """The highest true-positive rate that any membership attack can have, at this guarantee."""
    odds = math.exp(min(epsilon, 700))
    return min(odds * false_positive_rate + delta, 1 - (1 - delta - false_positive_rate) / odds, 1)


def strength(epsilon: float) -> str:
    """What an epsilon is worth, in the words that stand beside it wherever it is shown."""
    if epsilon > 100:
        return "no meaningful guarantee"
    return "weak" if epsilon > 10 else "moderate" if epsilon > 1 else "strong"


@cache
def _account(mechanisms: tuple[GaussianSteps, ...], delta: float) -> Guarantee:
    # Sampling never hurts, so the closed form bounds every case, and is exact without sampling.
    mu = math.sqrt(sum(each.steps / each.noise_multiplier**2 for each in mechanisms))
    bounds = [Guarantee(gaussian_epsilon(mu, delta), "gaussian")]
    if any(mechanism.sample_rate < 1 for mechanism in mechanisms):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Opacus's advice on orders; the bound still holds
            bounds.append(Guarantee(_rdp_epsilon(mechanisms, delta), "rdp"))
            bounds.append(Guarantee(_prv_epsilon(mechanisms, delta, min(bounds).epsilon), "prv"))
    best = min(bounds)
    return best._replace(epsilon=round_up(max(best.epsilon, 0.0), digits=5))


def _rdp_epsilon(mechanisms: Sequence[GaussianSteps], delta: float) -> float:
    from dplib.privacy.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = _history(mechanisms)
    return float(accountant.get_epsilon(delta, alphas=_RDP_ORDERS))


def _prv_epsilon(mechanisms: Sequence[GaussianSteps], delta: float, loose: float) -> float:
    """The PRV bound, sized from a `loose` one; infinity where it cannot be trusted or afforded."""
    from dplib.privacy.accountants.analysis.prv import PoissonSubsampledGaussianPRV
    from dplib.privacy.accountants.prv import PRVAccountant

    counts = [each.steps for each in mechanisms]
    if not 0 < loose <= _PRV_LARGEST_EPSILON or delta < sum(counts) * _PRV_ROUNDING_PER_STEP:
        return math.inf
    accountant = PRVAccountant()
    accountant.history = _history(mechanisms)
    variables = [PoissonSubsampledGaussianPRV(rate, noise) for noise, rate, _ in accountant.history]
    # What the grid adds to epsilon: 0.01, but less below an epsilon of 1 and more above 10.
    error = max(min(loose / 100, 0.01), loose / 1000, 0.001)
    try:
        grid = accountant._get_domain(variables, counts, error, delta / 1000)
        coarsening = max(1.0, grid.size / _PRV_MOST_POINTS)
        epsilon = float(accountant.get_epsilon(delta, eps_error=error * coarsening))
    except (ValueError, RuntimeError):  # Opacus's own checks of its numerics
        return math.inf
    # Opacus centres each convolution of unlike mechanisms to within one cell of the grid.
    epsilon += (len(mechanisms) - 1) * grid.dt * coarsening
    return epsilon if math.isfinite(epsilon) else math.inf


def _history(mechanisms: Sequence[GaussianSteps]) -> list[tuple[float, float, int]]:
    return [(each.noise_multiplier, each.sample_rate, each.steps) for each in mechanisms]


def round_up(value: float, digits: int) -> float:
    """The least number of `digits` significant digits that is not below `value`."""
    return float(Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(str(value))))
