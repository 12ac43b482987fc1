"""A ledger's tables in memory, on which a run can be tried with the code that would charge it."""

import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from dplib.ledger.file import prepare
from dplib.ledger.schema import TABLES
from dplib.ledger.store import Database, Store, insert, select


class TrialStore:
    """A `Store` that starts as `origin` is now. It reads its files, and never changes it."""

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
        """These may nest, so that a block can take back all that was tried within it."""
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
        raise NotImplementedError("a trial trains nothing")

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        pass

    def read_model(self, charge_id: str) -> bytes | None:
        return self._models.get(charge_id) or self._origin.read_model(charge_id)

    def write_model(self, charge_id: str, content: bytes) -> None:
        self._models[charge_id] = content
