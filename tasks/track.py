"""Fill MLflow from the stages' files: one run for each training of each experiment.

A release is registered too, so that `models:/NAME@released` is what release/NAME holds.
"""

import math
import posixpath
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from hashlib import sha256
from itertools import starmap
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from dplib.files import write_json
from dplib.report.results import DatasetResult, Result, Service, Spent
from dplib.results.history import WEEK, days_of
from dplib.stages.results import Finished, finished, released
from dplib.workspace.paths import RELEASES, REPORT, TRACKED, home, out
from tasks.registry import register_releases, upload_release
from tasks.tracker import NAME_TAG, Tracker, open_tracker, runs_page

_MOST_REPORT_BYTES = 10_000_000  # of all its copies together
_LONGEST_KEY, _LONGEST_PARAM, _LONGEST_TAG = 250, 6000, 8000
_SERVICE = "service"  # a tag
_REFUSED = re.compile(r"[^/\w.\- :]")


def main() -> None:
    try:
        record(finished())
    except MlflowException as error:  # no InputError, since a flow should try again
        cause = re.sub(r"://\S+@", "://", error.message)  # its URL, without a password
        raise ConnectionError(f"MLflow refused: {cause}") from None


def record(results: Finished) -> None:
    """Bring each training's run up to date, creating it the first time."""
    with open_tracker() as tracker:
        experiments = results.experiments
        studies = {each.study: each.run.began for each in experiments[::-1] if each.study}
        parents = {study: _record_study(tracker, study, began) for study, began in studies.items()}
        runs = {
            each.name: _record_run(
                tracker, each, results.datasets[each.dataset], parents.get(each.study or "")
            )
            for each in experiments
        }
        # A trial by `dvc exp run --temp` has a release in its copy, and none in the workspace yet.
        current = [e.name for e in experiments if released(e, Path()) and released(e, home())]
        register_releases(tracker, [*runs, *results.unfinished], {n: runs[n] for n in current})
        serving = {
            name: _record_service(tracker, service, results.datasets.get(service.dataset))
            for name, service in results.services.items()
        }
        shown = dict.fromkeys([*parents.values(), *runs.values(), *serving.values()])
        _attach_report(tracker, [*shown])
        tracker.set_view({m.key: m for each in experiments for m in each.report.METRICS.main})
    pages = {name: f"/{_page(tracker, run_id)}" for name, run_id in (serving | runs).items()}
    write_json(TRACKED, {"all": runs_page(tracker.experiment_id), "runs": pages})


def _record_study(tracker: Tracker, study: str, began: float) -> str:
    run_id = tracker.run_of_study(study, began).info.run_id
    tracker.client.set_terminated(run_id)
    return run_id


