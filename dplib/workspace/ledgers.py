"""Which ledger a workspace uses. Naming another, or losing it, never looks like a fresh budget."""

import os
import re
import sys
from collections.abc import Collection
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from dplib.errors import InputError
from dplib.files import write_file
from dplib.ledger.accounts import Account, accounts_with, binding_budget, moves_of
from dplib.ledger.charges import Charge, Request
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import select_in
from dplib.ledger.transfer import (
    check_pointers,
    follow_moves,
    forget_moves,
    move_accounts,
    point_to,
    workspace_accounts,
)
from dplib.params.datasets import BaseDataset, IdRules
from dplib.params.loading import Params
from dplib.release.folder import STATEMENT, read_statement
from dplib.startup import OLD_WORKSPACE
from dplib.workspace.accounts import Identify, account_of, ingested_identifiers, is_sample
from dplib.workspace.format import STAMP
from dplib.workspace.paths import RELEASES, home, state_path, user_home
from dplib.workspace.stamp import Stamp, read_stamp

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
        """The ledger file that the note names, if it is still there."""
        is_file = self.ledger and not self.is_server and state_path(self.ledger).is_file()
        return Ledger(LedgerFile(state_path(self.ledger))) if is_file else None


@dataclass(frozen=True)
class _Pointed(Ledger):
    """A ledger that records each reservation in the user's own ledger, before the first step."""

    private: Collection[str]  # the names of the data sets that protect someone

    def reserve(self, account: Account, request: Request) -> Charge:
        charge = super().reserve(account, request)
        if account.name in self.private:
            keep_to_one_ledger(self, account.name, account.identifiers)
        return charge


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


def charged_ledger_in(folder: Path) -> Path | None:
    """The named ledger's file, if that lies in a new workspace's folder and may have a charge."""
    if not folder.is_dir():
        return None
    with chdir(folder), suppress(InputError):  # a name that is no ledger's
        store = named_ledger().store
        if isinstance(store, LedgerFile) and store.path.resolve().is_relative_to(Path.cwd()):
            with suppress(InputError):  # what cannot be read is kept
                if not Ledger(store).charges():
                    return None
            return store.path.resolve()
    return None


def open_ledger(params: Params, found: Identify = ingested_identifiers) -> Ledger:
    """The workspace's ledger, provided that it knows all that the workspace has spent."""
    stamp, ledger, note = read_stamp(), named_ledger(), read_note()
    if needs_upgrade(note):
        raise InputError(OLD_WORKSPACE)
    identity = ledger.identity()
    if stamp.ledger not in (None, identity):
        _check_nothing_is_left_behind(stamp, ledger, note, _all_identifiers(params, found))
        return ledger
    if note.id == identity or not stamp.ledger:  # or else git has brought word of a move
        check_note(note, ledger)
    if stamp.ledger:
        check_releases(ledger)
        with ledger.store.transaction(commit=False) as database:
            for move in moves_of(database, [stamp.scope]):
                raise InputError(
                    f"this workspace has gone on in the ledger {move['place']}; name that in "
                    "DPLIB_LEDGER. If it is lost for good, lower each budget by all that was spent "
                    "there, and run `dplib raise-budget DATASET --ledger-lost`"
                )
    return ledger


def open_to_charge(params: Params, found: Identify = ingested_identifiers) -> Ledger:
    """Open the ledger and bind the workspace to it, so that it trains with no other."""
    ledger, stamp = open_ledger(params, found), read_stamp()
    limited = (name for name, dataset in params.datasets.items() if dataset.budget)
    private = [name for name in limited if not is_sample(found(name), stamp)]
    for name in private:  # first, so that a refusal does not bind the workspace to this ledger
        keep_to_one_ledger(ledger, name, account_of(params, name, found).identifiers)
    if stamp.ledger and stamp.ledger != ledger.identity():
        move_to(ledger, params, found)  # nothing was spent, but its clones must follow
    elif private and not stamp.ledger:
        bind(ledger, stamp)
    remember(ledger)
    return _Pointed(ledger.store, private)


def open_by_name(account: Account) -> Ledger:
    """The named ledger, for an account that no workspace declares."""
    ledger = named_ledger()
    keep_to_one_ledger(ledger, account.name, account.identifiers)
    return _Pointed(ledger.store, [account.name])


def keep_to_one_ledger(named: Ledger, name: str, identifiers: Collection[str]) -> None:
    """Refuse data that the user has charged elsewhere. Call it before a charge, and after.

    Once `named` has a charge on the data, the user's own ledger points there.
    """
    if (own := _users_other_ledger(named)) is None:
        return
    if _has_own_ledger():
        check_pointers(own, named, name, identifiers)
    elif _is_one_for_each_workspace():
        return
    with named.store.transaction(commit=False) as database:
        if not any(binding_budget(database, each) for each in accounts_with(database, identifiers)):
            return
    try:
        point_to(own, named, name, identifiers)
    except (OSError, InputError):
        if _has_own_ledger():  # another process may have charged it elsewhere meanwhile
            check_pointers(own, named, name, identifiers)
        print(
            f"warning: {own} cannot be written, so it does not note that {name} is charged in "
            f"{named}. Keep DPLIB_LEDGER set, or name a folder that you can write to in DPLIB_HOME",
            file=sys.stderr,
        )


