"""Keeps one budget across ledgers, so that no charge is forgotten or made twice.

Accounts can move from one ledger into another. A user's own ledger also holds pointers to the data
that is charged elsewhere. Both leave a row in the table `moves`.
"""

from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

from dplib.errors import InputError
from dplib.ledger.accounts import (
    accounts_with,
    add_identifiers,
    binding_budget,
    budget_history,
    join_accounts,
    moved_away,
    moves_of,
    record_budget,
    tightest,
)
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import Database, Row, insert, select, select_in


def workspace_accounts(
    database: Database, workspace: str, identifiers: Collection[str]
) -> set[str]:
    """Return the accounts that a workspace has named on any branch, and those of its data."""
    named = select(database, "SELECT account FROM marks WHERE mark LIKE ?", f"%@{workspace}")
    return {row["account"] for row in named} | accounts_with(database, identifiers)


def move_accounts(
    source: Ledger, target: Ledger, workspace: str, identifiers: Collection[str], rest: bool = False
) -> int:
    """Move a workspace's accounts, and give their number of charges. It may be run again.

    Those with a budget are closed in `source` before the copy counts, so that the two never both
    accept a charge. The others go on in both. With `rest`, the workspace is in `target` already,
    and what `source` has sent to a third ledger is left out.
    """
    destination = {"ledger": target.identity(create=True), "place": target.place}

    def to_move(database: Database, subjects: set[str]) -> set[str]:
        moves = moves_of(database, subjects) if rest else []
        return subjects - {m["subject"] for m in moves if m["ledger"] != destination["ledger"]}

    with source.store.transaction(commit=False) as database:
        numbers = to_move(database, workspace_accounts(database, workspace, identifiers))
    # A dry run first: accounts that were closed for a ledger that refuses them would be lost.
    with source.dry_run().store.transaction() as old, target.dry_run().store.transaction() as new:
        _merge_all(old, new, numbers)
    with source.store.transaction() as database:
        numbers = to_move(database, workspace_accounts(database, workspace, identifiers))
        limited = (each for each in numbers if binding_budget(database, each))
        closing = to_move(database, {workspace, *limited})
        for move in moves_of(database, closing):
            if move["ledger"] != destination["ledger"]:  # `source` lacks all that was spent since
                raise InputError(
                    f"this data's budget was moved from {source} to {move['place']}; name that in "
                    "DPLIB_LEDGER"
                )
        insert(database, "moves", *({"subject": each} | destination for each in closing))
        # A training that is under way stops at its next save, and goes on in `target`.
        ended = ((each,) for each in closing)
        database.executemany("UPDATE charges SET lease = NULL WHERE account = ?", ended)
    return merge_accounts(source, target, numbers, returning=workspace)


def merge_accounts(
    source: Ledger, target: Ledger, numbers: Collection[str], returning: str | None = None
) -> int:
    """Add accounts to `target`, joining any that share an identifier. Returns the charges' count.

    Nothing is added twice. `returning` names a workspace that may once have left `target`.
    """
    # From memory, since two ledgers that wait for each other's locks would never finish.
    with source.dry_run().store.transaction(commit=False) as old, target.store.transaction() as new:
        new.execute("DELETE FROM moves WHERE subject = ?", (returning,))
        charges = _merge_all(old, new, numbers)
    for was, charge_id in charges:
        digest = was["checkpoint"]
        if digest and (content := source.store.read_checkpoint(was["id"], digest)):
            target.store.write_checkpoint(charge_id, digest, content)
        if content := source.store.read_model(was["id"]):
            target.store.write_model(charge_id, content)
    return len(charges)


def _merge_all(old: Database, new: Database, numbers: Collection[str]) -> list[tuple[Row, str]]:
    [origin] = old.execute("SELECT id FROM identity").fetchone()
    return [row for number in numbers for row in _merge(old, new, number, origin)]


