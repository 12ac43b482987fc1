"""Keep other users of the host out of the private files that dplib does not make itself."""

import os
import stat
from pathlib import Path

_PRIVATE = ("data", "out", ".dvc/cache", ".dplib", "mlruns", "mlflow.db")


def close_private_files() -> None:
    """In a clone, DVC makes its folders for anyone to read. One that a group writes to stays so."""
    for path in map(Path, _PRIVATE):
        if path.exists() and not path.is_symlink() and path.stat().st_uid == os.getuid():
            mode = stat.S_IMODE(path.stat().st_mode)
            if opened := mode & (0o007 if mode & stat.S_IWGRP else 0o077):
                path.chmod(mode - opened)
