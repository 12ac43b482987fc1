"""How a stage and whatever runs it through DVC talk past DVC, which passes on no exit status.

The runner names a folder in DPLIB_SIGNALS. Under a plain `dvc repro` there is none.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from dplib.errors import InputError, memory_errors
from dplib.files import read_json, write_json

FOLDER = "DPLIB_SIGNALS"
ELSEWHERE = "elsewhere"  # from the runner: do not run here, but wait for the outputs
WAITING = "waiting"  # from the stage: DVC has found no outputs to reuse
DELIVERED = "delivered\n"  # from the runner, on standard input
WANTS_GPU = "wants-gpu"  # from the runner: this is a worker of the `gpu` pool
NO_GPU = "no-gpu"  # from the stage: torch finds none here
_REFUSAL = "refusal.json"

REFUSED, OVER_BUDGET = "Refused", "OverBudget"
RAN_ON_CPU = "RanOnCpu"  # the name of a completed state
NO_GPU_WARNING = (
    "the GPU worker's torch finds no GPU, so the stage runs on its CPU. Check the worker's driver, "
    "its build of torch and CUDA_VISIBLE_DEVICES, or set `runtime.device: cpu`"
)


class Failure(NamedTuple):
    """Why a stage has no outputs. `kind` becomes the name of a state in Prefect."""

    kind: str
    message: str


def wait_if_elsewhere() -> bool:
    """Whether the stage ran on another worker. If so, its outputs are in place by now."""
    folder = os.environ.get(FOLDER)
    if not (folder and Path(folder, ELSEWHERE).exists()):
        return False
    Path(folder, WAITING).touch()
    if sys.stdin.readline() != DELIVERED:
        sys.exit(1)
    return True


def lacks_gpu() -> bool:
    """Whether the stage is on a GPU worker that has no GPU. If so, the runner is told."""
    folder = os.environ.get(FOLDER)
    if not (folder and Path(folder, WANTS_GPU).exists()):
        return False
    from dplib.training.devices import best_device

    if best_device().type != "cpu":
        return False
    Path(folder, NO_GPU).touch()
    print(f"warning: {NO_GPU_WARNING}", file=sys.stderr)
    return True


@contextmanager
def passing_on_refusals() -> Iterator[None]:
    """Leave an InputError for the runner. Its text, unlike any other error's, quotes no record."""
    try:
        with memory_errors():
            yield
    except InputError as error:
        if (folder := os.environ.get(FOLDER)) and not Path(folder, _REFUSAL).exists():
            from dplib.ledger.budget import BudgetError

            kind = OVER_BUDGET if isinstance(error, BudgetError) else REFUSED
            write_json(Path(folder, _REFUSAL), Failure(kind, str(error)))
        raise


def refusal_in(folder: Path) -> Failure | None:
    """What a stage that failed has left there. One that crashed or was killed leaves nothing."""
    return Failure(*read_json(folder / _REFUSAL)) if (folder / _REFUSAL).exists() else None
