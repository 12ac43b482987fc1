"""Propose a table: its label, and the range or the categories of each input.

Where they are paid for, these come from noised votes, as does whether a column holds numbers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from dplib.data.io.numbers import is_named_for_rows
from dplib.data.proposal.amounts import (
    doubt_amount,
    is_amount,
    label_range,
    round_range,
    rounded_outwards,
    warn_of_numbered_classes,
)
from dplib.data.proposal.draft import Claim, Draft, Proposer
from dplib.data.proposal.preview import MOST_CATEGORIES, MOST_CODES, Column
from dplib.data.proposal.roles import (
    LEAST_UNITS,
    YES_OR_NO,
    RecordFile,
    count_units,
    find_label,
    record_votes,
    set_classes,
)
from dplib.data.proposal.units import first_of_each, holds_ids
from dplib.data.proposal.votes import FINE, Answers, Vote, common_values
from dplib.errors import InputError

Counts = Mapping[str, float]
Range = tuple[float, float]

_POWERS = range(-40, 61)  # of two
# By sign and size, in the order of the numbers. No cell is spelt so, since cells are trimmed.
SIZES = [*(f" -{n}" for n in reversed(_POWERS)), " 0", *(f" +{n}" for n in _POWERS)]
PLACES = [f" {n}" for n in range(256)]  # even parts of a range

# In deviations of the noise. Of some hundred empty bins, none is likely to pass the first.
SURE, _LIKELY = 4.5, 3.0
_LARGEST_GAP = 2  # empty sizes between two that belong to one column
_THIN = 8  # times fewer votes than the commonest part of a range has
ZERO = " 0"
_ZERO_PLACE = SIZES.index(ZERO)

_KINDS, _RANGES = 0.5, 0.2  # shares of the schema's squared mu
_WORD, _CODE = " word", " code"  # votes against reading a column as amounts
_DATE = r"^\d{4}[-/.]\d\d[-/.]\d\d|^\d\d?[./-]\d\d?[./-]\d{2,4}\b"
_CODED = r"^0\d{2,}$|^\d{7,}[1-9]$"
_LEAST_LISTED = 0.8  # of the units, by the values of a short list of codes


class TableProposer(Proposer):
    dataset_name = "records"

    def claim_columns(self, draft: Draft, columns: list[Column]) -> Claim:
        if "label" in draft.given or any(each.is_named_as_label for each in columns):
            return Claim(0, "each row has a label")
        return Claim(0, "it has no sentences, and no numbers at regular times")

    def propose(self, draft: Draft) -> None:
        file = RecordFile(draft)
        if not file.unit:
            _find_counters(draft, file.columns)
        label = find_label(draft, file.spare)
        if not (is_numeric := is_amount(draft, label)):
            set_classes(draft, _filled(label), file.unit)
            warn_of_numbered_classes(draft, label)
        offered, asked, ids = [], [], set()
        if not draft.given.keys() & {"numbers", "categories"}:
            offered = [each for each in file.spare if each is not label]
            ids = _ids_among(offered, file.unit)
            inputs = [each for each in offered if each.name not in ids]
            _read_inputs(draft, inputs, file.unit, label if is_numeric else None)
            # By the header alone, since one cell must not change what everyone is asked.
            asked = [c for c in file.columns if c not in (file.unit, label) and _is_asked(c)]
            asked += [label] * is_numeric
        if draft.payer:
            _vote(draft, file, label, asked, ids)
        else:
            draft.size(draft.trial()["units"], file.who)
        used = {*(draft.get("numbers") or ()), *(draft.get("categories") or ())}
        mixed = (each for each in offered if each.is_number and not _is_named_for_codes(each))
        if names := ", ".join(repr(c.name) for c in mixed if _words(c, draft.get("decimal")).len()):
            draft.warnings.append(
                f"Not read as amounts, since some cells are words or codes: {names}. If these are "
                "amounts, correct or empty those cells, and run init again."
            )
        if unused := ", ".join(repr(each.name) for each in offered if each.name not in used):
            draft.warnings.append(
                f"Not used, as ids, times, texts, or too rare or even to learn from: {unused}"
            )


PROPOSER = TableProposer()


def _is_asked(column: Column) -> bool:
    """A column like `ward_id` may be a short list of codes, which its vote will show."""
    return not column.has_name_of_ids or column.words.endswith(" id")


def _ids_among(columns: list[Column], unit: Column | None) -> set[str]:
    """The names of the columns that hold ids. What recurs only within a unit is no sign of one."""
    some = first_of_each(unit, columns)
    ids = [each for each in some if holds_ids(each, some)]
    if unit and unit.may_name_a_person:  # beside whom a few clinics are categories
        ids = [
            c for c in ids if c.may_name_a_person or c.distinct > MOST_CODES or not c.is_category
        ]
    return {each.name for each in ids}


def _vote(
    draft: Draft, file: RecordFile, label: Column, inputs: list[Column], ids: set[str]
) -> None:
    file.doubt_roles(find_label)
    if file.is_keyed:
        inputs = sorted((each for each in inputs if each.distinct), key=lambda each: each.name)
    exact = (draft.get("numbers") or {}).get(label.name)  # the range of a numeric label
    classes = None if exact else Column(label.name, _filled(label))
    votes, rows = record_votes(draft, file.owners, classes)
    columns = {f"column {each.name}": each for each in inputs}
    if columns:
        votes.ask(columns, lambda vote: count_columns(vote, columns, rows, draft.get("decimal")))
    votes.settle_classes()
    if columns:
        _settle_columns(draft, columns, votes.answers, label.name)
        _drop_ids(draft, file, label, ids)
    if exact and label.name not in (numbers := draft.get("numbers") or {}):
        draft.guess(
            "numbers", numbers | {label.name: exact}, "the vote found no range of the label"
        )
        draft.doubt("numbers")
    doubt_amount(draft, file, label)
    file.settle_population(votes)
    if file.is_keyed:  # so one record may have brought a name of its own
        rare = {each.name for half in file.halves for each in half if not each.distinct}
        if rare & {each.name for each in inputs}:
            for key in draft.dataset.keys() & {"numbers", "categories"}:
                draft.doubt(key)
        file.doubt_keyed_label(label)
    draft.check()


def _drop_ids(draft: Draft, file: RecordFile, label: Column, ids: set[str]) -> None:
    """Take ids out of the inputs that the vote found. Each half of the units must see the same."""
    seen = []
    for half in file.halves:
        unit = next((each for each in half if each.name == draft.get("unit")), None)
        seen.append(_ids_among([c for c in half if c is not unit and c.name != label.name], unit))
    for key in [key for key in ("numbers", "categories") if key in draft.dataset]:
        voted, reason = draft.dataset[key]
        draft.guess(key, {name: voted[name] for name in voted if name not in ids}, reason)
        if any((each ^ ids) & voted.keys() for each in seen):
            draft.doubt(key)


def _filled(column: Column) -> pl.Series:
    """The cells, with null for those that are empty or have a word for a missing value."""
    return column.cells.clone().set(~column.is_filled, None)


def _find_counters(draft: Draft, columns: list[Column]) -> None:
    by_name = [each.name for each in columns if each.words == "id"]  # which is not the unit
    counters = [c.name for c in columns if c.counts_rows and not is_named_for_rows(c.name)]
    if names := [*dict.fromkeys(by_name + counters)]:
        draft.guess("row_numbers", names, "these count the rows, and so decide no split")
    if draft.payer and names != by_name:
        draft.doubt("row_numbers")


def _read_inputs(
    draft: Draft, columns: list[Column], unit: Column | None, amount: Column | None
) -> None:
    """Read the ranges and the categories exactly. They stand where a vote finds too few."""
    ranges: dict[str, list[Any]] = {}
    categories: dict[str, list[str]] = {}
    for column in (each for each in columns if not each.is_time):
        if column.is_number and not _holds_codes(column, draft.get("decimal")):
            if ends := round_range(column.numbers(draft.get("decimal")), unit):
                ranges[column.name] = ends
        else:
            counts = [n for n in count_units(_filled(column), unit) if n[1] >= LEAST_UNITS]
            commonest = {*sorted(counts, key=lambda each: -each[1])[:MOST_CATEGORIES]}
            if len(commonest) > 1:
                categories[column.name] = [each[0] for each in counts if each in commonest]
    if not (ranges or categories):
        raise InputError(
            f"{draft.path}: beside the label, no column has numbers that vary, or values that "
            f"{LEAST_UNITS} units share. Export more rows or columns."
        )
    if amount:
        ranges[amount.name] = label_range(draft, amount, unit)
    if ranges:
        reason = "round ranges that hold nearly all values; others move to the nearer end"
        draft.fact("numbers", ranges, reason)
    if categories:
        draft.fact("categories", categories, f"the values that {LEAST_UNITS} or more units have")
        draft.guess("undeclared", "missing", "rarer values count as empty cells")


def _words(column: Column, decimal: str | None) -> pl.Series:
    """The cells that the reader would refuse as numbers."""
    return column.cells.filter(column.is_filled & column.numbers(decimal).is_null())


def _holds_codes(column: Column, decimal: str | None) -> bool:
    """Whether a column that is mostly numbers is no amount.

    A lone word is taken for a slip, at which the reader will point.
    """
    words = _words(column, decimal)
    is_padded = column.is_code_list and column.looks_like_ids  # as 0100 and 0300 are
    has_words = len(words) > 1 or words.str.contains(r"^[A-Z]\d").any()
    return _is_named_for_codes(column) or is_padded or has_words


def _is_named_for_codes(column: Column) -> bool:
    return column.has_name_of_codes or column.words.endswith((" id", " code", " type"))


def count_columns(
    vote: Vote, columns: Mapping[str, Column], rows: list[int], decimal: str | None
) -> Answers:
    """For each question, the `range` or the `values` of its column. `rows` has one of each unit."""
    cells = {question: _cells(column, rows) for question, column in columns.items()}
    numbers = {question: each.numbers(decimal) for question, each in cells.items()}
    numbers |= {q: numbers[q].clear(len(rows)) for q in cells if _is_named_for_codes(cells[q])}
    first = vote.histograms("categories and ranges", len(columns), _KINDS, FINE, is_open=True)
    ballots = {q: _sizes_or_values(cells[q], numbers[q]) for q in columns}
    counts = first.count(ballots, SIZES)
    words = {q: {way: counts[q][way] for way in counts[q].keys() - {*SIZES}} for q in counts}
    values = {question: common_values(each) for question, each in words.items()}
    rough = {q: ends for q in columns if (ends := _rough_range(counts[q], first.deviation))}
    answers: Answers = dict.fromkeys(columns)
    for q in columns.keys() - rough.keys():  # whose only number, if any, is 0
        has_zero = counts[q][ZERO] > SURE * first.deviation
        answers[q] = {"values": ["0"] * has_zero + values[q]}
        is_short = sum(words[q].values()) > _LEAST_LISTED * vote.population
        if columns[q].has_name_of_ids and not (is_short or columns[q].has_name_of_codes):
            answers[q] = None

    # Its multiplier, and so its cost, is fixed before the first count. Only the questions follow
    # from that count, and the deviation keeps in step with their number.
    second = vote.histograms("categories and ranges", len(columns), _RANGES, FINE)
    amounts = [question for question in rough if not values[question]]
    # Few whole numbers beside a word, as in 0, 1, 2 and 3+, are categories.
    small = [q for q, (low, high) in rough.items() if values[q] and 0 <= low < high <= len(PLACES)]
    if not (amounts or small):
        return answers
    second = replace(second, questions=len(amounts) + len(small))
    # Few enough parts of a range that the votes for one still outrun the noise.
    parts = min(max(int(vote.population / (3 * second.deviation)), 16), len(PLACES))
    ballots = {q: _places(cells[q], numbers[q], rough[q], parts) for q in amounts}
    ballots |= {question: _whole_numbers(cells[question]) for question in small}
    finer, sure = second.count(ballots, [*PLACES, _WORD, _CODE]), SURE * second.deviation
    for q in small:
        answers[q] = {"values": [n.strip() for n in PLACES if finer[q][n] > sure] + values[q]}
    for q in amounts:
        voters = _numeric_voters(counts[q], first.deviation)
        if finer[q][_WORD] <= sure and finer[q][_CODE] <= max(sure, voters / 2):
            votes = [finer[q][place] for place in PLACES[:parts]]
            answers[q] = {"range": _fine_range(votes, second.deviation, rough[q], voters)}
    return answers


def _settle_columns(
    draft: Draft, columns: Mapping[str, Column], answers: Answers, label: str
) -> None:
    """Replace the exact ranges and categories with the vote's, unless it found under half."""
    found = {each.name: answers[q] or {} for q, each in columns.items()}
    ranges = {name: each["range"] for name, each in found.items() if "range" in each}
    values = {name: each["values"] for name, each in found.items() if each.get("values", [])[1:]}
    exact = {*(draft.get("numbers") or ()), *(draft.get("categories") or ())} - {label}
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
    # No value of an evenly used list may have enough units for the vote.
    listed = {each.name for each in columns.values() if each.distinct <= MOST_CODES}
    blank = {name for name in listed if not (name in ranges or found[name].get("values"))}
    missed = {name: each for name, each in (draft.get("categories") or {}).items() if name in blank}
    draft.paid_fact("numbers", ranges, "ranges that hold most values; others move to an end")
    draft.paid_fact("categories", values, "the values that many units have")
    if missed:
        draft.guess("categories", values | missed, "by vote, and short lists that it missed")
        draft.doubt("categories")
    if unfit:
        draft.guess("numbers", ranges, "by vote, less columns with codes or row numbers")
        draft.doubt("numbers")
    draft.guess("undeclared", "missing", "rarer values count as empty cells")


