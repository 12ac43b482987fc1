"""A Prefect server for one run. Prefect's own temporary server accepts requests from any page."""

import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import httpx

from flows.processes import running
from flows.server import LOOPBACK, prefect_app, run_app

_STARTUP = 300  # seconds; a first start creates the database


@contextmanager
def temporary_server() -> Iterator[tuple[str, str]]:
    """Start the server, and give the URL of its API and a password that is stored in no file."""
    secret, listener = secrets.token_hex(16), socket.create_server((LOOPBACK, 0))
    api, descriptor = f"{_origin(listener)}/api", listener.fileno()
    with running(
        ["flows.temporary", str(descriptor)],
        # Its services log tracebacks when they are stopped in mid-poll, which say nothing of a run.
        {"PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL"},
        stdin=subprocess.PIPE,
        pass_fds=[descriptor],
        start_new_session=True,  # so that it is there to record a Ctrl-C
    ) as process:
        listener.close()
        print(secret, file=process.stdin, flush=True)
        try:
            httpx.get(f"{api}/health", timeout=_STARTUP, trust_env=False).raise_for_status()
        except httpx.HTTPError:
            raise ConnectionError("the temporary Prefect server did not start") from None
        yield api, secret


def _origin(listener: socket.socket) -> str:
    return f"http://{LOOPBACK}:{listener.getsockname()[1]}"


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # this returns once the parent is gone, even by kill -9
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(descriptor: str) -> None:
    listener, secret = socket.socket(fileno=int(descriptor)), input()
    Thread(target=_end_with_parent, daemon=True).start()
    run_app(prefect_app([_origin(listener)], secret, temporary=True), listener, "critical")


if __name__ == "__main__":
    _serve(*sys.argv[1:])
