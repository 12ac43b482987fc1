"""The clocks that the benchmarks share."""

import statistics
import time
from collections.abc import Callable

import torch


def seconds(work: Callable[[], object], device: str, cpu_time: bool = False) -> float:
    """Time one call, and wait for a GPU. On a CPU, `cpu_time` leaves out the machine's load."""
    clock = time.process_time if cpu_time and device == "cpu" else time.perf_counter
    began = clock()
    work()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return clock() - began


def median_seconds(work: Callable[[], object], device: str, repeats: int = 3) -> float:
    """Time several calls, after a first one that compiles and allocates."""
    return statistics.median([seconds(work, device) for _ in range(repeats + 1)][1:])
