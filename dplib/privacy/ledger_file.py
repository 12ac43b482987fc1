"""The ledger's SQLite file: its tables, and transactions that hold off every other process."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dplib.errors import InputError

FORMAT_VERSION = 4

_TABLES = [
    # Marks are the ways of recognising a data set. Data sets that share one share an account.
    "CREATE TABLE marks (mark TEXT PRIMARY KEY, account TEXT NOT NULL)",
    # Each budget that was ever declared. Data declared public has no epsilon.
    """CREATE TABLE budgets (
        number INTEGER PRIMARY KEY, account TEXT NOT NULL, created TEXT NOT NULL,
        epsilon REAL, delta REAL, renyi_order REAL)""",
    # A row is never deleted, and its cost never changes.
    """CREATE TABLE charges (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, account TEXT NOT NULL,
        declared TEXT NOT NULL, created TEXT NOT NULL, experiment TEXT NOT NULL,
        fingerprint TEXT NOT NULL, mechanism TEXT, epsilon REAL NOT NULL, delta REAL NOT NULL,
        rule REAL, lease TEXT, checkpoint TEXT, result TEXT)""",
]
_PATIENCE = 120  # seconds to wait for another process's transaction


@contextmanager
def transaction(path: Path, commit: bool = True) -> Iterator[sqlite3.Connection]:
    """All of a block or none of it, durably. Without `commit`, the block is only a trial."""
    if commit:
        path.parent.mkdir(parents=True, exist_ok=True)
    target = path if commit or path.exists() else ":memory:"  # a trial creates no ledger
    try:
        with closing(sqlite3.connect(target, timeout=_PATIENCE, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            # A commit is the removal of the journal, and only EXTRA makes that survive power loss.
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("BEGIN IMMEDIATE")  # the write lock first, so that what is read holds
            _prepare(database, path)
            yield database
            database.execute("COMMIT" if commit else "ROLLBACK")
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"the ledger {path} cannot be used: {error}. Free some space if the disk is full; "
            "restore the file from a backup if it is damaged"
        ) from None


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise InputError(f"the ledger {path} was written by a newer dplib; upgrade dplib")
    if version == 0:
        for table in _TABLES:
            database.execute(table)
    if version < 2:  # whether a charge protected single records; unknown for those made before
        database.execute("ALTER TABLE charges ADD COLUMN per_record INTEGER")
    if version < 3:  # a list of mechanisms, where there was one or none
        database.execute("ALTER TABLE charges RENAME COLUMN mechanism TO mechanisms")
        database.execute("UPDATE charges SET mechanisms = '[' || coalesce(mechanisms, '') || ']'")
    if version < 4:  # what a training read unpaid: another's id, or a mark of public records
        database.execute("CREATE TABLE sources (charge TEXT, source TEXT, UNIQUE (charge, source))")
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
