"""One run of the flow: which stages it starts and when, and what it says of those that fail."""

import json
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from graphlib import TopologicalSorter
from threading import Event
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.states import Completed, Failed, State

from dplib.params.loading import Params
from dplib.stages.unreadable import why_held_back
from dplib.workspace.paths import TRACKED
from flows.graph import (
    REPORT_STAGE,
    RESTORE_STAGE,
    Stage,
    experiment_of,
    is_watch,
    stage_graph,
    stale_stages,
)
from flows.handoff import NO_WORKER, GpuPool
from flows.overview import overview
from flows.stages import Job, run_stage, through_dvc
from tasks.signals import OVER_BUDGET, Failure


class Run:
    """The tasks so far, and their failures."""

    def __init__(self, params: Params, limit: int, stopping: Event, gpu: GpuPool | None) -> None:
        self.params, self.limit, self.stopping, self.gpu = params, limit, stopping, gpu
        self.futures: dict[str, Any] = {}
        self.failures: dict[str, Failure] = {}
        self.blamed: dict[str, str] = {}  # for each stage with no outputs, the one that failed

    def stages(self, chosen: list[str]) -> None:
        """Run each stage once those that it needs are done, `limit` at a time."""
        graph, stale = stage_graph(self.params, chosen), stale_stages()
        order = TopologicalSorter({name: stage.needs for name, stage in graph.items()})
        order.prepare()
        ready: list[str] = []
        at_work: dict[Future[Any], str] = {}
        while order.is_active():
            ready += order.get_ready()
            if ready and len(at_work) < self.limit:
                name = ready.pop(0)
                if causes := [self.blamed[n] for n in graph[name].needs if n in self.blamed]:
                    self.blamed[name] = causes[0]
                    order.done(name)
                    continue
                # A stage that watches always runs. DVC knows whether it found anything new.
                watching = set(filter(is_watch, graph[name].needs))
                if watching and name not in stale:
                    stale |= stale_stages()
                if (stale - watching) & {name, *graph[name].needs}:
                    stale.add(name)
                needs = [self.futures[need] for need in graph[name].needs]
                job = self._job(name, graph[name]) if name in stale else None
                self.futures[name] = run_stage.submit(name, job, return_state=False, wait_for=needs)
                at_work[self.futures[name].wrapped_future] = name
            else:
                for finished in wait(at_work, return_when=FIRST_COMPLETED).done:
                    order.done(self._note(at_work.pop(finished)))

    def report(self) -> None:
        """Write the report, also on what failed, and see that MLflow has it."""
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
            if unfinished:  # past DVC, which then still counts the report as out of date
                self.alone(REPORT_STAGE, ["tasks", REPORT_STAGE, json.dumps(unfinished)])
            else:
                for name in (RESTORE_STAGE, REPORT_STAGE):
                    self.alone(name, _reproduce(name) if name in stale else None)
            if not TRACKED.exists():
                self.alone("track", ["tasks", "track"])
        unfinished |= {n: why for n in self.params.experiments if (why := why_held_back(n))}
        create_markdown_artifact(overview(self.params, unfinished), key="dplib-summary")

    def alone(self, name: str, command: list[str] | None) -> None:
        """Run one more task, and wait for it."""
        self.futures[name] = run_stage.submit(
            name, Job(command, self.stopping) if command else None
        )
        self._note(name)

    def outcome(self) -> State[None]:
        """The state of the flow run. Its name says so if budget or a worker is all that lacks."""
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
        elsewhere = partial(self.gpu.run, name) if self.gpu and is_work else None
        return Job(_reproduce(name), self.stopping, elsewhere)

    def _note(self, name: str) -> str:
        self.futures[name].wait()
        if not (state := self.futures[name].state).is_completed():
            self.failures[name], self.blamed[name] = Failure(state.name, state.message), name
        return name


def _reproduce(stage: str) -> list[str]:
    return through_dvc("repro", "--single-item", stage)
