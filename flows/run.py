"""One run of the flow: read DVC's graph, run each stale stage as a task, and report failures."""

import json
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from graphlib import TopologicalSorter
from itertools import takewhile
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from dvc.repo import Repo
from prefect.artifacts import create_markdown_artifact
from prefect.states import Completed, Failed, State

from dplib.params.loading import Params
from dplib.stages.dependencies import are_twins
from dplib.stages.unreadable import why_held_back
from dplib.workspace.paths import RELEASES, TRACKED
from flows.overview import overview
from flows.remote.dispatch import NO_WORKER, GpuPool
from flows.stages import Job, dvc_command, run_stage
from tasks.signals import OVER_BUDGET, Failure

REPORT_STAGE, RESTORE_STAGE = "report", "restore"
_OF_NO_EXPERIMENT = ("watch", "ingest", "validate")


class Stage(NamedTuple):
    """A node of the graph: the stages that it waits for, and whether it needs a GPU."""

    needs: list[str]
    needs_gpu: bool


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
        found = {s.addressing: ([n.addressing for n in edges[s]], s.meta or {}) for s in edges}
    graph = {}
    for stage, (needs, meta) in found.items():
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
        graph[stage] = Stage(needs, bool(experiment) and meta.get("pool") == "gpu" and not on_cpu)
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
        """Run each stage once its dependencies are done, at most `limit` at a time."""
        graph, stale = stage_graph(self.params, chosen), stale_stages()
        order = TopologicalSorter({name: stage.needs for name, stage in graph.items()})
        order.prepare()
        ready: list[str] = []
        in_progress: dict[Future[Any], str] = {}
        while order.is_active():
            ready += order.get_ready()
            if ready and len(in_progress) < self.limit:
                name = ready.pop(0)
                if causes := [self.blamed[n] for n in graph[name].needs if n in self.blamed]:
                    self.blamed[name] = causes[0]
                    order.done(name)
                    continue
                # A stage that watches always runs. DVC knows whether it found anything new.
                watching = set(filter(_is_watch, graph[name].needs))
                if watching and name not in stale:
                    stale |= stale_stages()
                if (stale - watching) & {name, *graph[name].needs}:
                    stale.add(name)
                needs = [self.futures[need] for need in graph[name].needs]
                job = self._job(name, graph[name]) if name in stale else None
                self.futures[name] = run_stage.submit(name, job, return_state=False, wait_for=needs)
                in_progress[self.futures[name].wrapped_future] = name
            else:
                for finished in wait(in_progress, return_when=FIRST_COMPLETED).done:
                    order.done(self._record(in_progress.pop(finished)))

    def report(self) -> None:
        """Write the report, which also lists what failed, and make sure that MLflow has it."""
        stale = stale_stages()
        unfinished = {
            experiment: "it was not chosen in this run, and is out of date"
            for experiment in map(experiment_of, stale)
            if experiment in self.params.experiments
        }
        for stage, cause in self.blamed.items():
            if experiment := experiment_of(stage):
                unfinished[experiment] = f"{cause} failed: {self.failures[cause].message}"
        if "plan" not in self.blamed:
            if unfinished:  # this bypasses DVC, which then still counts the report as out of date
                self.run_task(REPORT_STAGE, ["tasks", REPORT_STAGE, json.dumps(unfinished)])
            else:
                for name in (RESTORE_STAGE, REPORT_STAGE):
                    self.run_task(name, _reproduce(name) if name in stale else None)
            if not TRACKED.exists():
                self.run_task("track", ["tasks", "track"])
        unfinished |= {n: why for n in self.params.experiments if (why := why_held_back(n))}
        create_markdown_artifact(overview(self.params, unfinished), key="dplib-summary")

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
