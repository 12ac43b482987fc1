"""Run one stage as a Prefect task. It goes through DVC, so `dvc repro` shares its cache.

A stage's output stays out of Prefect, which gets only names and refusals.
"""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed, State

from dplib.errors import InputError
from flows.processes import ends_within, running
from flows.remote.dispatch import CRASHED
from tasks import signals
from tasks.signals import Failure

_RETRY_AFTER = (5, 30)  # seconds


@dataclass(frozen=True)
class Job:
    """A command for `python -m`. If given, `dispatch` runs its stage on another worker."""

    command: list[str]
    stopping: Event
    dispatch: Callable[[], Failure | None] | None = None

    def attempt(self) -> Failure | None:
        """Run the command once. Returns the failure, if any."""
        with TemporaryDirectory() as name:
            folder, failure = Path(name), None
            if self.dispatch:
                (folder / signals.ELSEWHERE).touch()
            with running(self.command, {signals.FOLDER: name}, stdin=subprocess.PIPE) as process:
                assert process.stdin
                while not (ends_within(process, 0.1) or self.stopping.is_set()):
                    # DVC starts the stage only if it must, and records what then appears.
                    is_waiting = (folder / signals.WAITING).exists() and not process.stdin.closed
                    if self.dispatch and is_waiting:
                        failure = _catching_errors(self.dispatch)
                        process.stdin.write("" if failure else signals.DELIVERED)
                        process.stdin.close()
            if process.returncode == 0 and not self.stopping.is_set():
                return None
            crashed = Failure(
                CRASHED, "it crashed or was killed; the worker's output has the cause"
            )
            return failure or signals.refusal_in(folder) or crashed


def dvc_command(*arguments: str) -> list[str]:
    """Build a DVC command that waits for the lock, since several run side by side."""
    return ["dvc", "--wait-for-lock", *arguments]


@task(task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def run_stage(name: str, job: Job | None) -> State[None]:
    """Run a job, or note that a stage needs none.

    A crash is tried again, and a training then continues under its charge. A refusal is not.
    """
    if not job:
        return Completed(name="Cached")
    failure = job.attempt()
    for delay in _RETRY_AFTER:
        if failure and failure.kind == CRASHED and not job.stopping.is_set():
            get_run_logger().warning("%s: %s. Trying again in %d s", name, failure.message, delay)
            failure = failure if job.stopping.wait(delay) else job.attempt()
    return Failed(name=failure.kind, message=failure.message) if failure else Completed()


def _catching_errors(dispatch: Callable[[], Failure | None]) -> Failure | None:
    try:
        return dispatch()
    except InputError as error:
        return Failure(signals.REFUSED, str(error))
    except Exception as error:  # a remote, the ledger's server or Prefect's can fail in any way
        cause = str(error) if isinstance(error, ConnectionError) else type(error).__name__
        return Failure(CRASHED, f"handing it to a GPU worker failed ({cause})")
