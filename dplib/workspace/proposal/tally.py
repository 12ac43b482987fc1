"""What the noised votes of a table's units say of each column: its range, or its common values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from dplib.data.io.column_profile import MOST_CATEGORIES
from dplib.params.datasets import fold_label

Counts = Mapping[str, float]
Range = tuple[float, float]

_POWERS = range(-40, 61)  # of two
# By sign and size, in the order of the numbers. No cell is spelt so, since cells are trimmed.
SIZES = [*(f" -{n}" for n in reversed(_POWERS)), " 0", *(f" +{n}" for n in _POWERS)]
PLACES = [f" {n}" for n in range(256)]  # even parts of a range

# In deviations of the noise. Of some hundred empty bins, none is likely to pass the first.
SURE, _LIKELY = 4.5, 3.0
_LARGEST_GAP = 2  # empty sizes between two that belong to one column
ZERO = " 0"
_ZERO = SIZES.index(ZERO)


def sizes(numbers: pl.Series) -> list[str | None]:
    """Each number's vote for its sign and size."""
    return [None if number is None else _size(number) for number in numbers]


def parts_for(population: int, deviation: float) -> int:
    """Into how many parts a range can be cut, so that the votes for one still outrun the noise."""
    return min(max(int(population / (3 * deviation)), 16), len(PLACES))


def places(numbers: pl.Series, ends: Range, parts: int) -> list[str | None]:
    """Each number's vote for a part of a range."""
    shares = (
        (numbers.set(numbers.is_infinite().fill_null(False), None) - ends[0]) / (ends[1] - ends[0])
    ).clip(0, 1) * parts
    return [None if at is None else PLACES[min(int(at), parts - 1)] for at in shares]


def common_values(counts: Counts) -> list[str]:
    """In their commonest spelling, and by the alphabet."""
    spelt: dict[str, str] = {}
    for value in sorted(counts.keys() - {*SIZES}, key=lambda value: -counts[value]):
        spelt.setdefault(fold_label(value), value)
    # "yes." is read as "yes".
    kept = [way for way in spelt if not (way.endswith(".") and way[:-1] in spelt)]
    return [spelt[way] for way in sorted(kept[:MOST_CATEGORIES])]


def rough_range(counts: Counts, deviation: float) -> Range | None:
    """Wide enough for the sizes that many units have, or None if the votes show none."""
    votes = [counts[size] for size in SIZES]
    found = _cluster(votes, deviation)
    if not found:
        return None
    # A size more at each end, for those that too few have. Nearly always that includes 0.
    low, high = _edge(max(found[0] - 1, 0)), _edge(min(found[-1] + 2, len(SIZES)))
    if found[0] >= _ZERO:
        low = 0.0 if 8 * low < high or found[0] == _ZERO else low
    elif found[-1] <= _ZERO:
        high = 0.0 if 8 * high > low or found[-1] == _ZERO else high
    return (low, high) if found != [_ZERO] else None


def fine_range(votes: Sequence[float], deviation: float, rough: Range, voters: float) -> list[Any]:
    """The part of a rough range that holds nearly all of its `voters`, if the votes show one."""
    low, high = rough
    step = (high - low) / len(votes)
    if kept := [at for at, count in enumerate(votes) if count > SURE * deviation]:
        # Tails are too thin for any one part to show, but their sum does.
        for margin in (2**power for power in range(8)):
            first, end = max(kept[0] - margin, 0), min(kept[-1] + 1 + margin, len(votes))
            slack = min(1.5 * deviation * math.sqrt(end - first), voters / 30)
            if sum(votes[first:end]) >= 0.995 * voters - slack:
                low, high = low + first * step, low + end * step
                break
    return rounded_outwards(low, high, digits=2)


def numeric_voters(counts: Counts, deviation: float) -> float:
    """About how many units have a number."""
    votes = [counts[size] for size in SIZES]
    found = _cluster(votes, deviation)
    return sum(votes[max(found[0] - 1, 0) : found[-1] + 2])


def rounded_outwards(low: float, high: float, digits: int) -> list[Any]:
    """To so many digits of their span."""
    decimals = digits - 1 - math.floor(math.log10(high - low))
    step = 10.0**-decimals
    ends = (math.floor(low / step) * step, math.ceil(high / step) * step)
    return [round(end, decimals) if decimals > 0 else round(end) for end in ends]


def _size(number: float) -> str | None:
    if not math.isfinite(number):
        return None
    if number == 0:
        return ZERO
    power = min(max(math.frexp(number)[1] - 1, _POWERS[0]), _POWERS[-1])
    return f" {'+' if number > 0 else '-'}{power}"


def _edge(at: int) -> float:
    """Where the size at this place begins."""
    if at > _ZERO:
        return 2.0 ** (_POWERS[0] + at - _ZERO - 1)
    return -(2.0 ** (_POWERS[-1] + 1 - at)) if at < _ZERO else 0.0


def _cluster(votes: Sequence[float], deviation: float) -> list[int]:
    """The sizes that are surely there, and the likely ones beside them."""
    # One that is far from the rest would ruin the range, so all but the commonest need more.
    least = max(min(max(votes), (SURE + 1) * deviation), SURE * deviation)
    found = {at for at, count in enumerate(votes) if count >= least}
    likely = [at for at, count in enumerate(votes) if count > _LIKELY * deviation]
    while (
        more := {
            at for at in likely if any(0 < abs(at - each) <= _LARGEST_GAP + 1 for each in found)
        }
        - found
    ):
        found |= more
    return sorted(found)
