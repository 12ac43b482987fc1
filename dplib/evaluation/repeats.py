"""How a figure differs from one training to the next."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev


def spread(repeats: Sequence[Mapping[str, float | None]]) -> dict[str, float]:
    """`NAME_mean` and `NAME_sd` of each figure that every one of several repeats has."""
    if len(repeats) < 2:
        return {}
    figures: dict[str, float] = {"repeats": len(repeats)}
    for name in repeats[0]:
        values = [value for each in repeats if (value := each.get(name)) is not None]
        if len(values) == len(repeats):
            figures |= {f"{name}_mean": fmean(values), f"{name}_sd": stdev(values)}
    return figures
