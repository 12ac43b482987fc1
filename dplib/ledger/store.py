"""The ledger's one schema, in SQL that SQLite and PostgreSQL share, and what a store provides."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol
from uuid import uuid4

from dplib import clock
from dplib.errors import InputError
from dplib.ledger.budget import Budget

PATIENCE = 120  # seconds to wait for another process's transaction
_VALUES_AT_ONCE = 500  # in one query; an old SQLite takes 999

Row = dict[str, Any]


class Database(Protocol):
    """One transaction. Queries are in portable SQL, with `?` for each value."""

    def execute(self, query: str, values: Any = ..., /) -> Any: ...

    def executemany(self, query: str, rows: Iterable[Any], /) -> Any: ...


class Store(Protocol):
    """A ledger's tables, checkpoints and models. As text it says where, with no password."""

    def transaction(self, commit: bool = True) -> AbstractContextManager[Database]:
        """Run all of a block or none of it, durably, while every other process waits.

        Without `commit`, the block is a dry run.
        """

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None: ...

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None: ...

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        """Remove one of a reservation's checkpoints, or all."""

    def read_model(self, charge_id: str) -> bytes | None: ...

    def write_model(self, charge_id: str, content: bytes) -> None: ...

    def compact(self) -> None:
        """Leave no trace of deleted rows in the store's files, where that can be done from here."""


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
    """Add rows in this order, skipping those that a unique column shows to exist already."""
    if rows:
        columns = [name for name in rows[0] if name != "number"]  # which the table gives
        database.executemany(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({_places(columns)}) "
            "ON CONFLICT DO NOTHING",
            ([row[name] for name in columns] for row in rows),
        )


def now() -> str:
    """The time, as the tables hold it."""
    return clock.now().isoformat()


def _places(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


FORMAT_VERSION = 6
TABLES = ("identity", "marks", "budgets", "rules", "units", "moves", "charges", "keys", "sources")
RECORD = ""  # as a unit: no column says whose a record is

# FLOAT8, since PostgreSQL's REAL has seven digits and would round an epsilon down.
_FORMAT_4 = [
    # The identifiers of data sets. Data sets that share one share an account.
    "CREATE TABLE marks (mark TEXT PRIMARY KEY, account TEXT NOT NULL)",
    # Each budget that was ever recorded. Data declared public has no epsilon.
    """CREATE TABLE budgets (
        number {counter}, account TEXT NOT NULL, created TEXT NOT NULL,
        epsilon FLOAT8, delta FLOAT8, renyi_order FLOAT8)""",
    # A row is never deleted, and its cost never changes. It has a `rule` if a budget limited it.
    """CREATE TABLE charges (
        number {counter}, id TEXT NOT NULL UNIQUE, account TEXT NOT NULL,
        declared TEXT NOT NULL, created TEXT NOT NULL, experiment TEXT NOT NULL,
        fingerprint TEXT NOT NULL, mechanisms TEXT, epsilon FLOAT8 NOT NULL, delta FLOAT8 NOT NULL,
        rule FLOAT8, lease TEXT, checkpoint TEXT, result TEXT, per_record INTEGER)""",
    # What a training read unpaid: another's id, or an identifier of public records.
    "CREATE TABLE sources (charge TEXT, source TEXT, UNIQUE (charge, source))",
]
_FORMAT_5 = [
    "CREATE TABLE identity (id TEXT NOT NULL)",
    # How an account's runs add up. A converted one's guarantee has twice the budget's delta.
    """CREATE TABLE rules (
        account TEXT NOT NULL, kind TEXT NOT NULL, renyi_order FLOAT8 NOT NULL,
        converted INTEGER NOT NULL)""",
    # Each `unit` lies within one `holder`. Two names of the same unit have a row each way.
    "CREATE TABLE units (account TEXT NOT NULL, unit TEXT NOT NULL, holder TEXT NOT NULL)",
    # The accounts and workspaces that have gone on in another ledger.
    "CREATE TABLE moves (subject TEXT PRIMARY KEY, ledger TEXT NOT NULL, place TEXT NOT NULL)",
    # Digests of the data and settings that a training was paid for.
    "CREATE TABLE keys (key TEXT, charge TEXT, UNIQUE (key, charge))",
    # Format 4 knew only whether a run named a unit. `dplib upgrade` fills in the name.
    "ALTER TABLE charges ADD COLUMN unit TEXT",
    f"UPDATE charges SET unit = '{RECORD}' WHERE per_record = 1",
    "ALTER TABLE charges DROP COLUMN per_record",
]


def migrate(database: Database, version: int, counter: str, place: object) -> None:
    """Bring tables of this version, 0 for none, to the present. `counter` numbers rows."""
    if version > FORMAT_VERSION:
        raise InputError(f"the ledger {place} was written by a newer dplib; upgrade dplib")
    if version not in (0, 4, 5, FORMAT_VERSION):
        raise InputError(f"{place} is not a ledger of any released dplib; check DPLIB_LEDGER")
    for statement in _FORMAT_4 if version == 0 else ():
        database.execute(statement.format(counter=counter))
    if version < 5:
        for statement in _FORMAT_5:
            database.execute(statement)
        insert(database, "identity", {"id": uuid4().hex})
        _keep_rules(database)
    if version < 6:  # the side of a split that paid. Without one, all units did
        database.execute("ALTER TABLE charges ADD COLUMN side TEXT")


def _keep_rules(database: Database) -> None:
    """Carry over format 4, where each charge held its order, and 0 or a mix meant adding."""
    query = "SELECT DISTINCT account FROM charges WHERE rule IS NOT NULL"
    for [account] in database.execute(query).fetchall():
        query = "SELECT * FROM {} WHERE account = ? AND {} IS NOT NULL ORDER BY number"
        charges = select(database, query.format("charges", "rule"), account)
        budgets = select(database, query.format("budgets", "epsilon"), account)
        orders = {charge["rule"] for charge in charges}
        if len(orders) == 1 and all(orders):
            kind, order = "renyi", orders.pop()
        else:  # the order has to come from a budget that was set before any run was seen
            before = [each for each in budgets if each["created"] <= charges[0]["created"]]
            first = before[-1] if before else budgets[0]
            kind, order = "adding", Budget(first["epsilon"], first["delta"]).best_order
        row = {"account": account, "kind": kind, "renyi_order": order, "converted": 0}
        insert(database, "rules", row)
