"""Let the stages of one `dvc repro` share their imports, which are most of a small pipeline's time.

The first stage starts a server, which only imports libraries and forks. Each stage then runs in a
new child of it, on the standard streams of the process that DVC started. That process waits, and
passes on the exit status. The child dies with either of them, and the server ends with DVC.

Wherever the server cannot be used, the stage runs in the process that DVC started.
"""

import ctypes
import gc
import json
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from select import select

from tasks import signals

SWITCH_OFF = "DPLIB_NO_FORK"

_STREAMS = [0, 1, 2]
_IDLE = 30  # seconds, after which the server ends, since a program that calls DVC may live on
_CHANGING = ("DVC_STAGE", "_")  # the variables that differ from stage to stage
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA may not survive a fork
_SET_PARENT_DEATH_SIGNAL = 1  # for prctl
_STARTED = b"!"

# None of these may load polars, whose threads would be missing in a child.
_SETTINGS = ["dplib.stages.fingerprint"]
_TORCH = [*_SETTINGS, "dplib.training.checkpoints", "dplib.privacy.accountants.prv", "scipy.signal"]
_PRELOADED = {"setup": [], "train": _TORCH, "evaluate": _TORCH, "release": _TORCH}


def fork_stage() -> None:
    """Return in the process that is to run the stage in `sys.argv`. Any other process exits."""
    if not _is_wanted():
        return
    try:
        address = _address(dvc := _dvc_process())
        if _start_server(address, dvc):
            return
    except OSError:
        return
    if (status := _ask_server(address)) is not None:
        os._exit(status if status >= 0 else 128 - status)


def _ask_server(address: bytes) -> int | None:
    """Have the server run this stage, and return its status, or None if it did not start."""
    request = json.dumps([sys.argv, os.environ["DVC_STAGE"]]).encode()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        try:
            if server.connect_ex(address) or not _is_own(server):
                return None
            socket.send_fds(server, [request], _STREAMS)
            if server.recv(1) != _STARTED:
                return None
        except OSError:
            return None
        except KeyboardInterrupt:
            return -signal.SIGINT
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the child too
        return int(server.recv(16) or -signal.SIGKILL)


def _is_wanted() -> bool:
    """Only under a plain `dvc repro`. A flow starts DVC anew for each stage, and gains nothing."""
    return (
        sys.platform == "linux"
        and sys.orig_argv[1:3] == ["-m", "tasks"]
        and "DVC_STAGE" in os.environ
        and not any(map(os.environ.get, (SWITCH_OFF, signals.FOLDER, "TORCHELASTIC_RUN_ID")))
        and not any(Path(each).exists() for each in _GPU_DRIVERS)
    )


def _dvc_process() -> int:
    """The parent's id, or the grandparent's if DVC's shell has stayed in between."""
    parent, command = Path(f"/proc/{os.getppid()}"), " ".join(["python", *sys.orig_argv[1:]])
    if (parent / "cmdline").read_bytes().split(b"\0")[-2:-1] != [os.fsencode(command)]:
        return os.getppid()
    return int((parent / "stat").read_bytes().rpartition(b")")[2].split()[1])


def _address(dvc: int) -> bytes:
    """A socket's name, with no file. Stages share it only if all that they inherit is equal."""
    variables = sorted(each for each in os.environ.items() if each[0] not in _CHANGING)
    places = [Path(each).stat().st_ino for each in (".", "/proc/self/ns/pid")]
    process = os.getuid(), os.getpgrp(), os.nice(0), os.sched_getaffinity(0), sys.executable
    digest = sha256(ascii([dvc, Path.cwd(), places, process, variables]).encode())
    return f"\0dplib-{digest.hexdigest()}".encode()


def _is_own(connection: socket.socket) -> bool:
    """Whether the other end is this user's. Anyone on the host could use the socket's name."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", peer)[1] == os.getuid()


def _start_server(address: bytes, dvc: int) -> bool:
    """Start it, unless it is running. Returns False here, and later True in each stage's child."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(address)
        except OSError:
            return False
        listener.listen()
        dvc_ended = os.pidfd_open(dvc)
        if os.fork():
            os.close(dvc_ended)
            return False
        # The server must never fall through into a stage, nor keep DVC's pipes open.
        with suppress(BaseException):
            nowhere = os.open(os.devnull, os.O_RDWR)
            while True:
                for stream in _STREAMS:
                    os.dup2(nowhere, stream)
                if select([listener.fileno(), dvc_ended], [], [], _IDLE)[0] != [listener.fileno()]:
                    break
                with listener.accept()[0] as client:
                    if _is_own(client) and _serve(client):
                        return True
        os._exit(1)


def _serve(client: socket.socket) -> bool:
    """Run a stage in a child. Returns True there, and False in the server once it has ended."""
    request, streams, *_ = socket.recv_fds(client, 2**16, len(_STREAMS))
    arguments, os.environ["DVC_STAGE"] = json.loads(request)
    for received, stream in zip(streams, _STREAMS, strict=True):
        os.dup2(received, stream)
        os.close(received)
    # After an error the server ends, and the client meets that error in its own process.
    for module in _PRELOADED.get(arguments[1], _SETTINGS):
        __import__(module)
    if "polars" in sys.modules:
        os._exit(1)
    gc.freeze()  # or a child's collector would copy every page
    sys.stdout.flush()
    server = os.getpid()
    if not (child := os.fork()):
        _become_stage(arguments, server)
        client.send(_STARTED)  # until then, the client may still run the stage itself
        return True

    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    child_ended = os.pidfd_open(child)
    if child_ended not in select([client.fileno(), child_ended], [], [])[0]:
        os.kill(child, signal.SIGKILL)  # the client has gone
    os.close(child_ended)
    client.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
    signal.signal(signal.SIGINT, interrupt)
    return False


def _become_stage(arguments: list[str], server: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    if os.getppid() != server:  # it ended before that was set
        os._exit(1)
    sys.argv = arguments
    # Or every stage would draw the same numbers. dplib's own noise never comes from these.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if random := sys.modules.get("numpy.random"):
        random.seed()
