"""The graph of dvc.yaml as a Prefect flow. Each task runs its stage through DVC.

So the flow and `dvc repro` share one cache, and neither trains what the other has. Tasks pass
nothing but stage names, and keep their output out of Prefect, whose database is not private.
"""

import os
import subprocess
import sys
import time
from graphlib import TopologicalSorter
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.futures import PrefectFuture
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

_RECORDING_PATIENCE = 20  # seconds


def stage_graph() -> dict[str, list[str]]:
    """Each stage, data.dvc included, with the stages that it waits for."""
    with Repo() as repo:
        graph = repo.index.graph  # edges point at dependencies
        return {stage.addressing: [need.addressing for need in graph[stage]] for stage in graph}


# No retries: a failure is nearly always bad input, and a training resumes on the next run.
@task(task_run_name="{stage}", cache_policy=NO_CACHE, persist_result=False)
def reproduce(stage: str) -> State[None]:
    """Bring one stage up to date. DVC skips it if nothing that it depends on has changed."""
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", "repro", "--single-item", stage]
    # Stages say `python`, which has to be this one, activated or not.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if subprocess.run(command, env=os.environ | {"PATH": path}, check=False).returncode:
        return Failed(message=f"{stage} failed; its output has the cause")
    return Completed()


@flow(name="dplib", persist_result=False)
def pipeline() -> State[None]:
    """Run every stage after those that it needs. One that fails holds back only what needs it."""
    try:
        graph = stage_graph()
    except DvcException as error:
        return Failed(message=f"DVC cannot read the graph: {error}")
    futures: dict[str, PrefectFuture[State[None]]] = {}
    failed: list[str] = []
    for stage in TopologicalSorter(graph).static_order():
        if all(need in futures and need not in failed for need in graph[stage]):
            needs = [futures[need] for need in graph[stage]]
            futures[stage] = reproduce.submit(stage, return_state=False, wait_for=needs)
            futures[stage].wait()  # one at a time, since a training already uses every core
            if not futures[stage].state.is_completed():
                failed.append(stage)
    _wait_until_recorded(len(futures))
    if failed:
        held_back = len(graph) - len(futures)
        return Failed(message=f"{', '.join(failed)} failed, and held back {held_back} more stages")
    return Completed()


def _wait_until_recorded(tasks: int) -> None:
    """The server records tasks a moment late, and a temporary one stops with this process."""
    of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
    deadline = time.monotonic() + _RECORDING_PATIENCE
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=of_this_run)
            if sum(bool(run.state and run.state.is_final()) for run in runs) >= tasks:
                return
            time.sleep(0.5)