def give_up_lost_ledger(identifiers: Collection[str]) -> None:
    """Let this workspace and this data go on in the named ledger, without their lost one."""
    named, scope = named_ledger(), (stamp := read_stamp()).scope
    if stamp.ledger not in (None, named.identity()):  # a refusal must leave the note in place
        raise InputError(f"this workspace is bound to another ledger than {named}. {_if_lost()}")
    if _has_own_ledger() and (own := _users_other_ledger(named)):
        forget_moves(own, scope, identifiers, but=named.identity())
    forget_moves(named, scope, identifiers, but=named.identity())


def bind(ledger: Ledger, stamp: Stamp) -> None:
    """Write the ledger's id into the workspace's stamp."""
    ids = {"workspace": stamp.scope, "ledger": ledger.identity(create=True)}
    stamp.model_copy(update=ids).write()
    if home() != Path.cwd().resolve():  # `dvc exp run --temp` throws its copy away
        read_stamp(home()).model_copy(update=ids).write(home())
    remember(ledger)


def remember(ledger: Ledger) -> None:
    """Note the ledger's last charge. Call it on paying, since a kill may come at any time."""
    if (stamp := read_stamp()).ledger != ledger.identity():
        return
    place = str(ledger)
    if chosen_ledger() and not place.startswith(_SERVER):  # a relative one follows the workspace
        place = str(Path(chosen_ledger()).expanduser())
    last = next((each.id for each in reversed(ledger.charges()) if each.cost.mechanisms), None)
    if (note := Note(ledger=place, id=stamp.ledger, charge=last)) != read_note():
        write_file(state_path(NOTE), note.model_dump_json().encode())


def move_to(target: Ledger, params: Params, found: Identify = ingested_identifiers) -> int:
    """Move the workspace's accounts to `target`, and return their number of charges."""
    stamp, note = read_stamp(), read_note()
    if needs_upgrade(note):
        raise InputError(OLD_WORKSPACE)
    if stamp.ledger == target.identity():
        open_ledger(params, found)
        if not (_has_own_ledger() and (own := _users_other_ledger(target))):
            return 0
        return move_accounts(own, target, stamp.scope, _all_identifiers(params, found), rest=True)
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
    moved = move_accounts(source, target, stamp.scope, _all_identifiers(params, found))
    bind(target, stamp)
    if _has_own_ledger():  # now, since `source` may be deleted next
        with suppress(OSError, InputError):  # a home that is read-only
            follow_moves(_users_ledger())
    return moved


def paid_schema(ledger: Ledger, dataset: BaseDataset, account: Account) -> Charge | None:
    """The charge that the data set's `paid_schema` names, if it has one."""
    if not dataset.paid_schema:
        return None
    return ledger.schema_for(account, dataset.paid_schema, id_rules(dataset))


def id_rules(dataset: IdRules) -> dict[str, str]:
    """The keys that say which ids are one unit, as the ledger keeps them with a paid schema."""
    return {key: rule for key in IdRules.model_fields if (rule := getattr(dataset, key))}


def needs_upgrade(note: Note) -> bool:
    """Whether this folder has a ledger, or a note of one, that `dplib upgrade` has not seen."""
    own = LedgerFile(state_path(OLD_LEDGER))
    return note.format_version == 1 or (own.path.is_file() and own.version == 4)


def read_note() -> Note:
    """Return this folder's note of its ledger, or an empty one."""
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
    stamp: Stamp, named: Ledger, note: Note, identifiers: frozenset[str]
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
        numbers = workspace_accounts(database, stamp.scope, identifiers)
        moves = moves_of(database, [*numbers, stamp.scope])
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


def earlier_ledgers(note: Note) -> list[Ledger]:
    """The files in which a workspace's records may be, until it moves to the named ledger."""
    return [each for each in (note.file, _users_ledger()) if each]


def _find(identity: str | None, note: Note) -> Ledger | None:
    return next((each for each in earlier_ledgers(note) if each.identity() == identity), None)


def _users_ledger() -> Ledger:
    return Ledger(LedgerFile(user_home() / "ledger.db"))


def _is_one_for_each_workspace() -> bool:
    """Whether DPLIB_LEDGER names a place within the workspace, which asks for separate budgets."""
    path = Path(chosen := chosen_ledger())
    return not (chosen.startswith((*_SERVER, "~")) or path.is_absolute() or ".." in path.parts)


def _has_own_ledger() -> bool:
    with suppress(OSError):  # a home that is closed to this user
        return (user_home() / "ledger.db").is_file()
    return False


def _users_other_ledger(named: Ledger) -> Ledger | None:
    """Return the user's own ledger, which may not exist yet, if another one is named."""
    if not chosen_ledger():
        return None
    is_same = _has_own_ledger() and _users_ledger().identity() == named.identity()
    return None if is_same else _users_ledger()


def _all_identifiers(params: Params, found: Identify) -> frozenset[str]:
    accounts = (account_of(params, name, found) for name in params.datasets)
    return frozenset().union(*(each.identifiers for each in accounts))


def _if_lost() -> str:
    return (
        "If it is lost for good, lower each budget by all that was spent, move the releases out of "
        f"{RELEASES}/, set `ledger` to null in {STAMP}, and delete {state_path(NOTE)}"
    )
