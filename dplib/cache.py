"""Blobs on disk by key, which several processes may read and add to at once."""

import shutil
import sqlite3
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import mkdtemp

from dplib.errors import InputError

_KEYS_AT_ONCE = 500  # an old SQLite takes at most 999
_WAIT = 600  # seconds, for another process to finish writing


class Cache:
    """One SQLite file of blobs in `folder` or, without one, in a folder that goes with this."""

    def __init__(self, folder: Path | None, name: str) -> None:
        if folder is None:
            folder = Path(mkdtemp(prefix="dplib-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = folder.absolute() / f"{name}.db"

    def exists(self) -> bool:
        """Whether it was ever used."""
        return self._path.exists()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The blobs of those keys that have one."""
        found: dict[bytes, bytes] = {}
        with self._open() as database:
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                some = keys[start : start + _KEYS_AT_ONCE]
                marks = ",".join("?" * len(some))
                found.update(database.execute(f"SELECT * FROM blobs WHERE key IN ({marks})", some))
        return found

    def write(self, blobs: Mapping[bytes, bytes]) -> None:
        """Add blobs. A key that has one keeps it."""
        with self._open() as database:
            database.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?)", blobs.items())

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=_WAIT)) as database, database:
                database.execute("PRAGMA page_size = 32768")
                database.execute("CREATE TABLE IF NOT EXISTS blobs (key BLOB PRIMARY KEY, blob)")
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"the cache {self._path} cannot be used ({error}); delete it, which loses only "
                "time, and see that the disk has room"
            ) from None
