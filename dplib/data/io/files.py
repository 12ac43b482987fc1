"""Find the files behind a path, and open them whatever they are packed in."""

import bz2
import csv
import glob
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from dplib.data.io.workbooks import WORKBOOK_SUFFIXES, sheets_as_csv
from dplib.errors import InputError

# A packed file may always unpack to this many bytes; beyond that, to so many times its size.
FREE_BYTES, MAX_PACKING = 256_000_000, 500
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_TITLE_LINES = 50

# zipfile raises RuntimeError for a password, and a subclass of it for an unknown method.
READ_ERRORS = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED = {".tar", ".tgz", ".7z", ".zst", ".zip"}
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
    stream: Any
    encoding: str | None = None
    is_sheet: bool = False  # then it is CSV with every quote in its place
    path: Path | None = None  # where these very bytes lie, if they are not packed

    def text(self) -> io.TextIOWrapper:
        """In the declared encoding or else in Unicode, with any line end read as a newline."""
        encoding = self.encoding or json.detect_encoding(self.stream.peek(4)[:4])
        return io.TextIOWrapper(self.stream, "utf-8-sig" if encoding == "utf-8" else encoding)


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


def open_sources(
    file: Path,
    encoding: str | None = None,
    *,
    absent_from: Callable[[list[str]], Sized] = lambda _: (),
    decimal: str | None = None,
    counts: Counter[str] | None = None,
) -> Iterator[Source]:
    """Open a file, or in turn each member of a zip archive or each sheet of a workbook.

    `absent_from` gives the wanted columns that a header lacks. Sheets that lack any are skipped
    and counted, unless all do. A sheet's numbers are written with the `decimal` mark.
    """
    try:
        for source in _members(file, encoding):
            if source.suffix in WORKBOOK_SUFFIXES:
                yield from _sheets(source, absent_from, decimal, counts)
            else:
                yield source
        return
    except READ_ERRORS as error:
        problem = unreadable(str(file), error)
    raise problem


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


def unsupported(name: str, suffix: str) -> InputError:
    return InputError(
        f"{name}: {suffix} files are not read here. Unpack it, or save it as CSV or Parquet."
    )


def _members(file: Path, encoding: str | None) -> Iterator[Source]:
    allowance = _Allowance(file)
    if file.suffix.lower() != ".zip":
        with file.open("rb") as stream:
            source = _unpack(str(file), stream, encoding, allowance)
            yield replace(source, path=file) if source.stream is stream else source
        return
    with zipfile.ZipFile(file) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and _is_data(PurePath(n))]
        if not names:
            raise InputError(f"{file}: the archive holds no data file. Correct `path`.")
        allowance.check(sum(entry.file_size for entry in archive.infolist()))
        for name in sorted(names):
            with archive.open(name) as member:
                yield _unpack(f"{file}/{name}", member, encoding, allowance)


def _unpack(name: str, stream: Any, encoding: str | None, allowance: "_Allowance") -> Source:
    inner = PurePath(name.lower())
    if inner.suffix in DECOMPRESSORS:
        stream = io.BufferedReader(_Metered(DECOMPRESSORS[inner.suffix](stream), allowance))
        inner = inner.with_suffix("")
    if inner.suffix in _UNSUPPORTED:
        raise unsupported(name, inner.suffix)
    return Source(name, inner.suffix, stream, encoding)


def _sheets(
    workbook: Source,
    absent_from: Callable[[list[str]], Sized],
    decimal: str | None,
    counts: Counter[str] | None,
) -> Iterator[Source]:
    content = workbook.stream.read(MAX_WORKBOOK_BYTES + 1)
    size = len(content)
    if zipfile.is_zipfile(io.BytesIO(content)):
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist())
    if max(size, len(content)) > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{workbook.name}: the workbook unpacks to over {MAX_WORKBOOK_BYTES // 10**6:,} MB. "
            "Save its sheets as CSV."
        )
    sheets = dict(sheets_as_csv(content, workbook.name, decimal))
    lacking = {
        number: min(len(absent_from(row)) for row in islice(_rows(text), MAX_TITLE_LINES + 1))
        for number, text in sheets.items()
        if text
    }
    if not lacking:
        raise InputError(f"{workbook.name}: every visible sheet is empty. Export it again.")
    # With no complete sheet, the nearest gets the reader's own error.
    chosen = [n for n in lacking if not lacking[n]] or [min(lacking, key=lacking.__getitem__)]
    if counts is not None:
        counts["skipped_sheets"] += len(sheets) - len(chosen)
    for number in chosen:
        stream = io.BytesIO(sheets[number].encode())
        yield Source(f"{workbook.name}, sheet {number}", ".csv", stream, "utf-8", is_sheet=True)


def _rows(text: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text))


class _Allowance:
    """How many bytes a packed file may unpack to."""

    def __init__(self, file: Path) -> None:
        self.file, self.unpacked = file, 0
        self.limit = max(FREE_BYTES, MAX_PACKING * file.stat().st_size)

    def check(self, size: int) -> None:
        if size > self.limit:
            raise InputError(
                f"{self.file}: unpacks to over {FREE_BYTES // 10**6} MB, and over {MAX_PACKING} "
                "times its size. If that is right, unpack it yourself."
            )


class _Metered(io.RawIOBase):
    """A stream of unpacked bytes that stops at the file's allowance."""

    def __init__(self, stream: io.BufferedIOBase, allowance: _Allowance) -> None:
        self._stream, self._allowance = stream, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer)
        self._allowance.unpacked += size
        self._allowance.check(self._allowance.unpacked)
        return size
