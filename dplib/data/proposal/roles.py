"""Read the columns of a file of records, and find the label and its classes."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from zlib import crc32

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.files import find_files
from dplib.data.io.reader import read_records
from dplib.data.io.table import ColumnSpec, Dialect, loose_text
from dplib.data.proposal.draft import Draft
from dplib.data.proposal.preview import MOST_CATEGORIES, Column, Peek
from dplib.data.proposal.units import find_unit, warn_of_no_unit
from dplib.data.proposal.votes import SchemaVotes
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

# A value that fewer units have would point at them.
LEAST_UNITS = 10
_MOST_GUESSED_CLASSES = 20
_ROLES = ("kind", "label", "target", "input")
YES_OR_NO = r"(?i)^(yes|no|true|false|y|n|0|1|ja|nein|nee|oui|non|s[ií])$"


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
        self.unit = unit = find_unit(draft, columns)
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
    kind = draft.get("kind")
    takes_amounts = kind in ("table", "text")
    amounts = [c for c in columns if takes_amounts and c.is_number and not c.looks_like_ids]
    # Beside texts, a score is taken for the label only where no column of classes is.
    found = _plain_label(columns, []) if kind == "text" else None
    if "label" not in draft.given and (found := found or _plain_label(columns, amounts)):
        is_named = found.has_name_of_labels
        reason = "its name says so" if is_named else "it is at the edge, and has few values"
        draft.guess("label", found.name, f"the column to predict: {reason}")
        return found
    fitting = [each for each in columns if each.distinct > 1 and not each.is_time]
    fitting = [each for each in fitting if each.is_code_list or not each.is_named_as_id]
    if "label" not in draft.given:
        fitting = [each for each in fitting if each.is_category or each in amounts]
    name = draft.choose("label", "Which column is the model to predict?", [c.name for c in fitting])
    return next(each for each in columns if each.name == name)


def _plain_label(columns: list[Column], amounts: list[Column]) -> Column | None:
    """The column that is named or placed as a label, unless another could as well be meant."""
    named = [c for c in columns if c.is_named_as_label or (c.has_name_of_labels and c in amounts)]
    last = last_label(columns)
    if sure := [each for each in named if "label" in each.words or each.words == "target"]:
        return sure[-1]  # of several, as in MNLI, the last is the agreed one
    found = named[0] if named else last
    if not found or named[1:] or found.words in ("sex", "gender"):
        return None
    if named and (found is last or found.words in ("class", "outcome", "sentiment", "y")):
        return found
    if named and not found.is_named_as_label:  # an amount, such as a score, may be an input too
        return None
    lists = [c for c in columns if c.is_category and 1 < c.distinct <= _MOST_GUESSED_CLASSES]
    # A last column of several values may as well hold regions or wards.
    values = [fold_label(value) for value, _ in count_units(found.filled, None)]
    is_open = not named and len(values) > 2 and not {"yes", "no"} <= {*values}
    rivals = [each for each in lists if is_open or each is last or each.mostly(YES_OR_NO)]
    return found if {*rivals} <= {found} else None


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
