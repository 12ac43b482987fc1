"""One direction of a recurrent layer, step by step, so that its weights act as linear layers do.

torch's fused kernels give only the summed gradient of a weight. A unit's own is that of a linear
layer with a position for each step. So each weight gets a `slot`, which the fast path taps as it
would `linear`, and `scan` sends it the gradients of all steps at once. A route sees each of the two
as one call, and so does not depend on the number of steps.

Shapes: B rows and T steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from dplib.privacy.clipping.bound.gradients import largest

State = tuple[Tensor, ...]  # the hidden state, and then an LSTM's cell state
Cell = Callable[[Tensor, Tensor, State], State]  # takes the products of the input and of the state

# How much larger a row's gradient may grow on its way back through the steps.
_MOST_GROWTH = 32
_LARGE_PRODUCT = 2**21  # multiplications


def lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    write, keep, candidate, read = (from_input + from_state).chunk(4, 1)
    cell = torch.addcmul(keep.sigmoid() * state[1], write.sigmoid(), candidate.contiguous().tanh())
    return read.sigmoid() * cell.tanh(), cell


def gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    (gates, new), (own_gates, own_new) = from_input.split(sizes, 1), from_state.split(sizes, 1)
    reset, keep = (gates + own_gates).sigmoid().chunk(2, 1)
    candidate = torch.addcmul(new, reset, own_new).tanh()
    return (torch.addcmul(candidate, keep, state[0] - candidate),)


def rnn_tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def rnn_relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def unrolled(cell: Cell, inputs: Tensor, state: State, maps: Sequence[Affine]) -> State:
    """Return each part of the state after every step, shaped (B, T, width).

    Args:
        cell: The equations of one step.
        inputs: (B, T, features).
        state: The state before the first step, in parts of shape (B, width).
        maps: That of the input, that of the hidden state, and an LSTM's projection if it has one.
    """
    # A tap needs a map's inputs now, but those of the later maps are known only after the scan.
    pending = [inputs.new_empty(*inputs.shape[:2], each.weight.shape[1]) for each in maps[1:]]
    slots = [slot(x, *each) for x, each in zip([inputs, *pending], maps, strict=True)]
    fixed = [Affine(weight.detach(), b if b is None else b.detach()) for weight, b in maps]
    return scan(cell, inputs, state, fixed, slots, pending)


def slot(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Zeros that stand for `linear(input, weight, bias)`, and receive its gradient."""
    if has_torch_function((input,)):
        return handle_torch_function(slot, (input,), input, weight, bias)
    trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    zero = input.new_zeros((), requires_grad=trains and torch.is_grad_enabled())
    return zero.expand(*input.shape[:-1], len(weight))


def scan(
    cell: Cell,
    inputs: Tensor,
    state: State,
    maps: Sequence[Affine],
    slots: Sequence[Tensor],
    pending: Sequence[Tensor],
) -> State:
    """Run the steps, and fill `pending` with the inputs of the maps after the first."""
    if has_torch_function((inputs,)):
        return handle_torch_function(scan, (inputs,), cell, inputs, state, maps, slots, pending)
    growth = _Growth()
    products = [_Product.apply(inputs, slots[0], maps[0]), *slots[1:]]
    growth.watch_products(products)
    states, seen = [], []
    for from_input, own_slot, *projection_slot in zip(
        *(x.unbind(1) for x in products), strict=True
    ):
        previous = state[0]
        state = cell(from_input, _Product.apply(previous, own_slot, maps[1]), state)
        seen.append((previous, state[0]))
        if projection_slot:
            state = (_Product.apply(state[0], *projection_slot, maps[2]), *state[1:])
        states.append(state)
    with torch.no_grad():
        for buffer, steps in zip(pending, zip(*seen, strict=True), strict=False):
            torch.stack(steps, 1, out=buffer.data)  # `data`, since the tap has saved the buffer
    outputs = tuple(torch.stack(steps, 1) for steps in zip(*states, strict=True))
    growth.watch_outputs(outputs)
    return outputs


class _Product(torch.autograd.Function):
    """A fixed affine map, whose output's gradient also goes to a slot."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, slot: Tensor, affine: Affine) -> Tensor:
        ctx.weight = affine.weight
        return _linear(inputs, *affine)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _linear(grad, ctx.weight.T, None) if ctx.needs_input_grad[0] else None, grad, None


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by oneDNN where torch's own LSTM uses it. On some CPUs it is twice as fast."""
    suits = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    is_large = inputs.numel() * len(weight) >= _LARGE_PRODUCT
    if (
        suits
        and is_large
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    ):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


class _Growth:
    """Gives a NaN gradient to each row whose steps magnify small changes.

    Such steps magnify rounding too, and how a row is rounded depends on the rows beside it. The
    clipper measures a unit with a NaN again, alone.
    """

    def __init__(self) -> None:
        self._received: list[Tensor] = []  # (B,) for each output, the largest value of its gradient

    def watch_outputs(self, outputs: Sequence[Tensor]) -> None:
        for output in outputs:
            if output.requires_grad:
                output.register_hook(lambda grad: self._received.append(largest(grad)))

    def watch_products(self, products: Sequence[Tensor]) -> None:
        for product in [each for each in products if each.requires_grad][:1]:
            product.register_hook(self._mark)

    def _mark(self, grad: Tensor) -> None:
        grown = largest(grad) > _MOST_GROWTH * torch.stack(self._received).amax(0)
        grad[:, 0, 0].masked_fill_(grown, math.nan)  # in place, as `unbind` has just stacked it
