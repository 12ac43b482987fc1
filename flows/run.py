"""One run of the flow: read DVC's graph, run each stale stage as a task, and report the outcome.

A stage goes through DVC, so `dvc repro` shares its cache. Its output stays out of Prefect, which
gets only names, refusals and a summary of the run in Markdown.
"""

import json
import re
import subprocess
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from graphlib import TopologicalSorter
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any, NamedTuple

from dvc.repo import Repo
from prefect import get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed, State

from dplib.errors import InputError
from dplib.files import read_json
from dplib.params.loading import Params
from dplib.stages.dependencies import are_twins
from dplib.stages.monitor import read_services
from dplib.stages.predict import outcomes
from dplib.stages.trained import read_receipt
from dplib.stages.unreadable import why_held_back
from dplib.workspace.paths import RELEASES, TRACKED, out
from flows.processes import ends_within, running
from flows.remote.dispatch import CRASHED, NO_WORKER, GpuPool
from tasks import signals
from tasks.signals import OVER_BUDGET, Failure
from tasks.tracker import ui_address

_RETRY_AFTER = (5, 30)  # seconds
REPORT_STAGE, RESTORE_STAGE = "report", "restore"
_OF_NO_EXPERIMENT = ("watch", "ingest", "validate")


@dataclass(frozen=True)
class Job:
    """A command for `python -m`. If given, `dispatch` runs its stage on another worker."""

    command: list[str]
    stopping: Event
    dispatch: Callable[[], Failure | None] | None = None

    def attempt(self) -> Failure | None:
        """Run the command once. Returns the failure, if any."""
        with TemporaryDirectory() as name:
            folder, failure = Path(name), None
            if self.dispatch:
                (folder / signals.ELSEWHERE).touch()
            with running(self.command, {signals.FOLDER: name}, stdin=subprocess.PIPE) as process:
                assert process.stdin
                while not (ends_within(process, 0.1) or self.stopping.is_set()):
                    # DVC starts the stage only if it must, and records what then appears.
                    is_waiting = (folder / signals.WAITING).exists() and not process.stdin.closed
                    if self.dispatch and is_waiting:
                        failure = _catching_errors(self.dispatch)
                        process.stdin.write("" if failure else signals.DELIVERED)
                        process.stdin.close()
            if process.returncode == 0 and not self.stopping.is_set():
                return None
            crashed = Failure(
                CRASHED, "it crashed or was killed; the worker's output has the cause"
            )
            return failure or signals.refusal_in(folder) or crashed


def dvc_command(*arguments: str) -> list[str]:
    """Build a DVC command that waits for the lock, since several run side by side."""
    return ["dvc", "--wait-for-lock", *arguments]


