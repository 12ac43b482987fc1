"""An optimiser with its learning-rate schedule and its moving average of the weights."""

from abc import ABC, abstractmethod
from typing import assert_never

import torch
from torch import Tensor, nn

from dplib.optim.muon import MuonOptimizer
from dplib.optim.optimizers import SGD, Adam, AdamBC, Optimizer, Weights, prefixed
from dplib.params.training import Training

_WARM_UP = 0.05  # the share of the steps over which the rate climbs


def lr_factor(step: int, steps: int, schedule: str = "trapezoid") -> float:
    """Return the share of the peak rate: a warm-up, a plateau, a decay over the second half."""
    rising = 1.0 if schedule == "constant" else (step + 1) / max(_WARM_UP * steps, 1)
    falling = 2 * (steps - step) / steps if schedule == "trapezoid" else 1.0
    return min(rising, 1.0, falling)


class Updater(ABC):
    """Moves a model's trainable weights along gradients that are already noised."""

    muon: MuonOptimizer | None = None

    def __init__(self, model: nn.Module, training: Training) -> None:
        self.training = training
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        averaged = self.weights if training.ema else {}
        self.averages = {name: weight.detach().clone() for name, weight in averaged.items()}

    @abstractmethod
    def update(self, step: int, gradients: dict[str, Tensor], noise_std: float) -> None:
        """Do what `step` does, but for the average."""

    @torch.no_grad()
    def step(self, step: int, gradients: dict[str, Tensor], noise_std: float = 0.0) -> None:
        """Take the step numbered `step`, from 0. `noise_std` is that of each gradient entry."""
        self.update(step, gradients, noise_std)
        # Debiased as in Adam, so that a short run does not keep a share of the initial weights.
        if ema := self.training.ema:
            share = (1 - ema) / (1 - ema ** (step + 1))
            torch._foreach_lerp_([*self.averages.values()], [*self.weights.values()], share)

    @torch.no_grad()
    def finish(self) -> None:
        """Leave the averaged weights in the model."""
        for name, average in self.averages.items():
            self.weights[name].copy_(average)

    def state_dict(self) -> dict[str, Tensor]:
        """The weights, their averages and the optimiser's moments, as one flat table of tensors."""
        state = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        return state | prefixed("average", self.averages)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from a `state_dict`."""
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


class ScheduledOptimizer(Updater):
    """The optimiser and the schedule that the settings name."""

    def __init__(self, model: nn.Module, training: Training) -> None:
        super().__init__(model, training)
        self.optimizers: dict[str, tuple[Optimizer, float]] = {}  # each with its peak learning rate
        rest, lr = self.weights, training.learning_rate
        if training.uses_muon:
            corrected = training.optimizer == "muon_bc"
            self.muon = MuonOptimizer(model, training.muon, corrected)
            self.optimizers["matrices"] = self.muon, lr
            rest = {name: w for name, w in rest.items() if name not in self.muon.weights}
            lr = training.muon.adam_learning_rate or lr
        if rest:
            self.optimizers["coordinates"] = _coordinate_optimizer(rest, training), lr

    def update(self, step: int, gradients: dict[str, Tensor], noise_std: float) -> None:
        for optimizer, peak_lr in self.optimizers.values():
            lr = peak_lr * lr_factor(step, self.training.steps, self.training.schedule)
            if decay := self.training.weight_decay:
                torch._foreach_mul_([*optimizer.weights.values()], 1 - lr * decay)
            optimizer.step(gradients, lr, noise_std)

    def state_dict(self) -> dict[str, Tensor]:
        state = super().state_dict()
        for prefix, (optimizer, _) in self.optimizers.items():
            state |= prefixed(prefix, optimizer.state_dict())
        return state


def _coordinate_optimizer(weights: Weights, training: Training) -> Optimizer:
    match training.optimizer:
        case "sgd":
            return SGD(weights, training.momentum)
        case "adam_bc":
            return AdamBC(weights, training.momentum, training.variance_floor)
        case "adam" | "muon" | "muon_bc":  # Muon leaves all but the hidden matrices to Adam
            return Adam(weights, training.momentum)
        case unknown:
            assert_never(unknown)
