"""The flow of the `gpu` pool: run one stage on the files that it is sent, and send back its own.

It works in a scratch folder, so the worker's checkout needs no data, and is left as it is.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from uuid import UUID

import httpx
from prefect import flow, get_client
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State

from dplib.errors import InputError
from dplib.workspace.accounts import named_ledger
from dplib.workspace.paths import DATA, out
from flows.parcels import Parcel, pack, unpack
from flows.processes import running
from tasks import signals

HEARTBEAT = 5  # seconds


@flow(name="dplib-stage", flow_run_name="{stage}", persist_result=False)
def one_stage(stage: str, inputs: Parcel, witness: str, remote: str | None = None) -> State[None]:
    """Started by the flow `dplib`, for a stage that needs a GPU. Not for use by hand."""
    kind, _, name = stage.partition("@")
    out("jobs").mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=out("jobs")) as scratch, _beating(UUID(flow_run.id)):
            _check_ledger(witness)
            told = Path(scratch).absolute()
            folder = _lay_out(told / "workspace", inputs, remote)
            env = {"DVC_ROOT": str(Path.cwd()), signals.FOLDER: str(told)}
            with running(["tasks", kind, name], env, cwd=folder) as process:
                if not process.wait():
                    return Completed(message=json.dumps(pack([out(kind, name)], folder, remote)))
            if refusal := signals.refusal_in(told):
                return Failed(name=refusal.kind, message=refusal.message)
    except InputError as error:
        return Failed(name=signals.REFUSED, message=f"on the GPU worker, {error}")
    return Failed(message="it crashed; the GPU worker's output has the cause")


def _check_ledger(witness: str) -> None:
    if witness not in (ledger := named_ledger()).witnesses():
        raise InputError(
            f"the ledger {ledger.path} is not the one that the flow uses; give every worker the "
            "same DPLIB_LEDGER"
        )


def _lay_out(top: Path, inputs: Parcel, remote: str | None) -> Path:
    """A workspace of the inputs, with links to this checkout's code and other files."""
    paths = [Path(os.path.normpath(each)) for each in inputs]
    # Deep enough for a start like ../public/release/main.
    folder = top.joinpath(*["within"] * max(path.parts.count("..") for path in paths))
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
        while not over.wait(HEARTBEAT):
            with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
                client.update_flow_run(run, flow_version=str(time.time()))

    Thread(target=copy_context().run, args=(beat,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
