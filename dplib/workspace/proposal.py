"""Fill a workspace with a user's own files, and a params.yaml with the reason for each guess."""

import json
import os
import re
import shutil
import textwrap
from collections.abc import Iterator
from contextlib import chdir
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dplib.data.kinds import proposers
from dplib.data.proposal.draft import Ask, Draft, Line, Payer
from dplib.data.proposal.preview import Column
from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.registry import WORKLOADS, workloads_for
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.paths import DATA, PARAMS
from dplib.workspace.paying import LedgerPayer
from dplib.workspace.stamp import read_stamp

_FIRST = ["kind", "path", "unit", "meter"]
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
    if "workload" in given:  # before anything is paid for
        draft.choose("workload", "There is no such workload.", [*WORKLOADS])
        draft.given["workload"] = draft.dataset.pop("workload").value
    if "kind" in given:
        draft.choose("kind", "There is no such kind.", [*kinds])
    else:
        for kind, proposer in kinds.items():
            if reason := proposer.claim_files(path):
                draft.guess("kind", kind, reason)
    if not draft.get("kind"):
        draft.guess_kind(Column.all_of(draft.first_rows.names, draft.first_rows.cells))
    suited = [each.name for each in workloads_for(draft.get("kind"))]
    if draft.given.get("workload", suited[0]) not in suited:
        raise InputError(
            f"{path} is read as `kind: {draft.get('kind')}`, so --workload should be one of "
            f"{', '.join(suited)}. For another kind, add --set kind=KIND."
        )
    draft.proposer.propose(draft)
    _propose_experiment(draft)
    return draft


def _propose_experiment(draft: Draft) -> None:
    """Take the first workload with a module `propose` whose `suits(draft)` is true.

    If the user has named a workload, no other is considered, and it needs no such module.
    """
    wanted = draft.given.get("workload")
    for spec in (each for each in workloads_for(draft.get("kind")) if wanted in (None, each.name)):
        name = f"{spec.package}.propose"
        if wanted and not find_spec(name):
            draft.experiment["workload"] = Line(wanted, "as you said")
            return
        if find_spec(name) and (module := import_module(name)).suits(draft):
            draft.experiment["workload"] = Line(spec.name, "")
            module.propose(draft)
            return
    if wanted:
        raise InputError(
            f"{draft.path}: the workload {wanted!r} does not suit this data and its settings. "
            "Leave out --workload, or name a --label or a --target that fits it."
        )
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
        is_list = isinstance(value, list) and dict in map(type, value)
        line = f"    {key}:" if is_block or is_list else f"    {key}: {_flow(value)}"
        yield f"{line:{_COMMENT_COLUMN - 2}}  # {reason}" if reason else line
        if is_block:
            yield from (f"      {_flow(str(name))}: {_flow(each)}" for name, each in value.items())
        elif is_list:
            yield from (f"      - {_flow(each)}" for each in value)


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


def add_own_data(
    folder: Path, *, path: str, given: dict[str, Any], ask: Ask | None, confirmed: bool
) -> str:
    """Copy the files and write params.yaml. Returns a note for the user, which quotes no cell."""
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):  # from where DPLIB_LEDGER may be relative
        payer = None if confirmed else LedgerPayer(named_ledger(), read_stamp().scope)
    draft = propose(path, given, ask, payer)
    if ask and draft.facts and not confirmed:
        lines = draft.dataset | draft.experiment
        shown = "\n".join(entry_lines({key: lines[key] for key in draft.facts}))
        question = (
            f"These were read from your data. A release shows them, with no noise:\n{shown}\n"
            "May anyone know them? With later, you can correct and confirm them in params.yaml."
        )
        confirmed = ask(question, ["later", "yes"]) == "yes"
    keys = filter(draft.get, draft.proposer.path_keys)
    sources = {key: draft.proposer.files(key, str(draft.get(key))) for key in keys}
    for key, (files, inner) in sources.items():
        place = _copy(files, str(draft.get(key)), folder, "" if key == "path" else key)
        draft.dataset[key] = draft.dataset[key]._replace(value=(place / inner).as_posix())
    blocks = draft.proposer.side_files(draft)
    sides = [draft.proposer.files("covariates", block["path"])[0] for block in blocks]
    are_single = len({files[0].name for files in sides if not files[1:]}) == len(sides)
    for number, (block, files) in enumerate(zip(blocks, sides, strict=True), 1):
        within = "covariates" if are_single else f"covariates/{number}"  # or names might clash
        block["path"] = _copy(files, block["path"], folder, within).as_posix()
    (folder / PARAMS).write_text(params_text(draft, confirmed), encoding="utf-8")
    load_params(folder / PARAMS)
    return _note(draft, folder / PARAMS, confirmed)


def _copy(files: list[Path], given: str, folder: Path, within: str) -> Path:
    """Copy the files into data/, keeping their layout, and return their new path."""
    named, *files = (
        Path(os.path.normpath(each.expanduser().absolute())) for each in (Path(given), *files)
    )
    top = named if named.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
    is_one = len(files) == 1 and not named.is_dir()
    place = DATA / within / ("" if is_one else top.name.lstrip(".") or "files")
    for file in files:
        target = folder / place / file.relative_to(top)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    return place / files[0].name if is_one else place


def _note(draft: Draft, params: Path, confirmed: bool) -> str:
    unshown = ("path", "paid_schema", *draft.facts, *draft.paid)
    guesses = {key: line for key, line in draft.dataset.items() if key not in unshown}
    paragraphs = [f"Warning: {warning}" for warning in draft.warnings]
    if draft.get("paid_schema"):
        paragraphs.append(
            f"Found by noised votes: {', '.join(draft.paid) or 'that the defaults suit the data'}. "
            "That was charged to the budget once, and is part of each release's epsilon."
        )
    if draft.facts and not (confirmed or draft.get("public")):
        paragraphs.append(
            f"Read from your data, and not yet confirmed as public: {', '.join(draft.facts)}. A "
            f"release shows these, and epsilon does not cover them. Check them in {params}, and "
            "remove the line `unconfirmed` there. Until then a model is trained, but it "
            "is not released."
        )
    if draft.facts and not draft.get("public"):
        paragraphs.append(
            "The workspace is a git repository, whose history keeps this params.yaml even after "
            "you correct it. Keep the repository as private as the data."
        )
    wrapped = (textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs)
    return (
        "\n\n".join(["\n".join([f"Proposed in {params}:", *entry_lines(guesses)]), *wrapped]) + "\n"
    )
