"""Runs a command under torchrun, so that all processes end together and with one message."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import torch.distributed as dist

from dplib.errors import InputError
from dplib.training.distributed.process_group import (
    ProcessGroup,
    Stopped,
    init_distributed,
    loopback_settings,
    torchrun_size,
)

_LOOPBACK = "127.0.0.1"
_LAUNCHER = "DPLIB_LAUNCHER_PID"
_LAST_WORDS = 10  # seconds, in which the first process to fail says why, and torchrun ends the rest


def launch(processes: int, arguments: Sequence[str]) -> None:
    """Run `python ARGUMENTS` in several processes on this host, as torchrun would."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    for name in logging.root.manager.loggerDict:
        if name.startswith("torch.distributed."):  # its account of a failure would bury ours
            logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.update(loopback_settings())  # whatever was exported for work across hosts
    os.environ[_LAUNCHER] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(_cores() // processes, 1)))
    # Whatever address torchrun is given, it listens on all. But it takes a store that is there.
    listener = socket.create_server((_LOOPBACK, 0))
    store = dist.TCPStore(
        _LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    with TemporaryDirectory(prefix="dplib-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=processes,
            logs_specs=DefaultLogsSpecs(logs),
            run_id="dplib",
            rdzv_backend="static",
            rdzv_endpoint=f"{_LOOPBACK}:{store.port}",
            rdzv_configs={"rank": 0},
            local_addr=_LOOPBACK,
            max_restarts=0,
        )
        try:
            elastic_launch(config, sys.executable)(*arguments)
        except SignalException as error:
            sys.exit(128 + error.sigval)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode > 0:  # it has said why
                sys.exit(failure.exitcode)
            raise InputError(
                f"process {rank} of {processes} was ended by {failure.signal_name()}; if memory "
                "ran out, lower `runtime.processes` or `runtime.microbatch_size`, and run again"
            ) from None


@contextmanager
def as_one_command() -> Iterator[ProcessGroup]:
    """Keep a process group for a program's whole life, so that no process outlives torchrun."""
    if torchrun_size():
        launcher = int(os.environ.get(_LAUNCHER, os.getppid()))
        threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()
        if os.environ["RANK"] != "0":
            signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with init_distributed() as group:
            yield group
    except Stopped:
        time.sleep(_LAST_WORDS)
        raise


def _end_with(launcher: int) -> None:
    """Exit when the launcher does. torchrun gives each process a session, so no signal would."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
