"""Find the files behind a path, and open them whatever they are packed in."""

import bz2
import glob
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from dplib.errors import InputError

# zipfile raises RuntimeError for a password, and a subclass of it for an unknown method.
READ_ERRORS = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED = {".xlsx", ".xlsm", ".xls", ".ods", ".tar", ".tgz", ".7z", ".zst", ".zip"}
# Hidden files, and what archivers, Spark, Excel, DVC and publishers leave beside the data.
_NOT_DATA = re.compile(
    r"(\.|~\$|readme|licen[cs]e).*|.*\.(md|pdf|dvc)|__macosx|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    """One table, as a stream of unpacked bytes."""

    name: str
    suffix: str
    stream: IO[bytes]


def _is_data(relative: PurePath) -> bool:
    return not any(_NOT_DATA.fullmatch(part) for part in relative.parts)


def find_files(
    path: str | Path, key: str = "`path`", is_data: Callable[[PurePath], bool] = _is_data
) -> list[Path]:
    """List a file, the files anywhere under a folder, or the matches of a glob."""
    given = Path(path).expanduser()
    if given.is_file():
        return [given]
    pattern = glob.escape(str(given)) if given.is_dir() else str(given)
    files: set[Path] = set()
    # Path.glob takes no absolute pattern.
    for match in map(Path, glob.glob(pattern, recursive=True)):  # noqa: PTH207
        if match.is_dir():
            inside = (file for file in match.rglob("*") if is_data(file.relative_to(match)))
            files.update(file for file in inside if not file.is_dir())
        elif is_data(PurePath(match.name)):
            files.add(match)
    if not files:
        cause = "the folder holds no data file" if given.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}. Put the data there, or correct {key}.")
    return sorted(files)


def open_sources(file: Path) -> Iterator[Source]:
    """Open a file, or each member of a zip archive in turn."""
    try:
        if file.suffix.lower() != ".zip":
            with file.open("rb") as stream:
                yield _unpack(str(file), stream)
            return
        with zipfile.ZipFile(file) as archive:
            members = [
                name
                for name in sorted(archive.namelist())
                if not name.endswith("/") and _is_data(PurePath(name))
            ]
            if not members:
                raise InputError(f"{file}: the archive holds no data file. Correct `path`.")
            for name in members:
                with archive.open(name) as member:
                    yield _unpack(f"{file}/{name}", member)
        return
    except READ_ERRORS as error:
        problem = unreadable(str(file), error)
    raise problem


def unreadable(name: str, error: BaseException) -> InputError:
    """Word a failure to read without the library's own text, which may quote the content."""
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"{name}: cannot be read ({error.strerror}). Check the file and `path`.")
    return InputError(
        f"{name}: the file is corrupt, cut short, encrypted, or not what its ending says. "
        "Copy or export it again."
    )


def unsupported(name: str, suffix: str) -> InputError:
    return InputError(
        f"{name}: {suffix} files are not read here. Unpack it, or save it as CSV or Parquet."
    )


def _unpack(name: str, stream: IO[bytes]) -> Source:
    inner = PurePath(name.lower())
    if inner.suffix in DECOMPRESSORS:
        stream, inner = DECOMPRESSORS[inner.suffix](stream), inner.with_suffix("")
    if inner.suffix in _UNSUPPORTED:
        raise unsupported(name, inner.suffix)
    return Source(name, inner.suffix, stream)
