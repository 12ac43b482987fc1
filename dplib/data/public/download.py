"""Download a public file: checked, retried, and continued from where an earlier try stopped."""

import hashlib
import re
import shutil
import sys
import time
from functools import partial
from http import HTTPStatus
from pathlib import Path

import requests
from filelock import FileLock
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from dplib.data.io.files import write_whole
from dplib.errors import InputError

_PAUSES = (1, 2, 4, 8)  # seconds, after each try in a row that got no further
_TIMEOUT = 30  # seconds of silence
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# The London Datastore is reported to turn away the default agents of some libraries.
_HEADERS = {"User-Agent": "dplib-pipeline", "Accept-Encoding": "identity"}


def cache_folder() -> Path:
    """Where downloads outlive a workspace that could not be made."""
    return user_cache_path("dplib")


def download(url: str, sha256: str | None, target: Path, remedy: str) -> None:
    """Save a file, checked against its SHA-256 where one is known."""
    part = _Part(url, is_checked=bool(sha256))
    with FileLock(part.file.with_suffix(".lock")):
        if target.exists() and _matches(target, sha256):
            return
        print(f"Downloading {url}", file=sys.stderr)
        cause = _persist(part)
        if not cause and part.was_continued and not _matches(part.file, sha256):
            part.discard()  # its beginning may be that of an earlier edition
            cause = _persist(part)
        if not cause and not _matches(part.file, sha256):
            part.discard()
            cause = "its checksum is not the known one"
        if cause:
            kept = "The same command will continue it. " if part.usable_bytes() else ""
            raise InputError(f"Could not download {url} ({cause}). {kept}{remedy}")
        write_whole(target, partial(shutil.move, part.file))
        part.discard()


def _matches(file: Path, sha256: str | None) -> bool:
    with file.open("rb") as content:
        return not sha256 or hashlib.file_digest(content, "sha256").hexdigest() == sha256


def _persist(part: "_Part") -> str | None:
    """Try until the file is whole, and return None, or else why it is not."""
    pauses, furthest = iter(_PAUSES), part.usable_bytes()
    while True:
        try:
            if part.extend():
                return None
            cause = "the server sent only a part"
        except requests.HTTPError as error:
            status = getattr(error.response, "status_code", None)
            cause = f"HTTP {status}"
            if status not in _PASSING_STATUSES:
                return cause
        except requests.exceptions.ChunkedEncodingError:  # its name for any answer that is cut
            cause = "the connection was cut"
        except (requests.ConnectionError, requests.Timeout) as error:
            cause = type(error).__name__
        except requests.RequestException as error:
            return type(error).__name__
        if part.usable_bytes() > furthest:
            pauses, furthest = iter(_PAUSES), part.usable_bytes()
        if (pause := next(pauses, None)) is None:
            return cause
        print(f"  {cause}; trying again in {pause} s", file=sys.stderr)
        time.sleep(pause)


class _Part:
    """The beginning of a file, and the server's name for the edition that it came from."""

    def __init__(self, url: str, is_checked: bool) -> None:
        self.url, self.is_checked, self.was_continued = url, is_checked, False
        self.file = cache_folder() / "partial" / hashlib.sha256(url.encode()).hexdigest()[:32]
        self.edition = self.file.with_suffix(".edition")
        self.file.parent.mkdir(parents=True, exist_ok=True)

    def usable_bytes(self) -> int:
        return self.file.stat().st_size if self.file.exists() and self.edition.exists() else 0

    def discard(self) -> None:
        self.edition.unlink(missing_ok=True)
        self.file.unlink(missing_ok=True)

    def extend(self) -> bool:
        """Ask for the rest, or for all where the rest would not fit. Is the file whole then?"""
        start = self.usable_bytes()
        headers = _HEADERS | ({"Range": f"bytes={start}-"} if start else {})
        with requests.get(self.url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
            if not (start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                response.raise_for_status()
                first, size = _extent(response)
                edition = self._edition_of(response, size)
                if not first:  # all of it, whatever was asked for
                    self.discard()
                    if edition:
                        self.edition.write_text(edition)
                    return self._append(response, 0, size)
                if not start:
                    return False
                if first == start and edition == self.edition.read_text():
                    self.was_continued = True
                    return self._append(response, start, size)
        self.discard()
        return self.extend()

    def _edition_of(self, response: requests.Response, size: int | None) -> str | None:
        """None where nothing would show that two pieces are of different editions."""
        marks = [response.headers.get(name) for name in ("ETag", "Last-Modified")]
        return ascii([size, *marks]) if size and (self.is_checked or any(marks)) else None

    def _append(self, response: requests.Response, start: int, size: int | None) -> bool:
        console, columns = Console(stderr=True), (*Progress.get_default_columns(), DownloadColumn())
        bar = Progress(*columns, console=console, disable=not console.is_terminal)
        with bar, self.file.open("ab") as file:
            task = bar.add_task("", completed=start, total=size)
            for chunk in response.iter_content(2**16):
                bar.advance(task, file.write(chunk))
            return size in (None, file.tell())


def _extent(response: requests.Response) -> tuple[int, int | None]:
    """Where in the file a response begins, and the file's size if the response tells it."""
    if piece := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")):
        return int(piece[1]), int(piece[2])
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        return -1, None  # somewhere
    length = response.headers.get("Content-Length", "")
    is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
    return 0, int(length) if length.isdecimal() and is_plain else None
