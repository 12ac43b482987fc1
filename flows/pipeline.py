"""The graph of dvc.yaml as a Prefect flow, with a task for each stage."""

import time
from contextlib import ExitStack
from graphlib import CycleError
from threading import Event
from typing import Annotated

from dvc.exceptions import DvcException
from filelock import FileLock, Timeout
from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed, State
from pydantic import Field

from dplib.errors import InputError
from dplib.params.fields import suggest
from dplib.params.loading import Params, load_params
from dplib.workspace.paths import out
from dplib.workspace.stamp import read_stamp
from flows.pools import create_pools_if_deploying
from flows.remote.dispatch import GpuPool
from flows.run import Run, dvc_command

_RECORDING_PATIENCE = 20  # seconds
_PAGE = 200  # the most tasks that the server lists at once

create_pools_if_deploying()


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
        stack.callback(stopping.set)  # this ends the stages if the run is cancelled
        try:
            stack.enter_context(FileLock(out("flow.lock"), timeout=0))
            read_stamp()  # this refuses a workspace of another format
            params = load_params()  # before DVC puts any of its names into a command
            pool = GpuPool(gpu, remote, patience, stopping) if gpu else None
            run = Run(params, limit, stopping, pool)
            run.run_stages(_chosen(params, experiments))
        except Timeout:
            return Cancelled(message="another run is at work in this workspace")
        except (InputError, DvcException) as error:
            return Failed(message=str(error))
        except CycleError:
            return Failed(message="two experiments start from each other's release")
        run.report()
        if remote:
            run.run_task("push", dvc_command("push", "--remote", remote))
    _wait_until_recorded(len(run.futures))
    return run.outcome()


def _chosen(params: Params, experiments: list[str] | None) -> list[str]:
    for name in experiments or ():
        if name not in params.experiments:
            raise InputError(
                f"there is no experiment {name!r}; {suggest(name, [*params.experiments])}"
            )
    return experiments or [*params.experiments]


def _wait_until_recorded(tasks: int) -> None:
    """Wait for the server to record every task, since a temporary one stops with this process."""
    of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
    deadline = time.monotonic() + _RECORDING_PATIENCE
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=of_this_run)
            if sum(bool(run.state and run.state.is_final()) for run in runs) >= min(tasks, _PAGE):
                return
            time.sleep(0.5)
