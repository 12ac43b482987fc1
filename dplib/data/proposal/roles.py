"""Find the columns of the unit and of the label, and the label's classes."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from zlib import crc32

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.files import find_files
from dplib.data.io.numbers import is_named_for_rows
from dplib.data.io.reader import read_records
from dplib.data.io.table import ColumnSpec, Dialect, loose_text
from dplib.data.proposal.draft import Draft
from dplib.data.proposal.preview import MOST_CATEGORIES, Column, Peek
from dplib.data.proposal.votes import SchemaVotes
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

# A value that fewer units have would point at them.
LEAST_UNITS = 10
_MOST_GUESSED_CLASSES = 20
_ROLES = ("kind", "label", "target", "input")
NOBODY = "none"


class RecordFile:
    """Every row of a file of records, with the steps that the kinds' proposals share.

    Attributes:
        spare: The columns that neither hold the unit nor count the rows.
    """

    def __init__(self, draft: Draft) -> None:
        self.draft, first = draft, draft.first_rows
        if not first.has_header:
            reason = "it has no header; rename these as you like"
            names = draft.guess("columns", first.names, reason)
            first = Peek([*map(str, names)], first.cells, has_header=False)
        self.is_keyed = first.is_keyed
        self.columns = columns = draft.reading(lambda: read_columns(draft.path, first, draft))
        self.unit = unit = find_unit(draft, columns, [c for c in columns if c.looks_like_ids])
        self.spare = [each for each in columns if not (each is unit or each.counts_rows)]
        self.who = "units" if unit else "records"
        if unit is None or (unit.distinct == len(unit.cells) and not unit.names_a_person):
            warn_of_no_unit(draft, "record")

    @cached_property
    def owners(self) -> list[str | None]:
        self.draft.identity()  # which settles the keys that say how ids are read
        return owners_of(self.draft, self.unit, len(self.columns[0].cells))

    @cached_property
    def halves(self) -> list[list[Column]]:
        """The rows of two halves of the units. A record without a unit goes by its cells."""
        owners: Sequence[str | None] = self.owners
        if not self.unit:
            lasting = (each.cells for each in self.columns if not each.has_name_of_ids)
            owners = ["".join(sorted(row)) for row in zip(*lasting, strict=True)]  # in any order
        is_odd = pl.Series([bool(crc32((each or "").encode()) % 2) for each in owners])
        return [
            [Column(each.name, each.cells.filter(rows)) for each in self.columns]
            for rows in (is_odd, ~is_odd)
        ]

    def doubt_roles(self, find_roles: Callable[[Draft, list[Column]], object]) -> None:
        """Keep any one unit from deciding which column is what.

        A guess needs no confirming if each half of the units gives it too. A unit is in only one
        half, so two files that differ by that unit, and both need no confirming, guess the same.
        """
        for half in self.halves:
            trial = Draft(self.draft.path, self.draft.given, ask=None)
            pairs = zip(half, self.columns, strict=True)
            spare = [c for c, whole in pairs if not (whole is self.unit or c.counts_rows)]
            with suppress(InputError):  # an open question is no agreement
                if len(half[0].cells):
                    trial.guess_kind(half)
                    find_roles(trial, spare)
            for key in _ROLES:
                if self.draft.get(key) not in (None, trial.get(key)):
                    self.draft.doubt(key)

    def doubt_keyed_label(self, label: Column, inputs: Collection[str] = ()) -> None:
        """In JSON or XML one record can reorder the names, so only a label with no rival stands."""
        taken = {self.draft.get("unit"), *inputs}
        rivals = [each for each in self.columns if not (each.name in taken or each.has_name_of_ids)]
        rivals = [each for each in rivals if each.has_name_of_labels] or rivals
        if [each.name for each in rivals] != [label.name]:
            self.draft.doubt("label")

    def settle_population(self, votes: SchemaVotes) -> None:
        """Write the population. Empty cells are always skipped, so that no key shows one."""
        self.draft.paid_fact("empty", None, "")
        self.draft.guess("empty", "skip", "records with an empty cell are left out, and counted")
        votes.settle_population(self.who)


def owners_of(draft: Draft, unit: Column | None, rows: int) -> list[str | None]:
    """Each row's unit, as the reader knows it."""
    if unit is None:
        return [f"row {number}" for number in range(rows)]
    return Roster(draft.settings()).units(unit.cells.str.normalize("NFC")).to_list()


