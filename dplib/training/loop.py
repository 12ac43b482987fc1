"""The private step: sample units, clip each one's gradient, sum, add noise, divide, update."""

from collections.abc import Callable

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from dplib.errors import InputError
from dplib.optim.rules import section
from dplib.optim.updater import Updater
from dplib.params.training import Runtime, Training
from dplib.privacy.clipping import Clipper
from dplib.privacy.mechanism import SampledGaussian
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.block_history import BlockHistory, spectra
from dplib.training.history import History
from dplib.training.objective import Objective


def resolve_device(name: str) -> torch.device:
    """The device that a `device` setting stands for."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"the device is {name}, but torch finds no such GPU; use auto or cpu")
    return device


class Trainer:
    """One training. Building it runs every check, so nothing is refused once noise has flowed."""

    def __init__(
        self,
        objective: Objective,
        mechanism: SampledGaussian,
        training: Training,
        runtime: Runtime,
        stream: SecretStream | None = None,
    ) -> None:
        self.records, self.mechanism, self.runtime = objective.records, mechanism, runtime
        if len(np.unique(self.records.unit_ids)) != len(self.records.unit_ids):
            # Two units with one id would share a coin, and the sampling would not be Poisson.
            raise InputError("two units have the same id; give each unit an id of its own")
        self.stream = stream or SecretStream()
        self.device = resolve_device(runtime.device)
        self.model = objective.model.to(self.device)
        self.clipper = Clipper(
            self.model,
            objective.loss_fn,
            self.records.stand_in(),
            clip_norm=mechanism.clip_norm,
            style=training.clipping if mechanism.entry else "flat",
            autocast=runtime.autocast,
            ragged=objective.ragged,
        )
        self.updater = Updater(self.model, training)
        self.history = History(objective.part_of)
        self.block_history = BlockHistory(self.clipper.blocks)
        self.steps_taken = 0

    def run(self, progress: bool = False, after_step: Callable[[], None] = lambda: None) -> None:
        """Take the remaining steps, and leave the final weights in the model."""
        remaining = range(self.steps_taken, self.mechanism.steps)
        for _ in track(remaining, "Training", console=Console(stderr=True), disable=not progress):
            self.step()
            after_step()
        self.updater.finish()

    def step(self) -> None:
        """Take one step. An empty batch still gets its noise, and counts."""
        step = self.steps_taken
        if step >= self.mechanism.steps:
            raise RuntimeError("every step that the mechanism accounts for has been taken")
        self.steps_taken += 1  # first, so that a step that fails never lends its noise to another
        stream = self.stream.child(step)

        chosen = self.mechanism.sample(self.records.unit_ids, stream.child("sampling"))
        draws = UnitDraws(stream.child("loss"), self.records.unit_ids[chosen])
        batch, units = self.records.rows(chosen, draws)
        with stream.child("torch").seeding_torch(self.device):
            clipped = self.clipper(batch, units, self.runtime.microbatch_size)
        self.history.record(step, clipped)
        sum_noise_std = _sum_noise_std(self.mechanism)
        if step >= self.mechanism.steps // 2:  # zero-initialised layers hide others at first
            self.block_history.record(clipped, sum_noise_std)

        gradients = self.mechanism.privatize(clipped.gradients, stream.child("noise"))
        with stream.child("probes").seeding_torch(self.device):
            self.updater.step(step, gradients, sum_noise_std / self.mechanism.expected_batch_size)

    def diagnostics(self) -> dict[str, Tensor]:
        """Exact figures for `dplib.evaluation.blocks`. They are private, and never released."""
        muon = self.updater.muon
        return self.block_history.arrays() | (spectra(muon) if muon else {})

    def state(self) -> dict[str, Tensor]:
        """All that is needed to continue. The stream is not part of it: a new process has a new
        key, so steps that are taken again never meet the noise that they had before.
        """
        state = {f"updater/{name}": tensor for name, tensor in self.updater.state().items()}
        state |= {f"history/{name}": column for name, column in self.history.columns().items()}
        state |= {f"blocks/{name}": total for name, total in self.block_history.totals.items()}
        return state | {"steps_taken": torch.tensor(self.steps_taken)}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Continue from `state`."""
        self.steps_taken = int(state["steps_taken"])
        self.updater.restore(section(state, "updater"))
        self.history.pieces = {name: [column] for name, column in section(state, "history").items()}
        self.block_history.restore(section(state, "blocks"))


def _sum_noise_std(mechanism: SampledGaussian) -> float:
    """Without privacy the clip norm is infinite, and the product would be NaN."""
    return mechanism.noise_multiplier * mechanism.clip_norm if mechanism.noise_multiplier else 0.0
