"""Find, copy and download files, so that none is ever left half written."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pooch

from dplib.errors import InputError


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


def download(url: str, sha256: str | None, target: Path, remedy: str) -> None:
    """Save a file, checked against its SHA-256 where one is known."""
    # The London Datastore is reported to turn away the default agents of some libraries.
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        chunk_size=2**20,
        timeout=30,
        headers={"User-Agent": "dplib-pipeline"},
    )
    try:
        pooch.retrieve(
            url,
            known_hash=sha256 and f"sha256:{sha256}",
            fname=target.name,
            path=target.parent,
            downloader=downloader,
        )
        return
    except OSError as error:  # requests' errors are of this kind too
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
    except ValueError:
        cause = "its checksum is not the known one"
    raise InputError(f"Could not download {url} ({cause}). {remedy}")
