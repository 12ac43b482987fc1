"""`python -m flows.server`: Prefect's or MLflow's server alone, with a password, until Ctrl-C."""

import os
import socket
import ssl
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import httpx
import uvicorn
from starlette.types import ASGIApp

from dplib.errors import InputError, plain_errors
from dplib.startup import tune_process
from dplib.workspace.paths import home
from flows.auth import Guard, hosts_of, password, password_file
from tasks.tracker import opening

LOOPBACK = "127.0.0.1"
PORTS = {"prefect": 4200, "mlflow": 5000}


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
        MLFLOW_SERVER_ALLOWED_HOSTS=",".join(host for each in origins for host in hosts_of(each)),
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
