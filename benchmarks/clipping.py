"""Time and peak memory of dplib, non-private PyTorch and Opacus, on the same models and batches.

    python -m benchmarks.clipping [--device cuda]

Each contender has its own process, and only one runs at a time. On a CPU they take turns of a
tenth of a second, so that all meet the same load from the rest of the machine.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from benchmarks.contenders import BY_DEFAULT, CONTENDERS
from benchmarks.workloads import FOR_A_CPU, WORKLOADS
from dplib.files import keep_freed_memory

_TURN_SECONDS = 0.1
_WARM_UP_STEPS = 1


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare clipping with its peers.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=FOR_A_CPU)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=BY_DEFAULT)
    parser.add_argument("--allocator", choices=["default", "keep"], default="default")
    parser.add_argument("--steps", type=int, default=3, help="least timed steps for a contender")
    parser.add_argument("--seconds", type=float, default=20, help="least time for a workload")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")

    print("| Workload | Contender | Steps | Median ms | Time ratio | Peak MB | Memory ratio |")
    print("|---|---|---|---|---|---|---|")
    for workload in options.workloads:
        baseline, *_ = runners = _race(workload, options)
        for runner in runners:
            print(
                f"| {workload} | {runner.name} | {len(runner.timed)} | {1e3 * runner.median:.2f} "
                f"| {runner.median / baseline.median:.2f} | {runner.peak / 2**20:.0f} "
                f"| {runner.peak / baseline.peak:.2f} |",
                flush=True,
            )


class _Runner:
    """A contender's process, which takes a step whenever it is asked."""

    def __init__(self, name: str, workload: str, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, name, workload, options))
        self._process.start()
        other_end.close()
        self.name, self.peak = name, 0
        self._seconds: list[float] = []
        self._busy = False

    @property
    def timed(self) -> list[float]:
        return self._seconds[_WARM_UP_STEPS:]

    @property
    def median(self) -> float:
        return statistics.median(self.timed)

    def step(self, timeout: float | None = None) -> None:
        """Start a step if none is under way, and wait for it."""
        if not self._busy:
            self._pipe.send(None)
        self._busy = not self._pipe.poll(timeout)
        if not self._busy:
            seconds, self.peak = self._pipe.recv()
            self._seconds.append(seconds)

    def take_turn(self) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, signal.SIGCONT)
        deadline = time.monotonic() + _TURN_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            self.step(left)
        os.kill(self._process.pid, signal.SIGSTOP)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _race(workload: str, options: argparse.Namespace) -> list[_Runner]:
    with ExitStack() as stack:
        runners = []
        for name in dict.fromkeys(["non-private", *options.contenders]):
            runners.append(runner := _Runner(name, workload, options))
            stack.callback(runner.close)
            runner.step()
        deadline = time.monotonic() + options.seconds
        while time.monotonic() < deadline or min(len(r.timed) for r in runners) < options.steps:
            for runner in runners:
                if options.device == "cpu":
                    runner.take_turn()
                else:  # a stopped process would leave its kernels running
                    runner.step()
    return runners


def _serve(pipe: Connection, contender: str, name: str, options: argparse.Namespace) -> None:
    # Imports are not part of anyone's peak, and an optimizer's first step makes some.
    torch.optim.SGD([torch.zeros(1)]).step()
    if name in ("distilgpt2", "gpt2", "llama"):
        import transformers.models.gpt2.modeling_gpt2
        import transformers.models.llama.modeling_llama

        transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Full backward hook")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.allocator == "keep":
        keep_freed_memory()
    cuda = options.device == "cuda"
    floor = _peak_bytes(cuda)

    workload = WORKLOADS[name]()
    workload.model.to(options.device)
    batch = {key: values.to(options.device) for key, values in workload.batch.items()}
    step = CONTENDERS[contender](replace(workload, batch=batch))
    gc.collect()
    clock = time.perf_counter if cuda else time.process_time
    while True:
        pipe.recv()
        start = clock()
        step()
        if cuda:
            torch.cuda.synchronize()
        pipe.send((clock() - start, _peak_bytes(cuda) - floor))


def _peak_bytes(cuda: bool) -> int:
    if cuda:
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


if __name__ == "__main__":
    main()