@task(task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def run_stage(name: str, job: Job | None) -> State[None]:
    """Run a job, or note that a stage needs none.

    A crash is tried again, and a training then continues under its charge. A refusal is not.
    """
    if not job:
        return Completed(name="Cached")
    failure = job.attempt()
    for delay in _RETRY_AFTER:
        if failure and failure.kind == CRASHED and not job.stopping.is_set():
            get_run_logger().warning("%s: %s. Trying again in %d s", name, failure.message, delay)
            failure = failure if job.stopping.wait(delay) else job.attempt()
    return Failed(name=failure.kind, message=failure.message) if failure else Completed()


def _catching_errors(dispatch: Callable[[], Failure | None]) -> Failure | None:
    try:
        return dispatch()
    except InputError as error:
        return Failure(signals.REFUSED, str(error))
    except Exception as error:  # a remote, the ledger's server or Prefect's can fail in any way
        cause = str(error) if isinstance(error, ConnectionError) else type(error).__name__
        return Failure(CRASHED, f"handing it to a GPU worker failed ({cause})")


class Stage(NamedTuple):
    """A node of the graph: the stages that it waits for, and the files that it depends on.

    A stage with `in_service: true` uses the releases in service. It runs after every training has
    ended, and also after one that failed, since the earlier release is then still in place.
    """

    needs: list[str]
    files: list[Path]
    needs_gpu: bool
    in_service: bool


def experiment_of(stage: str) -> str | None:
    """The experiment that a stage like train@main belongs to."""
    kind, _, name = stage.partition("@")
    return name if name and kind not in _OF_NO_EXPERIMENT else None


def _is_watch(stage: str) -> bool:
    """Whether a stage is a `watch` stage, which DVC always counts as changed."""
    return stage.startswith("watch@")


def stage_graph(params: Params, chosen: Collection[str]) -> dict[str, Stage]:
    """Find the stages that the chosen experiments need, from data.dvc to their releases."""
    with Repo() as repo:
        edges = repo.index.graph  # edges point at dependencies
    graph = {}
    for node in edges:
        stage, needs, meta = node.addressing, [n.addressing for n in edges[node]], node.meta or {}
        experiment = params.experiments.get(name := experiment_of(stage) or "")
        if stage in (REPORT_STAGE, RESTORE_STAGE) or (experiment and name not in chosen):
            continue
        if experiment and stage.startswith("train@"):  # DVC does not see release/
            starts = {Path(each) for each in experiment.starts}
            needs += [f"release@{n}" for n in chosen if n != name and RELEASES / n in starts]
            # Experiments with equal settings share one paid model, so later ones wait for it.
            earlier = takewhile(name.__ne__, (n for n in params.experiments if n in chosen))
            needs += [f"train@{n}" for n in earlier if are_twins(params, n, name)]
        on_cpu = experiment and experiment.runtime.device == "cpu"
        needs_gpu = bool(experiment) and meta.get("pool") == "gpu" and not on_cpu
        files = [Path(each.fs_path) for each in node.deps]
        graph[stage] = Stage(needs, files, needs_gpu, bool(meta.get("in_service")))
    return graph


def stale_stages() -> set[str]:
    """Find the stages whose dependencies or outputs differ from those in dvc.lock."""
    with Repo(_wait_for_lock=True) as repo:
        return set(repo.status())


class Run:
    """Submits the tasks of one flow run, and keeps their futures and failures."""

    def __init__(self, params: Params, limit: int, stopping: Event, gpu: GpuPool | None) -> None:
        self.params, self.limit, self.stopping, self.gpu = params, limit, stopping, gpu
        self.futures: dict[str, Any] = {}
        self.failures: dict[str, Failure] = {}
        self.blamed: dict[str, str] = {}  # for each stage with no outputs, the one that failed

    def run_stages(self, chosen: list[str]) -> None:
        """Bring the chosen releases up to date, and then run the stages that use the releases."""
        graph = stage_graph(self.params, chosen)
        late: set[str] = set()
        for name in TopologicalSorter(_edges(graph)).static_order():
            if graph[name].in_service or late.intersection(graph[name].needs):
                late.add(name)
        self._run_in_order(
            {n: stage for n, stage in graph.items() if n not in late}, stale_stages()
        )
        stale = stale_stages()
        if not (self.blamed or _experiments_of(stale - late, self.params)):
            self.run_task(RESTORE_STAGE, _reproduce_if(RESTORE_STAGE, stale))
            if RESTORE_STAGE in stale:  # it may have changed release/
                stale = stale_stages()
        self._run_in_order({n: stage for n, stage in graph.items() if n in late}, stale)

    def _run_in_order(self, graph: Mapping[str, Stage], stale: set[str]) -> None:
        """Run each stage once its dependencies are done, at most `limit` at a time."""
        order = TopologicalSorter(_edges(graph))
        order.prepare()
        ready: list[str] = []
        in_progress: dict[Future[Any], str] = {}
        while order.is_active():
            ready += order.get_ready()
            if ready and len(in_progress) < self.limit:
                name = ready.pop(0)
                if cause := self._held_back_by(graph[name]):
                    self.blamed[name] = cause
                    order.done(name)
                    continue
                # A stage that watches always runs. DVC knows whether it found anything new.
                watching = set(filter(_is_watch, graph[name].needs))
                if watching and name not in stale:
                    stale |= stale_stages()
                if (stale - watching) & {name, *graph[name].needs}:
                    stale.add(name)
                passed = (self.futures.keys() - self.blamed.keys()).intersection(graph[name].needs)
                needs = [self.futures[need] for need in passed]
                job = self._job(name, graph[name]) if name in stale else None
                self.futures[name] = run_stage.submit(name, job, return_state=False, wait_for=needs)
                in_progress[self.futures[name].wrapped_future] = name
            else:
                for finished in wait(in_progress, return_when=FIRST_COMPLETED).done:
                    order.done(self._record(in_progress.pop(finished)))

    def _held_back_by(self, stage: Stage) -> str | None:
        """The failed stage, if any, without which this one cannot run."""
        lacking = [need for need in stage.needs if need in self.blamed]
        if stage.in_service and all(file.exists() for file in stage.files):
            lacking = [need for need in lacking if not experiment_of(need)]
        return self.blamed[lacking[0]] if lacking else None

    def report(self) -> None:
        """Write the report, which also lists what failed, and make sure that MLflow has it."""
        stale = stale_stages()
        why_stale = "it was not chosen in this run, and is out of date"
        unfinished = dict.fromkeys(_experiments_of(stale, self.params), why_stale)
        for stage, cause in self.blamed.items():
            if experiment := experiment_of(stage):
                unfinished[experiment] = f"{cause} failed: {self.failures[cause].message}"
        if "plan" not in self.blamed:
            if unfinished or self.blamed:  # this bypasses DVC, which keeps the report out of date
                self.run_task(REPORT_STAGE, ["tasks", REPORT_STAGE, json.dumps(unfinished)])
            else:
                self.run_task(REPORT_STAGE, _reproduce_if(REPORT_STAGE, stale))
            if not TRACKED.exists():
                self.run_task("track", ["tasks", "track"])
        unfinished |= {n: why for n in self.params.experiments if (why := why_held_back(n))}
        create_markdown_artifact(_overview(self.params, unfinished), key="dplib-summary")

    def run_task(self, name: str, command: list[str] | None) -> None:
        """Run one more task, and wait for it."""
        self.futures[name] = run_stage.submit(
            name, Job(command, self.stopping) if command else None
        )
        self._record(name)

    def outcome(self) -> State[None]:
        """Give the final state of the run. Its name shows a spent budget or a missing worker."""
        failures = {name: each for name, each in self.failures.items() if name != "track"}
        if not failures:
            return Completed(
                message="MLflow is down, and nothing is lost" if self.failures else None
            )
        kinds = {each.kind for each in failures.values()}
        name = next((kind for kind in (OVER_BUDGET, NO_WORKER) if kind in kinds), "Failed")
        reasons = [f"{stage} failed: {each.message}" for stage, each in failures.items()]
        return Failed(name=name, message="\n".join(reasons))

    def _job(self, name: str, stage: Stage) -> Job:
        is_work = stage.needs_gpu and not why_held_back(experiment_of(name) or "")
        dispatch = partial(self.gpu.run, name) if self.gpu and is_work else None
        return Job(_reproduce(name), self.stopping, dispatch)

    def _record(self, name: str) -> str:
        self.futures[name].wait()
        if not (state := self.futures[name].state).is_completed():
            self.failures[name], self.blamed[name] = Failure(state.name, state.message), name
        return name


def _reproduce(stage: str) -> list[str]:
    return dvc_command("repro", "--single-item", stage)


def _reproduce_if(stage: str, stale: Collection[str]) -> list[str] | None:
    return _reproduce(stage) if stage in stale else None


def _edges(graph: Mapping[str, Stage]) -> dict[str, list[str]]:
    """What each stage waits for, among the stages of this graph."""
    return {name: [need for need in stage.needs if need in graph] for name, stage in graph.items()}


def _experiments_of(stages: Collection[str], params: Params) -> list[str]:
    named = set(map(experiment_of, stages))
    return [name for name in params.experiments if name in named]


def _overview(params: Params, unfinished: Mapping[str, str]) -> str:
    """A row for each experiment: its epsilon, its main metrics, its release and its run."""
    pages = read_json(TRACKED) if TRACKED.exists() else {"all": None, "runs": {}}
    rows = [["Experiment", "Epsilon", "Metrics", "Outcome", "In service", "MLflow"], ["---"] * 6]
    services = read_services(params)
    for name in params.experiments:
        cells = ["", "", unfinished[name]] if name in unfinished else _results(params, name)
        cells.append(services[name].describe_in_full() if name in services else "")
        link = f"[run]({ui_address()}{page})" if (page := pages["runs"].get(name)) else ""
        rows.append([*map(_plain, [name, *cells]), link])
    everything = f"[All runs and the report]({ui_address()}{pages['all']})"
    return "\n".join(
        [
            "The metrics are exact figures of private data. Only `release/` may be shared.\n",
            *(f"| {' | '.join(row)} |" for row in rows),
            *(f"\n{_plain(str(outcome))}" for outcome in outcomes()),
            f"\n{everything if pages['all'] else 'MLflow was down. The next run will fill it.'}",
        ]
    )


def _results(params: Params, name: str) -> list[str]:
    values, receipt = read_json(out("evaluate", name) / "metrics.json"), read_receipt(name)
    metrics = params.experiments[name].metrics
    metrics = metrics.led_by(read_json(out("evaluate", name) / "scores.json").get("headline"))
    shown = [each for each in metrics.main if each.key in values]
    figures = [f"{each.label} {each.format(values[each.key])}" for each in shown]
    epsilon = receipt.statement.epsilon if receipt.statement else values["epsilon"]
    outcome = "released" if receipt.statement else "not for release"
    if failed := receipt.gates.failed:
        outcome = f"withheld: {'; '.join(failed)}"
    elif receipt.not_promoted:
        outcome = f"withheld: {receipt.not_promoted}"
    return ["no privacy" if epsilon is None else f"{epsilon:g}", ", ".join(figures), outcome]


def _plain(text: str) -> str:
    """Text that Markdown leaves as it is: a refusal may name a user's file or column."""
    return re.sub(r"([\\`*_{}\[\]<>|!&~])", r"\\\1", " ".join(text.split()))
