"""The interface of an optimiser, and those that treat each coordinate alone: SGD, Adam, AdamBC."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from dplib.privacy.clipping.row_loss import working_dtype

Weights = Mapping[str, nn.Parameter]

SECOND_BETA = 0.999
_ADAM_EPSILON = 1e-8


class Optimizer(ABC):
    """An optimiser of some of a model's weights."""

    weights: Weights

    @abstractmethod
    def step(self, gradients: Mapping[str, Tensor], lr: float, noise_std: float) -> None:
        """Move the weights. Each entry of `gradients` has noise of deviation `noise_std`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that the optimiser keeps between steps, and not copies of them."""


class _TorchOptimizer(Optimizer):
    """One of torch's updates, which take no notice of the noise.

    They are called as functions, since torch's optimiser classes take seconds to import a compiler.
    """

    def __init__(self, weights: Weights, beta: float, *moments: str) -> None:
        self.weights, self.beta = weights, beta
        self.moments = {name: [*map(torch.zeros_like, weights.values())] for name in moments}

    def _ordered(self, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        return [gradients[name].to(weight.dtype) for name, weight in self.weights.items()]

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": moment
            for name, moments in self.moments.items()
            for index, moment in enumerate(moments)
        }


class SGD(_TorchOptimizer):
    """m <- beta * m + g, and W <- W - lr * m."""

    def __init__(self, weights: Weights, beta: float) -> None:
        super().__init__(weights, beta, *(["momentum_buffer"] if beta else []))

    def step(self, gradients: Mapping[str, Tensor], lr: float, noise_std: float) -> None:
        sgd(
            [*self.weights.values()],
            self._ordered(gradients),
            [*self.moments.get("momentum_buffer", [])],
            lr=lr,
            momentum=self.beta,
            dampening=0,
            weight_decay=0,
            nesterov=False,
            maximize=False,
        )


class Adam(_TorchOptimizer):
    """W <- W - lr * m / sqrt(v), with both averages debiased."""

    def __init__(self, weights: Weights, beta: float) -> None:
        super().__init__(weights, beta, "exp_avg", "exp_avg_sq")
        self.moments["step"] = [torch.tensor(0.0) for _ in weights]

    def step(self, gradients: Mapping[str, Tensor], lr: float, noise_std: float) -> None:
        adam(
            [*self.weights.values()],
            self._ordered(gradients),
            exp_avgs=self.moments["exp_avg"],
            exp_avg_sqs=self.moments["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=self.moments["step"],
            lr=lr,
            beta1=self.beta,
            beta2=SECOND_BETA,
            eps=_ADAM_EPSILON,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )


class AdamBC(Optimizer):
    """W <- W - lr * m / sqrt(max(v - Phi, floor * Phi)), where Phi is the noise's share of v.

    From Tang, Shpilevskiy and Lecuyer, "DP-AdamBC". Phi is averaged as v is, so the noise may vary
    from step to step. Without noise this is Adam.
    """

    def __init__(self, weights: Weights, beta: float, floor: float) -> None:
        self.weights, self.beta, self.floor = weights, beta, floor
        self.m = {name: torch.zeros_like(w, dtype=working_dtype(w)) for name, w in weights.items()}
        self.v = {name: torch.zeros_like(m) for name, m in self.m.items()}
        self.phi, self.steps = torch.zeros((), dtype=torch.float64), torch.tensor(0)

    def step(self, gradients: Mapping[str, Tensor], lr: float, noise_std: float) -> None:
        self.steps += 1
        self.phi.mul_(SECOND_BETA).add_((1 - SECOND_BETA) * noise_std**2)
        m_share, v_share = (1 - beta ** int(self.steps) for beta in (self.beta, SECOND_BETA))
        phi = float(self.phi) / v_share
        m, v = [*self.m.values()], [*self.v.values()]
        ordered = [gradients[name] for name in self.weights]
        torch._foreach_lerp_(m, ordered, 1 - self.beta)
        torch._foreach_lerp_(v, torch._foreach_mul(ordered, ordered), 1 - SECOND_BETA)
        scales = torch._foreach_div(v, v_share)
        torch._foreach_sub_(scales, phi)
        torch._foreach_clamp_min_(scales, self.floor * phi)
        torch._foreach_sqrt_(scales)
        if not phi:
            torch._foreach_add_(scales, _ADAM_EPSILON)
        torch._foreach_addcdiv_([*self.weights.values()], m, scales, -lr / m_share)

    def state_dict(self) -> dict[str, Tensor]:
        counters = {"phi": self.phi, "steps": self.steps}
        return prefixed("m", self.m) | prefixed("v", self.v) | counters


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put `prefix/` before each name, so that several tables can be joined into a flat one."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the table that was `prefixed` with this prefix."""
    parts = ((name.partition("/"), tensor) for name, tensor in state.items())
    return {rest: tensor for (first, _, rest), tensor in parts if first == prefix}
