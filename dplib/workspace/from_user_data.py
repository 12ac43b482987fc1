"""Fill a workspace with a user's own data, and the params.yaml that is proposed for it."""

import os
import shutil
import textwrap
from contextlib import chdir
from pathlib import Path
from typing import Any

from dplib.data.proposal.draft import Ask, Draft
from dplib.params.loading import load_params
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.paths import DATA, PARAMS
from dplib.workspace.paying import LedgerPayer
from dplib.workspace.proposal import entry_lines, params_text, propose
from dplib.workspace.stamp import read_stamp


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
