"""`python -m flows`: run the pipeline once, on PREFECT_API_URL or on a temporary server."""

import os
import sys
from argparse import ArgumentParser

parser = ArgumentParser("python -m flows", description="Run the pipeline once, on this host.")
parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help="only these")
parser.add_argument("--limit", type=int, default=2, help="stages at once (default: 2)")
arguments = parser.parse_args()
if arguments.limit < 1:
    parser.error("--limit should be at least 1")

# A first start creates the database, which takes a small machine longer than Prefect allows.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
# Its services log tracebacks when they are stopped in mid-poll, which says nothing of the run.
os.environ.setdefault("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL")

from flows.pipeline import pipeline  # noqa: E402

state = pipeline(**vars(arguments), return_state=True)
sys.exit(0 if state.is_completed() else f"error: {state.message}")
