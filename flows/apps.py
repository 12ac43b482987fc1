"""Prefect's and MLflow's web applications, each behind a password and the guard.

Both read their settings when they are imported, so a process can have only one of them.
"""

import os
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from dplib.workspace.paths import home
from flows.guard import Guard, hosts_of
from tasks.tracker_file import opening


def prefect_app(origins: list[str], password: str, temporary: bool = False) -> ASGIApp:
    """Prefect checks the password itself: its pages ask for it, and hold no data without it."""
    os.environ.update(
        PREFECT_SERVER_API_AUTH_STRING=password,
        PREFECT_SERVER_CORS_ALLOWED_ORIGINS=",".join(origins),
        PREFECT_SERVER_UI_API_URL="/api",  # at whichever origin the page came from
        PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT="false",  # a second dialog, after the password
    )
    from prefect.server.api.server import create_app

    return Guard(create_app(ephemeral=temporary, final=True), origins)


def mlflow_app(origins: list[str], password: str) -> ASGIApp:
    """Set up as by `mlflow server`, which takes no middleware."""
    # Where git does not look. The workspace's mlflow.db would send other hosts to local paths.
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


def run(app: ASGIApp, listener: socket.socket, log_level: str = "warning", **options: Any) -> None:
    """Serve until a signal comes. At the level `debug`, Prefect's password would be logged."""
    # asyncio sets this only on sockets of its own making. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level=log_level, timeout_graceful_shutdown=5, **options)
    uvicorn.Server(config).run([listener])
