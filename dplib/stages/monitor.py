"""Score each release in service on the held-out units of the present data, and keep its history.

The `report` stage does this, since it runs last, and also after a training that was refused. The
history is no output of DVC's, which would clear it, and exports lose their old weeks. It spends
nothing, and decides nothing: its figures are exact, and stay in the workspace.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from dplib import clock
from dplib.data.kinds import reader_of
from dplib.errors import InputError, describe_crash
from dplib.files import read_json, write_file
from dplib.params.datasets import BaseDataset
from dplib.params.loading import Params
from dplib.registry import find_workload, is_factory, spec_of, workload_of
from dplib.release.folder import STATEMENT, read_settings, read_statement
from dplib.report.results import Arms, DatasetResult, Result, Service
from dplib.results.evaluation import Methods, Scores
from dplib.results.history import FORMAT_VERSION, WEEK, Attack, History, Point, Version, days_of
from dplib.stages.dependencies import CHOICES, SHAPING_THE_MODEL
from dplib.stages.schedule import read_schedule
from dplib.stages.trained import NamedExperiment
from dplib.workspace.paths import HISTORIES, RELEASES, cache_path, home, out

if TYPE_CHECKING:
    from dplib.workloads.base import WeekScorer, Workload

_WEEKS_BACK = 13  # that a history reaches when it begins
_MORE_DAYS = 0.5  # that a partial week must gain, to be scored anew by the version of that day


def read_history(name: str) -> History:
    """An experiment's history. A damaged one is set aside, since it must not cost the report."""
    file = HISTORIES / f"{name}.json"
    if not file.is_file():
        return History()
    with suppress(ValidationError, ValueError, KeyError, TypeError):
        content = read_json(file)
        if content["format_version"] > FORMAT_VERSION:
            return History(format_version=content["format_version"])
        return History.model_validate(content)
    kept = file.replace(file.with_suffix(".damaged"))
    print(f"warning: the history of {name} is damaged, and is now {kept}", file=sys.stderr)
    return History()


def read_services(params: Params) -> dict[str, Service]:
    """Each experiment that has a release in service, as the last report found it."""
    services = {}
    for name, experiment in params.experiments.items():
        history = read_history(name)
        if version := history.version(history.serving):
            is_public = params.datasets[experiment.dataset].public
            services[name] = Service(
                name=name,
                dataset=experiment.dataset,
                version=version,
                history=history,
                schedule=read_schedule(name),
                is_public=is_public,
                is_public_arm=is_public and bool(experiment.study),
            )
    return services


def monitor(params: Params, results: Arms, datasets: Mapping[str, DatasetResult]) -> None:
    """Bring every experiment's history up to date. Those that are not in `results` have failed."""
    if home() != Path.cwd().resolve():  # a trial by `dvc exp run --temp` serves nobody
        return
    finished = {each.name: each for each in results}
    charged = {c.id: c.created for each in datasets.values() for c in each.budget.charges}
    for name in params.experiments:
        history, context = read_history(name), NamedExperiment(params, name)
        if history.format_version > FORMAT_VERSION:
            raise InputError(f"the history of {name} was written by a newer dplib; upgrade dplib")
        before, result = history.model_copy(deep=True), finished.get(name)
        if result:
            _note_training(history, context, result, charged.get(result.run.id))
        history.problem = None
        try:
            if version := _note_release(history, name, is_first=not before.versions):
                _score(history, context, version, result)
        except InputError as error:
            history.problem = str(error)
        except Exception as error:  # the user's own code, or a device, can fail in any way
            history.problem = describe_crash(error)
        if history.problem:
            print(f"warning: {RELEASES / name} was not scored: {history.problem}", file=sys.stderr)
        if history != before:
            write_file(HISTORIES / f"{name}.json", history.model_dump_json().encode())


def source_of(training: str, dataset: str) -> str | None:
    """What tells one scoring from another: a training's id, and a digest of the held-out data."""
    digests = out("validate", dataset) / "digests.json"
    return f"{training} {read_json(digests)['test']}" if digests.is_file() else None


def _note_training(
    history: History, context: NamedExperiment, result: Result, charged: str | None
) -> None:
    run = result.run
    if result.membership and not context.dataset.public:
        history.attack = Attack(training=run.id, found=result.membership)
    if run.paired or result.epsilon is None:
        return
    if not (version := history.version(run.id)):
        trained = (
            datetime.fromisoformat(charged) if charged else datetime.fromtimestamp(run.ended, UTC)
        )
        workload = _workload_name(run.config)
        version = Version(id=run.id, workload=workload, trained=trained, epsilon=result.epsilon)
        history.versions.append(version)
    version.period, version.withheld = run.period or version.period, result.why_withheld
    version.headline = result.scores.headline
    if not result.scores.has_newer_data:
        version.split = _split_of(context.dataset)


def _workload_name(config: Mapping[str, Any]) -> str:
    """The name by which a history finds its metrics. A factory's name does that only for series."""
    spec = spec_of(config)  # which refuses a model from `fit` that was put among the releases
    return spec.name if "kind" in config else str(config["workload"])