def _rough_range(counts: Counts, deviation: float) -> Range | None:
    """A range that holds the sizes that many units have, or None if the votes show none."""
    votes = [counts[size] for size in SIZES]
    found = _cluster(votes, deviation)
    if not found:
        return None
    # A size more at each end, for those that too few have. Nearly always that includes 0.
    low, high = _edge(max(found[0] - 1, 0)), _edge(min(found[-1] + 2, len(SIZES)))
    if found[0] >= _ZERO_PLACE:
        low = 0.0 if 8 * low < high or found[0] == _ZERO_PLACE else low
    elif found[-1] <= _ZERO_PLACE:
        high = 0.0 if 8 * high > low or found[-1] == _ZERO_PLACE else high
    return (low, high) if found != [_ZERO_PLACE] else None


def _fine_range(votes: Sequence[float], deviation: float, rough: Range, voters: float) -> list[Any]:
    """The part of a rough range that holds nearly all of its `voters`, if the votes show one."""
    low, high = rough
    step = (high - low) / len(votes)
    if kept := [at for at, count in enumerate(votes) if count > SURE * deviation]:
        # Tails are too thin for any one part to show, but their sum does.
        for margin in (2**power for power in range(8)):
            first, end = max(kept[0] - margin, 0), min(kept[-1] + 1 + margin, len(votes))
            slack = min(1.5 * deviation * math.sqrt(end - first), voters / 30)
            if sum(votes[first:end]) >= 0.995 * voters - slack:
                # A long tail goes on, further than any vote can show.
                peak, more = max(kept, key=votes.__getitem__), (end - first) // 2
                below, above = peak - kept[0], kept[-1] - peak
                if above > 2 * below and _THIN * votes[kept[-1]] < votes[peak]:
                    end = min(end + more, len(votes))
                elif below > 2 * above and _THIN * votes[kept[0]] < votes[peak]:
                    first = max(first - more, 0)
                low, high = low + first * step, low + end * step
                break
    return rounded_outwards(low, high, digits=2)


