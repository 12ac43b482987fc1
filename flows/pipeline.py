"""The graph of dvc.yaml as a Prefect flow, with a task for each stage."""

import json
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from functools import partial
from graphlib import CycleError, TopologicalSorter
from threading import Event
from typing import Annotated, Any

from dvc.exceptions import DvcException
from filelock import FileLock, Timeout
from prefect import flow, get_client
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed, State
from pydantic import Field

from dplib.errors import InputError
from dplib.params.fields import suggest
from dplib.params.loading import Params, load_params
from dplib.workspace.paths import TRACKED, out
from flows.graph import (
    REPORT_STAGE,
    Stage,
    experiment_of,
    lacks_only_its_cache,
    stage_graph,
    stale_stages,
)
from flows.handoff import NO_WORKER, GpuPool
from flows.overview import overview
from flows.stages import Job, run_stage, through_dvc
from tasks.signals import OVER_BUDGET, REFUSED, Failure

_RECORDING_PATIENCE = 20  # seconds


@flow(name="dplib", persist_result=False)
def pipeline(
    experiments: list[str] | None = None,
    limit: Annotated[int, Field(ge=1)] = 2,
    gpu: str | None = None,
    remote: str | None = None,
    patience: Annotated[float, Field(gt=0)] = 120,
) -> State[None]:
    """Bring the workspace up to date. A stage that fails holds back only those that need it.

    Args:
        experiments: Run only these. By default, all.
        limit: How many stages may run at once.
        gpu: The deployment that runs the stages that need a GPU. Without one, they run here.
        remote: The DVC remote to push to, and to reach workers that do not share the cache by.
        patience: Seconds to wait for a GPU worker that is offline or silent.
    """
    stopping = Event()
    with ExitStack() as stack:
        stack.callback(stopping.set)  # which ends the stages, if the run is cancelled
        try:
            stack.enter_context(FileLock(out("flow.lock"), timeout=0))
            params = load_params()  # before DVC puts any of its names into a command
            run = _Run(
                params, limit, stopping, GpuPool(gpu, remote, patience, stopping) if gpu else None
            )
            run.stages(_chosen(params, experiments))
        except Timeout:
            return Cancelled(message="another run is at work in this workspace")
        except (InputError, DvcException) as error:
            return Failed(message=str(error))
        except CycleError:
            return Failed(message="two experiments start from each other's release")
        run.report()
        if remote:
            run.alone("push", through_dvc("push", "--remote", remote))
    _wait_until_recorded(len(run.futures))
    return run.outcome()


def _chosen(params: Params, experiments: list[str] | None) -> list[str]:
    for name in experiments or ():
        if name not in params.experiments:
            raise InputError(
                f"there is no experiment {name!r}; {suggest(name, [*params.experiments])}"
            )
    return experiments or [*params.experiments]


class _Run:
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
                if stale & {name, *graph[name].needs}:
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
                self.alone(
                    REPORT_STAGE, _reproduce(REPORT_STAGE) if REPORT_STAGE in stale else None
                )
            if not TRACKED.exists():
                self.alone("track", ["tasks", "track"])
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

    def _job(self, name: str, stage: Stage) -> Job | Failure:
        if name.startswith("train@") and lacks_only_its_cache(name):
            return Failure(
                REFUSED,
                "its model is paid for, but is not in DVC's cache. Bring it there with `dvc pull` "
                f"or `dvc commit`; or, to train and pay again, run `dvc repro {name}`",
            )
        elsewhere = partial(self.gpu.run, name) if self.gpu and stage.needs_gpu else None
        return Job(_reproduce(name), self.stopping, elsewhere)

    def _note(self, name: str) -> str:
        self.futures[name].wait()
        if not (state := self.futures[name].state).is_completed():
            self.failures[name], self.blamed[name] = Failure(state.name, state.message), name
        return name


def _reproduce(stage: str) -> list[str]:
    return through_dvc("repro", "--single-item", stage)


def _wait_until_recorded(tasks: int) -> None:
    """The server records tasks a moment late, and a temporary one stops with this process."""
    of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
    deadline = time.monotonic() + _RECORDING_PATIENCE
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=of_this_run)
            if sum(bool(run.state and run.state.is_final()) for run in runs) >= min(tasks, 200):
                return
            time.sleep(0.5)
