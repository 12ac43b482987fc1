"""`python -m flows.server`: Prefect's or MLflow's server alone, with a password, until Ctrl-C."""

import socket
import ssl
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from ipaddress import ip_address

import httpx

from dplib.errors import InputError, plain_errors
from dplib.startup import tune_process
from flows.apps import mlflow_app, prefect_app, run
from flows.password import password, password_file

LOOPBACK = "127.0.0.1"
PORTS = {"prefect": 4200, "mlflow": 5000}


def origin_of(url: str) -> str:
    """As a browser spells it: in lower case, and with no default port."""
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(url.lower())
        is_bare = parts.host and parts.raw_path == b"/" and not parts.userinfo
        if parts.scheme in ("http", "https") and is_bare:
            return f"{parts.scheme}://{parts.netloc.decode()}"
    raise InputError("--url should be like https://HOST:PORT, with no user and no path")


def listen(host: str, port: int, option: str) -> socket.socket:
    """Take a port, or name the option that chooses another."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError):
        raise InputError(
            f"port {port} is in use, or is no port of {host}; name another in {option}"
        ) from None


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
            run(app, listener, ssl_certfile=given.ssl_certfile, ssl_keyfile=given.ssl_keyfile)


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
