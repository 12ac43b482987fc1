"""What the ledger needs of the place where it is kept: a SQLite file, or a PostgreSQL server."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, Protocol

PATIENCE = 120  # seconds to wait for another process's transaction
_VALUES_AT_ONCE = 500  # in one query; an old SQLite takes 999

Row = dict[str, Any]


class Database(Protocol):
    """One transaction. Queries are in the SQL that both know, with `?` for each value."""

    def execute(self, query: str, values: Any = ..., /) -> Any: ...

    def executemany(self, query: str, rows: Iterable[Any], /) -> Any: ...


class Store(Protocol):
    """A ledger's tables, checkpoints and models. As text it says where, with no password."""

    def transaction(self, commit: bool = True) -> AbstractContextManager[Database]:
        """All of a block or none of it, durably, with every other process held off.

        Without `commit`, the block is only a trial.
        """

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None: ...

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None: ...

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        """Remove one of a reservation's checkpoints, or all."""

    def read_model(self, charge_id: str) -> bytes | None: ...

    def write_model(self, charge_id: str, content: bytes) -> None: ...


def select(database: Database, query: str, *values: object) -> list[Row]:
    """The rows of a query, each by its columns' names."""
    rows = database.execute(query, values)
    columns = [column[0] for column in rows.description]
    return [dict(zip(columns, row, strict=True)) for row in rows]


def select_in(database: Database, table: str, column: str, values: Iterable[str]) -> list[Row]:
    """The rows whose `column` has one of any number of values."""
    rows, values = [], [*values]
    for start in range(0, len(values), _VALUES_AT_ONCE):
        some = values[start : start + _VALUES_AT_ONCE]
        query = f"SELECT * FROM {table} WHERE {column} IN ({_places(some)})"
        rows += select(database, query, *some)
    return rows


def insert(database: Database, table: str, *rows: Mapping[str, object]) -> None:
    """Add rows in this order, but for those that a unique column shows to be there already."""
    if rows:
        columns = [name for name in rows[0] if name != "number"]  # which the table gives
        database.executemany(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({_places(columns)}) "
            "ON CONFLICT DO NOTHING",
            ([row[name] for name in columns] for row in rows),
        )


def now() -> str:
    """The time, as the tables hold it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _places(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))
