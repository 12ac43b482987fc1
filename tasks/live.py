"""Show a training's curves in MLflow while it runs.

A process of its own talks to the tracker, so that one that is slow or down never holds up a step.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from dplib.evaluation.diagnostics import summarize
from tasks.tracker import open_tracker

if TYPE_CHECKING:
    from dplib.training.diagnostics import History

_SHORTEST = 20.0  # seconds; a shorter training is over before MLflow has loaded
_INTERVAL = 2.0  # seconds between points
_LAST_WORDS = 30  # seconds that the last points may take
_CURVES = ("loss", "total_norm_p50", "total_norm_p99", "clip_rate")
_END = "end\n"


@contextmanager
def live_curves(name: str, training_id: str, began: float) -> Iterator[Callable[["History"], None]]:
    """Gives the function to call after each step."""
    sender = _Sender([name, training_id, str(began)])
    try:
        yield sender.show
        sender.send(_END)
    finally:
        sender.close()


class _Sender:
    def __init__(self, arguments: list[str]) -> None:
        self.command = [sys.executable, "-m", "tasks", "live", *arguments]
        self.process: subprocess.Popen[bytes] | None = None
        self.began = self.due = time.monotonic()
        self.lines: list[str] = []

    def show(self, history: "History") -> None:
        """Every so often, send the figures of the latest step."""
        if (now := time.monotonic()) < self.due or not history.pieces:
            return
        self.due = now + _INTERVAL
        latest = {column: pieces[-1].numpy() for column, pieces in history.pieces.items()}
        if figures := summarize(latest, clip_norm=1.0):  # `kept` tells what was clipped
            point = {key: figures[key] for key in _CURVES}
            self.send(json.dumps([int(latest["step"][-1]) + 1, point]) + "\n")

    def send(self, line: str) -> None:
        self.lines.append(line)
        with suppress(OSError):  # a pipe that is full or broken costs points, and nothing else
            if not self.process and line != _END and time.monotonic() - self.began >= _SHORTEST:
                quiet = subprocess.DEVNULL
                self.process = subprocess.Popen(
                    self.command, bufsize=0, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
                )
            if self.process and (pipe := self.process.stdin):
                os.set_blocking(pipe.fileno(), False)
                lines, self.lines = self.lines, []
                for each in lines:  # short enough to be written whole or not at all
                    pipe.write(each.encode())

    def close(self) -> None:
        if self.process:
            try:
                self.process.communicate(timeout=_LAST_WORDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


def main(name: str, training_id: str, began: str) -> None:
    """Log the points on standard input. If that ends early, the training was killed."""
    from mlflow.entities import Metric
    from mlflow.exceptions import MlflowException

    run_id, metrics, status = None, [], "KILLED"
    for line in sys.stdin:
        if line == _END:
            status = "FINISHED"
            break
        step, point = json.loads(line)
        now = int(time.time() * 1000)
        metrics += [Metric(f"live/{key}", value, now, step) for key, value in point.items()]
        with suppress(MlflowException):  # the points are kept for when the tracker is back
            with open_tracker() as tracker:
                if not run_id:
                    run_id = tracker.run_of_training(training_id, name, float(began)).info.run_id
                    tracker.client.update_run(run_id, "RUNNING")
                tracker.client.log_batch(run_id, metrics)
            metrics = []
    if run_id:
        tracker.client.set_terminated(run_id, status)
