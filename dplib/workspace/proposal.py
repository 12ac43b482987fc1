"""Propose params.yaml for a user's own files, and write it with the reason beside each guess."""

import json
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dplib.data.io.column_profile import Column
from dplib.data.kinds import proposers
from dplib.data.proposal.draft import Ask, Draft, Line, Payer
from dplib.errors import InputError
from dplib.registry import workloads_for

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


def propose(
    path: str, given: dict[str, Any], ask: Ask | None = None, payer: Payer | None = None
) -> Draft:
    """Propose a data set, check that all of it can be read, and propose an experiment for it.

    Keys in `given` are taken as they are. Without `ask`, an open question is an `InputError`.
    Without a `payer`, the facts that a release will show are read exactly, and listed in `facts`.
    """
    if "path" in given:
        raise InputError("--data gives the path; leave out --set path")
    draft = Draft(path, given, ask, payer)
    kinds = proposers()
    if "kind" in given:
        draft.choose("kind", "There is no such kind.", [*kinds])
    else:
        for kind, proposer in kinds.items():
            if reason := proposer.claim_files(path):
                draft.guess("kind", kind, reason)
    if not draft.get("kind"):
        draft.guess_kind(Column.all_of(draft.first_rows.names, draft.first_rows.cells))
    draft.proposer.propose(draft)
    _propose_experiment(draft)
    return draft


def _propose_experiment(draft: Draft) -> None:
    """Take the first workload with a module `propose` whose `suits(draft)` is true."""
    for spec in workloads_for(draft.get("kind")):
        name = f"{spec.package}.propose"
        if find_spec(name) and (module := import_module(name)).suits(draft):
            draft.experiment["workload"] = Line(spec.name, "")
            module.propose(draft)
            return
    raise InputError(f"{draft.path}: no workload suits this data. Name a --label or a --target.")


def params_text(draft: Draft, confirmed: bool) -> str:
    name = draft.proposer.dataset_name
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
        is_block = isinstance(value, dict) and {*map(type, value.values())} == {list}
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
