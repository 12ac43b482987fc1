"""Find and copy files, so that none is ever left half written."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def find_packed(name: str, *folders: Path) -> Path | None:
    """The first file of that name in the folders, plain or compressed."""
    endings = ("", ".gz", ".xz", ".bz2", ".zip")
    files = (folder / f"{name}{ending}" for folder in folders for ending in endings)
    return next((file for file in files if file.is_file()), None)


def copy_into(source: Path, folder: Path) -> None:
    # copyfile leaves behind the mode of a read-only source.
    write_whole(folder / source.name, lambda partial: shutil.copyfile(source, partial))


def write_whole(target: Path, write: Callable[[Path], object]) -> None:
    """Write under another name first, since a later run would keep half a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        partial = Path(scratch) / target.name
        write(partial)
        partial.replace(target)
