"""Find a table's inputs by noised votes: each column's range, or its common values.

Even whether a column holds numbers is read from noised counts.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from dplib.data.io.column_profile import Column
from dplib.data.proposal.draft import Draft
from dplib.data.proposal.votes import FINE, Answers, Vote, common_values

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


_KINDS, _RANGES = 0.5, 0.2  # shares of the schema's squared mu
_WORD, _CODE = " word", " code"  # votes against reading a column as amounts
_DATE = r"^\d{4}[-/.]\d\d[-/.]\d\d|^\d\d?[./-]\d\d?[./-]\d{2,4}\b"
_CODED = r"^0\d{2,}$|^\d{7,}[1-9]$"
_FLAG = r"(?i)^(yes|no|true|false|y|n|0|1)$"


def count_columns(
    vote: Vote, columns: Mapping[str, Column], rows: list[int], decimal: str | None
) -> Answers:
    """For each question, the `range` or the `values` of its column. `rows` has one of each unit."""
    cells = {question: _cells(column, rows) for question, column in columns.items()}
    numbers = {question: each.numbers(decimal) for question, each in cells.items()}
    first = vote.histograms("categories and ranges", len(columns), _KINDS, FINE, is_open=True)
    ballots = {q: _sizes_or_values(cells[q], numbers[q]) for q in columns}
    counts = first.count(ballots, SIZES)
    words = {q: {way: counts[q][way] for way in counts[q].keys() - {*SIZES}} for q in counts}
    values = {question: common_values(each) for question, each in words.items()}
    rough = {q: ends for q in columns if (ends := rough_range(counts[q], first.deviation))}
    answers: Answers = dict.fromkeys(columns)
    for q in columns.keys() - rough.keys():  # whose only number, if any, is 0
        has_zero = counts[q][ZERO] > SURE * first.deviation
        answers[q] = {"values": ["0"] * has_zero + values[q]}

    # Its multiplier, and so its cost, is fixed before the first count. Only the questions follow
    # from that count, and the deviation keeps in step with their number.
    second = vote.histograms("categories and ranges", len(columns), _RANGES, FINE)
    amounts = [question for question in rough if not values[question]]
    # Few whole numbers beside a word, as in 0, 1, 2 and 3+, are categories.
    small = [q for q, (low, high) in rough.items() if values[q] and 0 <= low < high <= len(PLACES)]
    if not (amounts or small):
        return answers
    second = replace(second, questions=len(amounts) + len(small))
    parts = parts_for(vote.population, second.deviation)
    ballots = {q: _places(cells[q], numbers[q], rough[q], parts) for q in amounts}
    ballots |= {question: _whole_numbers(cells[question]) for question in small}
    finer, sure = second.count(ballots, [*PLACES, _WORD, _CODE]), SURE * second.deviation
    for q in small:
        answers[q] = {"values": [n.strip() for n in PLACES if finer[q][n] > sure] + values[q]}
    for q in amounts:
        voters = numeric_voters(counts[q], first.deviation)
        if finer[q][_WORD] <= sure and finer[q][_CODE] <= max(sure, voters / 2):
            votes = [finer[q][place] for place in PLACES[:parts]]
            answers[q] = {"range": fine_range(votes, second.deviation, rough[q], voters)}
    return answers


def settle_columns(draft: Draft, columns: Mapping[str, Column], answers: Answers) -> None:
    """Replace the exact ranges and categories with the vote's, unless it found under half."""
    found = {each.name: answers[q] or {} for q, each in columns.items()}
    ranges = {name: each["range"] for name, each in found.items() if "range" in each}
    values = {name: each["values"] for name, each in found.items() if each.get("values", [])[1:]}
    exact = {*(draft.get("numbers") or ()), *(draft.get("categories") or ())}
    if 2 * len(exact & {*ranges, *values}) < len(exact):
        draft.warnings.append(
            "There are too few units for a vote to find the ranges and categories of so many "
            "columns, so those were read from the data as they are."
        )
        return
    # The reader would refuse these, for what too few units have to show in a vote.
    numeric = (each for each in columns.values() if each.name in ranges)
    unfit = {each.name for each in numeric if _is_unfit(each, draft.get("decimal"))}
    ranges = {name: ends for name, ends in ranges.items() if name not in unfit}
    draft.paid_fact("numbers", ranges, "ranges that hold most values; others move to an end")
    draft.paid_fact("categories", values, "the values that many units have")
    if unfit:
        draft.guess("numbers", ranges, "by vote, less columns with codes or row numbers")
        draft.doubt("numbers")
    draft.guess("undeclared", "missing", "rarer values count as empty cells")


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


def rough_range(counts: Counts, deviation: float) -> Range | None:
    """A range that holds the sizes that many units have, or None if the votes show none."""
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
    """Round the ends of a range outwards, to so many digits of its width."""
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


def _cells(column: Column, rows: list[int]) -> Column:
    """The cells that vote. Dates do not, nor do ids in a column that is named for people."""
    some = Column(column.name, column.cells.gather(rows))
    votes = some.is_filled & ~some.cells.str.contains(_DATE)
    if column.has_name_of_people:
        votes &= some.cells.str.contains(_FLAG)
    return Column(column.name, some.cells.set(~votes, ""))


def _sizes_or_values(column: Column, numbers: pl.Series) -> list[str | None]:
    return [size or cell or None for size, cell in zip(sizes(numbers), column.cells, strict=True)]


def _places(column: Column, numbers: pl.Series, ends: Range, parts: int) -> list[str | None]:
    votes = pl.Series(places(numbers, ends, parts), dtype=pl.String)
    votes = votes.set(column.cells.str.contains(_CODED), _CODE)
    return votes.set(column.is_filled & numbers.is_null(), _WORD).to_list()


def _whole_numbers(column: Column) -> list[str | None]:
    listed = {*PLACES}
    return [f" {cell}" if f" {cell}" in listed else None for cell in column.cells]


def _is_unfit(column: Column, decimal: str | None) -> bool:
    return column.counts_rows or bool((column.is_filled & column.numbers(decimal).is_null()).any())
