"""Gather what the stages wrote, for the report, for MLflow and for the terminal."""

from pathlib import Path
from typing import Any, NamedTuple

from dplib.files import read_json
from dplib.params.loading import Params
from dplib.release.folder import STATEMENT
from dplib.report.results import Arms, DatasetResult, ExperimentResult, Result, report_of
from dplib.report.studies import flat_settings
from dplib.results.diagnostics import Diagnostics
from dplib.results.evaluation import Fairness, Membership, Robustness
from dplib.results.run import BudgetSummary
from dplib.stages.plan import planned
from dplib.stages.trained import read_receipt, read_run
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from dplib.workspace.paths import RELEASES, UNFINISHED, out


class Finished(NamedTuple):
    """`unfinished` says of each experiment that is missing from `experiments` why it is."""

    datasets: dict[str, DatasetResult]
    experiments: Arms
    unfinished: dict[str, str]


def finished() -> Finished:
    """What the last report was made from. An unfinished experiment's files may be of any age."""
    params, unfinished = planned(), read_json(UNFINISHED) if UNFINISHED.exists() else {}
    experiments = {
        name: each for name, each in params.experiments.items() if name not in unfinished
    }
    return Finished(
        dataset_results(params),
        experiment_results(params.model_copy(update={"experiments": experiments})),
        unfinished,
    )


def dataset_results(params: Params) -> dict[str, DatasetResult]:
    """The quality counts and the budget of each data set that was read."""
    ledger, results = open_ledger(params), {}
    for name in params.datasets:
        if (quality := out("ingest", name) / "quality.json").is_file():
            account = account_of(params, name)
            ledger.declare(account)  # a lowered budget is recorded even when nothing is trained
            summary = ledger.balance(account).summary(account)
            results[name] = DatasetResult(name, read_json(quality), BudgetSummary(**summary))
    return results


def other_releases(results: Finished) -> list[str]:
    """The folders in release/ that hold none of these results, as after a rename."""
    current = {each.name for each in results.experiments if released(each, Path())}
    folders = (file.parent for file in RELEASES.glob(f"[!.]*/{STATEMENT}"))
    return sorted(folder.as_posix() for folder in folders if folder.name not in current)


def released(result: Result, workspace: Path) -> bool:
    """Whether release/NAME in `workspace` is this very training's."""
    path = workspace / RELEASES / result.name / STATEMENT
    own = result.statement.id if result.statement else result.run.id
    return path.is_file() and read_json(path)["id"] == own


def experiment_results(params: Params) -> Arms:
    """The experiments of params.yaml. Folders left by removed ones are passed over."""
    return [_result(params, name) for name in params.experiments]


def _result(params: Params, name: str) -> Result:
    experiment, run, receipt = params.experiments[name], read_run(name), read_receipt(name)
    dataset, files = params.datasets[experiment.dataset], _files("evaluate", name)
    return ExperimentResult(
        name=name,
        dataset=experiment.dataset,
        study=experiment.study,
        run=run,
        settings=flat_settings(dataset, experiment),
        gates=receipt.gates,
        statement=receipt.statement,
        to_confirm=dataset.to_confirm,
        diagnostics=Diagnostics(**_files("diagnose", name)),
        metrics=files["metrics"],
        scores=report_of(run).SCORES(**files["scores"], examples=files["examples"]),
        membership=files["membership"] and Membership(**files["membership"]),
        fairness=[Fairness(**each) for each in files["fairness"] or ()],
        robustness=[Robustness(**each) for each in files["robustness"] or ()],
    )


def _files(stage: str, name: str) -> dict[str, Any]:
    return {file.stem: read_json(file) for file in out(stage, name).glob("*.json")}
