"""The reference path: ordinary autograd on one unit at a time. Federated clients use it too."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from dplib.errors import InputError
from dplib.privacy.clipping.batches import Batch, Microbatch
from dplib.privacy.clipping.bound.gradients import Measured, Unmeasured, instantiated, measure
from dplib.privacy.clipping.bound.state import forgetting
from dplib.privacy.clipping.row_loss import RowLoss, working_dtype
from dplib.privacy.transfers import to_device


def measure_alone(
    row_loss: RowLoss, batch: Batch, unit: Microbatch, microbatch_size: int | None = None
) -> Measured:
    """One unit's gradient. The model sees no other unit's rows."""
    return as_measured(unit.units, *mean_gradient(row_loss, batch, unit.rows, microbatch_size))


def as_measured(unit: Tensor, loss: Tensor, tensors: dict[str, Tensor]) -> Measured:
    """One unit's loss and tensors, ready to be clipped."""
    gradients = instantiated({name: x[None] for name, x in tensors.items()})
    loss = to_device(loss, gradients[0].estimates.device) if gradients else loss
    return measure([Unmeasured(unit, loss.detach()[None], gradients)])[0]


def mean_gradient(
    row_loss: RowLoss, batch: Batch, rows: Tensor, microbatch_size: int | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean loss of `rows` and its gradient, `microbatch_size` rows at a time."""
    shares: list[Tensor] = []
    sums: dict[str, Tensor] = {}
    for piece in rows.split(microbatch_size or len(rows)):
        share = row_loss.losses(row_loss.take(batch, piece)).sum() / len(rows)
        if not row_loss.keeps_rows:  # the model did not run on the example batch, so is unchecked
            python_backward(share)
        shares.append(share.detach())
        for name, gradient in differentiate(row_loss, share).items():
            # Not in place: autograd may give two parameters the same tensor.
            sums[name] = sums[name] + gradient if name in sums else gradient
    return torch.stack(shares).sum(), sums


def differentiate(row_loss: RowLoss, loss: Tensor) -> dict[str, Tensor]:
    """The gradient of each parameter that the loss uses. No `.grad` is touched."""
    if not loss.requires_grad:
        return {}
    gradients = torch.autograd.grad(loss, list(row_loss.parameters.values()), allow_unused=True)
    return {
        name: row_loss.unfrozen(name, gradient.to_dense().to(working_dtype(gradient)))
        for name, gradient in zip(row_loss.parameters, gradients, strict=True)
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


class Update(NamedTuple):
    """One unit's result, before it is clipped.

    Attributes:
        loss: A scalar. If it is not finite, the unit counts as zero.
        tensors: A gradient, or a whole local update, for each parameter that the unit used.
    """

    loss: Tensor
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Client:
    """One unit alone with the model. `Clipper.sum_updates` and `Clipper.ask` hand these out.

    A client may compute at other weights, but the model has its own again after every call, so no
    unit changes what another sees. A loss that cannot be computed at the other weights is NaN.

    Example:
        >>> from dplib.privacy.clipping import Clipper, stand_in_like
        >>> batch, model = {"x": torch.tensor([[3.0, 4.0]])}, torch.nn.Linear(2, 1, bias=False)
        >>> clipper = Clipper(model, lambda m, b: m(b["x"]), stand_in_like(batch), clip_norm=1.0)
        >>> clipper.sum_updates(batch, torch.tensor([7]), None, lambda c: c.gradient({})).gradients
        {'weight': tensor([[0.6000, 0.8000]])}
    """

    row_loss: RowLoss
    batch: Batch
    rows: Tensor  # positions in the batch
    unit: int  # as the batch's `units` has it
    microbatch_size: int | None  # the most rows that the model sees at a time

    def gradient(self, descent: Mapping[str, Tensor], among: Tensor | None = None) -> Update:
        """Return the gradient at W - descent, over all rows or those numbered `among`."""
        rows = self.rows if among is None else self.rows[among]
        with self._moved(descent) as row_loss:
            return Update(*mean_gradient(row_loss, self.batch, rows, self.microbatch_size))
        return Update(torch.tensor(math.nan, device=self.row_loss.device), {})

    def loss(self, descent: Mapping[str, Tensor]) -> float:
        """Return the mean loss at W - descent."""
        pieces = self.rows.split(self.microbatch_size or len(self.rows))
        with self._moved(descent) as row_loss:  # with gradients, since a loss may take its own
            losses = (row_loss.losses(row_loss.take(self.batch, each)) for each in pieces)
            return sum(float(each.detach().sum()) for each in losses) / len(self.rows)
        return math.nan

    @contextmanager
    def _moved(self, descent: Mapping[str, Tensor]) -> Iterator[RowLoss]:
        """Point the model at W - descent. Its own tensors are never written to.

        A unit's own descent is not clipped, and may take the weights to where the loss raises an
        error. That error ends only this block, since a training that stopped would reveal the unit.
        """
        parameters = self.row_loss.parameters
        received = {name: parameters[name].data for name in descent}
        try:
            for name, weight in received.items():
                parameters[name].data = (weight - descent[name]).to(weight.dtype)
            with forgetting(self.row_loss.model):
                yield replace(self.row_loss, may_fail=True) if descent else self.row_loss
        except (ValueError, RuntimeError, ArithmeticError, IndexError) as error:
            if not descent or isinstance(error, InputError | torch.OutOfMemoryError):
                raise
        finally:
            for name, weight in received.items():
                parameters[name].data = weight
