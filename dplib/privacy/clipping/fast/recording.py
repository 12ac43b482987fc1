"""A record of the torch calls in a forward pass, and of the tensors that flowed between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dplib.errors import InputError
from dplib.privacy.clipping.batches import Batch
from dplib.privacy.clipping.bound.state import RESCALES_ROWS
from dplib.privacy.clipping.fast.layers import Arguments, rule_for
from dplib.privacy.clipping.fast.operations import is_random, mixed_dims, picks, sizers, tensors_in
from dplib.privacy.clipping.row_loss import RowLoss

# Calls that hand a tensor's values to Python, where they can steer the pass.
READS = frozenset(
    [
        "__array__",
        "__bool__",
        "__complex__",
        "__contains__",
        "__float__",
        "__index__",
        "__int__",
        "allclose",
        "equal",
        "is_nonzero",
        "item",
        "numpy",
        "tolist",
    ]
)
# Calls that take only the shape, dtype or device of their first, or of their later, tensors.
_FIRST_IS_A_TEMPLATE = ("new_", "zeros_like", "ones_like", "full_like", "empty_like")
_REST_ARE_TEMPLATES = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


class Signature(NamedTuple):
    """What two passes must share, call by call, to have taken the same branches."""

    function: Callable[..., Any]
    answer: bool | None


def signature(function: Callable[..., Any], result: Any) -> Signature | None:
    """Return a call's signature, or None if it only asks about a shape, dtype or device."""
    if isinstance(result, Tensor):
        return Signature(function, None)
    name = name_of(function)
    if name in READS:
        return Signature(function, result if isinstance(result, bool) else None)
    if name in ("__setitem__", "register_hook") or next(tensors_in(result), None) is not None:
        return Signature(function, None)
    return None


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "a call")


@dataclass(frozen=True)
class Value:
    """What is kept of a tensor. A tensor changed in place becomes a new value."""

    shape: torch.Size
    floating: bool
    coarse: bool  # of less precision than float32
    needs_gradient: bool
    parameter: str | None


@dataclass(frozen=True)
class Call:
    """One recorded call. Its tensors are given by their position in `Recording.values`."""

    signature: Signature
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    arguments: dict[str, int] | None  # by name, where the call has a rule
    picks: tuple[tuple[int, int], ...]  # a dimension of the first input, and what picks along it
    mixed_dims: tuple[int, ...]  # the dimensions of the first input that it runs along
    sizers: tuple[int, ...]  # the inputs whose values decide the outputs' shapes
    in_place: bool
    random: bool


@dataclass(frozen=True)
class Recording:
    rows: int
    values: list[Value]
    calls: list[Call]
    batch: list[int]
    losses: int


def record(row_loss: RowLoss, batch: Batch) -> Recording:
    recorder = _Recorder(row_loss)
    numbers = [recorder.number(values) for values in batch.values()]
    with recorder:
        losses = row_loss.losses(batch)
    return Recording(len(losses), recorder.values, recorder.calls, numbers, recorder.number(losses))


def carries_rows_over(row_loss: RowLoss, first: Batch, second: Batch) -> bool:
    """Whether a pass uses a tensor that an earlier pass computed from its rows."""
    recorder = _Recorder(row_loss)
    private = {recorder.number(values) for values in first.values()}
    with recorder:
        row_loss.losses(first)
        earlier = len(recorder.calls)
        row_loss.losses(second)
    for call in recorder.calls[:earlier]:
        if not private.isdisjoint(call.inputs):
            private.update(call.outputs)
    return any(not private.isdisjoint(call.inputs) for call in recorder.calls[earlier:])


class _Recorder(TorchFunctionMode):
    def __init__(self, row_loss: RowLoss) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.calls: list[Call] = []
        self._numbers = WeakIdKeyDictionary()
        self._names = {id(p): name for name, p in row_loss.parameters.items()}

    def number(self, tensor: Tensor) -> int:
        return self._numbers[tensor] if tensor in self._numbers else self._renumber(tensor)

    def _renumber(self, tensor: Tensor) -> int:
        name = self._names.get(id(tensor))
        self._numbers[tensor] = len(self.values)
        floating = tensor.is_floating_point()
        coarse = floating and tensor.element_size() < 4
        self.values.append(Value(tensor.shape, floating, coarse, tensor.requires_grad, name))
        return len(self.values) - 1

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("max_norm") is not None and name_of(func).startswith("embedding"):
            raise InputError(f"An embedding {RESCALES_ROWS}")
        result = func(*args, **kwargs)
        if not (seen := signature(func, result)):
            return result

        name, tensors = name_of(func), list(tensors_in((args, kwargs)))
        if name.startswith(_FIRST_IS_A_TEMPLATE):
            tensors = tensors[1:]
        elif name in _REST_ARE_TEMPLATES:
            tensors = tensors[:1]
        inputs = tuple(map(self.number, tensors))
        picked = tuple((dim, self.number(index)) for dim, index in picks(name, args, kwargs))
        sizing = tuple(map(self.number, sizers(name, args, kwargs, result)))
        arguments = None
        if rule := rule_for(func, kwargs):
            bound = rule.bind(args, kwargs).items()
            arguments = {key: self.number(x) for key, x in bound if isinstance(x, Tensor)}

        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        outputs = tuple(
            map(self._renumber, tensors_in(args[0] if name == "__setitem__" else result))
        )
        along, random = mixed_dims(name, args, kwargs), is_random(name, kwargs)
        self.calls.append(
            Call(seen, inputs, outputs, arguments, picked, along, sizing, in_place, random)
        )
        return result
