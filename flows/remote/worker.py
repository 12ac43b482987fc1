"""The flow of the `gpu` pool: run one stage on the files that it is sent, and send back outputs.

It works in a scratch folder, so the worker's checkout needs no data and is left unchanged.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from threading import Event, Thread
from uuid import UUID

import httpx
from filelock import FileLock, Timeout
from prefect import flow, get_client, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

from dplib.errors import InputError
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.paths import DATA, out
from flows.processes import ends_within, running
from flows.remote.file_transfer import Manifest, download, upload
from flows.remote.heartbeat import INTERVAL, Heartbeat, Watchdog
from tasks import signals

_ABANDONED = "the flow that sent it no longer waits for it"


@flow(name="dplib-stage", flow_run_name="{stage}", persist_result=False)
def one_stage(
    stage: str, inputs: Manifest, beacon: str, patience: float, remote: str | None = None
) -> State[None]:
    """Run a stage that needs a GPU. The flow `dplib` starts this; do not start it by hand."""
    # `beacon` names the heartbeat. Deployments on a server have the parameters' names stored.
    kind, _, name = stage.partition("@")
    try:
        with _scratch(flow_run.id) as scratch, _beating(UUID(flow_run.id)):
            heartbeat = Heartbeat(named_ledger(), beacon)
            watchdog = Watchdog(first := _first_beat(heartbeat))
            folder = _lay_out(scratch / "workspace", inputs, remote)
            while (beat := heartbeat.read()) == first and watchdog.silence(beat) <= patience:
                time.sleep(0.5)
            if beat in (first, None):
                return Failed(message=_ABANDONED)
            env = {"DVC_ROOT": str(Path.cwd()), signals.FOLDER: str(scratch)}
            (scratch / signals.WANTS_GPU).touch()
            on_cpu = False
            with running(["tasks", kind, name], env, cwd=folder) as process:
                while not ends_within(process, INTERVAL):
                    on_cpu = on_cpu or _warn_of_no_gpu(stage, scratch)
                    if (beat := heartbeat.read()) is None or watchdog.silence(beat) > patience:
                        return Failed(message=_ABANDONED)
            on_cpu = on_cpu or _warn_of_no_gpu(stage, scratch)
            if not process.returncode:
                outputs = json.dumps(upload([out(kind, name)], folder, remote))
                return Completed(
                    name=signals.RAN_ON_CPU if on_cpu else "Completed", message=outputs
                )
            if refusal := signals.refusal_in(scratch):
                return Failed(name=refusal.kind, message=refusal.message)
    except InputError as error:
        return Failed(name=signals.REFUSED, message=f"on the GPU worker, {error}")
    return Failed(message="it crashed; the GPU worker's output has the cause")


def _warn_of_no_gpu(stage: str, scratch: Path) -> bool:
    """Whether the stage has found no GPU. If so, the run's log says it."""
    if is_missing := (scratch / signals.NO_GPU).exists():
        get_run_logger().warning("%s: %s", stage, signals.NO_GPU_WARNING)
    return is_missing


def _first_beat(heartbeat: Heartbeat) -> bytes:
    if (beat := heartbeat.read()) is None:
        raise InputError(
            f"the ledger {heartbeat.ledger} is not the one that the flow uses, or the flow has "
            "ended; give every worker the same DPLIB_LEDGER"
        )
    return beat


@contextmanager
def _scratch(name: str) -> Iterator[Path]:
    """Give a new folder, and remove any that killed runs left, since they hold private tables."""
    folder = out("jobs", name).absolute()
    for lock in folder.parent.glob("*.lock"):
        with suppress(Timeout), FileLock(lock, timeout=0):
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink(missing_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _lay_out(top: Path, inputs: Manifest, remote: str | None) -> Path:
    """Make a workspace from the inputs, with links to this checkout's code and other files."""
    # The folder must be deep enough for an input like ../public/release/main.
    depth = max(Path(os.path.normpath(path)).parts.count("..") for path in inputs)
    folder = top.joinpath(*["within"] * depth)
    download(inputs, folder, remote)
    for entry in Path.cwd().iterdir():
        # Through a link, data/ would have another path, and the ledger knows data by its path.
        if not ((folder / entry.name).exists() or entry.name in (DATA.name, ".git", ".dvc")):
            (folder / entry.name).symlink_to(entry)
    return folder


@contextmanager
def _beating(run: UUID) -> Iterator[None]:
    """Update the flow run every few seconds, since a killed worker's run would stay `Running`."""
    over = Event()

    def beat() -> None:
        with get_client(sync_client=True) as client:
            while not over.wait(INTERVAL):
                with suppress(httpx.HTTPError):
                    client.update_flow_run(run, flow_version=str(time.time()))

    Thread(target=copy_context().run, args=(beat,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