def _note_release(history: History, name: str, is_first: bool) -> Version | None:
    """The version in release/NAME. One that is older than the history counts from its training."""
    was, history.serving, folder = history.serving, None, RELEASES / name
    if not (folder / STATEMENT).is_file():
        return None
    statement, workload = read_statement(folder), _workload_name(read_settings(folder))
    known = history.version(statement.id)
    version = known or Version(
        id=statement.id, workload=workload, trained=statement.created, epsilon=statement.epsilon
    )
    if not known:
        history.versions = sorted([version, *history.versions], key=lambda each: each.trained)
    version.epsilon, history.serving = statement.epsilon, version.id
    if was != version.id:
        version.in_service.append(statement.created if is_first else clock.now())
        version.number = version.number or 1 + max(each.number or 0 for each in history.versions)
    return version


def _score(
    history: History, context: NamedExperiment, version: Version, result: Result | None
) -> None:
    dataset, experiment = context.dataset, context.experiment
    source = source_of(version.id, experiment.dataset)
    settings = read_settings(RELEASES / context.name)
    # The same weights may be released again with other labels.
    scored = " ".join([source or "", *(str(settings[key]) for key in CHOICES if key in settings)])
    if source is None or scored == history.last_scored:
        return
    is_series = "frequency" in type(dataset).model_fields
    if result and result.statement and result.scores.source == source and not is_series:
        _add_arrival(history, version, result.scores)  # which spares loading the model
    else:
        _score_release(history, context, version)
    history.last_scored = scored


def _score_release(history: History, context: NamedExperiment, version: Version) -> None:
    from dplib.release.loading import open_workload  # these two load torch
    from dplib.training.devices import resolve_device

    dataset, experiment, folder = context.dataset, context.experiment, RELEASES / context.name
    workload, now = open_workload(folder)[1], workload_of(dataset, experiment)
    if not workload or _reads(workload) != _reads(now):
        raise InputError("it reads other data than params.yaml now describes")
    then, split = version.split, _split_of(dataset)
    if then and split and (then[0] != split[0] or then[1] < split[1]):
        raise InputError("`split` has changed, so it was trained on units that are now held out")
    if is_factory(workload.workload) and workload.workload != now.workload:  # and so not trusted
        raise InputError(f"it needs {workload.workload}, which params.yaml no longer names")
    workload = workload.with_cache(cache_path())  # or a backbone would run on every image again
    predictor, reader = workload.predictor(folder, now.workload), reader_of(dataset)
    test = reader.open(out("validate", experiment.dataset) / "test.parquet", cache_path())
    # This stage runs on the CPU box, also when the training ran on a GPU worker.
    device = resolve_device("cpu" if experiment.runtime.device == "cpu" else "auto")
    arguments = (predictor.model, test, experiment.evaluation, device)
    if period := reader.period(dataset, test):
        _add_weeks(history, version, predictor.workload.week_scorer(*arguments), period)
    else:
        _add_arrival(history, version, predictor.workload.score(*arguments).scores)


def _add_arrival(history: History, version: Version, scores: Scores) -> None:
    methods, records = _free(scores.methods, version), scores.records or 0
    history.points.append(
        Point(
            version=version.id, time=clock.now(), methods=methods, unit=scores.unit, scored=records
        )
    )


def _add_weeks(
    history: History, version: Version, score: "WeekScorer", period: tuple[datetime, datetime]
) -> None:
    """Score each week since the last that was, and the latest few that are missing or partial."""
    known = {point.time: point for point in history.points_of(version.workload)}
    latest, found = max(known, default=datetime.max), 0
    for monday in _mondays_back(*period):
        if found >= _WEEKS_BACK and monday < latest:
            break
        old = known.get(monday)
        week = score(monday.date()) if old is None or old.is_partial else None
        if week and (old is None or week.days >= (old.days or 0) + _MORE_DAYS):
            history.points = [point for point in history.points if point is not old]
            figures = {"methods": week.methods, "unit": week.unit, "days": week.days}
            history.points.append(
                Point(version=version.id, time=monday, scored=week.units, **figures)
            )
        found += bool(old or week)
    history.points.sort(key=lambda point: point.time.replace(tzinfo=None))


def _mondays_back(start: datetime, end: datetime) -> Iterator[datetime]:
    _, last = days_of((start, end))
    monday = datetime.combine(last - timedelta(last.weekday()), time())
    while monday + WEEK > start:
        yield monday
        monday -= WEEK


def _free(methods: Methods, version: Version) -> Methods:
    kept = {"model", *find_workload(version.workload).load_report().FREE_BASELINES}
    return {method: figures for method, figures in methods.items() if method in kept}


def _reads(workload: "Workload[Any]") -> object:
    """What a model takes for granted of the validated data, whatever its columns are called."""
    format = workload.data
    shaping = format.model_dump(include={*SHAPING_THE_MODEL, "frequency", "width"})
    shaping["aggregates"] = getattr(format, "aggregates", ())
    shaping |= {
        key: len(getattr(format, key, ())) for key in ("values", "input", "covariate_names")
    }
    return spec_of(workload.config()).name, type(format), shaping


def _split_of(dataset: BaseDataset) -> tuple[int, float] | None:
    """The hash by which units are held out, unless a file or a date decides that."""
    split: Any = getattr(dataset, "split", None)
    is_hashed = not (dataset.is_one_series or getattr(dataset, "test_path", None))
    return (split.seed, split.test_fraction) if split and is_hashed else None
