"""Propose a data set of texts or a table. Its labels, categories and ranges need every row."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np
import polars as pl

from dplib import extras
from dplib.data.ids import Roster
from dplib.data.io.column_profile import MOST_CATEGORIES, Column
from dplib.data.io.columns import Wanted
from dplib.data.io.files import find_files
from dplib.data.io.formats import Dialect
from dplib.data.io.peek import Peek
from dplib.data.io.sheets import loose_text, read_sheets
from dplib.data.proposal.draft import Draft, Line
from dplib.data.proposal.units import find_unit, warn_of_no_unit
from dplib.data.table.votes import rounded_outwards
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

if TYPE_CHECKING:
    from dplib.data.proposal.votes import ColumnVotes


# A value that fewer units have would point at them.
LEAST_UNITS = 10
_MOST_GUESSED_CLASSES = 20
_ROLES = ("kind", "label", "target", "input")
_TARGETS = {"ref", "reference", "target", "summary", "output", "answer", "response", "reply"}
_TARGETS |= {"completion", "translation", "note", "text"}


def propose_records(
    draft: Draft, first: Peek, kind_of: Callable[[Draft, list[Column]], str]
) -> None:
    if not first.has_header:
        names = draft.guess("columns", first.names, "it has no header; rename these as you like")
        first = Peek([*map(str, names)], first.cells, has_header=False)
    columns = draft.reading(lambda: read_columns(draft.path, first, draft))
    unit = find_unit(draft, columns, [each for each in columns if each.looks_like_ids])
    spare = [each for each in columns if not (each is unit or each.counts_rows)]
    if unit is None or (unit.distinct == len(unit.cells) and not unit.names_a_person):
        warn_of_no_unit(draft, "record")
    kind, label = draft.get("kind"), _find_roles(draft, spare)
    if label:
        # A text's label has no words for "missing".
        rows = label.is_filled if kind == "table" else label.cells != ""
        set_classes(draft, label.cells.filter(rows), unit.cells.filter(rows) if unit else None)
    inputs = []
    if kind == "table" and not draft.given.keys() & {"numbers", "categories"}:
        _read_inputs(draft, [each for each in spare if each is not label], unit)
        # By the header alone, since one cell must not change what everyone is asked.
        inputs = [c for c in columns if not (c is unit or c is label or c.has_name_of_ids)]
    units, who = draft.trial()["units"], "units" if unit else "records"
    if draft.payer:
        owners = owners_of(draft, unit, len(columns[0].cells))

        def guess(trial: Draft, half: list[Column]) -> None:
            kind_of(trial, half)
            pairs = zip(half, columns, strict=True)
            _find_roles(trial, [c for c, whole in pairs if not (whole is unit or c.counts_rows)])

        parts = halves(columns, owners if unit else None)
        doubt_unless_shared(draft, _ROLES, parts, guess)
        if first.is_keyed:
            inputs = sorted((each for each in inputs if each.distinct), key=lambda each: each.name)
        poll_of_records(draft, owners, label, inputs).settle(who)
        if first.is_keyed:
            _doubt_keys(draft, parts, label, inputs)
        draft.trial()
    else:
        draft.size(units, who)
    if unused := ", ".join(repr(each.name) for each in spare if each.name in draft.unused):
        draft.warnings.append(
            f"Not used, as ids, times, or too rare or even to learn from: {unused}"
        )
    workload = "generation" if draft.get("target") else "classification"
    draft.experiment["workload"] = Line(workload, "")
    if kind == "text":
        _plan_text(draft, workload)


def _doubt_keys(
    draft: Draft, parts: list[list[Column]], label: Column | None, inputs: list[Column]
) -> None:
    """In JSON or XML, one record may bring a name of its own, or put the names in its order."""
    rare = {each.name for part in parts for each in part if not each.distinct}
    if rare & {each.name for each in inputs}:
        for key in draft.dataset.keys() & {"numbers", "categories"}:
            draft.doubt(key)
    if draft.get("kind") == "text":
        draft.guess("input", sorted(draft.get("input")), draft.dataset["input"].reason)
    read = draft.get("input") or ()
    taken = {draft.get("unit"), *([read] if isinstance(read, str) else read)}
    rivals = [each for each in parts[0] if not (each.name in taken or each.has_name_of_ids)]
    rivals = [each for each in rivals if each.has_name_of_labels] or rivals
    if label and [each.name for each in rivals] != [label.name]:
        draft.doubt("label")


def poll_of_records(
    draft: Draft, owners: list[str | None], label: Column | None, inputs: Sequence[Column] = ()
) -> "ColumnVotes":
    """The questions on a label and on a table's inputs. `owners` has each row's unit, if any."""
    from dplib.data.proposal.votes import ColumnVotes, values_of
    from dplib.privacy.votes import one_row_each  # which loads torch

    rows = [row for row in one_row_each(owners) if owners[row]]
    poll = ColumnVotes(draft, len(rows))
    if label:
        # A text's label has no words for "missing".
        votes = values_of(label) if draft.get("kind") == "table" else label.cells.to_list()
        poll.ask_classes(label.name, [votes[row] for row in rows])
    poll.ask_columns(inputs, rows)
    return poll


def owners_of(draft: Draft, unit: Column | None, rows: int) -> list[str | None]:
    """Each row's unit, as the reader knows it."""
    if unit is None:
        return [f"row {number}" for number in range(rows)]
    return Roster(draft.settings()).units(unit.cells.str.normalize("NFC")).to_list()


