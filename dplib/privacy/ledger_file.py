"""The ledger in a SQLite file, with its checkpoints in a folder beside it."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dplib.errors import InputError
from dplib.files import write_file
from dplib.privacy.ledger_store import FORMAT_VERSION, PATIENCE, Database, check_version

MOVED = 2**31 - 1  # as its version, which every dplib refuses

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


@dataclass(frozen=True)
class LedgerFile:
    """A `Store` that any number of processes on one host may share."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[Database]:
        path = self.path
        if commit:
            path.parent.mkdir(parents=True, exist_ok=True)
        target = path if commit or path.exists() else ":memory:"  # a trial creates no ledger
        try:
            with closing(
                sqlite3.connect(target, timeout=PATIENCE, isolation_level=None)
            ) as database:
                # A commit is the removal of the journal. Only EXTRA makes that survive power loss.
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")  # the write lock first, so what is read holds
                [version] = database.execute("PRAGMA user_version").fetchone()
                if version == MOVED:
                    raise InputError(
                        f"the ledger {path} was moved to a server; name that in DPLIB_LEDGER"
                    )
                check_version(version, self)
                _migrate(database, version)
                yield database
                database.execute("COMMIT" if commit else "ROLLBACK")
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"the ledger {path} cannot be used: {error}. Free some space if the disk is full; "
                "restore the file from a backup if it is damaged"
            ) from None

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None:
        path = self._checkpoint(charge_id, digest)
        return path.read_bytes() if path.is_file() else None

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None:
        write_file(self._checkpoint(charge_id, digest), content)

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        if digest:
            self._checkpoint(charge_id, digest).unlink(missing_ok=True)
        else:
            shutil.rmtree(self._folder(charge_id), ignore_errors=True)

    def _folder(self, charge_id: str) -> Path:
        return self.path.parent / "checkpoints" / charge_id

    def _checkpoint(self, charge_id: str, digest: str) -> Path:
        return self._folder(charge_id) / f"{digest}.safetensors"


def _migrate(database: Database, version: int) -> None:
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
