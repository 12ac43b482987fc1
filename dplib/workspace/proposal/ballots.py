"""A table's inputs by vote. Even whether a column holds numbers is read from noised counts."""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from dplib.data.io.column_profile import Column
from dplib.workspace.proposal import tally
from dplib.workspace.proposal.paying import Answers, Vote
from dplib.workspace.proposal.tally import PLACES, Range

FINE = 1 / 1200  # of the population: the least noise that is worth paying for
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
    counts = first.count(ballots, tally.SIZES)
    values = {question: tally.common_values(each) for question, each in counts.items()}
    rough = {q: ends for q in columns if (ends := tally.rough_range(counts[q], first.deviation))}
    answers: Answers = dict.fromkeys(columns)
    for q in columns.keys() - rough.keys():  # whose only number, if any, is 0
        has_zero = counts[q][tally.ZERO] > tally.SURE * first.deviation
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
    parts = tally.parts_for(vote.population, second.deviation)
    ballots = {q: _places(cells[q], numbers[q], rough[q], parts) for q in amounts}
    ballots |= {question: _whole_numbers(cells[question]) for question in small}
    finer, sure = second.count(ballots, [*PLACES, _WORD, _CODE]), tally.SURE * second.deviation
    for q in small:
        answers[q] = {"values": [n.strip() for n in PLACES if finer[q][n] > sure] + values[q]}
    for q in amounts:
        voters = tally.numeric_voters(counts[q], first.deviation)
        if finer[q][_WORD] <= sure and finer[q][_CODE] <= max(sure, voters / 2):
            votes = [finer[q][place] for place in PLACES[:parts]]
            answers[q] = {"range": tally.fine_range(votes, second.deviation, rough[q], voters)}
    return answers


def _cells(column: Column, rows: list[int]) -> Column:
    """Those that vote. A date does not, nor does an id in a column that is named for people."""
    some = Column(column.name, column.cells.gather(rows))
    votes = some.is_filled & ~some.cells.str.contains(_DATE)
    if column.has_name_of_people:
        votes &= some.cells.str.contains(_FLAG)
    return Column(column.name, some.cells.set(~votes, ""))


def _sizes_or_values(column: Column, numbers: pl.Series) -> list[str | None]:
    return [
        size or cell or None for size, cell in zip(tally.sizes(numbers), column.cells, strict=True)
    ]


def _places(column: Column, numbers: pl.Series, ends: Range, parts: int) -> list[str | None]:
    votes = pl.Series(tally.places(numbers, ends, parts), dtype=pl.String)
    votes = votes.set(column.cells.str.contains(_CODED), _CODE)
    return votes.set(column.is_filled & numbers.is_null(), _WORD).to_list()


def _whole_numbers(column: Column) -> list[str | None]:
    listed = {*PLACES}
    return [f" {cell}" if f" {cell}" in listed else None for cell in column.cells]
