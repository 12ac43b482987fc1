"""Look for an id as text in any file, to name what erasing the records has left."""

import bz2
import gzip
import lzma
import os
import re
import subprocess
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dplib.data.io.files import READ_ERRORS
from dplib.workspace.format import STAMP

_LEAST_LENGTH = 6
_BLOCK_BYTES, _OVERLAP = 4_000_000, 1024
_DEEPEST = 3  # archives within archives
_PACKINGS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


def is_distinctive(id: str) -> bool:
    """Whether an id is too long to be, by chance, a number or a stranger's id in another file."""
    return len(id.strip()) >= _LEAST_LENGTH


def workspace_files(skipped: Collection[Path]) -> Iterator[Path]:
    """The files of this workspace, but not of git, a virtual environment or another workspace."""
    for top, folders, names in os.walk("."):
        if "pyvenv.cfg" in names or (STAMP.name in names and top != "." and ".dvc" not in top):
            folders.clear()
            continue
        folders[:] = sorted(n for n in folders if n != ".git" and Path(top, n) not in skipped)
        files = (Path(top, name) for name in sorted(names))
        yield from (file for file in files if file not in skipped and file.is_file())


class Mentions:
    """Finds some ids in text, in any letter case, though not within a longer word or number."""

    def __init__(self, ids: Collection[str]) -> None:
        self._any = re.compile(_pattern(ids), re.IGNORECASE)
        self._ids = [id.lower() for id in ids if is_distinctive(id)]
        self._distinctive = re.compile(_pattern(self._ids), re.IGNORECASE)
        self._encoded = {id.encode().lower() for id in ids if is_distinctive(id)}

    def __bool__(self) -> bool:
        return bool(self._ids)

    def hidden(self, name: object) -> str:
        """A file's name with every id taken out, so that it may be printed."""
        return self._any.sub("<id>", str(name))

    def hidden_in_text(self, text: str) -> str:
        """The same for a message, whose numbers stay."""
        return self._distinctive.sub("<id>", text)

    def in_text(self, text: str) -> bool:
        return bool(self._distinctive.search(text))

    def in_workspace(self, skipped: Collection[Path]) -> Iterator[Path]:
        """Each file whose name or unpacked content has an id, and `.git` if its history has."""
        for file in workspace_files(skipped):
            if self.in_text(str(file)) or self.in_file(file):
                yield file
        if Path(".git").exists() and self._in_git():
            yield Path(".git")

    def in_file(self, file: Path) -> bool:
        """Weights are not searched, since they hold no text."""
        with suppress(*READ_ERRORS, pa.ArrowException), file.open("rb") as stream:
            return file.suffix != ".safetensors" and self._in_stream(stream, _DEEPEST)
        return False

    def _in_git(self) -> bool:
        command = ["git", "cat-file", "--batch-all-objects", "--batch", "--unordered"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as git:
            return git.stdout is not None and self._in_bytes(git.stdout)

    def _in_stream(self, stream: IO[bytes], depth: int) -> bool:
        start = stream.read(6)
        stream.seek(0)
        for magic, unpack in _PACKINGS.items():
            if depth and start.startswith(magic):
                return self._in_stream(unpack(stream), depth - 1)
        if depth and start.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(stream)
            return any(
                self.in_text(name) or self._in_stream(archive.open(name), depth - 1)
                for name in archive.namelist()
            )
        if start.startswith(b"PAR1"):
            return any(map(self.in_text, _parquet_texts(stream)))
        return self._in_bytes(stream)

    def _in_bytes(self, stream: IO[bytes]) -> bool:
        tail = b""
        for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
            block, tail = tail + block, block[-_OVERLAP:]
            if block.count(0) > len(block) / 3:  # which makes ASCII of UTF-16
                block = block.replace(b"\0", b"")
            lower = block.lower()
            if any(id in lower for id in self._encoded) and self.in_text(
                block.decode(errors="replace")
            ):
                return True
        return False


def _parquet_texts(stream: IO[bytes]) -> Iterator[str]:
    file = pq.ParquetFile(stream)
    yield from file.schema_arrow.names
    for batch in file.iter_batches():
        for column in batch.columns:
            if pa.types.is_dictionary(column.type):
                column = column.dictionary
            if pa.types.is_nested(column.type):
                if "string" in str(column.type):
                    yield str(column.to_pylist())
            elif not (pa.types.is_floating(column.type) or pa.types.is_temporal(column.type)):
                yield "\n".join(map(str, pc.unique(column).to_pylist()))


def _pattern(ids: Iterable[str]) -> str:
    def bounded(id: str) -> str:
        before = r"(?<![\d.])" if id[0].isdigit() else r"(?<![^\W\d_])"
        after = r"(?!\d)" if id[-1].isdigit() else r"(?![^\W\d_])"
        return before + re.escape(id) + after

    longest_first = sorted(filter(None, map(str.strip, ids)), key=len, reverse=True)
    return "|".join(map(bounded, longest_first)) or "(?!)"
