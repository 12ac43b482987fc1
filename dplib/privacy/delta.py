"""The deltas at which a guarantee means something, and holds for noise in floating point."""

import math
from collections.abc import Sequence

from dplib.errors import InputError
from dplib.privacy.accounting import round_up
from dplib.privacy.statement import Gaussian

_TAIL = 9.1  # deviations: the largest draw of `SecretStream`


def check_delta(
    delta: float, population: float | None, entries: Sequence[Gaussian], prefix: str = ""
) -> None:
    """Refuse a delta that is too large or too small. `prefix` leads the names of the settings."""
    if is_too_large(delta, population):
        assert population
        raise InputError(
            f"delta is {delta:g}, which among {population:,.0f} units would allow one's data to be "
            f"published whole; set `{prefix}delta` well below 1 / population, like "
            f"1.0e-{math.ceil(math.log10(population)) + 1}"
        )
    if delta < (least := round_up(tail_delta(entries), digits=2)):
        larger = "" if is_too_large(least, population) else f", or `{prefix}delta` to {least:.1e}"
        raise InputError(
            f"delta is {delta:g}, but noise in floating point ends at {_TAIL} deviations, so a "
            f"noise multiplier of {min(each.noise_multiplier for each in entries):g} supports no "
            f"delta below {least:g}; lower `{prefix}epsilon`, or raise "
            f"`{prefix}noise_multiplier`{larger}"
        )


def is_too_large(delta: float, population: float | None) -> bool:
    """Whether publishing one unit at random would meet this delta."""
    return delta * (population or 1) >= 1 - 1e-12  # 49 * (1 / 49) rounds to less than 1


def tail_delta(entries: Sequence[Gaussian]) -> float:
    """About how often a unit moves a sum to where the noise alone could not have taken it."""
    beyond = [math.erfc((_TAIL - 1 / each.noise_multiplier) / math.sqrt(2)) / 2 for each in entries]
    chances = [each.sample_rate * each.steps * p for each, p in zip(entries, beyond, strict=True)]
    return min(sum(chances), 1.0)
