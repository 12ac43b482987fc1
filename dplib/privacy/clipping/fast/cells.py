"""One step of each of torch's recurrent layers, and its derivative.

A step takes two products, that of the input and that of the hidden state. It may overwrite the
second. The derivatives are written out because autograd's bookkeeping would cost more than they do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

State = Sequence[Tensor]  # the hidden state, and then an LSTM's cell state
Saved = Sequence[Tensor]

_through_sigmoid, _through_tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward


class Cell(NamedTuple):
    """The equations of a step.

    Attributes:
        forward: From both products and the state, gives the next state and what to save.
        backward: From what was saved and the next state's gradient, gives the gradients of the
            products, and those that reach the state by another way than its product.
        adds: Whether the step uses only the sum of the products, which then share one gradient.
    """

    forward: Callable[[Tensor, Tensor, State], tuple[State, Saved]]
    backward: Callable[[Saved, State], tuple[Sequence[Tensor], Sequence[Tensor | None]]]
    adds: bool = True


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> tuple[State, Saved]:
    gates = from_state.add_(from_input)
    write, keep, candidate, read = gates.chunk(4, 1)
    candidate = candidate.contiguous().tanh()
    gates.sigmoid_()
    cell = (keep * state[1]).addcmul_(write, candidate)
    squashed = cell.tanh()
    return (read * squashed, cell), (gates, candidate, state[1], squashed)


def _lstm_backward(saved: Saved, grads: State) -> tuple[list[Tensor], list[Tensor | None]]:
    gates, candidate, previous_cell, squashed = saved
    write, keep, _, read = gates.chunk(4, 1)
    of_cell = _through_tanh(grads[0] * read, squashed).add_(grads[1])
    of_gates = torch.empty_like(gates)
    of_write, of_keep, of_candidate, of_read = of_gates.chunk(4, 1)
    torch.mul(of_cell, candidate, out=of_write)
    torch.mul(of_cell, previous_cell, out=of_keep)
    torch.mul(grads[0], squashed, out=of_read)
    _through_sigmoid(of_gates, gates, grad_input=of_gates)
    _through_tanh(of_cell * write, candidate, grad_input=of_candidate)
    return [of_gates], [None, of_cell.mul_(keep)]


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> tuple[State, Saved]:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    (gates, new), (own_gates, own_new) = from_input.split(sizes, 1), from_state.split(sizes, 1)
    reset, keep = own_gates.add_(gates).sigmoid_().chunk(2, 1)
    candidate = torch.addcmul(new, reset, own_new).tanh_()
    gap = state[0] - candidate
    return [torch.addcmul(candidate, keep, gap)], (from_state, candidate, gap)


def _gru_backward(saved: Saved, grads: State) -> tuple[list[Tensor], list[Tensor | None]]:
    (reset, keep, own_new), candidate, gap = saved[0].chunk(3, 1), *saved[1:]
    of_new = _through_tanh(grads[0] * (1 - keep), candidate)
    of_gates = _through_sigmoid(of_new * own_new, reset), _through_sigmoid(grads[0] * gap, keep)
    return [torch.cat([*of_gates, x], 1) for x in (of_new, of_new * reset)], [grads[0] * keep]


def _plain(activate: Callable[[Tensor], Tensor], through: Callable[..., Tensor]) -> Cell:
    def forward(from_input: Tensor, from_state: Tensor, _: State) -> tuple[State, Saved]:
        hidden = activate(from_state.add_(from_input))
        return [hidden], [hidden]

    return Cell(forward, lambda saved, grads: ([through(grads[0], saved[0])], [None]))


CELLS: dict[Callable[..., object], Cell] = {
    torch.lstm: Cell(_lstm, _lstm_backward),
    torch.gru: Cell(_gru, _gru_backward, adds=False),
    torch.rnn_tanh: _plain(Tensor.tanh_, _through_tanh),
    torch.rnn_relu: _plain(Tensor.relu_, lambda grad, hidden: grad.where(hidden > 0, 0)),
}
SINGLE_STEPS: dict[Callable[..., object], Cell] = {
    torch.lstm_cell: CELLS[torch.lstm],
    torch.gru_cell: CELLS[torch.gru],
    torch.rnn_tanh_cell: CELLS[torch.rnn_tanh],
    torch.rnn_relu_cell: CELLS[torch.rnn_relu],
}
