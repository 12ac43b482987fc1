"""Print the results, and where to look next. `make run` ends with this."""

import os
import sys
from pathlib import Path

from dplib.params.datasets import UNCONFIRMED
from dplib.report.attacks import describe_attack
from dplib.report.groups import describe_worst
from dplib.report.quality import describe_quality
from dplib.report.results import DatasetResult, ExperimentResult
from dplib.report.words import describe_budget, describe_training
from dplib.workspace.paths import RELEASES, REPORT, home
from tasks.finished import finished
from tasks.results import released
from tasks.tracker import ui_address


def main() -> None:
    show(*finished())


def show(
    datasets: dict[str, DatasetResult],
    experiments: list[ExperimentResult],
    unfinished: dict[str, str] | None = None,
) -> None:
    for result in experiments:
        print(f"\n{result.name}: {describe_training(result.run)}\n  {describe_quality(result)}")
        if result.fairness:
            print(f"  {describe_worst(result)}")
        if result.robustness:
            print(f"  {describe_attack(result)}")
        for warning in result.warnings:
            print(f"  Warning: {warning}")
        if failed := "; ".join(result.gates.failed):
            print(f"  Gates failed{', so it is withheld' if result.is_private else ''}: {failed}")
            if released(result, home()):
                print(f"  {RELEASES / result.name} still holds it, from before that gate was set")
        elif result.gates.required:
            print(f"  Gates passed: {', '.join(result.gates.required)}")
        if result.statement and released(result, home()):
            print(f"  Release: {RELEASES / result.name} (epsilon {result.statement.epsilon:g})")
            for caveat in result.statement.not_covered:
                if caveat.startswith(UNCONFIRMED):
                    print(f"  Warning: {caveat}")
        elif result.statement:
            in_copy = home() != Path.cwd().resolve()
            remedy = (
                "dvc exp apply, then dvc repro"
                if in_copy
                else f"dvc repro -sf release@{result.name}"
            )
            print(f"  It is not in {RELEASES / result.name}; to put it there: {remedy}")
    for name, why in (unfinished or {}).items():
        print(f"\n{name}: {why}")
    print()
    for name, dataset in datasets.items():
        print(f"Budget of {name}: {describe_budget(dataset.budget)}")
    print(f"Report: {REPORT}")
    if os.environ.get("MLFLOW_TRACKING_URI") or os.environ.get("DPLIB_MLFLOW_UI"):
        print(f"MLflow: {ui_address()}")
    else:
        python = os.path.relpath(sys.executable)
        python = "python" if python.startswith("..") else python
        print(f"MLflow: {python} -m flows.serve --mlflow-only")
