"""`python -m flows`: run the pipeline once, on PREFECT_API_URL or on a temporary server."""

import os
import sys

# A first start creates the database, which takes a small machine longer than Prefect allows.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
# Its services log tracebacks when they are stopped in mid-poll, which says nothing of the run.
os.environ.setdefault("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL")

from flows.pipeline import pipeline

state = pipeline(return_state=True)
sys.exit(0 if state.is_completed() else f"error: {state.message}")
