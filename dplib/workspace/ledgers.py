"""Which ledger a workspace uses. Naming another must never look like a fresh budget."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from dplib.errors import InputError
from dplib.files import write_file
from dplib.privacy.ledger import Ledger
from dplib.privacy.ledger_move import check_moved, last_budgeted_charge, move_ledger
from dplib.release.folder import STATEMENT, read_statement
from dplib.workspace.paths import OWN_LEDGER, RELEASES, chosen_ledger, home, ledger_path, state_path

_LAST_USED = ".dplib/last-ledger"
_SERVER = ("postgresql://", "postgres://")
_NO_PATH = re.compile(r"://|^postgres(ql)?:|\w\w:.*@|\b(host|dbname|user|password) *=")


class _Note(BaseModel):
    """The ledger that was used last, and its last charge."""

    format_version: Literal[1] = 1
    ledger: str = OWN_LEDGER
    charge: str | None = None

    @property
    def file(self) -> Path:
        """The file that the workspace has used."""
        return state_path(OWN_LEDGER if self.ledger.startswith(_SERVER) else self.ledger)

    def is_another_server(self, than: Ledger) -> bool:
        return self.ledger.startswith(_SERVER) and self.ledger != str(than.path)


def named_ledger() -> Ledger:
    """The ledger on the server or in the file that DPLIB_LEDGER names, or the workspace's own."""
    chosen = chosen_ledger()
    if chosen.startswith(_SERVER):
        from dplib.privacy.ledger_server import LedgerServer

        return Ledger(LedgerServer(chosen))
    if _NO_PATH.search(chosen):
        raise InputError("DPLIB_LEDGER should be a file's path, or a URL that begins postgresql://")
    return Ledger(ledger_path())


def open_ledger() -> Ledger:
    """The workspace's ledger, provided that it knows all that the workspace has spent."""
    ledger, last, note = named_ledger(), _last_used(), state_path(_LAST_USED)
    # Even one that has the last charge: it may be a copy, which lacks what other hosts spent since.
    if last.is_another_server(ledger):
        raise InputError(
            f"this workspace uses the ledger {last.ledger}; name that in DPLIB_LEDGER. If the same "
            f"database has a new address, or nothing was spent there, delete {note}"
        )
    if ledger.path != last.file:
        # A file that was named may be another workspace's ledger, which has to stay.
        aside = "move the file aside and " if last.file == state_path(OWN_LEDGER) else ""
        check_moved(last.file, ledger.store, f"{aside}delete {note}")
    _check_releases(ledger)
    if last.charge and ledger.find(last.charge) is None:
        raise InputError(
            f"the ledger {ledger.path} lacks a charge that this workspace saw in {last.ledger}. "
            "Restore that ledger, or name its new place in DPLIB_LEDGER. If it is lost for good, "
            f"lower each budget by all that was spent, and delete {note}"
        )
    remember(ledger)
    return ledger


def remember(ledger: Ledger) -> None:
    """Note the open ledger's last charge. Call it on paying, as a kill may come at any time."""
    name = ledger.path
    if isinstance(name, Path):  # a relative one stays so, to follow a workspace that is moved
        name = Path(chosen_ledger() or OWN_LEDGER).expanduser()
    now = _Note(ledger=str(name), charge=last_budgeted_charge(ledger.store))
    if now != _last_used():
        write_file(state_path(_LAST_USED), now.model_dump_json().encode())


def move_to(server: Ledger) -> int:
    """Bring the file that the workspace has used to a server, and give its number of charges."""
    last = _last_used()
    if last.is_another_server(server):  # so the file lacks all that was spent since
        raise InputError(
            f"this workspace's ledger is on a server already, {last.ledger}. To change servers, "
            "stop all runs and copy that database with pg_dump"
        )
    if not last.file.is_file():
        raise InputError(
            f"there is no ledger {last.file} to move. If yours is another file, run `dplib budget` "
            "once with that file in DPLIB_LEDGER, and then move it"
        )
    moved = move_ledger(last.file, server.store)
    open_ledger()
    return moved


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
                f"move the releases out of {RELEASES}/, and delete {state_path(_LAST_USED)}"
            )
