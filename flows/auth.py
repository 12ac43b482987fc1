"""The servers' password, and ASGI middleware that checks it and each request's Host and Origin.

Prefect checks neither Host nor Origin. MLflow trusts every page on loopback, and its own
passwords need another package and a database of users.
"""

import hmac
import secrets
from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dplib.errors import InputError
from dplib.workspace.paths import home

USER = "dplib"  # MLflow's client sends no password without one
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="dplib"'}  # makes a browser ask for the password


@dataclass(frozen=True)
class Guard:
    """Refuses foreign hosts and origins. Without a `password`, the app must check one itself."""

    app: ASGIApp
    origins: Collection[str]
    password: str | None = field(default=None, repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (refusal := self._refusal(scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # closing before accepting gives a 403
        else:
            await refusal(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        own = [each for each in self.origins if host in hosts_of(each)]
        if not own:
            return PlainTextResponse("This server does not go by that name; see its --url.", 403)
        if _is_from_another_page(headers, own):
            return PlainTextResponse("This server takes no requests from other pages.", 403)
        is_health_check = (scope.get("method"), scope["path"]) == ("GET", "/health")
        if self.password is None or is_health_check:
            return None
        if not hmac.compare_digest(_password_in(headers), self.password.encode()):
            where = "The password is in .dplib/password, in the server's folder."
            return PlainTextResponse(where, 401, _CHALLENGE)
        return None


def hosts_of(origin: str) -> list[str]:
    """List the Host headers that match an origin. Clients may spell out a default port."""
    scheme, _, host = origin.partition("://")
    has_port = ":" in host.rpartition("]")[2]
    return [host] if has_port else [host, f"{host}:{443 if scheme == 'https' else 80}"]


def _is_from_another_page(headers: Headers, own: list[str]) -> bool:
    if "origin" in headers:
        return headers["origin"] not in own
    # For an image, a script or a frame, a browser sends the password it remembers, but no Origin.
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_foreign and headers.get("sec-fetch-dest") != "document"  # a link may be followed


def _password_in(headers: Headers) -> bytes:
    """Read the password of basic authentication. The user name is ignored."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    try:
        return b64decode(token).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def password_file() -> Path:
    """The file that holds the password of the servers started in this workspace."""
    return home() / ".dplib" / "password"


def password() -> str:
    """Read the password, or generate one if its file is missing or empty."""
    file = password_file()
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(file.with_suffix(".lock"), mode=0o600):  # two servers may start at once
        file.touch(mode=0o600)
        file.chmod(0o600)  # the user may have written the file, with any mode
        if not (secret := file.read_bytes().strip()):
            file.write_bytes((secret := secrets.token_hex(16).encode()) + b"\n")
    if not (secret.isascii() and secret.decode().isprintable()):  # Prefect compares only ASCII
        raise InputError(f"{file} should hold one line of ASCII; delete it to get a new password")
    return secret.decode()
