"""The flow of the `gpu` pool: run one stage on the files that it is sent, and send back its own.

It works in a scratch folder, so the worker's checkout needs no data, and is left as it is.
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
from prefect import flow, get_client
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

from dplib.errors import InputError
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.paths import DATA, out
from flows.beacon import HEARTBEAT, Beacon, Silence
from flows.parcels import Parcel, pack, unpack
from flows.processes import ends_within, running
from tasks import signals

_ABANDONED = "the flow that sent it no longer waits for it"


@flow(name="dplib-stage", flow_run_name="{stage}", persist_result=False)
def one_stage(
    stage: str, inputs: Parcel, beacon: str, patience: float, remote: str | None = None
) -> State[None]:
    """Started by the flow `dplib`, for a stage that needs a GPU. Not for use by hand."""
    kind, _, name = stage.partition("@")
    try:
        with _scratch(flow_run.id) as scratch, _beating(UUID(flow_run.id)):
            sender = Beacon(named_ledger().store, beacon)
            silence = Silence(first := _first_sign(sender))
            folder = _lay_out(scratch / "workspace", inputs, remote)
            while (sign := sender.read()) == first and silence.after(sign) <= patience:
                time.sleep(0.5)
            if sign in (first, None):
                return Failed(message=_ABANDONED)
            env = {"DVC_ROOT": str(Path.cwd()), signals.FOLDER: str(scratch)}
            with running(["tasks", kind, name], env, cwd=folder) as process:
                while not ends_within(process, HEARTBEAT):
                    if (sign := sender.read()) is None or silence.after(sign) > patience:
                        return Failed(message=_ABANDONED)
            if not process.returncode:
                return Completed(message=json.dumps(pack([out(kind, name)], folder, remote)))
            if refusal := signals.refusal_in(scratch):
                return Failed(name=refusal.kind, message=refusal.message)
    except InputError as error:
        return Failed(name=signals.REFUSED, message=f"on the GPU worker, {error}")
    return Failed(message="it crashed; the GPU worker's output has the cause")


def _first_sign(sender: Beacon) -> bytes:
    if (sign := sender.read()) is None:
        raise InputError(
            f"the ledger {sender.store} is not the one that the flow uses, or the flow has "
            "ended; give every worker the same DPLIB_LEDGER"
        )
    return sign


@contextmanager
def _scratch(name: str) -> Iterator[Path]:
    """A new folder. Those that killed runs have left hold private tables, and are removed."""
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


def _lay_out(top: Path, inputs: Parcel, remote: str | None) -> Path:
    """A workspace of the inputs, with links to this checkout's code and other files."""
    # Deep enough for a start like ../public/release/main.
    depth = max(Path(os.path.normpath(path)).parts.count("..") for path in inputs)
    folder = top.joinpath(*["within"] * depth)
    unpack(inputs, folder, remote)
    for entry in Path.cwd().iterdir():
        # Through a link, data/ would have another path, and the ledger goes by paths too.
        if not ((folder / entry.name).exists() or entry.name in (DATA.name, ".git", ".dvc")):
            (folder / entry.name).symlink_to(entry)
    return folder


@contextmanager
def _beating(run: UUID) -> Iterator[None]:
    """Touch the flow run every few seconds. That of a killed worker would stay `Running`."""
    over = Event()

    def beat() -> None:
        with get_client(sync_client=True) as client:
            while not over.wait(HEARTBEAT):
                with suppress(httpx.HTTPError):
                    client.update_flow_run(run, flow_version=str(time.time()))

    Thread(target=copy_context().run, args=(beat,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
