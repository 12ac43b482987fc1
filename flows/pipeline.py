"""The graph of dvc.yaml as a Prefect flow. Each task runs its stage through DVC.

So the flow and `dvc repro` share one cache, and neither trains what the other has. Tasks pass
nothing but stage names, and keep their output out of Prefect, whose database is not private.
"""

import os
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner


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


# One stage at a time, since a training already uses every core.
@flow(name="dplib", task_runner=ThreadPoolTaskRunner(max_workers=1), persist_result=False)
def pipeline() -> State[None]:
    """Run every stage after those that it needs. One that fails holds back only what needs it."""
    try:
        graph = stage_graph()
    except DvcException as error:
        return Failed(message=f"DVC cannot read the graph: {error}")
    futures: dict[str, PrefectFuture[State[None]]] = {}
    for stage in TopologicalSorter(graph).static_order():
        needs = [futures[need] for need in graph[stage]]
        futures[stage] = reproduce.submit(stage, return_state=False, wait_for=needs)
    for future in futures.values():
        future.wait()
    if unfinished := [stage for stage in futures if not futures[stage].state.is_completed()]:
        return Failed(message=f"these stages did not finish: {', '.join(unfinished)}")
    return Completed()
