"""A workspace's list of erased units, as keyed hashes, and the secret key of those hashes.

They are rows of the table `marks` under an account that is never charged. Like all identifiers that
end in the workspace's id, they follow the workspace to another ledger.
"""

import json
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

from dplib.ledger.accounts import add_identifiers
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import Database, select, select_in

_PREFIX = "erased "
_OF_FILES = "content:"
_OF_RECORDS = ("all:", "chain:", "record:", "row:", "run:", "tally:", "text:", "unit:", "week:")


@dataclass(frozen=True)
class ErasureList:
    """What a ledger knows of one workspace's erasures."""

    keys: frozenset[str] = frozenset()  # more than one only after two ledgers were merged
    entries: frozenset[tuple[str, str]] = frozenset()  # the hashes of a data set's name and an id
    requests: frozenset[str] = frozenset()  # random ids, by which a workspace notices a loss
    columns: frozenset[tuple[str, str]] = frozenset()  # a label's hash, and a column of ids

    def with_key(self) -> "ErasureList":
        """The same list, with a new key if it has none."""
        return replace(self, keys=self.keys or frozenset([secrets.token_hex(32)]))


def read_erasures(ledger: Ledger, workspace: str) -> ErasureList:
    """The list of a workspace, which is empty if nothing was ever erased."""
    with ledger.store.transaction(commit=False) as database:
        marks = _marks(database, _PREFIX, workspace)
    rows = [mark.removeprefix(_PREFIX).rpartition("@")[0].split() for mark in marks]
    return ErasureList(
        frozenset(row[1] for row in rows if row[0] == "key"),
        frozenset((row[1], row[2]) for row in rows if row[0] == "unit"),
        frozenset(row[1] for row in rows if row[0] == "request"),
        frozenset((row[1], unquote("".join(row[2:]))) for row in rows if row[0] == "column"),
    )


def add_erasures(ledger: Ledger, workspace: str, erasures: ErasureList) -> None:
    """Add to the list of a workspace. Nothing is ever taken off it."""
    rows = [f"key {key}" for key in erasures.keys]
    rows += [f"unit {dataset} {id}" for dataset, id in erasures.entries]
    rows += [f"request {request}" for request in erasures.requests]
    rows += [f"column {label} {quote(column)}" for label, column in erasures.columns]
    with ledger.store.transaction() as database:
        marks = (f"{_PREFIX}{row}@{workspace}" for row in sorted(rows))
        add_identifiers(database, f"{_PREFIX}{workspace}", marks)


def forget_files(ledger: Ledger, workspace: str, is_unwanted: Callable[[str], bool]) -> int:
    """Remove the paths of files that are named after a unit, and return their number.

    Each account keeps its other identifiers, among them the name and the path of its data set.
    """
    with ledger.store.transaction() as database:
        marks = _marks(database, "file:", workspace)
        unwanted = {m for m in marks if is_unwanted(m.removeprefix("file:").rpartition("@")[0])}
        database.executemany("DELETE FROM marks WHERE mark = ?", [(each,) for each in unwanted])
        _forget_in_charges(database, unwanted)
    if unwanted:
        ledger.store.compact()
    return len(unwanted)


def forget_hashes(ledger: Ledger, hashes: Collection[str]) -> bool:
    """Remove hashes of records and of files, and return whether none had to stay.

    An account keeps them if it has no others by which to recognise its data. A hash also stays if a
    training read that record as public, since it is what keeps that model from being released.
    """
    with ledger.store.transaction() as database:
        found = select_in(database, "marks", "mark", hashes)
        sources = select_in(database, "sources", "source", (row["mark"] for row in found))
        free = {row["mark"] for row in found} - {row["source"] for row in sources}
        unwanted: set[str] = set()
        for account in {row["account"] for row in found}:
            marks = {row["mark"] for row in select_in(database, "marks", "account", [account])}
            # A file's hash recognises only an exact copy, so it cannot stand in for a record's.
            are_files = all(mark.startswith(_OF_FILES) for mark in marks & free)
            kinds = (*_OF_RECORDS, _OF_FILES) if are_files else _OF_RECORDS
            if any(mark.startswith(kinds) for mark in marks.difference(hashes)):
                unwanted |= marks & free
        database.executemany("DELETE FROM marks WHERE mark = ?", [(each,) for each in unwanted])
    if unwanted:
        ledger.store.compact()
    return len(unwanted) == len(found)


def _forget_in_charges(database: Database, unwanted: Collection[str]) -> None:
    for charge in select(database, "SELECT id, declared FROM charges") if unwanted else ():
        declared = json.loads(charge["declared"])
        if (kept := [each for each in declared if each not in unwanted]) != declared:
            query = "UPDATE charges SET declared = ? WHERE id = ?"
            database.execute(query, (json.dumps(kept), charge["id"]))


def _marks(database: Database, prefix: str, workspace: str) -> list[str]:
    rows = select(database, "SELECT mark FROM marks WHERE mark LIKE ?", f"{prefix}%@{workspace}")
    return [row["mark"] for row in rows]
