"""Which ledger a workspace uses. Naming another must never look like a fresh budget."""

import os
import re
from pathlib import Path

from dplib.errors import InputError
from dplib.files import write_file
from dplib.privacy.ledger import Ledger
from dplib.privacy.ledger_move import check_moved
from dplib.release.folder import STATEMENT, read_statement
from dplib.workspace.paths import OWN_LEDGER, RELEASES, home, ledger_path, state_path

_LAST_USED = ".dplib/last-ledger"  # the last one that was named and had charges
_SERVER = ("postgresql://", "postgres://")
_NO_PATH = re.compile(r"://|\b(host|dbname|user|password) *=")


def named_ledger() -> Ledger:
    """The ledger on the server or in the file that DPLIB_LEDGER names, or the workspace's own."""
    chosen = os.environ.get("DPLIB_LEDGER", "").strip()
    if chosen.startswith(_SERVER):
        from dplib.privacy.ledger_server import LedgerServer

        return Ledger(LedgerServer(chosen))
    if _NO_PATH.search(chosen):
        raise InputError("DPLIB_LEDGER should be a file's path, or a URL that begins postgresql://")
    return Ledger(ledger_path())


def last_ledger_file() -> Path:
    """The file that the workspace has used, which is what it has to bring to a server."""
    last = _last_used()
    return state_path(OWN_LEDGER if not last or last.startswith(_SERVER) else last)


def open_ledger() -> Ledger:
    """The workspace's ledger, provided that it knows all that the workspace has spent."""
    ledger, last = named_ledger(), _last_used()
    if last.startswith(_SERVER) and last != str(ledger.path):
        raise InputError(
            f"this workspace's charges are in the ledger {last}; name that in DPLIB_LEDGER. If "
            f"the same database has a new address, delete {state_path(_LAST_USED)}"
        )
    if ledger.path != last_ledger_file():
        check_moved(last_ledger_file(), ledger.store)
    _check_releases(ledger)
    if os.environ.get("DPLIB_LEDGER") and last != str(ledger.path) and ledger.charges():
        write_file(state_path(_LAST_USED), str(ledger.path).encode())
    return ledger


def _last_used() -> str:
    note = state_path(_LAST_USED)
    return note.read_text(encoding="utf-8") if note.exists() else ""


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