def _numeric_voters(counts: Counts, deviation: float) -> float:
    """About how many units have a number."""
    votes = [counts[size] for size in SIZES]
    found = _cluster(votes, deviation)
    return sum(votes[max(found[0] - 1, 0) : found[-1] + 2])


def _size(number: float | None) -> str | None:
    """A number's vote for its sign and size."""
    if number is None or not math.isfinite(number):
        return None
    if number == 0:
        return ZERO
    power = min(max(math.frexp(number)[1] - 1, _POWERS[0]), _POWERS[-1])
    return f" {'+' if number > 0 else '-'}{power}"


def _edge(at: int) -> float:
    """Where the size at this place begins."""
    if at > _ZERO_PLACE:
        return 2.0 ** (_POWERS[0] + at - _ZERO_PLACE - 1)
    return -(2.0 ** (_POWERS[-1] + 1 - at)) if at < _ZERO_PLACE else 0.0


def _cluster(votes: Sequence[float], deviation: float) -> list[int]:
    """The sizes that are surely there, and the likely ones beside them."""
    # One that is far from the rest would ruin the range, so all but the commonest need more.
    least = max(min(max(votes), (SURE + 1) * deviation), SURE * deviation)
    found = {at for at, count in enumerate(votes) if count >= least}
    likely = [at for at, count in enumerate(votes) if count > _LIKELY * deviation]
    reach = _LARGEST_GAP + 1
    while more := {at for at in likely if any(abs(at - each) <= reach for each in found)} - found:
        found |= more
    return sorted(found)