def read_columns(path: str, first: Peek, draft: Draft) -> list[Column]:
    """Every row of the columns that a key could name."""
    _refuse_unclear_names(path, first)
    if not (names := [name for name in first.names if fold(name)]):
        raise InputError(f"{path}: no column has a name of its own. Add a header row.")
    layouts = () if first.has_header else (tuple(first.names),)
    wanted = Wanted((), layouts).plus("columns", names)
    spelling = Dialect(draft.get("encoding"), draft.get("quoted"), draft.get("decimal"))
    cells: list[list[str]] = [[] for _ in names]
    for sheet in read_sheets(find_files(path), wanted, spelling, Counter()):
        for position, column in enumerate(cells):
            column += map(loose_text, sheet.cells(position))
    return Column.all_of(names, cells)


def _refuse_unclear_names(path: str, first: Peek) -> None:
    """No key can name such a column, and to pass it over might be to miss who is protected."""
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


def set_classes(draft: Draft, labels: pl.Series, units: pl.Series | None = None) -> None:
    counts = _tally(labels, units)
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


def _find_roles(draft: Draft, columns: list[Column]) -> Column | None:
    """Say what is read, and what is predicted. Returns the label, unless a text is written."""
    return (_find_texts if draft.get("kind") == "text" else _find_label)(draft, columns)


def _find_label(draft: Draft, columns: list[Column]) -> Column:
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


def _find_texts(draft: Draft, columns: list[Column]) -> Column | None:
    label = None
    texts = [each for each in columns if _is_text(each)]
    targets = [each for each in texts if each.words in _TARGETS]
    has_label = "label" in draft.given or any(each.is_named_as_label for each in columns)
    if "target" in draft.given:
        names = [each.name for each in columns]
        answer = draft.choose("target", "The file has no such column for --target.", names)
    elif not has_label and len(texts) > 1 and len(targets) == 1:
        answer = draft.guess("target", targets[0].name, "the text to write, by its name")
    elif not has_label and len(texts) > 1 and not last_label(columns):
        question = "Which column holds the text that the model is to write?"
        answer = draft.choose("target", question, [each.name for each in texts])
    else:
        label = _find_label(draft, columns)
        answer = label.name
    inputs = [each.name for each in texts if each.name != answer]
    if 0 < len(inputs) <= 2:
        draft.guess("input", inputs, "what the model reads: the columns of sentences")
    elif "input" not in draft.given:
        others = inputs or [each.name for each in columns if each.name != answer]
        question = "Which column is the model to read? For several: --set 'input=[a, b]'"
        draft.choose("input", question, others)
    return label


