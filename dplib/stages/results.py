"""Gather what the stages wrote, for the report, for MLflow and for the terminal."""

from pathlib import Path
from typing import NamedTuple

from dplib.files import read_json
from dplib.params.loading import Params
from dplib.privacy.statement import Statement
from dplib.release.folder import STATEMENT
from dplib.report.differences import flat_settings
from dplib.report.results import DatasetResult, ExperimentResult, Gates
from dplib.stages.plan import planned
from dplib.stages.trained import read_run
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from dplib.workspace.paths import RELEASES, UNFINISHED, out


class Finished(NamedTuple):
    """`unfinished` says of each experiment that is missing from `experiments` why it is."""

    datasets: dict[str, DatasetResult]
    experiments: list[ExperimentResult]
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
            results[name] = DatasetResult(name, read_json(quality), summary)
    return results


def other_releases(results: Finished) -> list[str]:
    """The folders in release/ that hold none of these results, as after a rename."""
    current = {each.name for each in results.experiments if released(each, Path())}
    folders = (file.parent for file in RELEASES.glob(f"[!.]*/{STATEMENT}"))
    return sorted(folder.as_posix() for folder in folders if folder.name not in current)


def released(result: ExperimentResult, workspace: Path) -> bool:
    """Whether release/NAME in `workspace` is this very training's."""
    path = workspace / RELEASES / result.name / STATEMENT
    own = result.statement.id if result.statement else result.run["id"]
    return path.is_file() and read_json(path)["id"] == own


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
                gates=Gates(**receipt["gates"]),
                statement=statement and Statement.model_validate(statement),
                to_confirm=params.datasets[experiment.dataset].to_confirm,
                **contents,
            )
        )
    return results
