"""A private step spread over single-thread processes, against the same step in one.

    python -m benchmarks.processes [--processes 2] [--device cuda]

The two take turns under one key, so that they meet the same units and the same load.
"""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import typer

from benchmarks.timing import seconds
from benchmarks.workloads import Workload, dit, mnist_cnn
from dplib.data.series.config import SeriesDataset
from dplib.files import keep_freed_memory
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.training.distributed.process_group import (
    ProcessGroup,
    as_one_command,
    launch,
    torchrun_size,
)
from dplib.training.objective import Objective, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.workloads.common.series.simulated import simulated_panel
from dplib.workloads.diffusion.config import SeriesExperiment
from dplib.workloads.diffusion.workload import SeriesWorkload

PRIVACY = Privacy(noise_multiplier=1, delta=1e-6)
HOMES = SeriesDataset.model_validate(
    {"kind": "series", "path": "unread", "unit": "meter", "time": "time", "values": ["kwh"]}
    | {"frequency": "30min", "public": True}
)
FORECASTER = SeriesExperiment.model_validate(
    {"dataset": "homes", "workload": "diffusion", "privacy": PRIVACY}
)
FORECASTER.take_defaults(HOMES)  # as a workspace does; without them it is dplib 0.1's model
_UNITS, _WARM_UP = 4096, 2


def _forecaster() -> Objective:
    workload = SeriesWorkload.from_experiment(HOMES, FORECASTER)
    model, panel = workload.build(), simulated_panel(_UNITS, 14, 1, HOMES.frequency, seed=0)
    return Objective(model.module, model.loss_fn, workload.records(panel))


def _tensors(make: Callable[..., Workload]) -> Objective:
    torch.manual_seed(0)
    workload = make(rows=_UNITS)
    return Objective(workload.model, workload.loss_fn, TensorRecords(workload.batch, None))


_CASES: dict[str, tuple[Callable[[], Objective], list[int]]] = {  # with its batch sizes
    "Default forecaster": (_forecaster, [32, FORECASTER.training.batch_size, 512]),
    "DiT, width 64": (partial(_tensors, partial(dit, width=64, tokens=24)), [512]),
    "CNN": (partial(_tensors, mnist_cnn), [1024]),
}


def main(processes: int = 2, device: Literal["cpu", "cuda"] = "cpu", steps: int = 12) -> None:
    """Time a step in one process and in several."""
    if not torchrun_size():
        os.environ["OMP_NUM_THREADS"] = "1"
        print(f"| Model | Units in a step | One, ms | {processes}, ms | Speed-up |")
        print("|---|---|---|---|---|", flush=True)
        return launch(processes, ["-m", "benchmarks.processes", *sys.argv[1:]])

    keep_freed_memory()
    with as_one_command() as group:
        for name, (make, sizes) in _CASES.items():
            for size in sizes:
                training = Training(steps=_WARM_UP + steps, batch_size=size)
                build = partial(_trainer, make, training, Runtime(device=device))
                spread = build(group)
                if group.is_main:
                    one, several = _mean_times([build(ProcessGroup()), spread], steps)
                    print(f"| {name} | {size} | {one:.0f} | {several:.0f} | {one / several:.2f} |")
                spread.run()


def _trainer(
    make: Callable[[], Objective], training: Training, runtime: Runtime, group: ProcessGroup
) -> Trainer:
    plan = plan_training(PRIVACY, training, _UNITS)
    return Trainer(make(), plan, runtime, SecretStream(b"benchmark"), group=group)


def step_milliseconds(trainer: Trainer) -> float:
    """Take one step, and wait for its device."""
    return 1000 * seconds(trainer.step, str(trainer.device))


def _mean_times(trainers: list[Trainer], steps: int) -> list[float]:
    times = [[*map(step_milliseconds, trainers)] for _ in range(_WARM_UP + steps)]
    return [statistics.fmean(each) for each in zip(*times[_WARM_UP:], strict=True)]


if __name__ == "__main__":
    typer.run(main)
