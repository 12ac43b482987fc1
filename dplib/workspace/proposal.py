"""Propose params.yaml for a user's own file: a guess where it can tell, and else a question."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from dplib.data.images import propose as images
from dplib.data.io.column_profile import Column
from dplib.data.io.peek import Peek, peek
from dplib.data.proposal import records
from dplib.data.proposal.draft import Ask, Draft, Line
from dplib.data.series.propose import size as series
from dplib.errors import InputError
from dplib.workspace.paying import Payer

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


_FIRST = ["kind", "path", "unit"]
# Bare, such a text is a text in every edition of YAML.
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z][\w./-]*|\d+(h|min|d|s)")
_COMMENT_COLUMN, _WIDTH = 34, 100
_HEADING = (
    "Proposed by `dplib init`. Correct any guess before the first `dvc repro`, since each training "
    "spends budget. A release shows the columns' names and these settings, but for the paths."
)
_UNCONFIRMED = (
    "The keys in `unconfirmed` were read from your data. A release shows them, and epsilon does "
    "not cover them. Check that anyone may know each, here or in the experiment, or put a public "
    "figure or list in its place. Then remove the line `unconfirmed`. Until then, a model is "
    "trained but not released."
)
_PAID = "These were found by noised votes of the units. The epsilon of each release covers them."


def params_text(draft: Draft, confirmed: bool) -> str:
    name = draft.name
    keys = [key for key in dict.fromkeys([*_FIRST, *draft.dataset]) if key in draft.dataset]
    paid = [key for key in (*draft.paid, "paid_schema") if key in keys]
    lines = _paragraph(_HEADING, "")
    for warning in draft.warnings:
        lines += ["#", *_paragraph(warning, "")]
    lines += ["datasets:", f"  {name}:"]
    lines += entry_lines(
        {key: draft.dataset[key] for key in keys if key not in (*draft.facts, *paid)}
    )
    if paid:
        lines += ["", *_paragraph(_PAID, "    ")]
        lines += entry_lines({key: draft.dataset[key] for key in paid})
    if draft.facts:
        heading = "These were read from your data, and you confirmed that they are public."
        lines += ["", *_paragraph(heading if confirmed else _UNCONFIRMED, "    ")]
        lines += entry_lines({key: draft.dataset[key] for key in keys if key in draft.facts})
        lines += [] if confirmed else [f"    unconfirmed: {_flow(draft.facts)}"]
    lines += ["", "experiments:", "  main:"]
    first = {"dataset": Line(name, ""), "workload": draft.experiment["workload"]}
    return "\n".join([*lines, *entry_lines(first | draft.experiment), ""])


def entry_lines(entry: dict[str, Line]) -> Iterator[str]:
    for key, (value, reason) in entry.items():
        is_block = key in ("numbers", "categories") and isinstance(value, dict)
        line = f"    {key}:" if is_block else f"    {key}: {_flow(value)}"
        yield f"{line:{_COMMENT_COLUMN - 2}}  # {reason}" if reason else line
        if is_block:
            yield from (f"      {_flow(str(name))}: {_flow(each)}" for name, each in value.items())


def _paragraph(text: str, indent: str) -> list[str]:
    start = f"{indent}# "
    return textwrap.wrap(text, _WIDTH, initial_indent=start, subsequent_indent=start)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(key)}: {_flow(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, float):  # YAML 1.1 needs the point
        return re.sub(r"^(-?\d)e([+-])0?", r"\1.0e\2", repr(value))
    if value is None or isinstance(value, int):
        return json.dumps(value)
    if _PLAIN.fullmatch(text := str(value)):
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