def _is_text(column: Column) -> bool:
    is_other = column.is_named_as_id or column.is_typed or column.is_category
    is_usual = 2 * len(column.filled) > len(column.cells) and "address" not in column.words
    return column.is_prose or (column.length >= 2.5 and is_usual and not is_other)


def _plan_text(draft: Draft, workload: str) -> None:
    offline = "downloaded at first use; `pretrained: none` needs no network, and learns far less"
    if workload == "generation":
        model = {"pretrained": "distilbert/distilgpt2", "lora": {"last_layers": 3}}
    else:
        model = {"pretrained": "distilbert/distilbert-base-uncased"}
    draft.experiment["model"] = Line(model, offline)
    if draft.get("unit"):
        draft.experiment["records_per_unit"] = Line(2, "of each sampled unit, in a step")
    if extras.missing_libraries():
        draft.warnings.append(f"Before `dvc repro`, {extras.REMEDY}")


def _read_inputs(draft: Draft, columns: list[Column], unit: Column | None) -> None:
    """A table's ranges and categories, exactly."""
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
            counts = _tally(column.filled, unit.cells.filter(column.is_filled) if unit else None)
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
    draft.unused = {each.name for each in columns} - {*ranges, *categories}


def _may_be_input(column: Column, rows: pl.Series) -> bool:
    some = Column(column.name, column.cells.filter(rows))
    has_ids = some.may_name_a_person or some.is_named_as_id or some.looks_like_ids
    return not (has_ids or some.is_time)


def _tally(cells: pl.Series, units: pl.Series | None) -> list[tuple[str, int]]:
    """Each value and its number of units, by the alphabet, which shows nothing of those numbers."""
    rows = pl.DataFrame({"cell": cells}).with_row_index("unit")
    rows = rows.with_columns(unit=units) if units is not None else rows
    folded = {cell: fold_label(cell) for cell in cells.unique()}
    known = {*folded.values()}  # "yes." is read as "yes"
    folded |= {
        cell: way[:-1] for cell, way in folded.items() if way[-1:] == "." and way[:-1] in known
    }
    values = rows.filter(pl.col("cell") != "").group_by(value=pl.col("cell").replace(folded))
    cell = pl.col("cell")
    shortest = cell.filter(cell.str.len_chars() == cell.str.len_chars().min()).mode().min()
    usual = values.agg(shortest, pl.col("unit").n_unique()).sort("value")
    return usual.drop("value").rows()


def _round_range(numbers: pl.Series) -> list[Any] | None:
    """Rounded outwards to one digit of their span, and never from the few most extreme values."""
    values = np.sort(numbers.filter(numbers.is_finite()).to_numpy())
    cut = min(max(LEAST_UNITS, len(values) // 200), len(values) // 4)
    if not len(values) or (low := values[cut]) == (high := values[-1 - cut]):
        return None
    return rounded_outwards(low, high, digits=1)


def halves(columns: list[Column], owners: Sequence[str | None] | None) -> list[list[Column]]:
    """The rows of each. Without `owners`, a record goes by its cells."""
    if owners is None:
        lasting = (each.cells for each in columns if not each.has_name_of_ids)
        owners = ["".join(sorted(row)) for row in zip(*lasting, strict=True)]  # in any order
    is_odd = pl.Series([bool(crc32((each or "").encode()) % 2) for each in owners])
    return [
        [Column(each.name, each.cells.filter(rows)) for each in columns]
        for rows in (is_odd, ~is_odd)
    ]


def doubt_unless_shared(
    draft: Draft,
    keys: Sequence[str],
    parts: list[list[Column]],
    guess: Callable[[Draft, list[Column]], None],
) -> None:
    """Leave unconfirmed each of the `keys` that `guess` sets otherwise on some part."""
    for part in parts:
        trial = Draft(draft.path, draft.given, ask=None)
        with suppress(InputError):  # an open question is no agreement
            if len(part[0].cells):
                guess(trial, part)
        for key in keys:
            if draft.get(key) not in (None, trial.get(key)):
                draft.doubt(key)
