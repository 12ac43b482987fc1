import gzip
import hashlib
import random
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dplib.data.public import download as module
from dplib.errors import InputError

PIECE = 2**16
OLD, NEW = (random.Random(seed).randbytes(10 * PIECE) for seed in (1, 2))


@dataclass
class Site:
    """One file. Each request takes the next mishap: a status, or the pieces sent before a cut."""

    content: bytes = OLD
    mishaps: list = field(default_factory=list)
    ranges: bool = True
    tagged: bool = True
    compresses: bool = False
    most_pieces: int = 10  # in answer to a range
    asked_from: list = field(default_factory=list)  # in pieces
    url: str = ""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server.site
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
        site.asked_from.append(start / PIECE)
        mishap = site.mishaps.pop(0) if site.mishaps else {}
        if mishap.get("silent"):
            return
        if status := mishap.get("status") or (416 if start >= len(site.content) else None):
            self.send_error(status)
            return
        body, is_range = site.content, start and site.ranges
        self.send_response(206 if is_range else 200)
        if is_range:
            body = body[start : start + site.most_pieces * PIECE]
            extent = f"{start}-{start + len(body) - 1}/{len(site.content)}"
            self.send_header("Content-Range", f"bytes {extent}")
        if site.compresses:
            body = gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        if site.tagged:
            self.send_header("ETag", f'"{checksum(site.content)}"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.connection.sendall(body[: mishap.get("cut", 99) * PIECE])

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(module, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(module, "_PAUSES", (0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.site = Site(url=f"http://127.0.0.1:{server.server_port}/file")
        server.handle_error = lambda *_: None  # a client may hang up on an answer it cannot use
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.site
        server.shutdown()


@pytest.fixture
def fetch(site, tmp_path):
    def run(expected=None):
        target = tmp_path / "data" / "file"
        module.download(site.url, expected and checksum(expected), target, "Fetch it yourself.")
        assert not [file for file in tmp_path.glob("cache/*/*") if file.suffix != ".lock"]
        return target.read_bytes()

    return run


def checksum(content):
    return hashlib.sha256(content).hexdigest()


def give_up_after_four_pieces(site, fetch, expected=None):
    site.mishaps = [{"cut": 4}, {"status": 503}, {"status": 503}]
    with pytest.raises(InputError, match=r"HTTP 503.*will continue it\. Fetch it yourself"):
        fetch(expected)
    site.asked_from.clear()


def test_a_cut_download_goes_on_for_as_long_as_it_gets_further(site, fetch):
    site.mishaps = [{"cut": 2}] * 4
    assert fetch(OLD) == OLD
    assert site.asked_from == [0, 2, 4, 6, 8]


def test_the_next_command_continues_what_one_gave_up(site, fetch, tmp_path):
    give_up_after_four_pieces(site, fetch)
    assert not (tmp_path / "data").exists()
    assert fetch() == OLD
    assert site.asked_from == [4]


def test_a_server_that_ignores_the_range_starts_the_file_again(site, fetch):
    site.ranges, site.mishaps = False, [{"cut": 4}]
    assert fetch() == OLD
    assert site.asked_from == [0, 4]


def test_one_that_also_cuts_every_answer_is_given_up(site, fetch):
    site.ranges, site.mishaps = False, [{"cut": 4}] * 9
    with pytest.raises(InputError, match="the connection was cut"):
        fetch()
    assert len(site.asked_from) == 3


def test_a_server_that_sends_less_than_was_asked_for_is_asked_again(site, fetch):
    site.most_pieces, site.mishaps = 3, [{"cut": 4}]
    assert fetch() == OLD
    assert site.asked_from == [0, 4, 7]


@pytest.mark.parametrize("new", [NEW, NEW[:PIECE]], ids=["same size", "shorter than the part"])
def test_a_file_that_changed_meanwhile_is_not_joined_to_its_old_beginning(site, fetch, new):
    give_up_after_four_pieces(site, fetch)
    site.content = new
    assert fetch() == new
    assert site.asked_from == [4, 0]


def test_where_the_server_names_no_edition_the_checksum_shows_the_change(site, fetch):
    site.tagged = False
    give_up_after_four_pieces(site, fetch, NEW)
    site.content = NEW
    assert fetch(NEW) == NEW
    assert site.asked_from == [4, 0]


@pytest.mark.parametrize(("setting", "value"), [("tagged", False), ("compresses", True)])
def test_pieces_that_nothing_could_check_are_never_joined(site, fetch, setting, value):
    setattr(site, setting, value)
    site.mishaps = [{"cut": 4}]
    assert fetch() == OLD
    assert site.asked_from == [0, 0]


@pytest.mark.parametrize("mishap", [{"status": 429}, {"status": 502}, {"silent": True}], ids=str)
def test_a_passing_failure_is_tried_again(site, fetch, mishap, capsys):
    site.mishaps = [mishap] * 2
    assert fetch(OLD) == OLD
    assert capsys.readouterr().err.count("trying again") == 2


def test_a_lasting_failure_is_not(site, fetch):
    site.mishaps = [{"status": 403}]
    with pytest.raises(InputError, match=r"\(HTTP 403\)\. Fetch it yourself"):
        fetch()
    assert site.asked_from == [0]


def test_a_file_with_another_checksum_is_refused_and_not_kept(site, fetch, tmp_path):
    with pytest.raises(InputError, match="checksum is not the known one"):
        fetch(NEW)
    assert not (tmp_path / "data").exists()
    site.content = NEW
    assert fetch(NEW) == fetch(NEW) == NEW
    assert site.asked_from == [0, 0]


def test_a_terminal_shows_progress_that_counts_the_part_already_there(
    site, fetch, monkeypatch, capsys
):
    give_up_after_four_pieces(site, fetch)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    fetch()
    assert "655.4/655.4 kB" in capsys.readouterr().err
