"""Have a worker of the `gpu` pool run a stage, and bring its outputs here."""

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
from dplib.workspace.ledgers import open_to_charge
from dplib.workspace.paths import out
from dplib.workspace.stamp import STAMP
from flows.beacon import HEARTBEAT, Beacon, Silence
from flows.parcels import pack, unpack
from tasks.signals import OVER_BUDGET, REFUSED, Failure

NO_WORKER, CRASHED = "NoWorker", "Crashed"

_STARTUP = 120  # seconds more for a run that has not begun, and so cannot yet be heard from


@dataclass
class GpuPool:
    """The workers behind a deployment of `one_stage`.

    `patience` is how many seconds they may be offline, or one that has a stage may be silent.
    """

    deployment: str
    remote: str | None
    patience: float
    stopping: Event
    _is_deserted: bool = False  # so that each stage does not wait out the same absence

    def run(self, stage: str) -> Failure | None:
        """Run a stage there. Its outputs are in place, unless this says why not."""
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
            inputs, beacon = pack(_inputs(kind, name), Path(), self.remote), Beacon(ledger.store)
            job: dict[str, Any] = {"stage": stage, "inputs": inputs, "beacon": beacon.name}
            job |= {"patience": self.patience, "remote": self.remote}
            beacon.flash()
            try:
                label = f"{stage} in {pool}"
                run = run_deployment(
                    self.deployment, parameters=job, flow_run_name=label, timeout=0
                )
                assert isinstance(run, FlowRun)  # it is a coroutine only in async code
                return self._follow(client, run, pool, beacon)
            finally:
                beacon.put_out()  # which stops a worker that still has the stage

    def _follow(
        self, client: SyncPrefectClient, run: FlowRun, pool: str, beacon: Beacon
    ) -> Failure | None:
        def give_up(ended: Callable[..., State[None]], kind: str, why: str) -> Failure:
            client.set_flow_run_state(run.id, ended(message=why), force=True)
            return Failure(kind, why)

        silence, offline = Silence(run.updated), Silence(None)
        while not self.stopping.wait(HEARTBEAT):
            beacon.flash()
            run = client.read_flow_run(run.id)
            state = run.state
            assert state
            if state.is_completed():
                unpack(json.loads(state.message or ""), Path(), self.remote)
                return None
            if state.is_final():
                is_refusal = state.name in (REFUSED, OVER_BUDGET) or state.is_cancelled()
                kind = str(state.name) if is_refusal else CRASHED
                return Failure(kind, state.message or f"its run in the pool {pool} was {kind}")
            if not state.is_scheduled():
                if silence.after(run.updated) > self.patience + _STARTUP * state.is_pending():
                    return give_up(Crashed, CRASHED, f"its worker in the pool {pool} fell silent")
            elif _is_online(client, pool):  # and busy
                self._is_deserted, offline = False, Silence(None)
            elif self._is_deserted or offline.after(None) > self.patience:
                self._is_deserted = True
                why = (
                    f"no worker of the pool {pool} is online; start one in a checkout with "
                    f"`prefect worker start --pool {pool} --limit 1`, or set `runtime.device: cpu`"
                )
                return give_up(Cancelled, NO_WORKER, why)
        return give_up(Cancelled, "Cancelled", "the flow was stopped")


def _is_online(client: SyncPrefectClient, pool: str) -> bool:
    return client.read_work_pool(pool).status == WorkPoolStatus.READY


def _inputs(kind: str, name: str) -> list[Path]:
    """All that the stage reads. That is more than DVC watches, which is what may retrain."""
    params = planned()
    experiment = params.experiments[name]
    # Every data set's marks tell which share a budget. Public records are checked against all.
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
