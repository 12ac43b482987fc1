"""Find the files behind a path, open them whatever they are packed in, and copy them."""

import bz2
import glob
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, TypeVar, cast

import polars as pl

from dplib.data.io.allowance import Allowance
from dplib.errors import InputError

_START_BYTES = 65_536  # by which a format is known
MAX_CHARACTERS = 2_000_000_000  # of a text that is held in memory

# zipfile raises RuntimeError for a password, and a subclass of it for an unknown method.
READ_ERRORS = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
_Item = TypeVar("_Item")
_UNSUPPORTED = {".tar", ".tgz", ".7z", ".zst", ".zip"}
# Hidden files, and what archivers, Spark, Excel, DVC and publishers leave beside the data.
_NOT_DATA = re.compile(
    r"(\.|~\$|readme|licen[cs]e).*|.*\.(md|pdf|dvc)|__macosx|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Source:
    """One file, as a stream of unpacked bytes."""

    name: str
    suffix: str
    stream: Any
    allowance: Allowance
    encoding: str | None = None
    path: Path | None = None  # where these very bytes lie, if they are not packed
    base_name: str = ""  # in lower case, without its folders and its compression
    size: int = 0  # on disk, or in the archive's listing

    @cached_property
    def start(self) -> bytes:
        """The first bytes. They must be asked for before the stream is read."""
        return self._guarded(self.stream.peek, _START_BYTES)[:_START_BYTES]

    @cached_property
    def head(self) -> str:
        """The first bytes as text, with U+FFFD for any that are none."""
        encoding = self.encoding or json.detect_encoding(self.start[:4])
        return re.sub("\r\n?", "\n", self.start.decode(encoding, "replace")).lstrip("\ufeff")

    def read(self) -> bytes:
        return self._guarded(self.stream.read, -1)

    def _guarded(self, read: Callable[[int], bytes], size: int) -> bytes:
        return next(without_library_errors(map(read, [size]), self.name))

    def text(self) -> io.TextIOWrapper:
        """In the declared encoding or else in Unicode, with any line end read as a newline."""
        encoding = self.encoding or json.detect_encoding(self.stream.peek(4)[:4])
        return io.TextIOWrapper(self.stream, "utf-8-sig" if encoding == "utf-8" else encoding)


def is_data(relative: PurePath) -> bool:
    """Whether a file in a folder or an archive is read, by its path there."""
    return not any(_NOT_DATA.fullmatch(part) for part in relative.parts)


def find_files(
    path: str | Path, key: str = "`path`", is_data: Callable[[PurePath], bool] = is_data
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


def open_sources(file: Path, encoding: str | None = None) -> Generator[Source, None, None]:
    """Open a file, or in turn each member of a zip archive."""
    return without_library_errors(_members(file, encoding), str(file))


def without_library_errors(items: Iterator[_Item], file: str) -> Generator[_Item, None, None]:
    """Pass on what a reader yields, and replace a library's errors, which may quote the content."""
    try:
        yield from items
        return
    except UnicodeError:
        problem = undecodable(file)
    except (*READ_ERRORS, *POLARS_ERRORS) as error:
        problem = unreadable(file, error)
    raise problem  # outside the handler, so that the library's error is not attached


def join_blocks(blocks: Iterable[str], file: str) -> str:
    """A file's whole text, unless it is too long to hold in memory."""
    kept, size = [], 0
    for block in blocks:
        if (size := size + len(block)) > MAX_CHARACTERS:
            raise InputError(
                f"{file}: has over {MAX_CHARACTERS:,} characters. Divide it into several files."
            )
        kept.append(block)
    return "".join(kept)


def undecodable(name: str) -> InputError:
    return InputError(
        f"{name}: is not UTF-8 text, or not in the `encoding` that is set. Set `encoding: cp1252` "
        "for a Western European or American Windows file, or save it in UTF-8.",
        {"encoding": ["cp1252"]},
    )


def unreadable(name: str, error: BaseException) -> InputError:
    """Word a failure to read without the library's own text, which may quote the content."""
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"{name}: cannot be read ({error.strerror}). Check the file and `path`.")
    return InputError(
        f"{name}: the file is corrupt, cut short, encrypted, or not what its ending says. "
        "Copy or export it again."
    )


def _members(file: Path, encoding: str | None) -> Iterator[Source]:
    allowance = Allowance(file)
    if file.suffix.lower() != ".zip":
        with file.open("rb", _START_BYTES) as stream:
            source = unpack(str(file), stream, allowance.size, encoding, allowance)
            yield replace(source, path=file) if source.stream is stream else source
        return
    with zipfile.ZipFile(file) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and is_data(PurePath(n))]
        if not names:
            raise InputError(f"{file}: the archive holds no data file. Correct `path`.")
        allowance.check(sum(entry.file_size for entry in archive.infolist()), "bytes")
        for name in sorted(names):
            size, member = archive.getinfo(name).file_size, cast(Any, archive.open(name))
            with io.BufferedReader(member, _START_BYTES) as stream:
                yield unpack(f"{file}/{name}", stream, size, encoding, allowance)


def unpack(name: str, stream: Any, size: int, encoding: str | None, allowance: Allowance) -> Source:
    inner = PurePath(name.lower())
    if inner.suffix in DECOMPRESSORS:
        unpacked = _Metered(DECOMPRESSORS[inner.suffix](stream), allowance)
        stream = io.BufferedReader(unpacked, _START_BYTES)
        inner = inner.with_suffix("")
    if inner.suffix in _UNSUPPORTED:
        raise InputError(
            f"{name}: {inner.suffix} files are not read here. Unpack it, or save it as CSV or "
            "Parquet."
        )
    return Source(name, inner.suffix, stream, allowance, encoding, base_name=inner.name, size=size)


class _Metered(io.RawIOBase):
    """A stream of unpacked bytes that stops at the file's allowance."""

    def __init__(self, stream: io.BufferedIOBase, allowance: Allowance) -> None:
        self._stream, self._allowance = stream, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer)
        self._allowance.add(size, "bytes")
        return size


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
