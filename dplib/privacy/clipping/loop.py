"""The slow path and the reference: ordinary autograd on one unit at a time."""

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from dplib.errors import InputError
from dplib.privacy.clipping.gradients import Instantiated, Measured
from dplib.privacy.clipping.objective import Batch, Objective, working_dtype
from dplib.privacy.clipping.units import Microbatch


def measure_alone(
    objective: Objective, batch: Batch, unit: Microbatch, microbatch_size: int | None = None
) -> Measured:
    """One unit's gradient. The model sees no other unit's rows."""
    return as_measured(unit.units, *mean_gradient(objective, batch, unit.rows, microbatch_size))


def as_measured(unit: Tensor, loss: Tensor, tensors: dict[str, Tensor]) -> Measured:
    """One unit's loss and tensors, ready to be clipped."""
    return Measured(unit, loss[None], {name: Instantiated(x[None]) for name, x in tensors.items()})


def mean_gradient(
    objective: Objective, batch: Batch, rows: Tensor, microbatch_size: int | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean loss of `rows` and its gradient, `microbatch_size` rows at a time."""
    shares: list[Tensor] = []
    sums: dict[str, Tensor] = {}
    for piece in rows.split(microbatch_size or len(rows)):
        share = objective.losses(objective.take(batch, piece)).sum() / len(rows)
        if not objective.keeps_rows:  # the model did not run on the stand-in, so is unchecked
            python_backward(share)
        shares.append(share.detach())
        for name, gradient in differentiate(objective, share).items():
            # Not in place: autograd may give two parameters the same tensor.
            sums[name] = sums[name] + gradient if name in sums else gradient
    return torch.stack(shares).sum(), sums


def differentiate(objective: Objective, loss: Tensor) -> dict[str, Tensor]:
    """The gradient of each parameter that the loss uses. No `.grad` is touched."""
    if not loss.requires_grad:
        return {}
    gradients = torch.autograd.grad(loss, list(objective.parameters.values()), allow_unused=True)
    return {
        name: objective.unfrozen(name, gradient.to_dense().to(working_dtype(gradient)))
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
