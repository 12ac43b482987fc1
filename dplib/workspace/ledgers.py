"""Which ledger a workspace uses. Naming another must never look like a fresh budget."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from dplib.errors import InputError
from dplib.files import write_file
from dplib.privacy.ledger import Ledger
from dplib.privacy.ledger_move import check_moved, last_budgeted_charge
from dplib.release.folder import STATEMENT, read_statement
from dplib.workspace.paths import OWN_LEDGER, RELEASES, chosen_ledger, home, ledger_path, state_path

_LAST_USED = ".dplib/last-ledger"
_SERVER = ("postgresql://", "postgres://")
_NO_PATH = re.compile(r"://|\b(host|dbname|user|password) *=")


class _Note(BaseModel):
    """The ledger that was used last, if DPLIB_LEDGER has ever named one, and its last charge."""

    format_version: Literal[1] = 1
    ledger: str = ""
    charge: str | None = None


def named_ledger() -> Ledger:
    """The ledger on the server or in the file that DPLIB_LEDGER names, or the workspace's own."""
    chosen = chosen_ledger()
    if chosen.startswith(_SERVER):
        from dplib.privacy.ledger_server import LedgerServer

        return Ledger(LedgerServer(chosen))
    if _NO_PATH.search(chosen):
        raise InputError("DPLIB_LEDGER should be a file's path, or a URL that begins postgresql://")
    return Ledger(ledger_path())


def last_ledger_file() -> Path:
    """The file that the workspace has used, which is what it has to bring to a server."""
    last = _last_used().ledger
    return state_path(OWN_LEDGER if not last or last.startswith(_SERVER) else last)


def open_ledger() -> Ledger:
    """The workspace's ledger, provided that it knows all that the workspace has spent."""
    ledger, last, note = named_ledger(), _last_used(), state_path(_LAST_USED)
    if last.ledger.startswith(_SERVER) and last.ledger != str(ledger.path):
        raise InputError(
            f"this workspace uses the ledger {last.ledger}; name that in DPLIB_LEDGER. If the same "
            f"database has a new address, or nothing was spent there, delete {note}"
        )
    if ledger.path != last_ledger_file():
        check_moved(last_ledger_file(), ledger.store)
    _check_releases(ledger)
    if last.charge and ledger.find(last.charge) is None:
        raise InputError(
            f"the ledger {ledger.path} lacks a charge that this workspace saw in {last.ledger}. "
            "Restore that ledger, or name its new place in DPLIB_LEDGER. If it is lost for good, "
            f"lower each budget by all that was spent, and delete {note}"
        )
    # Before any charge, since a training may be killed as soon as it has paid.
    if chosen_ledger() or last.ledger:
        now = _Note(ledger=str(ledger.path), charge=last_budgeted_charge(ledger.store))
        if now != last:
            write_file(note, now.model_dump_json().encode())
    return ledger


def _last_used() -> _Note:
    note = state_path(_LAST_USED)
    try:
        return _Note.model_validate_json(note.read_bytes()) if note.exists() else _Note()
    except ValidationError:
        raise InputError(
            f"{note} is damaged, or was written by a newer dplib. Check that DPLIB_LEDGER names "
            "the ledger that this workspace uses, and then delete the file"
        ) from None


def _check_releases(ledger: Ledger) -> None:
    for path in sorted((home() / RELEASES).glob(f"[!.]*/{STATEMENT}")):
        statement = read_statement(path.parent)
        if statement.spent_before is not None and ledger.find(statement.id) is None:
            is_missing = isinstance(ledger.path, Path) and not ledger.path.exists()
            state = "is missing, yet there is" if is_missing else "does not list"
            raise InputError(
                f"the ledger {ledger.path} {state} the release {RELEASES / path.parent.name}, so "
                "what was spent is unknown. Restore the ledger from a backup, or name it in "
                "DPLIB_LEDGER. If it is lost for good, lower each budget by all that was spent, "
                f"and move the releases out of {RELEASES}/"
            )
