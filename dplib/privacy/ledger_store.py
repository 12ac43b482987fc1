"""What the ledger needs of the place where it is kept: a SQLite file, or a PostgreSQL server."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from dplib.errors import InputError

FORMAT_VERSION = 4
PATIENCE = 120  # seconds to wait for another process's transaction


class Database(Protocol):
    """One transaction. Queries are in the SQL that both know, with `?` for each value."""

    def execute(self, query: str, values: Any = ..., /) -> Any: ...

    def executemany(self, query: str, rows: Iterable[Any], /) -> Any: ...


class Store(Protocol):
    """A ledger's tables and its checkpoints. As text it says where they are, with no password."""

    def transaction(self, commit: bool = True) -> AbstractContextManager[Database]:
        """All of a block or none of it, durably, with every other process held off.

        Without `commit`, the block is only a trial.
        """

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None: ...

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None: ...

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        """Remove one of a reservation's checkpoints, or all."""


def check_version(version: int, store: Store) -> None:
    """Refuse a format whose rules this dplib would not keep."""
    if version > FORMAT_VERSION:
        raise InputError(f"the ledger {store} was written by a newer dplib; upgrade dplib")