def record_votes(
    draft: Draft, owners: list[str | None], label: Column | None
) -> tuple[SchemaVotes, list[int]]:
    """Begin the votes with a question on any label. Also returns the row that each unit votes."""
    from dplib.privacy.votes import one_row_each  # which loads torch

    rows = [row for row in one_row_each(owners) if owners[row]]
    votes = SchemaVotes(draft, len(rows))
    if label:
        votes.ask_classes(label.name, label.cells.gather(rows).to_list())
    return votes, rows


def read_columns(path: str, first: Peek, draft: Draft) -> list[Column]:
    """Every row of the columns that a key could name."""
    _refuse_unclear_names(path, first)
    if not (names := [name for name in first.names if fold(name)]):
        raise InputError(f"{path}: no column has a name of its own. Add a header row.")
    layouts = () if first.has_header else (tuple(first.names),)
    spec = ColumnSpec((), layouts, where=draft.where).plus("columns", names)
    dialect = Dialect(draft.get("encoding"), draft.get("quoted"), draft.get("decimal"))
    cells: list[list[str]] = [[] for _ in names]
    for records in read_records(find_files(path), spec, dialect, Counter()):
        for position, column in enumerate(cells):
            column += map(loose_text, records.cells(position))
    return Column.all_of(names, cells)


def _refuse_unclear_names(path: str, first: Peek) -> None:
    """Refuse a column that no key can name, since it might hold the ids of who is protected."""
    numbers: dict[str, int] = {}
    for number, column in enumerate(Column.all_of(first.names, first.cells), 1):
        if not (name := fold(column.name)):
            if column.distinct < len(column.filled) and column.looks_like_ids:
                raise InputError(f"{path}, column {number}: seems to hold ids. Give it a name.")
        elif numbers.setdefault(name, number) != number:
            raise InputError(
                f"{path}, column {number}: has the name of column {numbers[name]}. Rename or "
                "remove one of them."
            )


def last_label(columns: list[Column]) -> Column | None:
    """By convention a label is in the last column or, before a text, in the first."""
    ends = [columns[-1], *(columns[:1] if columns[-1].is_prose else ())] if columns else []
    # Beside a column of 0 and 1, one of more values is as likely to be an input.
    has_flag = any(each.distinct == 2 and each.mostly("^[01]$") for each in columns)
    most = 2 if has_flag else _MOST_GUESSED_CLASSES
    fitting = (each for each in ends if 1 < each.distinct <= most)
    return next((each for each in fitting if each.is_category and not each.is_named_as_id), None)


def set_classes(draft: Draft, labels: pl.Series, unit: Column | None = None) -> None:
    """Read `classes` exactly."""
    counts = count_units(labels, unit)
    if "classes" in draft.given:
        return
    if not 1 < len(counts) <= MOST_CATEGORIES:
        raise InputError(
            f"{draft.path}: a label should have from 2 to {MOST_CATEGORIES} values, and this one "
            f"has {'more' if counts[1:] else 'fewer'}. Name another with --label, or list them: "
            "--set 'classes=[a, b]'"
        )
    draft.fact("classes", [name for name, _ in counts], "every label in the data")
    if min(count for _, count in counts) < LEAST_UNITS and not draft.payer:
        draft.warnings.append(
            f"One of `classes` has under {LEAST_UNITS} units, so naming it may point at someone."
        )


