"""Start programs of this environment, and stop them with all that they have started."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_GRACE = 15  # seconds; Prefect's workers can outlive SIGTERM by minutes


@contextmanager
def running(
    module: list[str], env: Mapping[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Run `python -m MODULE ...`, at most until the block ends."""
    # Stages say `python`, which has to be this one, activated or not.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path, **(env or {})}
    command = [sys.executable, "-m", *module]
    with subprocess.Popen(command, env=environment, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                _stop(psutil.Process(process.pid))


def ends_within(process: subprocess.Popen[str], seconds: float) -> bool:
    """Wait at most `seconds` for a process, and return whether it has ended."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _stop(root: psutil.Process) -> None:
    family = [root, *root.children(recursive=True)]
    for signal in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                signal(process)
        _, family = psutil.wait_procs(family, _GRACE)
