"""An optimiser with its learning-rate schedule and its moving average of the weights."""

import torch
from torch import Tensor, nn

from dplib.params.training import Training

_WARM_UP = 0.05  # the share of the steps over which the rate climbs


def rate_factor(step: int, steps: int) -> float:
    """A linear warm-up, a plateau, then a linear decay over the second half."""
    return min((step + 1) / max(_WARM_UP * steps, 1), 1.0, 2 * (steps - step) / steps)


class Updater:
    """Moves a model's trainable weights along gradients that are already noised."""

    def __init__(self, model: nn.Module, training: Training) -> None:
        self.training = training
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.optimizer = _optimizer([*self.weights.values()], training)
        averaged = self.weights if training.ema else {}
        self.averages = {name: weight.detach().clone() for name, weight in averaged.items()}

    @torch.no_grad()
    def step(self, step: int, gradients: dict[str, Tensor]) -> None:
        """Take the step numbered `step`, from 0."""
        for name, weight in self.weights.items():
            weight.grad = gradients[name].to(weight.dtype)
        for group in self.optimizer.param_groups:
            group["lr"] = self.training.learning_rate * rate_factor(step, self.training.steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        # Debiased as in Adam, so that a short run does not keep a share of the initial weights.
        ema = self.training.ema
        for name, average in self.averages.items():
            average.lerp_(self.weights[name], (1 - ema) / (1 - ema ** (step + 1)))

    @torch.no_grad()
    def finish(self) -> None:
        """Leave the averaged weights in the model."""
        for name, average in self.averages.items():
            self.weights[name].copy_(average)

    def state(self) -> dict[str, Tensor]:
        """The weights, their averages and the optimiser's moments, as one flat table of tensors."""
        state = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        state |= {f"average/{name}": average for name, average in self.averages.items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"{index}/{name}": each for name, each in moments.items() if each is not None}
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """The inverse of `state`."""
        for prefix, tensors in (("weight", self.weights), ("average", self.averages)):
            for name, tensor in tensors.items():
                tensor.copy_(state[f"{prefix}/{name}"])
        moments = {index: section(state, str(index)) for index in range(len(self.weights))}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})


def section(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The entries of a flat state whose names begin with `prefix/`, without that beginning."""
    parts = ((name.partition("/"), tensor) for name, tensor in state.items())
    return {rest: tensor for (first, _, rest), tensor in parts if first == prefix}


def _optimizer(weights: list[nn.Parameter], training: Training) -> torch.optim.Optimizer:
    if training.optimizer == "sgd":
        return torch.optim.SGD(weights, training.learning_rate, momentum=training.momentum)
    return torch.optim.Adam(weights, training.learning_rate, betas=(training.momentum, 0.999))
