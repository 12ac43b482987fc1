"""Print the results, and where to look next. `make run` ends with this."""

import os
import shlex
import sys
from pathlib import Path

from dplib.report.attacks import describe_attack
from dplib.report.groups import describe_worst
from dplib.report.quality import describe_quality
from dplib.report.results import DatasetResult, ExperimentResult
from dplib.report.words import describe_budget, describe_training
from dplib.workspace.paths import RELEASES, REPORT, home
from tasks.plan import planned
from tasks.results import dataset_results, experiment_results, released
from tasks.track import tracking_uri


def main() -> None:
    params = planned()
    show(dataset_results(params), experiment_results(params))


def show(datasets: dict[str, DatasetResult], experiments: list[ExperimentResult]) -> None:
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
        elif result.statement:
            in_copy = home() != Path.cwd().resolve()
            remedy = (
                "dvc exp apply, then dvc repro"
                if in_copy
                else f"dvc repro -sf release@{result.name}"
            )
            print(f"  It is not in {RELEASES / result.name}; to put it there: {remedy}")
    print()
    for name, dataset in datasets.items():
        print(f"Budget of {name}: {describe_budget(dataset.budget)}")
    print(f"Report: {REPORT}")
    if os.environ.get("MLFLOW_TRACKING_URI"):  # it may hold a password, so it is not printed
        print("MLflow: the tracker named in MLFLOW_TRACKING_URI")
    else:
        mlflow = os.path.relpath(Path(sys.executable).with_name("mlflow"))
        command = ["mlflow" if mlflow.startswith("..") else mlflow, "ui", "--backend-store-uri"]
        print(f"MLflow: MLFLOW_DISABLE_TELEMETRY=true {shlex.join([*command, tracking_uri()])}")
        print("  then http://127.0.0.1:5000/#/experiments/1/runs?workflowType=machine_learning")
