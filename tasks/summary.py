"""Print the results, and where to look next. `make run` ends with this."""

import os
import sys

from dplib.stages.results import Finished, finished, print_summary
from tasks.tracker import ui_address


def main() -> None:
    show(finished())


def show(results: Finished) -> None:
    print_summary(results)
    if os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("DPLIB_MLFLOW_UI"):
        print(f"MLflow: {ui_address()}")
    else:
        python = os.path.relpath(sys.executable)
        python = "python" if python.startswith("..") else python
        print(f"MLflow: {python} -m flows.serve --mlflow-only")
