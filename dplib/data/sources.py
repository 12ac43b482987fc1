"""Bring a recipe's public files into a workspace, from a local folder or from their publisher."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pooch

from dplib.data.london import write_day_rows
from dplib.errors import InputError

ETT_URL = "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/main/ETT-small"
ETT_SHA256 = {
    "ETTh1.csv": "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
    "ETTm1.csv": "6ce1759b1a18e3328421d5d75fadcb316c449fcd7cec32820c8dafda71986c9e",
}
LONDON_PAGE = "https://data.london.gov.uk/dataset/smartmeter-energy-use-data-in-london-households"
LONDON_URL = (
    "https://data.london.gov.uk/download/vqm0d/04feba67-f1a3-4563-98d0-f3071e3d56d1/"
    "Partitioned%20LCL%20Data.zip"
)
# The publisher gives no checksum. Several users of the archive have recorded this one.
LONDON_SHA256 = "149a6a9c43c622fd0a14b7d11be055665317d3018d9fb7e1043bd51420bfaea5"
_LONDON_ARCHIVE = "Partitioned LCL Data.zip"
_LONDON_SLICE = "lcl_2013q1_day_rows.csv"


def fetch(recipe: str, data_dir: Path, data_from: Path | None) -> str | None:
    """Put a recipe's files under `data_dir`, keeping any already there; return a note or None."""
    if recipe not in _RECIPES:
        raise InputError(f"Recipe {recipe!r} has no files; choose from {', '.join(_RECIPES)}.")
    if data_from is not None and not data_from.is_dir():
        raise InputError(f"{data_from}: no such folder. Correct --data-from.")
    return _RECIPES[recipe](data_dir, data_from)


def _fetch_ett(data_dir: Path, data_from: Path | None) -> None:
    for name, sha256 in ETT_SHA256.items():
        if _find(name, data_dir):
            continue
        remedy = f"Get it from {ETT_URL}/{name}, put it in FOLDER/ett, and pass --data-from FOLDER."
        if data_from is None:
            _download(f"{ETT_URL}/{name}", sha256, data_dir / name, remedy)
        elif source := _find(name, data_from / "ett", data_from):
            _copy(source, data_dir)
        else:
            raise InputError(f"{data_from}: has no ett/{name}. {remedy}")


def _fetch_london(data_dir: Path, data_from: Path | None) -> str:
    folder = data_dir / "london"
    note = "Using a slice of Low Carbon London: about 1,000 households, January to March 2013."
    if _find(_LONDON_SLICE, folder):
        return note
    target = folder / f"{_LONDON_SLICE}.gz"
    remedy = (
        f"Get {_LONDON_ARCHIVE!r} (800 MB) from {LONDON_PAGE}, put it in "
        "FOLDER/london_smart_meters, and pass --data-from FOLDER."
    )
    if data_from is None:
        # The archive is outside data/, which DVC would copy, and outlives a failed conversion.
        archive = Path(pooch.os_cache("dplib")) / _LONDON_ARCHIVE
        _download(LONDON_URL, LONDON_SHA256, archive, remedy)
        _write_whole(target, lambda partial: write_day_rows(archive, partial))
        return f"{note} The whole archive is kept at {archive}, and may be deleted."
    places = (data_from / "london_smart_meters", data_from)
    if source := _find(_LONDON_SLICE, *places):
        _copy(source, folder)
    elif local := _find(_LONDON_ARCHIVE, *places):
        _write_whole(target, lambda partial: write_day_rows(local, partial))
    else:
        raise InputError(f"{data_from}: has no london_smart_meters/{_LONDON_SLICE}. {remedy}")
    return note


_RECIPES: dict[str, Callable[[Path, Path | None], str | None]] = {
    "ett": _fetch_ett,
    "london": _fetch_london,
}


def _find(name: str, *folders: Path) -> Path | None:
    endings = ("", ".gz", ".xz", ".bz2", ".zip")
    files = (folder / f"{name}{ending}" for folder in folders for ending in endings)
    return next((file for file in files if file.is_file()), None)


def _copy(source: Path, folder: Path) -> None:
    # copyfile leaves behind the mode of a read-only source.
    _write_whole(folder / source.name, lambda partial: shutil.copyfile(source, partial))


def _write_whole(target: Path, write: Callable[[Path], object]) -> None:
    """Write under another name first, since a later run would keep half a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        partial = Path(scratch) / target.name
        write(partial)
        partial.replace(target)


def _download(url: str, sha256: str, target: Path, remedy: str) -> None:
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
            known_hash=f"sha256:{sha256}",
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
