"""`python -m flows.server`: Prefect's or MLflow's server alone, with a password, until Ctrl-C."""

import hmac
import os
import secrets
import socket
import ssl
import sys
from argparse import ArgumentParser, Namespace
from base64 import b64decode
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from filelock import FileLock
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dplib.errors import InputError, plain_errors
from dplib.startup import tune_process
from dplib.workspace.paths import home
from tasks.tracker import opening

USER = "dplib"  # MLflow's client sends no password without one
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="dplib"'}  # makes a browser ask for the password
LOOPBACK = "127.0.0.1"
PORTS = {"prefect": 4200, "mlflow": 5000}


@dataclass(frozen=True)
class Guard:
    """Refuses foreign hosts and origins. Without a `password`, the app must check one itself.

    Prefect checks neither Host nor Origin. MLflow trusts every page on loopback, and its own
    passwords need another package and a database of users.
    """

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
        own = [each for each in self.origins if host in _hosts_of(each)]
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


def _hosts_of(origin: str) -> list[str]:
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


def origin_of(url: str) -> str:
    """Write a URL's origin as a browser does: in lower case, and with no default port."""
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(url.lower())
        is_bare = parts.host and parts.raw_path == b"/" and not parts.userinfo
        if parts.scheme in ("http", "https") and is_bare:
            return f"{parts.scheme}://{parts.netloc.decode()}"
    raise InputError("--url should be like https://HOST:PORT, with no user and no path")


def listen(host: str, port: int, option: str) -> socket.socket:
    """Open a listening socket. If that fails, the error names `option` as the remedy."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError):
        raise InputError(
            f"port {port} is in use, or is no port of {host}; name another in {option}"
        ) from None


def prefect_app(origins: list[str], password: str, temporary: bool = False) -> ASGIApp:
    """Build Prefect's app, which checks the password itself and reads its settings on import."""
    os.environ.update(
        PREFECT_SERVER_API_AUTH_STRING=password,
        PREFECT_SERVER_CORS_ALLOWED_ORIGINS=",".join(origins),
        PREFECT_SERVER_UI_API_URL="/api",  # at whichever origin the page came from
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",  # a second dialog, after the password
    )
    from prefect.server.api.server import create_app

    return Guard(create_app(ephemeral=temporary, final=True), origins)


def mlflow_app(origins: list[str], password: str) -> ASGIApp:
    """Build MLflow's app as `mlflow server` would. That command takes no middleware."""
    # git ignores this folder. The workspace's mlflow.db would send other hosts to local paths.
    folder = home() / ".dplib" / "mlflow"
    store = os.environ.get("MLFLOW_BACKEND_STORE_URI") or f"sqlite:///{folder / 'mlflow.db'}"
    os.environ.update(
        MLFLOW_SERVER_ALLOWED_HOSTS=",".join(host for each in origins for host in _hosts_of(each)),
        MLFLOW_SERVER_CORS_ALLOWED_ORIGINS=",".join(origins),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    from mlflow.server import constants
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    root, artifacts = "mlflow-artifacts:/", os.environ.get("MLFLOW_ARTIFACTS_DESTINATION")
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = root
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = artifacts or str(folder / "artifacts")
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    with opening(store, root):
        initialize_backend_stores(store, store, root)
    return Guard(app, origins, password)


def run_app(
    app: ASGIApp, listener: socket.socket, log_level: str = "warning", **options: Any
) -> None:
    """Serve until a signal comes. At the level `debug`, Prefect's password would be logged."""
    # asyncio sets this only on sockets of its own making. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level=log_level, timeout_graceful_shutdown=5, **options)
    uvicorn.Server(config).run([listener])


def _serve(given: Namespace) -> None:
    origins = [origin_of(each) for each in given.url]
    if not origins and given.host not in (LOOPBACK, "localhost"):
        raise InputError("name the address that clients will use, like --url https://HOST:PORT")
    if given.ssl_certfile or given.ssl_keyfile:
        _check_certificate(given.ssl_certfile, given.ssl_keyfile)
    secret = password()
    with listen(given.host, given.port or PORTS[given.tool], "--port") as listener:
        address, port, *_ = listener.getsockname()
        scheme = "https" if given.ssl_certfile else "http"
        origins = origins or [origin_of(f"{scheme}://{h}:{port}") for h in (LOOPBACK, "localhost")]
        if not (given.ssl_certfile or ip_address(address).is_loopback):
            print(
                "warning: the password and the data cross the network unencrypted; "
                "give --ssl-certfile and --ssl-keyfile",
                file=sys.stderr,
            )
        app = (prefect_app if given.tool == "prefect" else mlflow_app)(origins, secret)
        print(f"Serving {origins[0]}. The password is in {password_file()}", flush=True)
        with suppress(KeyboardInterrupt):
            run_app(app, listener, ssl_certfile=given.ssl_certfile, ssl_keyfile=given.ssl_keyfile)


def _check_certificate(certificate: str | None, key: str | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate or "", key)
    except OSError:
        raise InputError(
            "--ssl-certfile and --ssl-keyfile should be PEM files of a certificate and its key"
        ) from None


def main() -> None:
    tune_process()
    parser = ArgumentParser("python -m flows.server", description=__doc__.partition(": ")[2])
    parser.add_argument("tool", choices=PORTS)
    parser.add_argument("--host", default=LOOPBACK, help="to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, help="default: 4200 for Prefect, 5000 for MLflow")
    parser.add_argument(
        "--url", action="append", default=[], help="an address that clients use; others are refused"
    )
    parser.add_argument("--ssl-certfile", metavar="FILE")
    parser.add_argument("--ssl-keyfile", metavar="FILE")
    with plain_errors():
        _serve(parser.parse_args())


if __name__ == "__main__":
    main()
