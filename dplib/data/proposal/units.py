"""Find the column of who is protected, by its name, its cells, and how it groups the rows."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from dplib.data.io.files import find_files
from dplib.data.io.numbers import is_named_for_rows
from dplib.data.io.reader import open_tables
from dplib.data.io.table import ColumnSpec, Dialect
from dplib.data.proposal.draft import Draft
from dplib.data.proposal.preview import FEW_CODES, MOST_CODES, ROWS, Column
from dplib.errors import InputError
from dplib.params.fields import fold

NOBODY = "none"
_MOST_OWNED = 10  # ids of one owner, on average; a ward or a town has more
_LEAST_REPEATS = 15  # rows, from which a pattern is no accident
_CODED = r"@|^\S*\d\d\S*$"
_COMPARED = 40  # columns
_MOST_COMBINATIONS = 200_000


def find_unit(
    draft: Draft, columns: list[Column], parting: Sequence[Column] | None = None
) -> Column | None:
    """Set `unit`, and return its column.

    Args:
        draft: The proposal so far.
        columns: Every row of a file of records, or the first rows of readings.
        parting: Of readings, the columns that may tell series apart, however few their values.
    """
    if "unit" not in draft.given:
        name = _guess_or_ask(draft, columns, _candidates(draft, columns, parting))
    else:
        names = [each.name for each in columns if fold(each.name) == fold(str(draft.given["unit"]))]
        if not names and fold(str(draft.given["unit"])) != NOBODY:
            # The other names are not offered, since a header may be a list of ids.
            names = [each.name for each in _candidates(draft, columns, parting)]
        name = draft.choose("unit", "The file has no such column for --unit.", [*names, NOBODY])
    found = next((each for each in columns if each.name == name), None)
    if found is None:
        draft.dataset.pop("unit", None)
    return found


def holds_ids(column: Column, columns: list[Column]) -> bool:
    """Whether one of a table's columns holds ids of anything, and not codes or amounts."""
    has_ids = _is_named(column) or column.looks_like_ids or _groups_rows(column, columns)
    return has_ids and not column.is_code_list


def belongs_to(draft: Draft, inner: Column, outer: Column) -> bool:
    """Whether, in all the files, each `outer` id has its own `inner` ids, and some have several."""
    return _owns(*_in_all_rows(draft, [outer, inner]))


def first_of_each(unit: Column | None, columns: list[Column]) -> list[Column]:
    """The columns, with only the first row of each unit."""
    if unit is None:
        return columns
    rows = unit.cells.is_first_distinct()
    return [Column(each.name, each.cells.filter(rows)) for each in columns]


def warn_of_no_unit(draft: Draft, record: str, remedy: str = "name their column in `unit`") -> None:
    draft.warnings.append(
        f"No column names people, so the guarantee is for one {record}. If one person has "
        f"several, it does not cover that person: {remedy}."
    )


def _candidates(
    draft: Draft, columns: list[Column], parting: Sequence[Column] | None
) -> list[Column]:
    """The columns that could be the unit, with those named for people first."""
    answers = {fold(str(draft.given[key])) for key in draft.given.keys() & {"label", "target"}}
    columns = [each for each in columns if fold(each.name) not in answers]
    if parting is None:
        # An age is the same in all of a patient's rows, but does not group the patients.
        lead = next((each for each in columns if each.names_a_person), None)
        few = first_of_each(lead if lead and lead.distinct > MOST_CODES else None, columns)
        pairs = zip(columns, few, strict=True)
        found = [c for c, some in pairs if holds_ids(c, []) or _groups_rows(some, few)]
    else:
        named = [*filter(_is_named, columns)]
        others = [each for each in parting if each not in named and not each.is_surely_no_id]
        others = [c for c in others if fold(c.name) not in map(fold, draft.where)]
        found = _in_all_rows(draft, named + others) if others or named[1:] else named
        found = [each for each in found if each.distinct > 1 or _is_named(each)]
        found = [c for c in found if not (c.has_name_of_codes and c.distinct <= MOST_CODES)]
        # Beside clear ids, a few words are a tariff or a kind of row, unless they are owners.
        if clear := [c for c in found if _is_named(c) or c.looks_like_ids or c.mostly(_CODED)]:
            found = [c for c in found if c in clear or (c.distinct > 2 and _owns(c, clear[0]))]
    return sorted(found, key=lambda each: (not each.may_name_a_person, not each.is_named_as_id))


def _is_named(column: Column) -> bool:
    return column.may_name_a_person or column.is_named_as_id


def _in_all_rows(draft: Draft, columns: list[Column]) -> list[Column]:
    """The combinations that the columns have in all the files. The first rows may be one home's."""
    names = [each.name for each in columns]
    spec = ColumnSpec(where=draft.where).plus("unit", names)

    def read() -> pl.DataFrame:
        found = pl.DataFrame(schema=dict.fromkeys(names, pl.String))
        dialect = Dialect(draft.get("encoding"), draft.get("quoted"), draft.get("decimal"))
        for table in open_tables(find_files(draft.path), spec, dialect, Counter()):
            at = spec.locate(table.names, table.file)
            for batch in table.batches(at, lambda position: f"column {position + 1}"):
                rows = batch.cells.select(map(str, at)).unique(maintain_order=True)
                rows = rows.select(pl.all().cast(pl.String).str.strip_chars().fill_null(""))
                rows.columns = names
                found = pl.concat([found, rows]).unique(maintain_order=True)
                if found.height > _MOST_COMBINATIONS:
                    return found
        return found

    try:
        return [Column(each.name, each) for each in read()]
    except InputError:  # some file lacks a column, or has a fault at which the reader will point
        return columns