def find_label(draft: Draft, columns: list[Column]) -> Column:
    """Set `label`, and return its column."""
    named = [each for each in columns if each.is_named_as_label]
    # Of several, as in MNLI, the last is the agreed one.
    if "label" not in draft.given and (found := (named[-1] if named else last_label(columns))):
        reason = "its name says so" if named else "it is at the edge, and has few values"
        draft.guess("label", found.name, f"the column to predict: {reason}")
    else:
        fitting = [each for each in columns if each.is_category or "label" in draft.given]
        fitting = [each for each in fitting if not (each.is_time or each.is_named_as_id)]
        question = "Which column is the model to predict? It should have few values."
        name = draft.choose("label", question, [each.name for each in fitting if each.distinct > 1])
        found = next(each for each in columns if each.name == name)
    return found


def count_units(cells: pl.Series, unit: Column | None) -> list[tuple[str, int]]:
    """Each value and its number of units. The order is alphabetical, so it shows no number."""
    rows = pl.DataFrame({"cell": cells}).with_row_index("unit")
    rows = rows.with_columns(unit=unit.cells) if unit else rows
    folded = {cell: fold_label(cell) for cell in cells.drop_nulls().unique()}
    known = {*folded.values()}  # "yes." is read as "yes"
    folded |= {
        cell: way[:-1] for cell, way in folded.items() if way[-1:] == "." and way[:-1] in known
    }
    values = rows.filter(pl.col("cell") != "").group_by(value=pl.col("cell").replace(folded))
    cell = pl.col("cell")
    shortest = cell.filter(cell.str.len_chars() == cell.str.len_chars().min()).mode().min()
    usual = values.agg(shortest, pl.col("unit").n_unique()).sort("value")
    return usual.drop("value").rows()


def find_unit(draft: Draft, columns: list[Column], suspects: list[Column]) -> Column | None:
    """Set `unit`, and return its column. `suspects` could be ids, whatever their names."""
    people = [each for each in columns if each.may_name_a_person]
    named = [each for each in columns if each.is_named_as_id]
    names = [*dict.fromkeys(each.name for each in (*people, *named, *suspects))]
    sole = people if len(people) == 1 else named if len(names) == 1 else []
    if "unit" in draft.given:
        # The other names are not offered, since a header may be a list of ids.
        given = [each.name for each in columns if fold(each.name) == fold(str(draft.given["unit"]))]
        question = "The file has no such column for --unit."
        name = draft.choose("unit", question, [*given, *names, NOBODY])
    elif len(sole) == 1 and sole[0].counts_rows:
        question = (
            f"{sole[0].name!r} runs from 1 to the number of rows. Does each person keep their "
            f"number in every export? If it only numbers the rows, choose {NOBODY}: a single "
            "record is then protected."
        )
        name = draft.choose("unit", question, [*names, NOBODY])
    elif len(sole) == 1 and sole[0].is_named_as_id and not sole[0].fractions:
        name = sole[0].name
        draft.guess("unit", name, "who is protected: its name says that it holds ids")
        if draft.payer and sole[0] is not max(columns, key=_rank_by_name):
            draft.doubt("unit")  # a likelier name was passed over for its cells
        if others := ", ".join(repr(each) for each in names if each != name):
            draft.warnings.append(
                f"{name!r} is protected. If the people at risk are those of {others}, name that "
                "column in `unit`."
            )
    elif names:
        question = (
            "Which column names who is protected? If one person has several ids in a column, take "
            f"the column of people. With {NOBODY}, only a single record or day is protected."
        )
        name = draft.choose("unit", question, [*names, NOBODY])
    else:
        name = NOBODY
    found = next((each for each in columns if each.name == name), None)
    if found is None:
        draft.dataset.pop("unit", None)
    return found


def _rank_by_name(column: Column) -> tuple[bool, ...]:
    is_for_people = column.has_name_of_people and column.words != "unit"  # which may be kWh
    is_for_ids = column.has_name_of_ids and not is_named_for_rows(column.name)
    return is_for_people, is_for_ids, column.has_name_of_people


def warn_of_no_unit(draft: Draft, record: str, remedy: str = "name their column in `unit`") -> None:
    draft.warnings.append(
        f"No column names people, so the guarantee is for one {record}. If one person has "
        f"several, it does not cover that person: {remedy}."
    )