def _record_run(
    tracker: Tracker, result: Result, dataset: DatasetResult, parent: str | None
) -> str:
    client, facts, now = tracker.client, result.run, int(time.time() * 1000)
    run = tracker.run_of_training(facts.id, result.name, facts.began)
    run_id = run.info.run_id
    if "dataset" not in run.data.tags:  # the curves are logged once, and again only if that failed
        began = int(facts.began * 1000)
        points = [Metric(_key_of(key), y, began, step) for key, step, y in _curves(result)]
        client.log_batch(run_id, points)

    # With fewer repeats than before, a training has lost these.
    spreads = ["repeats", *(f"{k}_{kind}" for k in result.metrics for kind in ("mean", "sd"))]
    figures = dict.fromkeys(spreads) | result.metrics
    figures |= {f"gradients/{k}": value for k, value in result.diagnostics.gradients.items()}
    mechanism = facts.mechanism.model_dump(exclude_unset=True) if facts.mechanism else {}
    figures |= {"delta": facts.delta, "noise_multiplier": mechanism.get("noise_multiplier")}
    spent = dataset.budget.spent
    figures |= {"budget/spent_epsilon": spent.epsilon, "budget/spent_delta": spent.delta}
    if held_out := dataset.budget.held_out:
        figures["budget/held_out_epsilon"] = held_out.epsilon
    figures |= {f"budget/left_{key}": value for key, value in dataset.budget.left or ()}
    if attack := result.membership:
        figures["membership/auc"] = attack.auc.value
        figures["membership/true_positive_rate"] = attack.true_positive_rate.value
    # A model is evaluated again on each new export, and those figures are later steps.
    keys = {*map(_key_of, figures)}
    step = 1 + max((m.step for m in run.data.to_proto().metrics if m.key in keys), default=-1)
    metrics = [Metric(key, value, now, step) for key, value in _new_figures(run, figures)]

    logged = {"training", "epsilon", "delta", "population", "federated", "method"}
    settings = facts.model_dump(mode="json", include=logged, exclude_unset=True)
    settings |= facts.config | mechanism
    tags = {
        "dataset": result.dataset,
        "private": result.is_private,
        "unit": result.statement and result.statement.unit,
        "data_dvc_md5": facts.data_md5,
        "data_digest": facts.data_digest,
        "data_period": facts.period and " to ".join(map(str, days_of(facts.period))),
        "device": facts.device,
        "gpu_name": facts.gpu_name,
        "lacked_gpu": facts.lacked_gpu or None,
        "mlflow.source.git.commit": facts.git_commit,
    }
    required, failed = result.gates.required, result.gates.failed
    changing = {"gates": required and ("failed" if failed else "passed")}
    changing |= {"gates.required": ", ".join(required), "gates.reasons": "; ".join(failed)}
    changing |= {"study": result.study or "", "mlflow.parentRunId": parent or ""}
    changing |= {"withheld": (result.is_private and result.why_withheld) or ""}
    params = _texts(settings, _LONGEST_PARAM)
    for key, first in run.data.params.items():  # MLflow lets no param change
        changing[_key_of(f"changed.{key}")] = "" if params.get(key, first) == first else params[key]
    for key, text in changing.items():  # a training keeps its run when these change
        if text:
            tags[key] = text
        elif key in run.data.tags:
            client.delete_tag(run_id, key)
    client.log_batch(
        run_id,
        metrics,
        [Param(key, text) for key, text in params.items() if key not in run.data.params],
        [RunTag(key, text) for key, text in _texts(tags, _LONGEST_TAG).items()],
    )
    for stage in ("diagnose", "evaluate"):
        client.log_artifacts(run_id, str(out(stage, result.name)), stage)
    if released(result, Path()):
        upload_release(client, run_id, RELEASES / result.name)
    client.set_terminated(run_id, end_time=int(facts.ended * 1000))
    _record_trials(tracker, result, run_id)
    return run_id


def _record_trials(tracker: Tracker, result: Result, parent: str) -> None:
    """Give each trial of a search a child run, with its settings and its noised score."""
    facts, ended = result.run, int(result.run.ended * 1000)
    if not (facts.search and facts.choice):
        return
    for number, trial in enumerate(facts.choice.trials, 1):
        run = tracker.run_of_trial(parent, number, f"{result.name}, trial {number}", facts.began)
        if run.info.status == "FINISHED":
            continue
        settings = trial.settings | {
            "noise_multiplier": facts.search.trial_noise_multiplier,
            "rate_factor": facts.search.trial_rate_factor,
        }
        figures = {"search/score": trial.score, "search/margin": facts.choice.margin}
        tags = {"chosen": trial.settings == facts.choice.chosen, "diverged": trial.diverged}
        tracker.client.log_batch(
            run.info.run_id,
            [Metric(key, value, ended, 0) for key, value in figures.items()],
            [*starmap(Param, _texts(settings, _LONGEST_PARAM).items())],
            [*starmap(RunTag, _texts(tags, _LONGEST_TAG).items())],
        )
        tracker.client.set_terminated(run.info.run_id, end_time=ended)


def _record_service(tracker: Tracker, service: Service, dataset: DatasetResult | None) -> str:
    """Give the run of the release in service the whole history, and mark the runs before it."""
    client, version = tracker.client, service.version
    run = tracker.run_of_training(version.id, service.name, version.trained.timestamp())
    run_id, since = run.info.run_id, f"{version.in_service[-1]:%Y-%m-%d}"
    if run.info.status == "RUNNING":  # its training was never recorded, as in a new tracker
        client.set_terminated(run_id, end_time=int(version.trained.timestamp() * 1000))
    tags = {_SERVICE: "in service", "service.version": version.number, "service.since": since}
    tags["service.next_training"] = service.describe_schedule()
    tags["service.latest"] = service.describe_latest() or ""
    # The tracker ignores a point that it already has.
    points = [*_quality(service), *_spending(dataset.course if dataset else ())]
    client.log_batch(run_id, points, tags=[*starmap(RunTag, _texts(tags, _LONGEST_TAG).items())])
    for other in tracker.tagged(_SERVICE, "in service"):
        if other.info.run_id != run_id and other.data.tags.get(NAME_TAG) == service.name:
            client.set_tag(other.info.run_id, _SERVICE, "replaced")
            for key in other.data.tags.keys() & {"service.next_training", "service.latest"}:
                client.delete_tag(other.info.run_id, key)
    return run_id