def _cells(column: Column, rows: list[int]) -> Column:
    """The cells that vote. Dates do not, nor do ids in a column that is named for people."""
    some = Column(column.name, column.cells.gather(rows))
    votes = some.is_filled & ~some.cells.str.contains(_DATE)
    if column.has_name_of_people:
        votes &= some.cells.str.contains(YES_OR_NO)
    return Column(column.name, some.cells.set(~votes, ""))


def _sizes_or_values(column: Column, numbers: pl.Series) -> list[str | None]:
    sizes = {number: _size(number) for number in numbers.unique()}
    pairs = zip(numbers.to_list(), column.cells.to_list(), strict=True)
    return [sizes.get(number) or cell or None for number, cell in pairs]


def _places(column: Column, numbers: pl.Series, ends: Range, parts: int) -> list[str | None]:
    """Each cell's vote for a part of a range, or against reading its column as amounts."""
    finite = numbers.set(numbers.is_infinite().fill_null(False), None)
    shares = ((finite - ends[0]) / (ends[1] - ends[0])).clip(0, 1) * parts
    places = [None if at is None else PLACES[min(int(at), parts - 1)] for at in shares]
    votes = pl.Series(places, dtype=pl.String)
    votes = votes.set(column.cells.str.contains(_CODED), _CODE)
    return votes.set(column.is_filled & numbers.is_null(), _WORD).to_list()


def _whole_numbers(column: Column) -> list[str | None]:
    listed = {*PLACES}
    return [f" {cell}" if f" {cell}" in listed else None for cell in column.cells]


def _is_unfit(column: Column, decimal: str | None) -> bool:
    return column.counts_rows or len(_words(column, decimal)) > 0
