"""The ledger in a SQLite file with its checkpoints and models beside it, or in memory."""

import shutil
import sqlite3
import stat
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dplib.errors import InputError
from dplib.files import write_file
from dplib.ledger.store import (
    FORMAT_VERSION,
    PATIENCE,
    TABLES,
    Database,
    Store,
    insert,
    migrate,
    select,
)

CLOSED = 2**31 - 1  # the version of a file of format 4 that was moved to a server


@dataclass(frozen=True)
class LedgerFile:
    """A `Store` that any number of processes on one host may share."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def version(self) -> int:
        """The format that the file has now, 0 if there is none."""
        with self._connection(create=False) as database:
            return int(database.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[Database]:
        with self._connection(create=commit) as database:
            # A commit is the removal of the journal. Only EXTRA makes that survive power loss.
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("BEGIN IMMEDIATE")  # the write lock first, so what is read holds
            prepare(database, self)
            yield database
            database.execute("COMMIT" if commit else "ROLLBACK")

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None:
        return _read(self._checkpoint(charge_id, digest))

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None:
        self._write(self._checkpoint(charge_id, digest), content)

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        if digest:
            self._checkpoint(charge_id, digest).unlink(missing_ok=True)
        else:
            shutil.rmtree(self.path.parent / "checkpoints" / charge_id, ignore_errors=True)

    def read_model(self, charge_id: str) -> bytes | None:
        return _read(self._model(charge_id))

    def write_model(self, charge_id: str, content: bytes) -> None:
        self._write(self._model(charge_id), content)

    def compact(self) -> None:
        with self._connection(create=False) as database:
            database.execute("VACUUM")

    def _checkpoint(self, charge_id: str, digest: str) -> Path:
        return self.path.parent / "checkpoints" / charge_id / f"{digest}.safetensors"

    def _model(self, charge_id: str) -> Path:
        return self.path.parent / "models" / f"{charge_id}.zip"

    def _write(self, path: Path, content: bytes) -> None:
        """Write for the owner alone, or for the group too if it may write the ledger's file."""
        is_shared = self.path.exists() and self.path.stat().st_mode & stat.S_IWGRP
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                folder.chmod(folder.stat().st_mode & stat.S_ISGID | (0o770 if is_shared else 0o700))
        write_file(path, content)
        path.chmod(0o660 if is_shared else 0o600)

    @contextmanager
    def _connection(self, create: bool) -> Iterator[sqlite3.Connection]:
        path = self.path
        if create and not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
        target = path if path.exists() else ":memory:"  # a dry run creates no ledger
        try:
            with closing(sqlite3.connect(target, timeout=PATIENCE, isolation_level=None)) as opened:
                yield opened
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"the ledger {path} cannot be used: {error}. Free some space if the disk is full; "
                "restore the file from a backup if it is damaged"
            ) from None


def prepare(database: Database, place: object) -> None:
    """Give a SQLite database the tables of the present format."""
    [version] = database.execute("PRAGMA user_version").fetchone()
    if version == CLOSED:
        raise InputError(f"the ledger {place} was moved to a server; name that in DPLIB_LEDGER")
    migrate(database, version, "INTEGER PRIMARY KEY", place)
    if version != FORMAT_VERSION:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


class DryRunStore:
    """A copy of `origin`'s tables in memory, for trying a run with the code that would charge it.

    It reads the origin's checkpoints and models, and never changes the origin.
    """

    def __init__(self, origin: Store) -> None:
        self._origin, self._models = origin, dict[str, bytes]()
        self._database = sqlite3.connect(":memory:", isolation_level=None)
        weakref.finalize(self, self._database.close)
        prepare(self._database, origin)
        self._database.execute("DELETE FROM identity")
        with origin.transaction(commit=False) as real, self.transaction() as own:
            for table in TABLES:
                rows = select(real, f"SELECT * FROM {table}")
                insert(own, table, *sorted(rows, key=lambda row: row.get("number", 0)))

    def __str__(self) -> str:
        return str(self._origin)

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[Database]:
        """Transactions may nest here, so that a block can undo everything tried within it."""
        self._database.execute("SAVEPOINT block")
        is_kept = False
        try:
            yield self._database
            is_kept = commit
        finally:
            if not is_kept:
                self._database.execute("ROLLBACK TO block")
            self._database.execute("RELEASE block")

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None:
        return self._origin.read_checkpoint(charge_id, digest)

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None:
        raise NotImplementedError("a dry run trains nothing")

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        pass

    def read_model(self, charge_id: str) -> bytes | None:
        return self._models.get(charge_id) or self._origin.read_model(charge_id)

    def write_model(self, charge_id: str, content: bytes) -> None:
        self._models[charge_id] = content

    def compact(self) -> None:
        pass
