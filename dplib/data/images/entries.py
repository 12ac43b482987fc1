"""Walk the files behind a path, which may go on inside an archive, like `all.tar.gz/train`."""

import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import IO

from dplib.data.io.files import DECOMPRESSORS, READ_ERRORS, find_files, unreadable
from dplib.errors import InputError

MAX_BYTES = 2**31  # of the pixels under one path, and of all that one archive unpacks to

_TAR = r"\.(tar|tgz|tar\.(gz|xz|bz2))"
_INTO_AN_ARCHIVE = re.compile(rf"(.*?(?:\.zip|\.npz|{_TAR}))/(?P<inner>.+)", re.IGNORECASE)

Cite = Callable[[PurePath], str]  # what an error calls a file, whose path may hold an id


@dataclass(frozen=True)
class Entry:
    """A file, on disk or in an archive. Its stream is open until the next entry is asked for."""

    path: PurePath
    name: str  # for errors
    packed: IO[bytes]
    inner: str | None = None  # which arrays of an .npz are meant

    @property
    def plain(self) -> PurePath:
        """The path without the ending of its compression."""
        return without_packing(self.path)

    def open(self) -> IO[bytes]:
        unpack = DECOMPRESSORS.get(self.path.suffix.lower())
        return unpack(self.packed) if unpack else self.packed

    def read(self, most: int) -> bytes:
        if len(content := self.open().read(most + 1)) > most:
            raise too_large(self.name, most)
        return content


def without_packing(path: PurePath) -> PurePath:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def too_large(name: str | Path, most: int = MAX_BYTES) -> InputError:
    return InputError(
        f"{name}: unpacks to over {most // 2**20:,} MiB, the most that is read. Use fewer or "
        "smaller images."
    )


def check_unpacked_size(archive: zipfile.ZipFile, name: str) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise too_large(name)


def locate(path: str | Path, key: str) -> tuple[list[Path], str | None]:
    """The files on disk, and the folder or the glob that is meant inside them."""
    match = _INTO_AN_ARCHIVE.fullmatch(PurePath(path).as_posix())
    if match and not Path(match[1]).expanduser().is_dir():
        return find_files(match[1], key, _is_visible), match["inner"]
    return find_files(path, key, _is_visible), None


def walk(files: list[Path], inner: str | None, cite: Cite) -> Iterator[Entry]:
    """Each file, or each wanted member of an archive, in the order in which it is stored."""
    for file in files:
        try:
            with file.open("rb") as stream:
                if file.suffix.lower() == ".zip":
                    yield from _zip_members(file, stream, inner, cite)
                elif re.search(f"{_TAR}$", file.name.lower()):
                    yield from _tar_members(file, stream, inner, cite)
                else:
                    yield Entry(file, cite(file), stream, inner)
        except (*READ_ERRORS, tarfile.TarError) as error:
            raise unreadable(cite(file), error) from None


def _zip_members(file: Path, stream: IO[bytes], inner: str | None, cite: Cite) -> Iterator[Entry]:
    with zipfile.ZipFile(stream) as archive:
        check_unpacked_size(archive, cite(file))
        for member in archive.infolist():
            # Some Windows tools write their own separator.
            name = member.filename.replace("\\", "/")
            if not name.endswith("/") and _is_wanted(name, inner):
                path = file / name.lstrip("/")
                with archive.open(member) as content:
                    yield Entry(path, cite(path), content)


def _tar_members(file: Path, stream: IO[bytes], inner: str | None, cite: Cite) -> Iterator[Entry]:
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            if member.offset_data + member.size > MAX_BYTES:
                raise too_large(cite(file))
            if member.isdir() or not _is_wanted(member.name, inner):
                continue
            path = file / member.name.lstrip("/")
            if not (member.isfile() and (content := archive.extractfile(member))):
                raise InputError(
                    f"{cite(path)}: is a link. Pack the files themselves, with "
                    "`tar --dereference --hard-dereference`."
                )
            yield Entry(path, cite(path), content)
        # tarfile takes a missing or damaged header for the end, where there should be zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError


def _is_wanted(name: str, inner: str | None) -> bool:
    member = PurePath(name)
    within = (fnmatchcase(each.as_posix(), inner or "*") for each in (member, *member.parents))
    return _is_visible(member) and any(within)


def _is_visible(relative: PurePath) -> bool:
    """Unlike among tables, a name like `licence_plate` is data here."""
    return not any(part.startswith(".") or part == "__MACOSX" for part in relative.parts)
