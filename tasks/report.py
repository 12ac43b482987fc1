"""Write the HTML report, fill MLflow from the stages' files, and fail if a gate did."""

import json
import sys

from dplib.errors import InputError
from dplib.files import write_file, write_json
from dplib.report.page import render
from dplib.workspace.paths import REPORT, TRACKED, UNFINISHED
from tasks import summary, track
from tasks.finished import finished


def main(unfinished: str = "{}") -> None:
    """A flow passes, as JSON, why each experiment that it did not finish has no results."""
    TRACKED.unlink(missing_ok=True)
    write_json(UNFINISHED, json.loads(unfinished))
    results = finished()
    experiments = results.experiments
    write_file(REPORT, render(*results).encode())
    try:
        track.record(results)
    except Exception as error:  # the files are the truth, and a tracker can fail in any way
        print(
            f"warning: MLflow was not updated ({type(error).__name__}). Every result is kept; "
            "run `python -m tasks track` to record them, or to see the cause",
            file=sys.stderr,
        )
    summary.show(*results)
    # Last, so that the failure is on record. DVC then runs this stage again until it passes.
    if failed := [f"\n  {each.name}: {why}" for each in experiments for why in each.gates.failed]:
        sys.stdout.flush()  # so that a log ends with the error
        raise InputError(
            f"a gate failed, and any earlier release stays in place:{''.join(failed)}\n"
            "Improve the model, or change its `require`, which does not train again"
        )
