"""The CPU time of a private step of the AdaLN-Zero paper's model, with and without its bounds.

python -m benchmarks.adaln
"""

import statistics
from datetime import timedelta
from typing import Any

import torch
import typer

from benchmarks.timing import seconds
from dplib.files import keep_freed_memory
from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.stream import SecretStream
from dplib.report.claims import paired_differences, t_interval
from dplib.training.objective import Objective
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.workloads.common.series.layers import part_of
from dplib.workloads.common.series.simulated import simulated_panel
from dplib.workloads.diffusion.config import PaperModel, Scaling
from dplib.workloads.diffusion.paper import StepDiffusion
from dplib.workloads.diffusion.records import WindowRecords
from dplib.workloads.diffusion.windows import WindowShape

SHAPE = WindowShape(channels=7, period=24, context=144, horizon=24, masks="paper")
SHRUNK = {"width": 32, "depth": 1, "heads": 1, "prediction": "v", "centred": True, "profile": True}
# Each model's settings, the windows of a step, and the pairs of steps that are timed.
MODELS = {"The paper's size": ({}, 8, 30), "The recipe's size": (SHRUNK, 32, 200)}
_WARM_UP = 2


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    print("| Model | Vanilla ms | Bounded ms | Change | 95% interval |\n|---|---|---|---|---|")
    for name, (settings, windows, pairs) in MODELS.items():
        trainers = [
            _trainer(settings | {"adaln": x}, windows, pairs) for x in ("bounded", "vanilla")
        ]
        times: list[list[float]] = [[], []]
        for pair in range(_WARM_UP + pairs):
            for side in (pair % 2, 1 - pair % 2):  # neither always follows the other
                times[side].append(1e3 * seconds(trainers[side].step, "cpu", cpu_time=True))
        bounded, vanilla = (each[_WARM_UP:] for each in times)
        mean, low, high = t_interval(paired_differences(bounded, vanilla, is_relative=True))
        print(
            f"| {name} | {statistics.fmean(vanilla):.1f} | {statistics.fmean(bounded):.1f} "
            f"| {mean:+.1f}% | {low:+.1f} to {high:+.1f} |"
        )


def _trainer(settings: dict[str, object], windows: int, steps: int) -> Trainer:
    """Every step takes every unit, so that all steps are of one size."""
    torch.manual_seed(0)
    scaling = Scaling(mean=(0.0,) * SHAPE.channels, deviation=(1.0,) * SHAPE.channels)
    model = StepDiffusion(SHAPE, PaperModel(preset="paper", scaling=scaling, **settings))
    panel = simulated_panel(windows, 14, SHAPE.channels, timedelta(hours=1), seed=0)
    records = WindowRecords.by_series(panel, SHAPE, per_unit=1)
    training = Training(steps=_WARM_UP + steps, batch_size=windows, clip_norm=1, learning_rate=7e-4)
    plan = plan_training(Privacy(noise_multiplier=1, delta=1e-5), training, windows)
    loss: Any = StepDiffusion.loss
    objective = Objective(model, loss, records, part_of)
    return Trainer(objective, plan, Runtime(device="cpu"), SecretStream(b"benchmark"))


if __name__ == "__main__":
    typer.run(main)