def _quality(service: Service) -> Iterator[Metric]:
    """A week's step counts the weeks since 1970, and its time is the end of what was scored."""
    for number, point in enumerate(service.points):
        seconds = point.time.replace(tzinfo=UTC).timestamp()
        step = int(seconds // WEEK.total_seconds()) if point.is_week else number
        when = max(int(1000 * (seconds + 86_400 * (point.days or 0))), 0)
        yield Metric("service/version", service.version_of(point).number or 0, when, step)
        for method in ("model", *service.baselines):
            if (value := service.figure(point, method).value) is not None:
                prefix = "" if method == "model" else f"{method}_"
                yield Metric(f"service/{prefix}{service.metric.key}", value, when, step)


def _spending(course: Sequence[Spent]) -> Iterator[Metric]:
    for step, spent in enumerate(course):
        when = int(1000 * spent.time.timestamp())
        yield Metric("service/spent_epsilon", spent.training, when, step)
        if spent.held_out is not None:
            yield Metric("service/held_out_epsilon", spent.held_out, when, step)


def _new_figures(run: Run, figures: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Those that the run lacks. MLflow deletes no metric, so one that is gone becomes NaN."""
    for name, value in figures.items():
        logged = run.data.metrics.get(key := _key_of(name), math.nan)
        if value is None and not math.isnan(logged):
            yield key, math.nan
        elif value is not None and value != logged:
            yield key, value


def _page(tracker: Tracker, run_id: str) -> str:
    return f"#/experiments/{tracker.experiment_id}/runs/{run_id}"


def _attach_report(tracker: Tracker, runs: list[str]) -> None:
    """Copy the report into every run or, where that would cost too much, link to the first's."""
    client, is_small = tracker.client, REPORT.stat().st_size * len(runs) <= _MOST_REPORT_BYTES
    for run_id in runs:
        note = "Exact figures of private data. Only release/ may be shared."
        if is_small or run_id == runs[0]:
            client.log_artifact(run_id, str(REPORT), "report")
        else:  # MLflow's frame lets no link out of a page, so the link is in the description
            page = f"<p>The report is in run {runs[0]}, to which this run's description links.</p>"
            client.log_text(run_id, page, f"report/{REPORT.name}")
            note += f" [Open the report]({_page(tracker, runs[0])}/artifacts)."
        client.set_tag(run_id, "mlflow.note.content", note)


def _curves(result: Result) -> Iterator[tuple[str, int, float]]:
    """Each point's name, step and value. The threshold is that of the first, released, repeat."""
    for point in result.diagnostics.curves:
        for key in point.keys() - {"step"}:
            yield f"training/{key}", int(point["step"]), point[key]
    for history in result.diagnostics.thresholds[:1]:
        for key, points in history.curves().items():
            yield from ((f"threshold/{key}", step, value) for step, value in points.items())


def _key_of(name: str) -> str:
    """The name itself where MLflow takes it. Any other ends in a hash, so no two become one."""
    # MLflow's rules come from a time when keys were paths.
    is_path = posixpath.normpath(name) == name != "." and not name.startswith(("..", "/"))
    if is_path and len(name) <= _LONGEST_KEY and not _REFUSED.search(name):
        return name
    return _hashed(name, of=name)


def _texts(settings: Mapping[str, Any], longest: int) -> dict[str, str]:
    """Nested settings as params or tags, with dots between the levels. None is left out."""
    found: dict[str, str] = {}
    for path, value in _leaves(settings):
        if (key := _key_of(name := ".".join(path))) in found:  # a name may have a dot of its own
            key = _hashed(name, of=path)
        found[key] = str(value).replace("\0", " ")[:longest]  # PostgreSQL stores no NUL
    return found


def _hashed(name: str, of: object) -> str:
    suffix = f" {sha256(ascii(of).encode()).hexdigest()[:8]}"
    name = name.replace("<", "under ").replace(">", "over ")  # as in a class like <30
    parts = (part.strip(".") for part in _REFUSED.sub("_", name).split("/"))
    return ("/".join(filter(None, parts)) or "_")[: _LONGEST_KEY - len(suffix)] + suffix


def _leaves(settings: Mapping[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, *above, str(key))
        elif value is not None:
            yield (*above, str(key)), value
