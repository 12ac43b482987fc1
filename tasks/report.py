"""Write the HTML report, fill MLflow from the stages' files, and fail if a gate did."""

import json
import sys

from dplib.stages.results import check_outcome, write_report
from tasks import summary


def main(unfinished: str = "{}") -> None:
    """A flow passes, as JSON, why each experiment that it did not finish has no results."""
    results = write_report(json.loads(unfinished))
    try:
        from tasks.track import record  # here, since even loading MLflow can fail

        record(results)
    except Exception as error:  # the files are the truth, and a tracker can fail in any way
        print(
            f"warning: MLflow was not updated ({type(error).__name__}). Every result is kept; "
            "run `python -m tasks track` to record them, or to see the cause",
            file=sys.stderr,
        )
    summary.show(results)
    check_outcome(results)
