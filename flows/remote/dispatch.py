"""Send a stage to a worker of the `gpu` pool, and bring its outputs back."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, WorkPoolStatus
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, State

from dplib.stages.plan import planned
from dplib.workspace.accounts import account_of
from dplib.workspace.format import STAMP
from dplib.workspace.ledgers import open_to_charge
from dplib.workspace.paths import out
from flows.remote.file_transfer import download, upload
from flows.remote.heartbeat import INTERVAL, Heartbeat, Watchdog
from tasks.signals import NO_GPU_WARNING, OVER_BUDGET, RAN_ON_CPU, REFUSED, Failure

NO_WORKER, CRASHED = "NoWorker", "Crashed"

_STARTUP = 120  # extra seconds for a run that is starting, and so sends no heartbeat yet


@dataclass
class GpuPool:
    """The workers behind a deployment of `one_stage`.

    `patience` is the seconds to wait for an offline pool, or for a worker that has fallen silent.
    """

    deployment: str
    remote: str | None
    patience: float
    stopping: Event
    _is_offline: bool = False  # remembered, so that only the first stage waits for the pool

    def run(self, stage: str) -> Failure | None:
        """Run a stage on a worker and download its outputs. Returns the failure, if any."""
        kind, _, name = stage.partition("@")
        with get_client(sync_client=True) as client:
            try:
                pool = client.read_deployment_by_name(self.deployment).work_pool_name or ""
            except ObjectNotFound:
                remedy = "run `python -m flows.deploy`"
                return Failure(NO_WORKER, f"there is no deployment {self.deployment}; {remedy}")
            if not _is_online(client, pool):
                get_run_logger().warning("No worker of the pool %s is online for %s", pool, stage)
            params = planned()
            ledger = open_to_charge(params)
            ledger.declare(account_of(params, params.experiments[name].dataset))
            inputs, heartbeat = upload(_inputs(kind, name), Path(), self.remote), Heartbeat(ledger)
            job: dict[str, Any] = {"stage": stage, "inputs": inputs, "beacon": heartbeat.name}
            job |= {"patience": self.patience, "remote": self.remote}
            heartbeat.beat()
            try:
                label = f"{stage} in {pool}"
                run = run_deployment(
                    self.deployment, parameters=job, flow_run_name=label, timeout=0
                )
                assert isinstance(run, FlowRun)  # it is a coroutine only in async code
                return self._follow(client, run, pool, heartbeat)
            finally:
                heartbeat.clear()  # this stops a worker that still has the stage

    def _follow(
        self, client: SyncPrefectClient, run: FlowRun, pool: str, heartbeat: Heartbeat
    ) -> Failure | None:
        def give_up(ended: Callable[..., State[None]], kind: str, why: str) -> Failure:
            client.set_flow_run_state(run.id, ended(message=why), force=True)
            return Failure(kind, why)

        worker, offline = Watchdog(run.updated), Watchdog()
        while not self.stopping.wait(INTERVAL):
            heartbeat.beat()
            run = client.read_flow_run(run.id)
            state = run.state
            assert state
            if state.is_completed():
                if state.name == RAN_ON_CPU:
                    get_run_logger().warning("%s: %s", run.name, NO_GPU_WARNING)
                download(json.loads(state.message or ""), Path(), self.remote)
                return None
            if state.is_final():
                is_refusal = state.name in (REFUSED, OVER_BUDGET) or state.is_cancelled()
                kind = str(state.name) if is_refusal else CRASHED
                return Failure(kind, state.message or f"its run in the pool {pool} was {kind}")
            if not state.is_scheduled():
                if worker.silence(run.updated) > self.patience + _STARTUP * state.is_pending():
                    return give_up(Crashed, CRASHED, f"its worker in the pool {pool} fell silent")
            elif _is_online(client, pool):  # its workers are busy
                self._is_offline, offline = False, Watchdog()
            elif self._is_offline or offline.silence() > self.patience:
                self._is_offline = True
                why = (
                    f"no worker of the pool {pool} is online; start one in a checkout with "
                    f"`prefect worker start --pool {pool} --limit 1`, or set `runtime.device: cpu`"
                )
                return give_up(Cancelled, NO_WORKER, why)
        return give_up(Cancelled, "Cancelled", "the flow was stopped")


def _is_online(client: SyncPrefectClient, pool: str) -> bool:
    return client.read_work_pool(pool).status == WorkPoolStatus.READY


def _inputs(kind: str, name: str) -> list[Path]:
    """List every file that the stage reads. dvc.yaml lists only those that may rerun it."""
    params = planned()
    experiment = params.experiments[name]
    # The marks of every data set are needed to find those that share a budget. Public records are
    # compared with the records of every data set.
    whole = params.datasets[experiment.dataset].public_path and kind == "train"
    starts = [Path(each).expanduser() for each in experiment.starts]
    return [
        Path("data.dvc"),
        STAMP,
        out("plan") / "params.json",
        *(
            file
            for each in params.datasets
            for file in out("ingest", each).glob("*" if whole else "*.json")
        ),
        out("validate", experiment.dataset),
        out("fingerprint", name),
        *([] if kind == "train" else [out("train", name)]),
        *(each for each in starts if not each.is_absolute()),
    ]
