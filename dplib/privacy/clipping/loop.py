"""The slow path and the reference: ordinary autograd on one unit at a time."""

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from dplib.errors import InputError
from dplib.privacy.clipping.gradients import Instantiated, Measured
from dplib.privacy.clipping.objective import Batch, Objective, working_dtype
from dplib.privacy.clipping.units import Microbatch


def measure_alone(
    objective: Objective, batch: Batch, unit: Microbatch, limit: int | None = None
) -> Measured:
    """One unit's gradient, `limit` rows at a time. The model sees no other unit's rows."""
    shares: list[Tensor] = []
    sums: dict[str, Tensor] = {}
    for rows in unit.rows.split(limit or len(unit.rows)):
        share = objective.losses(objective.take(batch, rows)).sum() / len(unit.rows)
        if not objective.keeps_rows:  # the model did not run on the stand-in, so is unchecked
            python_backward(share)
        shares.append(share.detach())
        for name, gradient in differentiate(objective, share).items():
            # Not in place: autograd may give two parameters the same tensor.
            sums[name] = sums[name] + gradient if name in sums else gradient
    return Measured(
        unit.units,
        torch.stack(shares).sum()[None],
        {name: Instantiated(gradient[None]) for name, gradient in sums.items()},
    )


def differentiate(objective: Objective, loss: Tensor) -> dict[str, Tensor]:
    """The gradient of each parameter that the loss uses. No `.grad` is touched."""
    if not loss.requires_grad:
        return {}
    gradients = torch.autograd.grad(loss, list(objective.parameters.values()), allow_unused=True)
    return {
        name: gradient.to_dense().to(working_dtype(gradient))
        for name, gradient in zip(objective.parameters, gradients, strict=True)
        if gradient is not None
    }


def python_backward(losses: Tensor) -> str | None:
    """The name of a step of the backward pass that is written in Python, if there is one.

    Reentrant checkpoints are refused: they hide parameters from `autograd.grad`, which would
    report zeros.
    """
    name, seen, waiting = None, set(), [losses.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if node.name() == "CheckpointFunctionBackward":
            raise InputError("The model uses reentrant checkpointing; pass use_reentrant=False.")
        if isinstance(node, BackwardCFunction):
            name = node.name()
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return name
