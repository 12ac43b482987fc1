"""One direction of a recurrent layer, step by step, so that its weights act as linear layers do.

torch's fused kernels give only the summed gradient of a weight. A unit's own is that of a linear
layer with a position for each step. So each weight gets a `slot`, which the fast path taps as it
would `linear`, and `scan` sends it the gradients of all steps at once. A route sees each of the two
as one call, and so does not depend on the number of steps.

Shapes: B rows and T steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import handle_torch_function, has_torch_function

from dplib.privacy.clipping.bound.gradients import largest
from dplib.privacy.clipping.fast.cells import Cell, State
from dplib.privacy.clipping.fast.factors import Factors
from dplib.privacy.clipping.fast.growth import MOST_GROWTH, Growth
from dplib.privacy.clipping.fast.products import (
    is_worth_padding,
    padded_linear,
    padded_outer_products,
)


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


def unrolled(
    cell: Cell, inputs: Tensor, state: State, maps: Sequence[Affine], growth: Growth | None = None
) -> State:
    """Return each part of the state after every step, shaped (B, T, width).

    Args:
        cell: The equations of one step.
        inputs: (B, T, features).
        state: The state before the first step, in parts of shape (B, width).
        maps: That of the input, that of the hidden state, and an LSTM's projection if it has one.
        growth: What this call shares with others, if each is one step of a longer sequence.
    """
    # A tap needs a map's inputs now, but those of the later maps are known only after the scan.
    pending = [inputs.new_empty(*inputs.shape[:2], each.weight.shape[1]) for each in maps[1:]]
    slots = [slot(x, *each) for x, each in zip([inputs, *pending], maps, strict=True)]
    fixed = [Affine(weight.detach(), b if b is None else b.detach()) for weight, b in maps]
    return scan(cell, fixed, pending, growth, inputs, *slots, *state)


def slot(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Zeros that stand for `linear(input, weight, bias)`, and receive its gradient."""
    if has_torch_function((input,)):
        return handle_torch_function(slot, (input,), input, weight, bias)
    trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    zero = input.new_zeros((), requires_grad=trains and torch.is_grad_enabled())
    return zero.expand(*input.shape[:-1], len(weight))


def scan(
    cell: Cell,
    maps: Sequence[Affine],
    pending: Sequence[Tensor],
    growth: Growth | None,
    *tensors: Tensor,
) -> State:
    """Run the steps on the inputs, slots and state, and fill `pending` for the later maps."""
    if has_torch_function(tensors):
        return handle_torch_function(scan, tensors, cell, maps, pending, growth, *tensors)
    return _Scan.apply(cell, maps, pending, growth, *tensors)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        cell: Cell,
        maps: list[Affine],
        pending: list[Tensor],
        growth: Growth | None,
        inputs: Tensor,
        *rest: Any,
    ) -> tuple[Tensor, ...]:
        state: State = rest[len(maps) :]
        states, later_inputs, saved = [], [], list[Tensor]()
        for from_input in padded_linear(inputs, *maps[0]).unbind(1):
            previous = state[0]
            state, needed = cell.forward(from_input, padded_linear(previous, *maps[1]), state)
            later_inputs.append((previous, state[0]))
            if len(maps) > 2:
                state = [padded_linear(state[0], *maps[2]), *state[1:]]
            states.append(state)
            saved += needed
        for buffer, steps in zip(pending, zip(*later_inputs, strict=True), strict=False):
            torch.stack(steps, 1, out=buffer.data)  # `data`, since a tap has saved the buffer
        ctx.cell, ctx.growth, ctx.weights = cell, growth, [each.weight for each in maps]
        ctx.save_for_backward(*saved)
        return tuple(torch.stack(steps, 1) for steps in zip(*states, strict=True))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *received: Tensor) -> tuple[Tensor | None, ...]:
        cell, saved, (rows, steps, _) = ctx.cell, ctx.saved_tensors, received[0].shape
        of_input, of_state, *projection = (weight.T for weight in ctx.weights)
        products = [
            received[0].new_empty(rows, steps, of_input.shape[1]) for _ in range(2 - cell.adds)
        ]
        projected = [torch.empty_like(received[0]) for _ in projection]
        carried, size = [torch.zeros_like(each[:, 0]) for each in received], len(saved) // steps
        for step in reversed(range(steps)):
            grads = [own.add_(each[:, step]) for own, each in zip(carried, received, strict=True)]
            if projection:
                projected[0][:, step] = grads[0]
                grads[0] = padded_linear(grads[0], *projection)
            of_products, (direct, *others) = cell.backward(
                saved[step * size : (step + 1) * size], grads
            )
            for every_step, grad in zip(products, of_products, strict=True):
                every_step[:, step] = grad
            hidden = padded_linear(of_products[-1], of_state)
            carried = [hidden if direct is None else hidden.add_(direct), *others]

        slots = [products[0], products[-1], *projected]
        if ctx.growth:
            grown = ctx.growth.has_grown(received[0])
        else:
            grown = largest(slots[0]) > MOST_GROWTH * torch.stack([*map(largest, received)]).amax(0)
        for each in slots:
            each[:, 0, 0].masked_fill_(grown, math.nan)
        inputs = padded_linear(products[0], of_input) if ctx.needs_input_grad[4] else None
        if not any(ctx.needs_input_grad[5 : 5 + len(slots)]):
            # No slot has a tap, and any one input or part of the state may be all that is learnt.
            for each in carried if inputs is None else [inputs, *carried]:
                each.movedim(0, -1).masked_fill_(grown, math.nan)
        return None, None, None, None, inputs, *slots, *carried


@dataclass
class StepFactors(Factors):
    """The gradients of a slot's weight, with the same choice of kernel as its steps."""

    def instantiate(self) -> Tensor:
        if not self._suits_onednn(units=1):
            return super().instantiate()
        formed = self.right.new_empty(len(self.right), self.height, self.right.shape[2])
        for out, left, right in zip(formed, self.left, self.right, strict=True):
            out.copy_(padded_outer_products(left, right))
        return formed

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if not self._suits_onednn(units=len(self.right)):
            return super().add_to(total, weights)
        weighted = self.weighted(weights)
        left, right = weighted.left.flatten(0, 1), weighted.right.flatten(0, 1)
        total.add_(padded_outer_products(right, left).T)

    def _suits_onednn(self, units: int) -> bool:
        _, steps, width = self.right.shape
        is_whole = self.left.shape[2] == self.height
        return is_whole and is_worth_padding(self.right, units * steps * width * self.height)