def _merge(old: Database, new: Database, number: str, origin: str) -> list[tuple[Row, str]]:
    """Merge one account. Returns each of its charges with the charge's id in `new`."""

    def rows(table: str) -> list[Row]:
        found = select_in(old, table, "account", [number])
        return sorted(found, key=lambda row: row.get("number", 0))

    identifiers = [row["mark"] for row in rows("marks")]
    known = accounts_with(new, identifiers)
    for move in moves_of(new, known):
        if move["ledger"] != origin:
            raise InputError(
                f"the same data's budget was moved to the ledger {move['place']}; name that in "
                "DPLIB_LEDGER"
            )
        new.execute("DELETE FROM moves WHERE subject = ?", (move["subject"],))
    joined, bound = join_accounts(new, known, identifiers)
    ids = [row["id"] for row in rows("charges")]
    # Or merging it again would undo what was raised or converted since.
    is_new = not ids or len(select_in(new, "charges", "id", ids)) < len(ids)
    for table in ("budgets", "rules", "units") if is_new else ():
        there = [_content(row) for row in select_in(new, table, "account", [joined])]
        fresh = (row for row in rows(table) if _content(row) not in there)
        insert(new, table, *(row | {"account": joined} for row in fresh))
    if is_new:
        last = [budget for _, budget in budget_history(old, number)[-1:]]
        bound = tightest([binding_budget(old, number), bound]) or tightest(last)
    if is_new or bound:
        record_budget(new, joined, bound)

    charges = [(row, _merge_charge(new, row | {"account": joined})) for row in rows("charges")]
    for was, charge_id in charges:
        for table in ("keys", "sources"):
            found = select_in(old, table, "charge", [was["id"]])
            insert(new, table, *(row | {"charge": charge_id} for row in found))
    return charges


def _merge_charge(new: Database, row: Row) -> str:
    """Add one charge. Two copies of a ledger may each have finished the same reservation."""
    there = next(iter(select_in(new, "charges", "id", [row["id"]])), None)
    if there and row["result"] and there["result"] not in (None, row["result"]):
        # Each gave a model of its own, so the data has paid twice.
        row = row | {"id": sha256(f"{row['id']}{row['result']}".encode()).hexdigest()[:32]}
    elif there and row["result"] and not there["result"]:
        query = "UPDATE charges SET result = ?, checkpoint = ?, lease = NULL WHERE id = ?"
        new.execute(query, (row["result"], row["checkpoint"], row["id"]))
    insert(new, "charges", row)
    return str(row["id"])


def _content(row: Row) -> Row:
    return {key: row[key] for key in row.keys() - {"number", "account"}}


def check_pointers(own: Ledger, named: Ledger, name: str, identifiers: Collection[str]) -> None:
    """Refuse data that `own` knows to be charged anywhere but in `named`. It only reads."""
    identity = named.identity()
    with own.store.transaction(commit=False) as database:
        known = accounts_with(database, identifiers)
        moves = moves_of(database, known)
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
        moves = moves_of(database, known)
        moved = {move["subject"] for move in moves}
        _check_staying(database, known - moved, own, named, name)
        for move in moves:
            if move["ledger"] != destination["ledger"]:
                raise moved_away(name, move["place"])
        if known - moved or not known:
            number, _ = join_accounts(database, known - moved, identifiers)
            insert(database, "moves", {"subject": number} | destination)
        else:
            add_identifiers(database, min(moved), identifiers)


def follow_moves(own: Ledger, identifiers: Collection[str] | None = None) -> None:
    """Bring the pointers of this data, or all, up to date where their ledger has moved it on."""
    with own.store.transaction(commit=False) as database:
        if identifiers is None:
            moves = select(database, "SELECT * FROM moves")
        else:
            moves = moves_of(database, accounts_with(database, identifiers))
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
        moves = moves_of(database, subjects)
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
        rows = select_in(database, "marks", "account", [move["subject"]])
    identifiers = [row["mark"] for row in rows]
    seen = {ledger.identity()}
    while move["ledger"] not in seen and (there := _file_of(move)):
        seen.add(move["ledger"])
        with there.store.transaction(commit=False) as database:
            known = accounts_with(database, identifiers)
            onward = moves_of(database, known if identifiers else [move["subject"]])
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
