"""Write the HTML report from the stages' files, and fail if a gate did or data was refused."""

import sys
from collections.abc import Mapping

from dplib.errors import InputError
from dplib.files import write_file, write_json
from dplib.report.page import render
from dplib.stages.plan import planned
from dplib.stages.release import restore
from dplib.stages.results import Finished, finished, other_releases
from dplib.stages.unreadable import unreadable_datasets, why_held_back
from dplib.workspace.paths import REPORT, TRACKED, UNFINISHED


def write_report(unfinished: Mapping[str, str]) -> Finished:
    """`unfinished` says of each experiment that a flow did not finish why it has no results."""
    TRACKED.unlink(missing_ok=True)
    held = {name: why for name in planned().experiments if (why := why_held_back(name))}
    write_json(UNFINISHED, held | dict(unfinished))
    restore(but=unfinished)  # DVC may run that stage after this one
    results = finished()
    write_file(REPORT, render(*results, other_releases(results)).encode())
    return results


def check_outcome(results: Finished) -> None:
    """Call it last, so that a failure is on record. DVC runs the stage again until it passes."""
    problems = [
        f"the data set {name} cannot be read, so the experiments that need it wait: {why}"
        for name, why in unreadable_datasets(planned()).items()
    ]
    if failed := [f"\n  {e.name}: {why}" for e in results.experiments for why in e.gates.failed]:
        problems.append(
            f"a gate failed, and any earlier release stays in place:{''.join(failed)}\n"
            "Improve the model, or change its `require`, which does not train again"
        )
    if problems:
        sys.stdout.flush()  # so that a log ends with the error
        raise InputError("\n".join(problems))
