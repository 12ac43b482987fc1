"""MLflow's SQLite file. MLflow makes it in many steps, and cannot take up again after a kill."""

import glob
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from dplib.errors import InputError

_SQLITE = "sqlite:///"
# All that a database may hold before its first run.
_BOOKKEEPING = ("alembic_version", "workspaces", "experiments", "experiment_tags")


def sqlite_file(uri: str) -> Path | None:
    """The file that a plain SQLite URI names."""
    path = uri.removeprefix(_SQLITE)
    is_file = path not in (uri, "", ":memory:") and "?" not in path
    return Path(path).resolve() if is_file else None


@contextmanager
def opening(uri: str, artifacts: str) -> Iterator[None]:
    """For MLflow to open its store in. A file is first made whole, unless it may hold runs."""
    from alembic.util import CommandError
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    if not (file := sqlite_file(uri)):
        yield
        return
    try:
        with FileLock(f"{file}.new.lock"):
            if not file.exists() or _is_half_made(file):
                _create(file, artifacts)
        yield
    except (sqlite3.Error, SQLAlchemyError, CommandError, MlflowException) as error:
        cause = getattr(error, "orig", error)
        reason = str(cause).partition("\n")[0].partition(". ")[0]
        raise InputError(f"MLflow cannot open {file} ({reason}). {_remedy(file, reason)}") from None


def _remedy(file: Path, reason: str) -> str:
    if not file.is_file():
        return "Check that its folder can be written to, and that the disk has room"
    if "locked" in reason:
        return "Close the program that holds it, and try again"
    name = shlex.quote(str(file))
    return (
        "It may hold runs, so it stays. If an older MLflow made it, copy it, and run "
        f"`mlflow db upgrade {_SQLITE}{name}`. Otherwise put a backup in its place, or run "
        f"`mv {name} {name}.broken`; then `python -m tasks track` records the current results"
    )


def _is_half_made(file: Path) -> bool:
    """Whether its schema is not MLflow's latest, and it surely holds no run or model."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    with closing(sqlite3.connect(file, timeout=60)) as database:
        listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = [name for (name,) in listed.fetchall()]
        # Every table, since a migration moves rows through copies like _alembic_tmp_runs.
        for table in sorted(tables, key=lambda name: name != "runs"):
            is_content = table.removeprefix("_alembic_tmp_") not in _BOOKKEEPING
            quoted = table.replace('"', '""')
            if is_content and database.execute(f'SELECT 1 FROM "{quoted}" LIMIT 1').fetchall():
                return False
        if "alembic_version" not in tables:
            return True
        versions = database.execute("SELECT version_num FROM alembic_version").fetchall()
    return versions != [(_get_latest_schema_revision(),)]


def _create(file: Path, artifacts: str) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    for abandoned in file.parent.glob(f"{glob.escape(file.name)}.*.partial*"):
        abandoned.unlink()
    # A new name each time, since MLflow keeps its connections by name.
    partial = file.with_name(f"{file.name}.{uuid4().hex[:8]}.partial")
    partial.touch(mode=0o600)
    try:
        SqlAlchemyStore(f"{_SQLITE}{partial}", artifacts).engine.dispose()
        for journal in ("-journal", "-wal", "-shm"):  # or SQLite would apply the old file's
            Path(f"{file}{journal}").unlink(missing_ok=True)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
