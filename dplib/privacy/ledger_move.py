"""Bring a ledger file to a server, so that no charge is forgotten and only one of them goes on."""

import sqlite3
from contextlib import closing
from pathlib import Path

from dplib.errors import InputError
from dplib.privacy.ledger_file import MOVED, LedgerFile
from dplib.privacy.ledger_store import PATIENCE, Database, Store

_TABLES = ("marks", "budgets", "charges", "sources")


def check_moved(path: Path, other: Store, way_to_leave: str) -> None:
    """Refuse another ledger that lacks what this file has charged."""
    if not path.is_file():
        return
    try:
        with closing(sqlite3.connect(path, timeout=PATIENCE)) as old:
            charged, budgeted, is_closed = _charges(old), _budgeted(old), _is_closed(old)
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"the ledger {path} cannot be read: {error}. If {other} is its backup, move it aside"
        ) from None
    with other.transaction(commit=False) as new:
        there = _charges(new)
    # Runs on public data come along where they can, but do not keep anyone from a shared ledger.
    if there.issuperset(budgeted if there else charged):
        return
    if is_closed:
        remedy = "name the one that it was moved to, or finish that with `dplib move-ledger`"
    elif there:  # which a copy would erase
        remedy = (
            "two ledgers cannot be merged. Name that file in DPLIB_LEDGER; or lower each budget by "
            f"what `dplib budget` then shows as spent, and then {way_to_leave}"
        )
    elif isinstance(other, LedgerFile):
        remedy = "name that in DPLIB_LEDGER, or copy it here"
    else:
        remedy = "bring them there with `dplib move-ledger`"
    raise InputError(f"the ledger {other} lacks charges of {path}; {remedy}")


def last_budgeted_charge(store: Store) -> str | None:
    """The id by which a ledger is known again, wherever it is moved."""
    with store.transaction(commit=False) as database:
        return next(reversed(_budgeted(database)), None)


def move_ledger(path: Path, server: Store) -> int:
    """Copy a file into a server that has no charges yet, and give the number of its own.

    The file is closed for good before the copy counts, so the two never both accept a charge.
    """
    file = LedgerFile(path)
    with closing(sqlite3.connect(path, timeout=PATIENCE)) as old, server.transaction() as new:
        there = _charges(new)
        if there and not (_is_closed(old) and _charges(old) <= there):
            raise InputError(
                f"the ledger {server} has charges already, and two ledgers cannot be merged. If "
                "its charges are of other people's data, name a new database"
            )
        if not _is_closed(old):
            with file.transaction() as database:  # which brings it to the present format
                database.execute("CREATE TABLE moved AS SELECT ? AS server", (str(server),))
                database.execute(f"PRAGMA user_version = {MOVED}")
        [destination] = old.execute("SELECT server FROM moved").fetchone()
        if not there and destination != str(server):  # the file lacks all that was spent since
            raise InputError(
                f"the ledger {path} was moved to {destination}; name that in DPLIB_LEDGER"
            )
        for table in () if there else _TABLES:  # which a move that was cut short has copied
            _copy(table, old, new)
        saved = old.execute("SELECT id, checkpoint FROM charges").fetchall()
    for charge_id, digest in saved:
        if digest and (content := file.read_checkpoint(charge_id, digest)):
            server.write_checkpoint(charge_id, digest, content)
        file.remove_checkpoints(charge_id)
    return len(saved)


def _copy(table: str, old: Database, new: Database) -> None:
    """In order, for the server to number them again."""
    found = old.execute(f"SELECT * FROM {table} LIMIT 0").description
    columns = [name for name, *_ in found if name != "number"]
    names, places = ", ".join(columns), ", ".join("?" * len(columns))
    new.execute(f"DELETE FROM {table}")
    rows = old.execute(f"SELECT {names} FROM {table} ORDER BY rowid")
    new.executemany(f"INSERT INTO {table} ({names}) VALUES ({places})", rows)


def _charges(database: Database) -> set[str]:
    return {charge_id for [charge_id] in database.execute("SELECT id FROM charges")}


def _budgeted(database: Database) -> list[str]:
    """The charges on data that has ever had a budget, oldest first."""
    accounts = "SELECT account FROM budgets WHERE epsilon IS NOT NULL"
    query = f"SELECT id FROM charges WHERE account IN ({accounts}) ORDER BY number"
    return [charge_id for [charge_id] in database.execute(query)]


def _is_closed(database: Database) -> bool:
    return database.execute("PRAGMA user_version").fetchone() == (MOVED,)
