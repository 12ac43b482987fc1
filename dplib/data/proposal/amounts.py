"""Tell a label that is an amount from one with classes, and read the range of a column."""

import math
import re
from typing import Any

import numpy as np
import polars as pl

from dplib.data.proposal.draft import Draft
from dplib.data.proposal.preview import MOST_CATEGORIES, Column
from dplib.data.proposal.roles import LEAST_UNITS, RecordFile
from dplib.errors import InputError

_OF_CLASSES = re.compile(
    r"(.* )?(label|class|category|group|cluster|digit|outcome|sentiment|rating|stars|grade|stage"
    r"|level|status|band|id|code|type)( ?\d)?|.*\bof (the )?(day|week|month|year)|hour|day|month"
)
_OF_COUNTS = re.compile(r"^(n|nb|num|number|no of) |\b(duration|length|los|quantity|qty|time in)\b")
_FEWEST_OF_A_HILL, _BARS = 7, 10
_FURTHEST = 3  # widths of the bulk of a column, beyond which a value is taken for a slip or a code


def is_amount(draft: Draft, label: Column) -> bool:
    """Whether the label is to be predicted as a number. What the user has said decides first."""
    if "workload" in draft.given:
        return bool(draft.given["workload"] == "regression")
    if draft.given.keys() & {"classes", "numbers", "categories"}:
        return label.name in draft.given.get("numbers", ())
    if not label.is_number or label.distinct <= 2:
        return False
    if label.distinct > MOST_CATEGORIES:
        return True
    if label.has_name_of_codes or _OF_CLASSES.fullmatch(label.words):
        return False
    is_named = label.has_name_of_quantities or _OF_COUNTS.search(label.words)
    has_fractions = 10 * label.fractions > len(label.filled)
    return bool(is_named or has_fractions or _is_a_hill(label.numbers(draft.get("decimal"))))


def _is_a_hill(numbers: pl.Series) -> bool:
    """Whether the frequencies rise to one peak and fall away. Those of numbered classes do not."""
    _, counts = np.unique(numbers.drop_nulls().to_numpy(), return_counts=True)
    if len(counts) < _FEWEST_OF_A_HILL:
        return False
    bars = np.array([some.mean() for some in np.array_split(counts, min(len(counts), _BARS))])
    # Over one hill, a walk from zero to zero climbs to the peak once and comes down once.
    walk = np.abs(np.diff(bars, prepend=0, append=0)).sum()
    is_gradual = np.sort(bars)[-2] > 2 * bars.min()  # and not one common class among even ones
    return bool(walk < 2.2 * bars.max() and bars.max() > 4 * bars.min() and is_gradual)


def warn_of_numbered_classes(draft: Draft, label: Column) -> None:
    """Say how to ask for a regression, where the guess of classes could be wrong."""
    is_guess = not draft.given.keys() & {"classes", "workload"}
    if is_guess and label.is_number and label.distinct > 2:
        draft.warnings.append(
            f"The numbers in {label.name!r} are taken for classes. If they are amounts, run init "
            "again with --workload regression."
        )


def doubt_amount(draft: Draft, file: RecordFile, label: Column) -> None:
    """Keep any one unit from deciding whether the label is an amount, as `doubt_roles` does."""
    is_whole = is_amount(draft, label)
    halves = (each for half in file.halves for each in half if each.name == label.name)
    if any(is_amount(draft, each) != is_whole for each in halves):
        draft.doubt("numbers" if is_whole else "classes")


def label_range(draft: Draft, label: Column, unit: Column | None) -> list[Any]:
    """The exact range of a label that is an amount. It is finer than an input's."""
    if not label.is_number:
        raise InputError(
            f"{draft.path}: a regression needs a label of numbers, and {label.name!r} has other "
            "cells. Name another with --label, or leave out --workload."
        )
    numbers = label.numbers(draft.get("decimal"))
    ends = round_range(numbers, unit, digits=2) or round_range(numbers.unique(), None, digits=2)
    if not ends:
        raise InputError(f"{draft.path}: the label hardly varies. Name another with --label.")
    return ends


def round_range(numbers: pl.Series, unit: Column | None, digits: int = 1) -> list[Any] | None:
    """A round range that holds the numbers, but for those of the few most extreme units.

    A tail is kept, since its rows often matter most. Each unit counts once, by its own extremes.
    """
    rows = pl.DataFrame({"number": numbers}).with_row_index("unit")
    rows = (rows.with_columns(unit=unit.cells) if unit else rows).filter(numbers.is_finite())
    if not (ends := _inner_ends(rows, LEAST_UNITS)):
        return None
    if bulk := _inner_ends(rows, max(LEAST_UNITS, rows["unit"].n_unique() // 200)):
        reach = _FURTHEST * (bulk[1] - bulk[0])
        near = rows.filter(pl.col("number").is_between(bulk[0] - reach, bulk[1] + reach))
        ends = _inner_ends(near, LEAST_UNITS) or bulk
    return rounded_outwards(*ends, digits)


def _inner_ends(rows: pl.DataFrame, skipped: int) -> tuple[float, float] | None:
    """The least and greatest number without so many units at each end, or at most a quarter."""
    number = pl.col("number")
    own = rows.group_by("unit").agg(low=number.min(), high=number.max())
    if own.is_empty():
        return None
    skipped = min(skipped, len(own) // 4)
    low, high = own["low"].sort()[skipped], own["high"].sort()[-1 - skipped]
    return (low, high) if low < high else None


def rounded_outwards(low: float, high: float, digits: int) -> list[Any]:
    """Round the ends of a range outwards, to so many digits of its width."""
    decimals = digits - 1 - math.floor(math.log10(high - low))
    step = 10.0**-decimals
    ends = (math.floor(low / step) * step, math.ceil(high / step) * step)
    return [round(end, decimals) if decimals > 0 else round(end) for end in ends]
