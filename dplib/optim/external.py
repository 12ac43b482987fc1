"""Hands the noised gradient to a caller's own optimiser, through each weight's `grad`."""

import inspect
import io
import pickle
import warnings
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from dplib.errors import InputError
from dplib.optim.scheduled import Updater
from dplib.params.training import Training

_NEGLIGIBLE = 1e-3  # of the peak learning rate


class GradientWriter(Updater):
    """Adds the gradient to `grad`, as `backward` does, and leaves the step to the caller."""

    def update(self, step: int, gradients: dict[str, Tensor], noise_std: float) -> None:
        for name, weight in self.weights.items():
            gradient = gradients[name].to(weight.dtype)
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)


class TorchUpdater(GradientWriter):
    """Steps a `torch.optim` optimiser."""

    def __init__(self, model: nn.Module, training: Training, optimizer: Optimizer) -> None:
        super().__init__(model, training)
        self._optimizer, self._interval = optimizer, 1
        self._scheduler: LRScheduler | None = None
        if optimizer.state:  # which this casts to the weights' present device and dtype
            optimizer.load_state_dict(optimizer.state_dict())

    def follow(self, scheduler: object, interval: int) -> None:
        """Step this scheduler too, after every `interval` steps."""
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError(
                "ReduceLROnPlateau follows an exact loss, which epsilon would not cover; use a "
                "schedule that is fixed in advance"
            )
        if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not self._optimizer:
            raise InputError(
                "`scheduler` should be from `torch.optim.lr_scheduler`, on `optimizer`"
            )
        self._scheduler, self._interval = scheduler, interval

    def settings(self) -> list[object]:
        """What was chosen of the optimiser and its scheduler, and stays the same as they step."""
        groups = self._optimizer.param_groups
        rates = [
            (len(each["params"]), float(each.get("initial_lr", each["lr"]))) for each in groups
        ]
        defaults = sorted(self._optimizer.defaults.items())
        plain = [(k, v) for k, v in defaults if v and isinstance(v, float | int | tuple)]
        return [[type(each).__name__ for each in self._parts], rates, plain, self._interval]

    def update(self, step: int, gradients: dict[str, Tensor], noise_std: float) -> None:
        self._optimizer.zero_grad()  # an earlier gradient may have had no noise
        super().update(step, gradients, noise_std)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._scheduler and (step + 1) % self._interval == 0:
            self._scheduler.step()

    def state_dict(self) -> dict[str, Tensor]:
        stored = io.BytesIO()
        torch.save([each.state_dict() for each in self._parts], stored)
        as_tensor = torch.frombuffer(stored.getbuffer(), dtype=torch.uint8)
        return super().state_dict() | {"torch": as_tensor}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in super().state_dict().items():
            tensor.copy_(state[name])
        stored = io.BytesIO(state["torch"].numpy().tobytes())
        try:
            states = torch.load(stored, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                "the optimiser or the scheduler keeps objects that a checkpoint cannot hold; give "
                "it plain Python numbers and tensors, or leave `checkpoint` out"
            ) from None
        for part, each in zip(self._parts, states, strict=True):
            part.load_state_dict(each)

    @property
    def _parts(self) -> list[Optimizer | LRScheduler]:
        return [self._optimizer, self._scheduler] if self._scheduler else [self._optimizer]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """The weights that an optimiser moves."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def has_stepped(optimizer: Optimizer) -> bool:
    """Whether an optimiser remembers earlier gradients. Adagrad has a state before any."""
    return any(state and float(state.get("step", 1)) for state in optimizer.state.values())


def check_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    """Refuse an optimiser that is not this model's, or that cannot take one noised gradient."""
    if not {*map(id, weights_of(optimizer))} <= {*map(id, model.parameters())}:
        raise InputError(
            "the optimiser has weights that are not the model's; build it from "
            "`model.parameters()`, after any change to the model's layers"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is closure.empty
    if needs_closure or isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(
            f"{type(optimizer).__name__} cannot step on one dense, noised gradient; use another "
            "optimiser, such as AdamW"
        )


def check_schedule(scheduler: LRScheduler, ticks: int, may_idle: bool) -> None:
    """Play a copy of the schedule through, since a mistake in it would waste the whole budget."""
    shared = [*weights_of(scheduler.optimizer), scheduler.optimizer.state]
    copy, rates = deepcopy(scheduler, {id(each): each for each in shared}), []
    for tick in range(ticks):
        rates.append(max(float(group["lr"]) for group in copy.optimizer.param_groups))
        try:
            with warnings.catch_warnings(action="ignore"):  # of an optimiser that takes no step
                copy.step()
        except ValueError:
            raise InputError(
                f"the scheduler ends after {tick} steps, and the training needs {ticks}; build it "
                "for that many"
            ) from None
    peak = max(rates, default=0)
    if not may_idle and sum(rate <= _NEGLIGIBLE * peak for rate in rates) > ticks / 2:
        raise InputError(
            f"the scheduler leaves the learning rate near zero for most of the {ticks} steps. If "
            'it counts epochs, pass `scheduler_interval="epoch"`; if this is meant, pass "step"'
        )
