"""`python -m flows.deploy`: create the work pools that prefect.yaml names, then its deployments.

It first checks that the shared servers accept this user, and that they ask for a password.
"""

import os
import subprocess
import sys
from contextlib import suppress

import httpx

from dplib.errors import InputError, plain_errors
from dplib.startup import tune_process
from flows.pools import create_pools, pools
from flows.processes import running
from tasks.tracker import tracking_uri


def deploy() -> None:
    """Deploy to the server in PREFECT_API_URL. Existing pools are left unchanged."""
    check_prefect()
    for warning in _open_servers():
        print(f"warning: {warning}", file=sys.stderr)
    create_pools()
    command = ["prefect", "--no-prompt", "deploy", "--all"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        printed, _ = process.communicate()
    if process.returncode:
        raise InputError(f"`prefect deploy --all` failed:\n{printed}")


def check_prefect() -> None:
    """Raise unless the server in PREFECT_API_URL answers, and takes the password."""
    from prefect import get_client
    from prefect.settings import get_current_settings

    api = get_current_settings().api
    if not api.url:  # Prefect would start a temporary server, with no password
        raise InputError("set PREFECT_API_URL to a Prefect server's, like http://HOST:4200/api")
    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except httpx.HTTPStatusError as error:
        password = "the password in .dplib/password, in the server's folder"
        fault = "refused the password" if api.auth_string else "needs a password"
        causes = {
            401: f"{fault}; set PREFECT_API_AUTH_STRING to {password}",
            403: "refused the request; call it by the address in its --url",
        }
        status = error.response.status_code
        cause = causes.get(status, f"answered {status}; its URL should end in /api")
        raise InputError(f"the Prefect server in PREFECT_API_URL {cause}") from None
    except (httpx.HTTPError, httpx.InvalidURL):
        raise InputError("the Prefect server in PREFECT_API_URL does not answer") from None


def _open_servers() -> list[str]:
    """Return a warning for each server that takes requests with no password."""
    warnings = []
    if _prefect_is_open():
        warnings.append(
            "the Prefect server in PREFECT_API_URL takes requests with no password, so whoever "
            "reaches it, a web page too, can run commands on every worker; "
            "start it with `python -m flows.server prefect`"
        )
    if _mlflow_is_open():
        warnings.append(
            "the MLflow server in MLFLOW_TRACKING_URI takes requests with no password, so whoever "
            "reaches it can read exact figures of private data; "
            "start it with `python -m flows.server mlflow`"
        )
    return warnings


def _prefect_is_open() -> bool:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.settings import get_current_settings

    api = _anonymous(str(get_current_settings().api.url))
    with suppress(httpx.HTTPError, ValueError), SyncPrefectClient(api) as client:
        return bool(client.api_version())  # a login page is not JSON
    return False


def _mlflow_is_open() -> bool:
    if not tracking_uri().startswith(("http://", "https://")):
        return False
    import requests  # as MLflow's client does, so the same certificates are trusted

    with suppress(requests.RequestException, httpx.InvalidURL):
        url = f"{_anonymous(tracking_uri())}/api/2.0/mlflow/experiments/search?max_results=1"
        trusted = os.environ.get("MLFLOW_TRACKING_SERVER_CERT_PATH") or True
        # An `auth` that adds nothing, or a password in .netrc would be sent.
        answer = requests.get(url, auth=lambda request: request, verify=trusted, timeout=10)
        return answer.ok and isinstance(answer.json(), dict)
    return False


def _anonymous(url: str) -> str:
    return str(httpx.URL(url).copy_with(userinfo=b"")).rstrip("/")


if __name__ == "__main__":
    tune_process()
    with plain_errors():
        deploy()
    print(f"Deployed: {', '.join(pools())}", file=sys.stderr)
