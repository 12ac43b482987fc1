"""Pointers in a user's own ledger to data that is charged in another, so that one budget holds."""

from collections.abc import Collection
from pathlib import Path

from dplib.errors import InputError
from dplib.ledger.accounts import accounts_with, binding_budget, join_accounts, moved_away
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import Database, Row, insert, select, select_in


def check_pointers(own: Ledger, named: Ledger, name: str, identifiers: Collection[str]) -> None:
    """Refuse data that `own` knows to be charged anywhere but in `named`. It only reads."""
    identity = named.identity()
    with own.store.transaction(commit=False) as database:
        known = accounts_with(database, identifiers)
        moves = select_in(database, "moves", "subject", known)
        _check_staying(database, known - {move["subject"] for move in moves}, own, named, name)
    for move in moves:
        if move["ledger"] != identity and (last := _last_move(own, move))["ledger"] != identity:
            raise moved_away(name, last["place"])


def point_to(own: Ledger, named: Ledger, name: str, identifiers: Collection[str]) -> None:
    """Record in `own` that this data is charged in `named`. It refuses like `check_pointers`."""
    destination = {"ledger": named.identity(create=True), "place": named.place}
    follow_moves(own, identifiers)
    with own.store.transaction() as database:
        known = accounts_with(database, identifiers)
        moves = select_in(database, "moves", "subject", known)
        moved = {move["subject"] for move in moves}
        _check_staying(database, known - moved, own, named, name)
        for move in moves:
            if move["ledger"] != destination["ledger"]:
                raise moved_away(name, move["place"])
        if known - moved or not known:
            number, _ = join_accounts(database, known - moved, identifiers)
            insert(database, "moves", {"subject": number} | destination)
        else:
            insert(
                database, "marks", *({"mark": each, "account": min(moved)} for each in identifiers)
            )


def follow_moves(own: Ledger, identifiers: Collection[str] | None = None) -> None:
    """Bring the pointers of this data, or all, up to date where their ledger has moved it on."""
    with own.store.transaction(commit=False) as database:
        if identifiers is None:
            moves = select(database, "SELECT * FROM moves")
        else:
            moves = select_in(database, "moves", "subject", accounts_with(database, identifiers))
    for move in moves:
        if (last := _last_move(own, move))["ledger"] != move["ledger"]:
            with own.store.transaction() as database:
                database.execute(
                    "UPDATE moves SET ledger = ?, place = ? WHERE subject = ? AND ledger = ?",
                    (last["ledger"], last["place"], move["subject"], move["ledger"]),
                )


def forget_moves(ledger: Ledger, workspace: str, identifiers: Collection[str], but: str) -> None:
    """Reopen a workspace and its data that moved to a lost ledger, unless its id is `but`."""
    with ledger.store.transaction(commit=False) as database:
        subjects = [workspace, *accounts_with(database, identifiers)]
        moves = select_in(database, "moves", "subject", subjects)
    lost = [move for move in moves if _last_move(ledger, move)["ledger"] != but]
    for move in lost:
        if found := _file_of(_last_move(ledger, move)):
            raise InputError(f"the ledger {found} is not lost; name it in DPLIB_LEDGER")
    for move in lost:
        with ledger.store.transaction() as database:
            database.execute("DELETE FROM moves WHERE subject = ?", (move["subject"],))


def _check_staying(
    database: Database, numbers: Collection[str], own: Ledger, named: Ledger, name: str
) -> None:
    if any(binding_budget(database, each) for each in numbers):
        raise InputError(
            f"your own ledger {own} has charges on the data of {name}, which {named} lacks. "
            "Bring them there with `dplib move-ledger`, in a workspace on that data. "
            "`dplib init --confirm` makes one for nothing; do not train in it, since it reads the "
            "data's settings without noise"
        )


def _last_move(ledger: Ledger, move: Row) -> Row:
    """Follow a move through the files that it leads to. Nothing moves on from a server."""
    with ledger.store.transaction(commit=False) as database:
        identifiers = [
            row["mark"] for row in select_in(database, "marks", "account", [move["subject"]])
        ]
    seen = {ledger.identity()}
    while move["ledger"] not in seen and (there := _file_of(move)):
        seen.add(move["ledger"])
        with there.store.transaction(commit=False) as database:
            known = accounts_with(database, identifiers)
            onward = select_in(
                database, "moves", "subject", known if identifiers else [move["subject"]]
            )
            staying = known - {each["subject"] for each in onward}
            if any(binding_budget(database, each) for each in staying):
                break
        if len({each["ledger"] for each in onward}) != 1 or onward[0]["ledger"] in seen:
            break
        move = onward[0] | {"subject": move["subject"]}
    return move


def _file_of(move: Row) -> Ledger | None:
    """The ledger that a move names, if that is a file that can still be read."""
    path = Path(move["place"])
    try:
        ledger = Ledger(LedgerFile(path))
        return ledger if path.is_file() and ledger.identity() == move["ledger"] else None
    except (OSError, InputError):
        return None
