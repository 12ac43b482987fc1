"""The password's file, and the addresses of a shared server. test_dvc_and_prefect.py runs them."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from dplib.errors import InputError
from flows.server import Guard, origin_of, password, password_file
from tests.pipeline.servers import basic


def test_the_password_lasts_until_its_file_is_emptied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = password()
    assert password() == first
    password_file().write_text("\n")
    assert len({first, password(), ""}) == 3


def test_a_password_of_ones_own_is_kept_and_made_private(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    password_file().parent.mkdir()
    password_file().write_text("my own: long enough\n")
    password_file().chmod(0o644)
    assert password() == "my own: long enough"
    assert password_file().stat().st_mode & 0o777 == 0o600
    password_file().write_text("s\u00e9same", encoding="utf-8")
    with pytest.raises(InputError, match="ASCII"):
        password()


@pytest.mark.parametrize(
    ("url", "host", "origin", "status"),
    [
        ("HTTPS://Ops.example:443/", "ops.example", "https://ops.example", 200),
        ("https://ops.example", "OPS.example:443", "https://ops.example", 200),
        ("http://[::1]:5000", "[::1]:5000", "http://[::1]:5000", 200),
        ("https://ops.example", "ops.example", "http://ops.example", 403),
        ("https://ops.example", "ops.example:8443", "https://ops.example", 403),
        ("https://ops.example:4200", "ops.example:4200", "https://ops.example:5000", 403),
    ],
)
def test_a_shared_server_goes_by_its_url_however_that_is_spelt(url, host, origin, status):
    client = TestClient(Guard(PlainTextResponse("in"), [origin_of(url)], "a:b"))
    answer = client.get("/", headers={"Host": host, "Origin": origin}, auth=("me", "a:b"))
    assert answer.status_code == status


def test_a_websocket_needs_the_password_where_the_guard_checks_it():
    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    client = TestClient(Guard(accept, ["http://testserver"], "secret"))
    with client.websocket_connect("/health", headers=basic(":secret")):
        pass
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/health"):
        pass


@pytest.mark.parametrize(
    "url",
    ["ops.example:4200", "https://ops.example/api", "https://me:pw@ops.example", "http://a:b"],
)
def test_a_url_that_is_no_origin_is_refused(url):
    with pytest.raises(InputError, match="--url"):
        origin_of(url)
