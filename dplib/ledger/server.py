"""The ledger in a PostgreSQL database, for workers on several hosts.

The checkpoints and models are there too, so that any worker can continue or return a paid training.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dplib.errors import InputError
from dplib.ledger.store import FORMAT_VERSION, PATIENCE, Database, migrate

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise InputError(
        "a ledger on PostgreSQL needs the `postgres` extra; install dplib again with it, "
        "like pip install '.[postgres]'"
    ) from None

_OWN_TABLES = """
    CREATE SCHEMA IF NOT EXISTS dplib;
    CREATE TABLE format AS SELECT 0 AS version;
    CREATE TABLE checkpoints (
        charge TEXT, digest TEXT, start BIGINT, content BYTEA, PRIMARY KEY (charge, digest, start));
    ALTER TABLE checkpoints ALTER content SET STORAGE EXTERNAL;  -- weights do not compress
"""
# Whatever the server's or the user's defaults. Another search path would be another ledger, and a
# stricter isolation would read the tables as they were before the wait for the lock.
_SETTINGS = f"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL search_path = dplib;
    SET LOCAL extra_float_digits = 3;
    SET LOCAL synchronous_commit = on;
    SET LOCAL tcp_keepalives_idle = 30;
    SET LOCAL tcp_keepalives_interval = 10;
    SET LOCAL tcp_keepalives_count = 3;
    SET LOCAL lock_timeout = '{PATIENCE}s';
    SET LOCAL idle_in_transaction_session_timeout = '{5 * PATIENCE}s';
"""
_IS_MADE = "SELECT 1 FROM pg_tables WHERE schemaname = 'dplib' AND tablename = 'format'"
# Both ends notice within a minute that the other has vanished, perhaps with the lock.
_DEFAULTS = {"connect_timeout": 20, "keepalives_idle": 30, "keepalives_interval": 10}
_DEFAULTS |= {"keepalives_count": 3, "tcp_user_timeout": 60_000}
_LOCK = int.from_bytes(b"dplib")
_MODELS = "models"  # which are kept like checkpoints, under a name that no charge has
_PART_BYTES = 2**25  # a value may have 1 GB at most


class LedgerServer:
    """A `Store` in the schema `dplib` of the database at a postgresql:// URL."""

    def __init__(self, url: str) -> None:
        try:
            self._address: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # whose text may quote the password
            self._address = {}
        # An `@` or a `/` that is not escaped would put the rest of a password into its name.
        if not self._address or "@" in str(self):
            raise InputError(
                "the ledger's URL cannot be read; write it as postgresql://USER@HOST:PORT/DATABASE"
                ", and put the password in PGPASSWORD or ~/.pgpass"
            )

    def __str__(self) -> str:
        host, port, name = (self._address.get(key, "") for key in ("host", "port", "dbname"))
        return f"postgresql://{host}{port and f':{port}'}/{name}"

    @contextmanager
    def transaction(self, commit: bool = True) -> Iterator[Database]:
        with self._connection(commit) as database:
            database.execute("SELECT pg_advisory_xact_lock(?)", (_LOCK,))
            if not database.execute(_IS_MADE).fetchone():
                database.execute(_OWN_TABLES)
            [version] = database.execute("SELECT version FROM format").fetchone()
            migrate(database, version, "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", self)
            if version != FORMAT_VERSION:
                database.execute("UPDATE format SET version = ?", (FORMAT_VERSION,))
            yield database

    def read_checkpoint(self, charge_id: str, digest: str) -> bytes | None:
        query = "SELECT content FROM checkpoints WHERE charge = ? AND digest = ? ORDER BY start"
        with self._connection(commit=False) as database:
            if not database.execute(_IS_MADE).fetchone():
                return None
            return b"".join(part for [part] in database.execute(query, (charge_id, digest))) or None

    def write_checkpoint(self, charge_id: str, digest: str, content: bytes) -> None:
        query = """INSERT INTO checkpoints VALUES (?, ?, ?, ?)
            ON CONFLICT (charge, digest, start) DO UPDATE SET content = excluded.content"""
        with self._connection(commit=True) as database:
            rest = "DELETE FROM checkpoints WHERE charge = ? AND digest = ? AND start >= ?"
            database.execute(rest, (charge_id, digest, len(content)))
            for start in range(0, len(content), _PART_BYTES):
                part = content[start : start + _PART_BYTES]
                database.execute(query, (charge_id, digest, start, part))

    def remove_checkpoints(self, charge_id: str, digest: str | None = None) -> None:
        query = "DELETE FROM checkpoints WHERE charge = ? AND digest = coalesce(?, digest)"
        with self.transaction() as database:
            database.execute(query, (charge_id, digest))

    def read_model(self, charge_id: str) -> bytes | None:
        return self.read_checkpoint(_MODELS, charge_id)

    def write_model(self, charge_id: str, content: bytes) -> None:
        self.write_checkpoint(_MODELS, charge_id, content)

    def compact(self) -> None:
        pass  # the server vacuums by itself

    @contextmanager
    def _connection(self, commit: bool) -> Iterator[Database]:
        try:
            with psycopg.connect(psycopg.conninfo.make_conninfo(**self._address)) as connection:
                connection.execute(_SETTINGS)
                yield _Transaction(connection)
                if not commit:
                    connection.rollback()
        except psycopg.Error as error:
            # The server may be back in a moment, so this is no InputError, and a flow tries again.
            cause = " ".join(str(error.diag.message_primary or error).split())
            raise ConnectionError(
                f"the ledger {self} cannot be used: {cause}. Check the server and DPLIB_LEDGER"
            ) from None


class _Transaction:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection

    def execute(self, query: str, values: Any = None, /) -> Any:
        return self._connection.execute(query.replace("?", "%s"), values)

    def executemany(self, query: str, rows: Iterable[Any], /) -> None:
        self._connection.cursor().executemany(query.replace("?", "%s"), rows)
