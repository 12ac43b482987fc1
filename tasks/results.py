"""Gather what the stages wrote, for the report, for MLflow and for the terminal."""

from pathlib import Path

from dplib.files import read_json
from dplib.params.loading import Params
from dplib.privacy.statement import Statement
from dplib.release.folder import STATEMENT
from dplib.report.differences import flat_settings
from dplib.report.results import DatasetResult, ExperimentResult, Gates
from dplib.workspace.accounts import account_of, budget_summary, open_ledger
from dplib.workspace.paths import RELEASES, out
from tasks.trained import read_run


def dataset_results(params: Params) -> dict[str, DatasetResult]:
    """Each data set's quality counts and budget."""
    ledger, results = open_ledger(), {}
    for name in params.datasets:
        account = account_of(params, name)
        ledger.declare(account)  # a raised budget is recorded even when nothing is trained
        quality = read_json(out("ingest", name) / "quality.json")
        results[name] = DatasetResult(name, quality, budget_summary(ledger, account))
    return results


def released(result: ExperimentResult, workspace: Path) -> bool:
    """Whether release/NAME in `workspace` is this very training's."""
    path = workspace / RELEASES / result.name / STATEMENT
    return path.is_file() and read_json(path)["id"] == result.run["id"]


def experiment_results(params: Params) -> list[ExperimentResult]:
    """The experiments of params.yaml. Folders left by removed ones are passed over."""
    results = []
    for name, experiment in params.experiments.items():
        files = [*out("diagnose", name).glob("*.json"), *out("evaluate", name).glob("*.json")]
        contents = {file.stem: read_json(file) for file in files}
        contents |= {key: contents.get(key) or [] for key in ("fairness", "robustness")}
        receipt = read_json(out("release") / f"{name}.json")
        statement = receipt["statement"]
        results.append(
            ExperimentResult(
                name=name,
                dataset=experiment.dataset,
                study=experiment.study,
                run=read_run(name),
                settings=flat_settings(params.datasets[experiment.dataset], experiment),
                gates=Gates(**receipt.get("gates", {})),  # which an earlier dplib did not write
                statement=statement and Statement.model_validate(statement),
                to_confirm=params.datasets[experiment.dataset].to_confirm,
                **contents,
            )
        )
    return results
