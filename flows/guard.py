"""ASGI middleware that keeps other hosts' names, other pages and strangers from a server.

Prefect checks neither Host nor Origin. MLflow trusts every page on loopback, and its own
passwords need another package and a database of users.
"""

import hmac
from base64 import b64decode
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="dplib"'}  # which has a browser ask


@dataclass(frozen=True)
class Guard:
    """`origins` are those of the server's own pages. With no `password`, the app checks one."""

    app: ASGIApp
    origins: Collection[str]
    password: str | None = field(default=None, repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (refusal := self._refusal(scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})  # before it is accepted, so a 403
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
    """The Host headers that name it. Clients may spell out a default port."""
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
    """There are no accounts, so any user name will do."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    try:
        return b64decode(token).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
