"""Which ledger a workspace uses. Naming another, or losing it, never looks like a fresh budget."""

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from dplib.errors import InputError
from dplib.files import write_file
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import select_in
from dplib.ledger.transfer import move_accounts, point_to, workspace_accounts
from dplib.params.loading import Params
from dplib.release.folder import STATEMENT, read_statement
from dplib.startup import OLD_WORKSPACE
from dplib.workspace.accounts import FoundMarks, account_of, ingested_marks, is_sample
from dplib.workspace.paths import RELEASES, home, state_path, user_home
from dplib.workspace.stamp import STAMP, Stamp, read_stamp

NOTE = ".dplib/last-ledger"
OLD_LEDGER = ".dplib/ledger.db"  # where a workspace of format 1 had its own

_SERVER = ("postgresql://", "postgres://")
_NO_PATH = re.compile(r"://|^postgres(ql)?:|\w\w:.*@|\b(host|dbname|user|password) *=")


class Note(BaseModel):
    """Where this folder last found its ledger, and that ledger's last charge. Git ignores it."""

    format_version: Literal[1, 2] = 2
    ledger: str = ""
    id: str | None = None
    charge: str | None = None

    @property
    def is_server(self) -> bool:
        return self.ledger.startswith(_SERVER)

    @property
    def file(self) -> Ledger | None:
        """The file that it names, if that is still there."""
        is_file = self.ledger and not self.is_server and state_path(self.ledger).is_file()
        return Ledger(LedgerFile(state_path(self.ledger))) if is_file else None


def chosen_ledger() -> str:
    """The path or URL in DPLIB_LEDGER, if any."""
    return os.environ.get("DPLIB_LEDGER", "").strip()


def named_ledger() -> Ledger:
    """The ledger on the server or in the file that DPLIB_LEDGER names, or else the user's own."""
    chosen = chosen_ledger()
    if chosen.startswith(_SERVER):
        from dplib.ledger.server import LedgerServer

        return Ledger(LedgerServer(chosen))
    if _NO_PATH.search(chosen):
        raise InputError("DPLIB_LEDGER should be a file's path, or a URL that begins postgresql://")
    return Ledger(LedgerFile(state_path(chosen))) if chosen else _users_ledger()


def open_ledger(params: Params, found: FoundMarks = ingested_marks) -> Ledger:
    """The workspace's ledger, provided that it knows all that the workspace has spent."""
    stamp, ledger, note = read_stamp(), named_ledger(), read_note()
    if needs_upgrade(note):
        raise InputError(OLD_WORKSPACE)
    identity = ledger.identity()
    if stamp.ledger not in (None, identity):
        _check_nothing_is_left_behind(stamp, ledger, note, _all_marks(params, found))
        return ledger
    if note.id == identity or not stamp.ledger:  # or else git has brought word of a move
        check_note(note, ledger)
    if stamp.ledger:
        check_releases(ledger)
        with ledger.store.transaction(commit=False) as database:
            for move in select_in(database, "moves", "subject", [stamp.scope]):
                raise InputError(
                    f"this workspace has gone on in the ledger {move['place']}; name that in "
                    "DPLIB_LEDGER"
                )
    return ledger


def open_to_charge(params: Params, found: FoundMarks = ingested_marks) -> Ledger:
    """The same, and from now on the workspace refuses to train without it."""
    ledger, stamp = open_ledger(params, found), read_stamp()
    if stamp.ledger and stamp.ledger != ledger.identity():
        move_to(ledger, params, found)  # nothing was spent, but its clones must follow
    elif not stamp.ledger:
        private = (name for name, dataset in params.datasets.items() if dataset.budget)
        if not all(is_sample(found(name), stamp) for name in private):
            bind(ledger, stamp)
    if own := _users_other_ledger(ledger):
        for name in (name for name, dataset in params.datasets.items() if dataset.budget):
            if not point_to(own, ledger, account_of(params, name, found).marks):
                raise InputError(
                    f"your own ledger {own} has charges on the data of {name}, which {ledger} "
                    "lacks. Bring them there with `dplib move-ledger`"
                )
    remember(ledger)
    return ledger


def bind(ledger: Ledger, stamp: Stamp) -> None:
    """Write the ledger's id into the workspace's stamp."""
    ids = {"workspace": stamp.scope, "ledger": ledger.identity(create=True)}
    stamp.model_copy(update=ids).write()
    if home() != Path.cwd().resolve():  # a trial's copy is about to be thrown away
        read_stamp(home()).model_copy(update=ids).write(home())
    remember(ledger)


def remember(ledger: Ledger) -> None:
    """Note the ledger's last charge. Call it on paying, as a kill may come at any time."""
    if (stamp := read_stamp()).ledger != ledger.identity():
        return
    place = str(ledger)
    if chosen_ledger() and not place.startswith(_SERVER):  # a relative one follows the workspace
        place = str(Path(chosen_ledger()).expanduser())
    last = next((each.id for each in reversed(ledger.charges()) if each.cost.mechanisms), None)
    if (note := Note(ledger=place, id=stamp.ledger, charge=last)) != read_note():
        write_file(state_path(NOTE), note.model_dump_json().encode())


