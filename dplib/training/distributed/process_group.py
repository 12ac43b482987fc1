"""The processes of one training: how they start under torchrun, talk, and end together.

Messages are safetensors, which hold no code, and go over gloo, which notices at once that a process
is gone. Weights and sums go over NCCL where they lie on GPUs. Nothing is encrypted.
"""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from hashlib import sha256
from itertools import count, groupby
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from dplib.errors import InputError
from dplib.training.weights import to_bytes

Message = dict[str, Tensor]

_TO_MEET = timedelta(minutes=10)
# These matter only where a host vanishes without a word. Process 0 may pre-train for hours.
_FOR_AN_ANSWER, _FOR_PROCESS_0 = timedelta(hours=1), timedelta(days=1)
_BUCKET = 2**24  # values that are copied into one message
_LOOPBACK_INTERFACE = 1

_meetings = count()  # so that a second training never reads the first one's addresses
_LOOPBACK = "127.0.0.1"
_LAUNCHER = "DPLIB_LAUNCHER_PID"
_LAST_WORDS = 10  # seconds, in which the first process to fail says why, and torchrun ends the rest


class Stopped(InputError):
    """Another process of the training failed first, or is gone."""


class ProcessGroup:
    """The processes of one training. Process 0 is the main one. A group of one sends nothing."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank, self.size, self._store = rank, size, store
        self._groups: dict[str, Any] = {}  # by the type of device

    @property
    def is_main(self) -> bool:
        """Whether this is process 0."""
        return self.rank == 0

    def send(self, messages: Sequence[Message]) -> None:
        """On process 0, send each other process its own message."""
        for rank, message in zip(range(1, self.size), messages, strict=True):
            self._send(rank, message)

    def recv(self) -> Message:
        """On another process, receive the next message from process 0."""
        return self._receive(0)

    def send_to_main(self, message: Message) -> None:
        """On another process, send a message to process 0."""
        self._send(0, message)

    def gather(self) -> list[Message]:
        """On process 0, receive the next message from each other process."""
        return [self._receive(rank) for rank in range(1, self.size)]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with that of process 0. All processes call this."""
        self._in_buckets("broadcast", tensors, keep=not self.is_main)

    def reduce(self, tensors: Iterable[Tensor]) -> None:
        """Sum each tensor over the processes, into that of process 0. All call this."""
        self._in_buckets("reduce", tensors, keep=self.is_main)

    def assert_same(self, subject: str, parts: Iterable[object]) -> None:
        """Refuse unless all processes pass the same `parts`, which are tensors or plain values."""
        if self.size == 1:
            return
        own = digest(parts)
        if not self.is_main:
            return self.send_to_main({"digest": own})
        for rank, answer in enumerate(self.gather(), 1):
            if not torch.equal(answer["digest"], own):
                raise InputError(
                    f"processes 0 and {rank} differ in their {subject}; start every process with "
                    "the same code, seed, settings and whole data, which dplib shares out itself"
                )

    def _send(self, rank: int, message: Message) -> None:
        content = as_tensor(to_bytes(message))
        for part in (torch.tensor([len(content)]), content):
            self._call("cpu", "send", [part], rank, 0)

    def _receive(self, rank: int) -> Message:
        size = torch.zeros(1, dtype=torch.int64)
        self._call("cpu", "recv", [size], rank, 0)
        content = torch.empty(int(size), dtype=torch.uint8)
        self._call("cpu", "recv", [content], rank, 0)
        return safetensors.torch.load(as_bytes(content))

    @torch.no_grad()
    def _in_buckets(self, operation: str, tensors: Iterable[Tensor], keep: bool) -> None:
        for bucket in _buckets(tensors) if self.size > 1 else ():
            flat = torch.cat([each.flatten() for each in bucket])
            self._call(flat.device.type, operation, flat, 0)
            if keep:
                pieces = flat.split([each.numel() for each in bucket])
                for each, piece in zip(bucket, pieces, strict=True):
                    each.copy_(piece.view(each.shape))

    def _call(self, device: str, operation: str, *given: Any) -> None:
        try:
            if device not in self._groups:
                self._groups[device] = self._connect(device)
            getattr(self._groups[device], operation)(*given).wait()
        except RuntimeError as error:
            raise self._stopped() from error

    def _connect(self, device: str) -> Any:
        """Make a group of our own, since the user's program may use torch's default one."""
        place = (dist.PrefixStore(device, self._store), self.rank, self.size)
        patience = _FOR_AN_ANSWER if self.is_main else _FOR_PROCESS_0
        if device == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = patience
            return dist.ProcessGroupNCCL(*place, options)
        return dist.ProcessGroupGloo(*place, patience)

    def _leave(self) -> None:
        """Wait until every process has all that was sent to it, and then close NCCL in order.

        NCCL's `wait` only orders the GPU's work. A group that is merely dropped is aborted, perhaps
        with the final weights still on their way.
        """
        if nccl := self._groups.get("cuda"):
            torch.cuda.synchronize()
        self._call("cpu", "barrier")
        if nccl:
            nccl.shutdown()

    def _meet(self) -> None:
        self._store.set(f"here/{self.rank}", "")
        try:
            self._store.wait([f"here/{rank}" for rank in range(self.size)], _TO_MEET)
        except RuntimeError as error:
            raise InputError(
                f"not all {self.size} processes of torchrun came to this training within "
                f"{_TO_MEET.seconds // 60} minutes; start it in every one, or pass `processes=1` "
                "to a `fit` that one process runs alone"
            ) from error
        self._call("cpu", "barrier")

    def _fails_first(self, error: BaseException) -> bool:
        """Tell the others of an error. An unknown one is only named, as it may quote data."""
        reason = str(error) if isinstance(error, InputError | OSError) else type(error).__name__
        word = f"process {self.rank} of {self.size} stopped the training: {reason}"
        with suppress(RuntimeError):  # the store went with its host
            return bool(self._store.compare_set("failure", "", word) == word.encode())
        return True

    def _stopped(self) -> Stopped:
        with suppress(RuntimeError):
            if self._store.check(["failure"]):
                return Stopped(self._store.get("failure").decode())
        return Stopped(
            "a process of the training is gone or cannot be reached; see that its host is up and "
            "has memory to spare, and start the training again"
        )