def _guess_or_ask(draft: Draft, columns: list[Column], found: list[Column]) -> str:
    if not found:
        return NOBODY
    lead, people = found[0], [each for each in found if each.may_name_a_person]
    if lead.names_a_person and lead.distinct > 3 * MOST_CODES:  # beside which these are codes
        found = [c for c in found if c in people or c.distinct > MOST_CODES or _owns(c, lead)]
    others = [each for each in found if each is not lead]
    choices = [*dict.fromkeys(each.name for each in found), NOBODY]
    is_alone = not (people[1:] or any(_rivals(each, lead) for each in others))
    if is_alone and _is_named(lead) and lead.counts_rows:
        question = (
            f"{lead.name!r} runs from 1 to the number of rows. Does each person keep their "
            f"number in every export? If it only numbers the rows, choose {NOBODY}: a single "
            "record is then protected."
        )
        return draft.choose("unit", question, choices)
    if not (is_alone and lead.is_named_as_id and not lead.fractions):
        pairs = ((a, b) for a in found for b in found if _owns(b, a))
        hint = ""
        if pair := min(pairs, key=lambda pair: pair[1].distinct, default=None):
            inner, outer = (repr(each.name) for each in pair)
            hint = f" Each {inner} belongs to one {outer}, so protecting {outer} covers both."
        question = (
            f"Which column names who is protected?{hint} If one person has several ids in a "
            f"column, take the column of people. With {NOBODY}, only a single record or day is "
            "protected."
        )
        return draft.choose("unit", question, choices)
    draft.guess("unit", lead.name, "who is protected: its name says that it holds ids")
    if draft.payer and lead.name != max(columns, key=_rank_by_name).name:
        draft.doubt("unit")  # a likelier name was passed over for its cells
    if apart := ", ".join(repr(each.name) for each in others if not _nests(each, lead)):
        draft.warnings.append(
            f"{lead.name!r} is protected. If the people at risk are those of {apart}, name that "
            "column in `unit`."
        )
    elif not people and draft.get("kind") != "series" and lead.distinct < len(lead.filled):
        draft.warnings.append(
            f"{lead.name!r} is protected. If one person can have several of its ids, the guarantee "
            "does not cover that person: name the column of people in `unit`."
        )
    return lead.name


def _rivals(other: Column, lead: Column) -> bool:
    """Whether protecting the `lead` column could leave the people of the `other` one exposed."""
    if not lead.may_name_a_person:  # so only another name of the same units is none
        return not (other.distinct == lead.distinct < len(lead.filled) and _nests(other, lead))
    # A patient may see several doctors, but a site or a device may also serve several patients.
    return _owns(other, lead) or (lead.has_name_of_things and not _nests(other, lead))


def _nests(inner: Column, outer: Column) -> bool:
    """Whether each id of the `inner` column has one of the `outer`, but for a few that moved."""
    pairs = pl.DataFrame({"inner": inner.cells, "outer": outer.cells})
    pairs = pairs.filter(inner.is_filled & outer.is_filled)
    return 10 * pairs.n_unique() <= 11 * pairs["inner"].n_unique()


def _owns(outer: Column, inner: Column) -> bool:
    """Whether the `outer` ids each have their own of the `inner`, as customers have meters.

    Only a few people belong to one household, whereas a clinic or a town has many.
    """
    is_for_people = inner.may_name_a_person and not inner.has_name_of_things
    is_clear = not is_for_people and (_is_named(outer) or outer.mostly(_CODED))
    is_small = inner.distinct <= min(outer.distinct, _MOST_OWNED) * outer.distinct
    return outer.distinct < inner.distinct and (is_clear or is_small) and _nests(inner, outer)


def _groups_rows(column: Column, columns: list[Column]) -> bool:
    """Whether a column's many values each keep their rows together, or fix another column.

    A patient's visits follow each other, or share a year of birth. Rows of equal weight do not.
    """
    repeats = len(column.filled) - column.distinct
    is_coded = column.mostly(r"^\D+\d\d\S*$")
    if not columns or repeats < _LEAST_REPEATS or column.is_surely_no_id or column.length >= 4:
        return False
    if column.distinct <= (FEW_CODES if is_coded else MOST_CODES) or column.fractions:
        return False
    if 5 * column.filled.unique_counts().max() > len(column.filled):  # type: ignore[operator]
        return False  # as an amount that is mostly 0
    if column.filled.rle().len() <= column.distinct + repeats / 10:
        return True
    keys = column.numbers(None) if column.is_number else column.cells
    # Sorted, so that the sample has whole groups.
    order = keys.to_frame("key").with_row_index().filter(column.is_filled).sort("key").head(ROWS)
    is_repeat = order["key"] == order["key"].shift()
    for other in columns[:_COMPARED]:
        cells = other.cells.gather(order["index"])
        changes = cells != cells.shift()
        within, between = (changes.filter(rows).mean() or 0 for rows in (is_repeat, ~is_repeat))
        # A band of ages seldom changes from one age to the next, and a code's name always does.
        is_fixed = within <= 0.02 and between >= 0.3 and 0 < other.distinct < column.distinct  # type: ignore[operator]
        if is_fixed and (column.is_number or is_coded) and is_repeat.sum() >= _LEAST_REPEATS:
            return True
    return False


def _rank_by_name(column: Column) -> tuple[bool, ...]:
    is_for_people = column.has_name_of_people and column.words != "unit"  # which may be kWh
    is_for_ids = column.has_name_of_ids and not is_named_for_rows(column.name)
    return is_for_people, is_for_ids and not column.has_name_of_codes, column.has_name_of_people