def move_to(target: Ledger, params: Params, found: FoundMarks = ingested_marks) -> int:
    """Bring the workspace's accounts from the file that has them, and give their charges."""
    stamp, note = read_stamp(), read_note()
    if needs_upgrade(note):
        raise InputError(OLD_WORKSPACE)
    if stamp.ledger == target.identity():
        open_ledger(params, found)
        own = _users_other_ledger(target)
        return move_accounts(own, target, stamp.scope, _all_marks(params, found)) if own else 0
    if note.is_server:  # so any file lacks all that was spent since
        raise InputError(
            f"this workspace's ledger is on a server already, {note.ledger}. To change servers, "
            "stop all runs and move that database with pg_dump"
        )
    source = _find(stamp.ledger, note) if stamp.ledger else note.file or _users_ledger()
    if source is None:
        raise InputError(
            "this workspace's ledger is not where it was last seen. Run `dplib budget` once with "
            "its file in DPLIB_LEDGER, and then move it"
        )
    if source == target:
        return 0
    check_note(note, source)
    moved = move_accounts(source, target, stamp.scope, _all_marks(params, found))
    bind(target, stamp)
    return moved


def needs_upgrade(note: Note) -> bool:
    """Whether this folder has a ledger, or a note of one, that `dplib upgrade` has not seen."""
    own = LedgerFile(state_path(OLD_LEDGER))
    return note.format_version == 1 or (own.path.is_file() and own.version == 4)


def read_note() -> Note:
    """The note, or an empty one."""
    path = state_path(NOTE)
    try:
        return Note.model_validate_json(path.read_bytes()) if path.exists() else Note()
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or was written by a newer dplib. Check that DPLIB_LEDGER names "
            "the ledger that this workspace uses, and then delete the file"
        ) from None


def check_note(note: Note, ledger: Ledger) -> None:
    """Refuse a ledger that may lack what this folder has seen spent, such as an old backup."""
    # Even one that has the last charge: it may be a copy, which lacks what other hosts spent since.
    if note.is_server and note.ledger != str(ledger):
        raise InputError(
            f"this workspace uses the ledger {note.ledger}; name that in DPLIB_LEDGER. If the same "
            f"database has a new address, delete {state_path(NOTE)}"
        )
    if note.id and (earlier := note.file) and earlier != ledger and earlier.identity() == note.id:
        ids = {each.id for each in ledger.charges()}
        if not all(each.id in ids for each in earlier.charges()):
            raise InputError(
                f"the ledger {ledger} lacks charges of {earlier}, which this workspace has used; "
                "name that one in DPLIB_LEDGER"
            )
    if note.charge and ledger.find(note.charge) is None:
        raise InputError(
            f"the ledger {ledger} lacks a charge that this workspace saw in {note.ledger}. "
            f"Restore that ledger, or name its new place in DPLIB_LEDGER. {_if_lost()}"
        )


def check_releases(ledger: Ledger) -> None:
    """Refuse a ledger that did not charge for one of the workspace's releases."""
    for path in sorted((home() / RELEASES).glob(f"[!.]*/{STATEMENT}")):
        statement = read_statement(path.parent)
        # In a backup from the time of its training, the reservation could give a second model.
        charge = ledger.find(statement.id)
        if statement.spent_before is not None and not (charge and charge.result):
            raise InputError(
                f"the ledger {ledger} does not list the release {RELEASES / path.parent.name}, so "
                "what was spent is unknown. Restore the ledger from a backup, or name it in "
                f"DPLIB_LEDGER. {_if_lost()}"
            )


def _check_nothing_is_left_behind(
    stamp: Stamp, named: Ledger, note: Note, marks: frozenset[str]
) -> None:
    """A workspace may leave the user's ledger for a named one, if it has nothing to take along."""
    if (own := _find(stamp.ledger, note)) is None:
        seen = f", last seen at {note.ledger}" if note.id == stamp.ledger else ""
        raise InputError(
            f"this workspace's budgets are in the ledger with the id {stamp.ledger}{seen}, and "
            f"{named} is not that one. Restore the ledger, or name its place in DPLIB_HOME or "
            f"DPLIB_LEDGER. {_if_lost()}"
        )
    with own.store.transaction(commit=False) as database:
        numbers = workspace_accounts(database, stamp.scope, marks)
        moves = select_in(database, "moves", "subject", [*numbers, stamp.scope])
        staying = numbers - {move["subject"] for move in moves}
        has_spent = select_in(database, "charges", "account", staying)
    for move in moves:
        if move["ledger"] != named.identity():
            raise InputError(
                f"this data's budget was moved to the ledger {move['place']}; name that in "
                "DPLIB_LEDGER"
            )
    is_limited = any(charge["rule"] is not None for charge in has_spent)
    if is_limited or not (moves or (chosen_ledger() and own == _users_ledger())):
        raise InputError(
            f"this workspace's budgets are in the ledger {own}, and not in {named}. Name that one "
            "in DPLIB_LEDGER; or bring them to this one with `dplib move-ledger`"
        )


def _find(identity: str | None, note: Note) -> Ledger | None:
    places = [note.file, _users_ledger()]
    return next((each for each in places if each and each.identity() == identity), None)


def _users_ledger() -> Ledger:
    return Ledger(LedgerFile(user_home() / "ledger.db"))


def _users_other_ledger(named: Ledger) -> Ledger | None:
    """The user's own, if they have one and another is named."""
    path = user_home() / "ledger.db"
    is_other = chosen_ledger() and path.is_file() and _users_ledger().identity() != named.identity()
    return _users_ledger() if is_other else None


def _all_marks(params: Params, found: FoundMarks) -> frozenset[str]:
    return frozenset().union(*(account_of(params, name, found).marks for name in params.datasets))


def _if_lost() -> str:
    return (
        "If it is lost for good, lower each budget by all that was spent, move the releases out of "
        f"{RELEASES}/, set `ledger` to null in {STAMP}, and delete {state_path(NOTE)}"
    )
