"""One training step of each contender. Each is given whatever change to the model it needs."""

from collections.abc import Callable
from functools import partial

import torch
from opacus.grad_sample import (
    GradSampleModule,
    GradSampleModuleExpandedWeights,
    GradSampleModuleFastGradientClipping,
)
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from opacus.validators import ModuleValidator
from torch import Tensor, nn

from benchmarks.workloads import Workload
from dplib.privacy.clipping import Clipper, clipped_sum, stand_in_like
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream

Step = Callable[[], None]

_CLIP_NORM = 1.0
_NOISE_MULTIPLIER = 1.0
_LEARNING_RATE = 1e-3


def non_private(workload: Workload) -> Step:
    optimizer = torch.optim.SGD(workload.model.parameters(), _LEARNING_RATE)

    def step() -> None:
        workload.loss_fn(workload.model, workload.batch).mean().backward()
        if workload.updates:
            optimizer.step()
        optimizer.zero_grad()

    return step


def dplib(workload: Workload, microbatch_size: int | None = None) -> Step:
    """A kept `Clipper`, and the secret noise that a real training adds."""
    model, batch = workload.model, workload.batch
    clipper = Clipper(model, workload.loss_fn, stand_in_like(batch), clip_norm=_CLIP_NORM)
    return _private(workload, lambda: clipper(batch, None, microbatch_size).gradients)


def dplib_clipped_sum(workload: Workload) -> Step:
    """The same through `clipped_sum`, which checks the model on every call."""
    model, batch = workload.model, workload.batch
    return _private(workload, lambda: clipped_sum(model, workload.loss_fn, batch, _CLIP_NORM))


def _private(workload: Workload, summed: Callable[[], dict[str, Tensor]]) -> Step:
    optimizer = torch.optim.SGD(workload.model.parameters(), _LEARNING_RATE)
    noise = GaussianSum(_CLIP_NORM, _NOISE_MULTIPLIER, workload.rows)

    def step() -> None:
        total = summed()
        if workload.updates:
            gradients = noise.privatize(total, SecretStream())
            for name, parameter in workload.model.named_parameters():
                parameter.grad = gradients[name]
            optimizer.step()
            optimizer.zero_grad()

    return step


def opacus(mode: str, workload: Workload) -> Step:
    model = workload.model
    if not ModuleValidator.is_valid(model):  # it has layers of its own for attention and RNNs
        model = ModuleValidator.fix(model)
    _replace_conv1d_by_linear(model)
    if mode == "ghost":
        _untie(model)
        wrapped = GradSampleModuleFastGradientClipping(
            model, loss_reduction="mean", max_grad_norm=_CLIP_NORM
        )
    else:
        wrapped = (GradSampleModule if mode == "hooks" else GradSampleModuleExpandedWeights)(model)
    optimizer = (DPOptimizerFastGradientClipping if mode == "ghost" else DPOptimizer)(
        torch.optim.SGD(model.parameters(), _LEARNING_RATE),
        noise_multiplier=_NOISE_MULTIPLIER,
        max_grad_norm=_CLIP_NORM,
        expected_batch_size=workload.rows,
    )

    def step() -> None:
        losses = workload.loss_fn(wrapped, workload.batch)
        if mode == "ghost":
            DPTensorFastGradientClipping(wrapped, optimizer, losses).backward()
        else:
            losses.mean().backward()
        if workload.updates:
            optimizer.step()
        elif mode != "ghost":
            optimizer.clip_and_accumulate()
        optimizer.zero_grad(set_to_none=True)

    return step


def _replace_conv1d_by_linear(model: nn.Module) -> None:
    """Opacus rejects Hugging Face's Conv1D in one mode, and is slower on it in the others."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            weight = module.get_parameter("weight").detach()
            linear = nn.Linear(len(weight), weight.shape[1], device="meta")
            linear.weight, linear.bias = (
                nn.Parameter(weight.T.contiguous()),
                module.get_parameter("bias"),
            )
            model.set_submodule(name, linear)


def _untie(model: nn.Module) -> None:
    seen = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in seen:
                setattr(module, name, nn.Parameter(parameter.detach().clone()))
            seen.add(parameter)


CONTENDERS: dict[str, Callable[[Workload], Step]] = {
    "non-private": non_private,
    "dplib": dplib,
    "clipped_sum": dplib_clipped_sum,
    **{f"opacus-{mode}": partial(opacus, mode) for mode in ("hooks", "ew", "ghost")},
}
BY_DEFAULT = [name for name in CONTENDERS if name != "clipped_sum"]
