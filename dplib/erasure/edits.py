"""What has to change in one file, whatever it is packed in, and the writing of its new content."""

import bz2
import gzip
import lzma
import re
import shutil
import tarfile
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from dplib.data.io.files import DECOMPRESSORS, READ_ERRORS, unreadable

Write = Callable[[IO[bytes], IO[bytes]], object]  # from the unpacked old content to the new

_TAR = re.compile(r"(?i)\.(?:tar|t(gz)|tar\.(gz|xz|bz2))$")
# A failure of the disk is left to say its own cause.
_LIBRARY_ERRORS = (*(each for each in READ_ERRORS if each is not OSError), tarfile.TarError)
# With no name or time in gzip's header, the same content gives the same bytes.
_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": lambda stream: gzip.GzipFile("", "wb", 6, stream, mtime=0),
    ".xz": partial(lzma.LZMAFile, mode="wb", preset=3),  # the default takes several times as long
    ".bz2": partial(bz2.BZ2File, mode="wb"),
}


@dataclass(frozen=True)
class DataFile:
    """A file under the name that it has, or once had, in the workspace."""

    name: Path
    path: Path  # where its bytes lie, which may be in DVC's cache


@dataclass(frozen=True)
class Part:
    """A whole file, or one member of an archive."""

    file: DataFile
    name: Path  # a member's goes on from its archive's
    size: int
    open: Callable[[], IO[bytes]]  # as it is stored, and so perhaps compressed
    is_folder: bool = False


@dataclass(frozen=True)
class Cut:
    """What a part holds of the erased units."""

    removed: int = 1
    kept: int = 0  # with nothing to keep, the part is deleted
    counted_in: str = "file"
    write: Write | None = None  # None if the rest cannot be copied faithfully


class Finder(ABC):
    """Knows where one data set's files hold a unit."""

    @abstractmethod
    def find(self, part: Part) -> Cut | None:
        """What the part holds of the erased units, if anything."""

    def owns(self, name: Path) -> bool:
        """Whether a file's name is enough to show that all of it is an erased unit's."""
        return False

    def digest_of_rest(self, part: Part) -> str:
        """A hash of the other units' cells, where counting them is not check enough."""
        return ""


@dataclass(frozen=True)
class Edit:
    """The cuts of one file, by the names of its parts."""

    finder: Finder
    cuts: dict[Path, Cut]
    deletes: bool  # the whole file

    @property
    def is_possible(self) -> bool:
        return all(cut.write or not cut.kept for cut in self.cuts.values())

    def write(self, file: DataFile, target: Path) -> bool:
        """Write the new content, and return whether it reads as the old one without the units."""
        try:
            self._write(file, target)
            if self._digests(file) != self._digests(new := DataFile(file.name, target)):
                return False
            left = {p.name: self.finder.find(p) for p in parts_of(new) if p.name in self.cuts}
        except (ValueError, LookupError, *_LIBRARY_ERRORS):  # whose text may quote the content
            return False
        kept = {name: (cut.removed, cut.kept) for name, cut in left.items() if cut}
        return kept == {name: (0, cut.kept) for name, cut in self.cuts.items() if cut.kept}

    def _digests(self, file: DataFile) -> list[str]:
        rewritten = {name for name, cut in self.cuts.items() if cut.kept}
        return [self.finder.digest_of_rest(p) for p in parts_of(file) if p.name in rewritten]

    def _write(self, file: DataFile, target: Path) -> None:
        with target.open("wb") as stream:
            if file.name.suffix.lower() == ".zip":
                self._write_zip(file, stream)
            elif tar := _TAR.search(file.name.name):
                self._write_tar(file, stream, (tar[1] or tar[2] or "").lower())
            else:
                with file.path.open("rb") as source:
                    self._write_part(file.name, source, stream)

    def _write_part(self, name: Path, source: IO[bytes], target: IO[bytes]) -> None:
        write, suffix = self.cuts[name].write, name.suffix.lower()
        assert write
        packing: AbstractContextManager[Any] = nullcontext(target)
        if suffix in DECOMPRESSORS:
            source, packing = DECOMPRESSORS[suffix](source), _COMPRESSORS[suffix](target)
        with packing as stream:
            write(source, stream)

    def _write_zip(self, file: DataFile, target: IO[bytes]) -> None:
        with zipfile.ZipFile(file.path) as old, zipfile.ZipFile(target, "w") as new:
            new.comment = old.comment
            for entry in old.infolist():
                cut = self.cuts.get(name := _member_name(file, entry.filename))
                if cut and not cut.kept:
                    continue
                with old.open(entry) as source, new.open(copy(entry), "w") as stream:
                    if cut:
                        self._write_part(name, source, stream)
                    else:
                        shutil.copyfileobj(source, stream)

    def _write_tar(self, file: DataFile, target: IO[bytes], packing: str) -> None:
        """Only images are read from such an archive, and each stays or goes whole."""
        packed = _COMPRESSORS[f".{packing}"](target) if packing else nullcontext(target)
        with (
            tarfile.open(file.path) as old,
            packed as stream,
            tarfile.open(fileobj=stream, mode="w|") as new,
        ):
            for entry in old:
                if _member_name(file, entry.name) not in self.cuts:
                    if entry.islnk() and _member_name(file, entry.linkname) in self.cuts:
                        raise ValueError("a member that stays has its content in one that goes")
                    new.addfile(entry, old.extractfile(entry) if entry.isfile() else None)


def find_edit(file: DataFile, finder: Finder) -> Edit | None:
    """What has to change in a file, if anything."""
    if finder.owns(file.name):
        return Edit(finder, {file.name: Cut()}, deletes=True)
    cuts, staying, names = {}, set(), Counter[Path]()
    with _reading(file):
        for part in parts_of(file):
            if (cut := finder.find(part)) and cut.removed:
                cuts[part.name] = cut
            if not (part.is_folder or (cut and cut.removed and not cut.kept)):
                staying.add(part.name)
            names[part.name] += 1
    for name in cuts.keys() & staying:
        if names[name] > 1:  # one member's cut would be applied to another of the same name
            cuts[name] = replace(cuts[name], kept=1, write=None)
    return Edit(finder, cuts, deletes=not staying) if cuts else None


def parts_of(file: DataFile) -> Iterator[Part]:
    """The file itself, or each member of an archive."""
    with _reading(file):
        if file.name.suffix.lower() == ".zip":
            with zipfile.ZipFile(file.path) as archive:
                for entry in archive.infolist():
                    name, opener = _member_name(file, entry.filename), partial(archive.open, entry)
                    yield Part(file, name, entry.file_size, opener, entry.is_dir())
        elif _TAR.search(file.name.name):
            with tarfile.open(file.path) as tar:
                for member in tar:
                    name, extract = _member_name(file, member.name), partial(_extract, tar, member)
                    yield Part(file, name, member.size, extract, not member.isfile())
        else:
            yield Part(file, file.name, file.path.stat().st_size, lambda: file.path.open("rb"))


@contextmanager
def _reading(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (*READ_ERRORS, tarfile.TarError) as error:
        raise unreadable(str(file.name), error) from None


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    stream = archive.extractfile(member)
    assert stream
    return stream


def _member_name(file: DataFile, member: str) -> Path:
    return file.name / member.replace("\\", "/").lstrip("/")  # as some Windows tools write it
