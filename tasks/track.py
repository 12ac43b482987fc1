"""Fill MLflow from the stages' files: one run for each training, however often it is recorded."""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from dplib.errors import InputError
from dplib.report.results import DatasetResult, ExperimentResult, course
from dplib.report.words import last_noise_multiplier
from dplib.workspace.paths import RELEASES, REPORT, home, out
from tasks.plan import planned
from tasks.results import dataset_results, experiment_results, released

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "dplib"

_MOST_REPORT_BYTES = 10_000_000  # of all its copies together
_THRESHOLD_CURVES = ("clip_norm", "public_loss", "noised_loss", "clipped_share")


def main() -> None:
    from mlflow.exceptions import MlflowException

    params = planned()
    try:
        record(dataset_results(params), experiment_results(params))
    except MlflowException as error:
        raise InputError(f"MLflow refused: {error.message}") from None


def tracking_uri() -> str:
    """The tracker: the one named in the environment, or the workspace's mlflow.db."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def record(datasets: dict[str, DatasetResult], experiments: list[ExperimentResult]) -> None:
    """Bring each training's run up to date, creating it the first time."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # the default waits for minutes
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # Processes that create the database at once crash, and could each create the same run.
    with FileLock(home() / "mlflow.db.lock"):
        client = MlflowClient(tracking_uri())
        experiment_id = _experiment(client)
        runs = [_record_run(client, experiment_id, r, datasets[r.dataset]) for r in experiments]
        _attach_report(client, experiment_id, runs)


def _experiment(client: "MlflowClient") -> str:
    if found := client.get_experiment_by_name(EXPERIMENT):
        return found.experiment_id
    local = tracking_uri().startswith("sqlite:")
    return client.create_experiment(EXPERIMENT, (home() / "mlruns").as_uri() if local else None)


def _record_run(
    client: "MlflowClient", experiment_id: str, result: ExperimentResult, dataset: DatasetResult
) -> str:
    from mlflow.entities import Metric, Param, RunTag

    facts, now = result.run, int(time.time() * 1000)
    found = client.search_runs([experiment_id], f"tags.training_id = '{facts['id']}'")
    identity = {"training_id": facts["id"]}
    began = int(facts["began"] * 1000)
    run = found[0] if found else client.create_run(experiment_id, began, identity, result.name)

    figures = result.metrics | {f"gradients/{k}": value for k, value in result.gradients.items()}
    mechanism = {k: value for k, value in (facts["mechanism"] or {}).items() if k != "kind"}
    figures |= {"delta": facts["delta"], "noise_multiplier": mechanism.get("noise_multiplier")}
    figures |= {f"budget/spent_{k}": dataset.budget["spent"][k] for k in ("epsilon", "delta")}
    figures |= {f"budget/left_{k}": value for k, value in (dataset.budget["left"] or {}).items()}
    if attack := result.membership:
        figures |= {f"membership/{k}": attack[k]["value"] for k in ("auc", "true_positive_rate")}
    metrics = [
        Metric(key, value, now, 0)
        for key, value in figures.items()
        if value is not None and run.data.metrics.get(key) != value
    ]
    if run.info.status != "FINISHED":  # the curves are logged once, and again only if that failed
        metrics += [Metric(key, value, began, step) for key, step, value in _curves(result)]

    settings = {"training": facts["training"], **facts["config"], **mechanism}
    settings |= {key: facts[key] for key in ("epsilon", "delta", "population")}
    settings |= {key: facts.get(key) for key in ("federated", "method")}
    if mechanism and (last := last_noise_multiplier(facts)) != mechanism["noise_multiplier"]:
        settings["last_noise_multiplier"] = last
    tags = {
        "dataset": result.dataset,
        "study": result.study,
        "private": result.is_private,
        "unit": result.statement and result.statement.unit,
        "data_dvc_md5": facts["data_md5"],
        "data_digest": facts["data_digest"],
        "mlflow.source.git.commit": facts["git_commit"],
    }
    run_id, (required, failed) = run.info.run_id, result.gates
    gates = {"gates": required and ("failed" if failed else "passed")}
    gates |= {"gates.required": ", ".join(required), "gates.reasons": "; ".join(failed)}
    for key, text in gates.items():  # a training keeps its run when its gates change
        if text:
            tags[key] = text
        elif key in run.data.tags:
            client.delete_tag(run_id, key)
    client.log_batch(
        run_id,
        metrics,
        [Param(key, text) for key, text in _flatten(settings)],
        [RunTag(key, text) for key, text in _flatten(tags)],
    )
    artifacts: dict[str, Path] = {s: out(s, result.name) for s in ("diagnose", "evaluate")}
    if released(result, Path()):
        artifacts["release"] = RELEASES / result.name
    for name, folder in artifacts.items():
        client.log_artifacts(run_id, str(folder), name)
    client.set_terminated(run_id, end_time=int(facts["ended"] * 1000))
    return run_id


def _attach_report(client: "MlflowClient", experiment_id: str, runs: list[str]) -> None:
    """Copy the report into every run or, where that would cost too much, link to the first's."""
    is_small = REPORT.stat().st_size * len(runs) <= _MOST_REPORT_BYTES
    address = f"#/experiments/{experiment_id}/runs/{runs[0]}/artifacts"
    for run_id in runs:
        note = "Exact figures of private data. Only release/ may be shared."
        if is_small or run_id == runs[0]:
            client.log_artifact(run_id, str(REPORT), "report")
        else:  # MLflow's frame lets no link out of a page, so the link is in the description
            page = f"<p>The report is in run {runs[0]}, to which this run's description links.</p>"
            client.log_text(run_id, page, f"report/{REPORT.name}")
            note += f" [Open the report]({address})."
        client.set_tag(run_id, "mlflow.note.content", note)


def _curves(result: ExperimentResult) -> Iterator[tuple[str, int, float]]:
    """Each point's name, step and value. The threshold is that of the first, released, repeat."""
    for point in result.curves:
        for key in point.keys() - {"step"}:
            yield f"training/{key}", int(point["step"]), point[key]
    for key in _THRESHOLD_CURVES if result.thresholds else ():
        for step, value in course(result.thresholds[0], key).items():
            yield f"threshold/{key}", step, value


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", str(value)