def torchrun_size() -> int:
    """How many processes torchrun started, this one among them; 0 if it did not start this one."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def loopback_settings() -> dict[str, str]:
    """The environment that keeps gloo and NCCL off the network."""
    interface = socket.if_indextoname(_LOOPBACK_INTERFACE)
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


@contextmanager
def init_distributed() -> Iterator[ProcessGroup]:
    """Join all the processes of torchrun, or run alone. They leave together, or all raise.

    The first process to fail raises its own error, and the others raise `Stopped`.
    """
    size = torchrun_size()
    if size <= 1:
        yield ProcessGroup()
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):  # one host
        for name, interface in loopback_settings().items():
            os.environ.setdefault(name, interface)
    meeting = f"dplib/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
    group = ProcessGroup(
        int(os.environ["RANK"]), size, dist.PrefixStore(meeting, _torchrun_store())
    )
    try:
        group._meet()
        yield group
        group._leave()
    except BaseException as error:
        if isinstance(error, Stopped) or group._fails_first(error):
            raise
        raise group._stopped() from error
    finally:
        group._groups.clear()  # which closes their connections, and so wakes whoever waits


def as_tensor(content: bytes) -> Tensor:
    """Bytes as a part of a message."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def as_bytes(part: Tensor) -> bytes:
    """The inverse of `as_tensor`."""
    return part.numpy().tobytes()


@cache
def _torchrun_store() -> Any:
    return next(dist.rendezvous("env://", timeout=_TO_MEET))[0]


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    for _, alike in groupby(tensors, key=lambda each: each.dtype):
        bucket, room = list[Tensor](), _BUCKET
        for each in alike:
            if bucket and each.numel() > room:
                yield bucket
                bucket, room = [], _BUCKET
            bucket.append(each)
            room -= each.numel()
        yield bucket


def digest(parts: Iterable[object]) -> Tensor:
    """The SHA-256 of tensors and plain values."""
    hashed = sha256()
    for part in parts:
        if isinstance(part, Tensor):
            flat = torch.empty(part.numel(), dtype=part.dtype).copy_(part.detach().flatten())
            hashed.update(flat.view(torch.uint8).numpy().data if len(flat) else b"")
            part = part.shape, part.dtype
        hashed.update(repr(part).encode())
    return as_tensor(hashed.digest())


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
