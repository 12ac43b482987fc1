"""Propose params.yaml for a user's own file: a guess where it can tell, and else a question."""

from typing import Any

from dplib.data.io.column_profile import Column
from dplib.data.io.peek import Peek, peek
from dplib.errors import InputError
from dplib.workspace.proposal import images, records, series
from dplib.workspace.proposal.draft import Ask, Draft
from dplib.workspace.proposal.paying import Payer

__all__ = ["Ask", "Draft", "Payer", "propose"]

_KINDS = ["series", "text", "table", "images"]
_STAMPS = ("timestamp", "time stamp", "datetime", "date time")
_NUMBERS_OF_A_TABLE = 3


def propose(
    path: str, given: dict[str, Any], ask: Ask | None = None, payer: Payer | None = None
) -> Draft:
    """A data set that was read in full with these keys, and an experiment for its size.

    Keys in `given` are taken as they are. Without `ask`, an open question is an `InputError`.
    Without a `payer`, the facts that a release will show are read exactly, and listed in `facts`.
    """
    if "path" in given:
        raise InputError("--data gives the path; leave out --set path")
    draft = Draft(path, given, ask, payer)
    if "kind" in given:
        draft.choose("kind", "There is no such kind.", _KINDS)
    if given.get("kind") == "images" or ("kind" not in given and images.holds_images(path)):
        images.propose_images(draft)
        return draft
    first = _first_rows(draft)
    columns = Column.all_of(first.names, first.cells)
    if _kind(draft, columns) == "series":
        series.propose_series(draft, first, columns)
    else:
        records.propose_records(draft, first, _kind)
    return draft


def _first_rows(draft: Draft) -> Peek:
    """`first_row` only answers a question, and is no key of a data set."""

    def look(has_header: bool | None) -> Peek:
        return draft.reading(lambda: peek(draft.path, draft.get("encoding"), has_header))

    if "first_row" not in draft.given and not (first := look(None)).is_doubtful:
        return first
    question = (
        "Does the table's first row hold the columns' names, or a record? It looks like either, "
        "and a release shows the names."
    )
    answer = draft.choose("first_row", question, ["names", "record"])
    del draft.dataset["first_row"]
    return look(answer == "names")


def _kind(draft: Draft, columns: list[Column]) -> str:
    given = draft.given
    numbers = [each for each in columns if each.is_measure]
    has_label = "label" in given or any(each.is_named_as_label for each in columns)
    if "time" in given or series.is_by_day(columns):
        return draft.guess("kind", "series", "the file has readings over time")
    if given.keys() & {"input", "target"} or any(each.is_prose for each in columns):
        if len(numbers) < _NUMBERS_OF_A_TABLE or given.keys() & {"input", "target"}:
            return draft.guess("kind", "text", "a column holds sentences")
        question = "The file has both sentences and numbers. Which is the model to learn from?"
        return draft.choose("kind", question, ["text", "table", "series"])
    if numbers and not has_label and (time := series.time_columns(columns)):
        if series.is_regular(columns, time) or not records.last_label(columns):
            return draft.guess("kind", "series", "the file has times and numbers")
        return draft.guess("kind", "table", "its times keep no rhythm, so each row is a record")
    if numbers and not has_label and any(each.words in _STAMPS for each in columns):
        return draft.guess("kind", "series", "a column is named for times")
    reason = "each row has a label" if has_label else "it has no sentences, and no numbers by time"
    return draft.guess("kind", "table", reason)
