"""Have a worker of the `gpu` pool run a stage, and bring its outputs here."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, WorkPoolStatus
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from dplib.workspace.accounts import account_of, open_ledger
from dplib.workspace.paths import out
from flows.parcels import pack, unpack
from tasks.plan import planned
from tasks.signals import OVER_BUDGET, REFUSED, Failure

NO_WORKER, CRASHED = "NoWorker", "Crashed"

_POLL = 1.0  # seconds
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
    _last_online: float = field(default_factory=time.monotonic)

    def run(self, stage: str) -> Failure | None:
        """Run a stage there. Its outputs are in place, unless this says why not."""
        kind, _, name = stage.partition("@")
        with get_client(sync_client=True) as client:
            try:
                pool = client.read_deployment_by_name(self.deployment).work_pool_name or ""
            except ObjectNotFound:
                remedy = "run `python -m flows.deploy`"
                return Failure(NO_WORKER, f"there is no deployment {self.deployment}; {remedy}")
            params, ledger = planned(), open_ledger()
            ledger.declare(account_of(params, params.experiments[name].dataset))
            parameters = {
                "stage": stage,
                "inputs": pack(_inputs(kind, name), Path(), self.remote),
                "witness": ledger.witnesses()[-1],
                "remote": self.remote,
            }
            if client.read_work_pool(pool).status != WorkPoolStatus.READY:
                get_run_logger().warning("No worker of the pool %s is online for %s", pool, stage)
            run = run_deployment(self.deployment, parameters=parameters, timeout=0, _sync=True)
            return self._follow(client, run, pool)

    def _follow(self, client: SyncPrefectClient, run: FlowRun, pool: str) -> Failure | None:
        heard, updated = time.monotonic(), run.updated
        while not self.stopping.wait(_POLL):
            run, now = client.read_flow_run(run.id), time.monotonic()
            state = run.state
            assert state
            if state.is_completed():
                unpack(json.loads(state.message or ""), Path(), self.remote)
                return None
            if state.is_final():
                is_refusal = state.name in (REFUSED, OVER_BUDGET) or state.is_cancelled()
                kind = str(state.name) if is_refusal else CRASHED
                return Failure(kind, state.message or f"its run in the pool {pool} was {kind}")
            if state.is_scheduled() or run.updated != updated:
                heard, updated = now, run.updated
            if client.read_work_pool(pool).status == WorkPoolStatus.READY:
                self._last_online = now
            if now - heard > self.patience + (_STARTUP if state.is_pending() else 0):
                why = f"its worker in the pool {pool} was silent for {self.patience:g} seconds"
                client.set_flow_run_state(run.id, Crashed(message=why), force=True)
                return Failure(CRASHED, why)
            if state.is_scheduled() and now - self._last_online > self.patience:
                why = (
                    f"no worker of the pool {pool} is online; start one in a checkout with "
                    f"`prefect worker start --pool {pool} --limit 1`, or set `runtime.device: cpu`"
                )
                client.set_flow_run_state(run.id, Cancelled(message=why), force=True)
                return Failure(NO_WORKER, why)
        client.set_flow_run_state(run.id, Cancelled(message="its flow was stopped"), force=True)
        return Failure("Cancelled", "the flow was stopped")


def _inputs(kind: str, name: str) -> list[Path]:
    """All that the stage reads. That is more than DVC watches, which is what may retrain."""
    params = planned()
    experiment = params.experiments[name]
    # Every data set's marks tell which share a budget. Public records are checked against all.
    whole = params.datasets[experiment.dataset].public_path and kind == "train"
    starts = [Path(each).expanduser() for each in experiment.starts]
    return [
        Path("data.dvc"),
        out("plan") / "params.json",
        out("plan", "train") / f"{name}.json",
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
