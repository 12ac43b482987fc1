"""Bring accounts from one ledger into another, so that no charge is forgotten or made twice."""

from collections.abc import Collection
from hashlib import sha256

from dplib.errors import InputError
from dplib.ledger.accounts import (
    accounts_with,
    binding_budget,
    budget_history,
    join_accounts,
    record_budget,
    tightest,
)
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
        moves = select_in(database, "moves", "subject", subjects) if rest else []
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
        for move in select_in(database, "moves", "subject", closing):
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
    for move in select_in(new, "moves", "subject", known):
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
