"""Propose a table: its label, and the range or the categories of each input."""

from typing import Any

import numpy as np
import polars as pl

from dplib.data.io.column_profile import MOST_CATEGORIES, Column
from dplib.data.io.numbers import is_named_for_rows
from dplib.data.proposal.draft import Claim, Draft, Proposer
from dplib.data.proposal.records import (
    LEAST_UNITS,
    RecordFile,
    count_units,
    find_label,
    record_votes,
    set_classes,
)
from dplib.data.table.votes import count_columns, rounded_outwards, settle_columns
from dplib.errors import InputError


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
        set_classes(draft, _filled(label), file.unit)
        offered, asked = [], []
        if not draft.given.keys() & {"numbers", "categories"}:
            offered = [each for each in file.spare if each is not label]
            _read_inputs(draft, offered, file.unit)
            # By the header alone, since one cell must not change what everyone is asked.
            asked = [c for c in file.columns if not (c in (file.unit, label) or c.has_name_of_ids)]
        if draft.payer:
            _vote(draft, file, label, asked)
        else:
            draft.size(draft.trial()["units"], file.who)
        used = {*(draft.get("numbers") or ()), *(draft.get("categories") or ())}
        if unused := ", ".join(repr(each.name) for each in offered if each.name not in used):
            draft.warnings.append(
                f"Not used, as ids, times, or too rare or even to learn from: {unused}"
            )


PROPOSER = TableProposer()


def _vote(draft: Draft, file: RecordFile, label: Column, inputs: list[Column]) -> None:
    file.doubt_roles(find_label)
    if file.is_keyed:
        inputs = sorted((each for each in inputs if each.distinct), key=lambda each: each.name)
    votes, rows = record_votes(draft, file.owners, Column(label.name, _filled(label)))
    columns = {f"column {each.name}": each for each in inputs}
    if columns:
        votes.ask(columns, lambda vote: count_columns(vote, columns, rows, draft.get("decimal")))
    votes.settle_classes()
    if columns:
        settle_columns(draft, columns, votes.answers)
    file.settle_population(votes)
    if file.is_keyed:  # so one record may have brought a name of its own
        rare = {each.name for half in file.halves for each in half if not each.distinct}
        if rare & {each.name for each in inputs}:
            for key in draft.dataset.keys() & {"numbers", "categories"}:
                draft.doubt(key)
        file.doubt_keyed_label(label)
    draft.check()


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


def _read_inputs(draft: Draft, columns: list[Column], unit: Column | None) -> None:
    """Read the ranges and the categories exactly. They stand where a vote finds too few."""
    ranges: dict[str, list[Any]] = {}
    categories: dict[str, list[str]] = {}
    # So that one unit's many rows count no more than another's few.
    rows = len(columns[0].cells) if columns else 0
    firsts = unit.cells.is_first_distinct() if unit else pl.repeat(True, rows, eager=True)
    inputs = [each for each in columns if _may_be_input(each, firsts)]
    for column in inputs:
        if column.is_number:
            if ends := _round_range(column.numbers(draft.get("decimal")).filter(firsts)):
                ranges[column.name] = ends
        elif column.distinct <= MOST_CATEGORIES:
            counts = count_units(_filled(column), unit)
            if len(common := [name for name, count in counts if count >= LEAST_UNITS]) > 1:
                categories[column.name] = common
    if not (ranges or categories):
        raise InputError(
            f"{draft.path}: beside the label, no column has numbers that vary, or values that "
            f"{LEAST_UNITS} units share. Export more rows or columns."
        )
    if ranges:
        reason = "round ranges that hold nearly all values; others move to the nearer end"
        draft.fact("numbers", ranges, reason)
    if categories:
        draft.fact("categories", categories, f"the values that {LEAST_UNITS} or more units have")
        draft.guess("undeclared", "missing", "rarer values count as empty cells")


def _may_be_input(column: Column, rows: pl.Series) -> bool:
    some = Column(column.name, column.cells.filter(rows))
    has_ids = some.may_name_a_person or some.is_named_as_id or some.looks_like_ids
    return not (has_ids or some.is_time)


def _round_range(numbers: pl.Series) -> list[Any] | None:
    """A round range that holds the numbers, but for the few most extreme."""
    values = np.sort(numbers.filter(numbers.is_finite()).to_numpy())
    cut = min(max(LEAST_UNITS, len(values) // 200), len(values) // 4)
    if not len(values) or (low := values[cut]) == (high := values[-1 - cut]):
        return None
    return rounded_outwards(low, high, digits=1)
