"""Write the HTML report, fill MLflow from the stages' files, and fail if a gate did."""

import sys

from dplib.errors import InputError
from dplib.files import write_file
from dplib.report.page import render
from dplib.workspace.paths import REPORT
from tasks import summary, track
from tasks.plan import planned
from tasks.results import dataset_results, experiment_results


def main() -> None:
    params = planned()
    datasets, experiments = dataset_results(params), experiment_results(params)
    write_file(REPORT, render(datasets, experiments).encode())
    try:
        track.record(datasets, experiments)
    except Exception as error:  # the files are the truth, and a tracker can fail in any way
        print(
            f"warning: MLflow was not updated ({type(error).__name__}). Every result is kept; "
            "run `python -m tasks track` to record them, or to see the cause",
            file=sys.stderr,
        )
    summary.show(datasets, experiments)
    # Last, so that the failure is on record. DVC then runs this stage again until it passes.
    if failed := [f"\n  {each.name}: {why}" for each in experiments for why in each.gates.failed]:
        sys.stdout.flush()  # so that a log ends with the error
        raise InputError(
            f"a gate failed, and any earlier release stays in place:{''.join(failed)}\n"
            "Improve the model, or change its `require`, which does not train again"
        )
