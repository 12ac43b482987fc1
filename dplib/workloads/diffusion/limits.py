"""What a model's AdaLN-Zero blocks are asked to bound: to set their limits, and to see them act."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.workloads.common.series.config import QUANTITIES, TIGHTNESS
from dplib.workloads.common.series.layers import AdaLNZero
from dplib.workloads.diffusion.results import BoundActivity

_LEAST_LIMIT = 1e-3  # for a modulation that a short run left at zero


@torch.no_grad()
def magnitudes(module: nn.Module, run: Callable[[], Any]) -> dict[str, Tensor]:
    """|c| and each |gamma|, |beta| and |alpha| before its bound, over all blocks during `run`."""
    seen: dict[str, list[Tensor]] = {name: [] for name in QUANTITIES}

    def watch(block: Any, inputs: tuple[Any, ...]) -> None:
        sizes = [inputs[1].norm(dim=1), *block.raw_modulations(inputs[1])]
        for name, each in zip(QUANTITIES, sizes, strict=False):  # a last layer has no gate
            seen[name].append(each.abs().flatten().cpu())

    with ExitStack() as hooks:
        for block in blocks(module):
            hooks.enter_context(block.register_forward_pre_hook(watch))
        run()
    return {name: torch.cat(each) for name, each in seen.items()}


def calibrate(module: nn.Module, unbounded: dict[str, Tensor]) -> None:
    """Set each `auto` limit from the `magnitudes` of a model that was trained without bounds."""
    for number, name in enumerate(QUANTITIES):
        if (reference := _p99(unbounded[name])) is None:
            raise InputError(
                "the run that calibrates the bounds diverged; lower `training.learning_rate`, or "
                "give each limit of `model.bounds` as a number"
            )
        for block in blocks(module):
            if getattr(block.bounds, name) == "auto":
                limit = TIGHTNESS[block.bounds.tightness] * reference
                block.limits[number] = max(limit, _LEAST_LIMIT)


def activity(module: nn.Module, run: Callable[[], Any]) -> dict[str, BoundActivity]:
    """For each quantity, its p99 and, if it is bounded, the limit and the share beyond it."""
    found, block = magnitudes(module, run), blocks(module)[0]
    figures = {}
    for name, limit in zip(QUANTITIES, block.limits.tolist(), strict=True):
        is_bounded = getattr(block.bounds, name)
        figures[name] = BoundActivity(
            p99=_p99(found[name]),
            limit=limit if is_bounded else None,
            acts=float((found[name] > limit).double().mean()) if is_bounded else None,
        )
    return figures


def blocks(module: nn.Module) -> list[AdaLNZero]:
    """Every AdaLN-Zero block within."""
    return [each for each in module.modules() if isinstance(each, AdaLNZero)]


def _p99(values: Tensor) -> float | None:
    """Of the finite values, of which a model that diverged has none."""
    finite = values[values.isfinite()].numpy()
    return float(np.quantile(finite, 0.99)) if len(finite) else None
