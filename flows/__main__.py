"""`python -m flows`: run the pipeline once, on PREFECT_API_URL or on a temporary server."""

import atexit
import os
import sys
from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

from dplib.errors import plain_errors
from dplib.startup import refuse_windows, tune_process
from flows.deploy import check_prefect
from flows.temporary import temporary_server


def _server_settings() -> dict[Any, str]:
    """Start a temporary server unless the user has named one, and return the settings for it."""
    from prefect import settings

    if settings.get_current_settings().api.url:
        check_prefect()
        return {}
    stack = ExitStack()
    atexit.register(stack.close)  # Prefect sends its last logs and events as Python exits
    api, password = stack.enter_context(temporary_server())
    return {
        settings.PREFECT_API_URL: api,
        settings.PREFECT_API_AUTH_STRING: password,
        settings.PREFECT_UI_URL: "",  # it has no pages to link to
    }


def main() -> None:
    refuse_windows()
    tune_process()
    parser = ArgumentParser("python -m flows", description="Run the pipeline once, on this host.")
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help="only these")
    parser.add_argument("--limit", type=int, default=2, help="stages at once (default: 2)")
    arguments = parser.parse_args()
    if arguments.limit < 1:
        parser.error("--limit should be at least 1")

    os.environ["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "false"  # an ephemeral server has no password
    from prefect.settings import temporary_settings

    from flows.pipeline import pipeline

    with plain_errors():
        settings = _server_settings()
    with temporary_settings(settings):
        state = pipeline(**vars(arguments), return_state=True)
    sys.exit(0 if state.is_completed() else f"error: {state.message}")


main()
