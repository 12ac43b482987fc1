"""Print the results."""

from pathlib import Path

from dplib.report.descriptions import describe_budget, describe_training
from dplib.report.scores import describe_attack, describe_worst
from dplib.stages.results import Finished, other_releases, released
from dplib.workspace.paths import RELEASES, REPORT, home


def print_summary(results: Finished) -> None:
    """A few lines for each experiment and each budget."""
    datasets, experiments, unfinished = results
    for result in experiments:
        print(
            f"\n{result.name}: {describe_training(result.run)}\n  {result.report.summary(result)}"
        )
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
        elif result.is_private and result.to_confirm:
            print(
                f"  Not released yet. Check that anyone may know {', '.join(result.to_confirm)}, "
                "remove `unconfirmed` from params.yaml, and run again, which costs nothing"
            )
        elif result.statement:
            is_copy = home() != Path.cwd().resolve()
            remedy = "dvc exp apply, then dvc repro" if is_copy else "dvc repro"
            print(f"  It is not in {RELEASES / result.name}; to put it there: {remedy}")
    for name, why in unfinished.items():
        print(f"\n{name}: {why}")
    print()
    if others := other_releases(results):
        print(f"Earlier releases, not of these results: {', '.join(others)}")
    for name, dataset in datasets.items():
        print(f"Budget of {name}: {describe_budget(dataset.budget)}")
    print(f"Report: {REPORT}")
