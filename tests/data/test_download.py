import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dplib.data.public.download import download
from dplib.errors import InputError

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Each request takes the server's next mishap: a status, a cut or other content."""

    def do_GET(self):
        self.server.requests += 1
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if isinstance(mishap, int):
            self.send_error(mishap)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()
        self.wfile.write({"cut": CONTENT[:100], "other": CONTENT[::-1], None: CONTENT}[mishap])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/file"
        server.mishaps, server.requests = [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sha256", [SHA256, None])
def test_passing_failures_are_tried_again_and_a_saved_file_is_kept(server, tmp_path, sha256):
    server.mishaps = [503, "cut", 429]
    for _ in range(2):
        download(server.url, sha256, tmp_path / "file", "")
    assert (tmp_path / "file").read_bytes() == CONTENT
    assert server.requests == 4


@pytest.mark.parametrize(
    ("mishap", "cause"), [(403, "HTTP 403"), ("cut", "was cut"), ("other", "checksum")]
)
def test_a_lasting_failure_names_the_remedy_and_leaves_no_file(server, tmp_path, mishap, cause):
    server.mishaps = [mishap] * 4
    with pytest.raises(InputError, match=f"{cause}.*Fetch it yourself"):
        download(server.url, SHA256, tmp_path / "file", "Fetch it yourself.")
    assert not [*tmp_path.iterdir()]


def test_a_saved_file_with_another_checksum_is_replaced(server, tmp_path):
    (tmp_path / "file").write_bytes(CONTENT[:100])
    download(server.url, SHA256, tmp_path / "file", "")
    assert (tmp_path / "file").read_bytes() == CONTENT
