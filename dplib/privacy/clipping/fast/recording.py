"""A record of the torch calls in a forward pass, and of the tensors that flowed between them.

It notes the calls that draw random numbers, or that can let one row reach another.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dplib.errors import InputError
from dplib.privacy.clipping.batches import Batch
from dplib.privacy.clipping.bound.state import RESCALES_ROWS
from dplib.privacy.clipping.fast.decompositions import decomposition_of
from dplib.privacy.clipping.fast.frames import running_layer
from dplib.privacy.clipping.fast.layers import Arguments, rule_for
from dplib.privacy.clipping.fast.operands import as_rows
from dplib.privacy.clipping.fast.unrolling import unrolling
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
_DESCRIPTIONS = (torch.Size, int, torch.dtype, torch.device)  # of a tensor; they hold none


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
    if name in ("__setitem__", "register_hook"):
        return Signature(function, None)
    if isinstance(result, _DESCRIPTIONS) or next(tensors_in(result), None) is None:
        return None
    return Signature(function, None)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "a call")


def scales_by_frequency(result: Any) -> bool:
    """Whether a call's result is of a lookup with `scale_grad_by_freq`, however that was spelt."""
    nodes = (each.grad_fn for each in tensors_in(result))
    return any(getattr(node, "_saved_scale_grad_by_freq", False) for node in nodes)


def by_position(args: Any, kwargs: Arguments) -> Arguments:
    """A call's arguments, taken out of any lists and tuples, and numbered in order."""
    return {str(place): each for place, each in enumerate(tree_leaves((args, kwargs)))}


@dataclass(frozen=True)
class Value:
    """What is kept of a tensor. A tensor changed in place becomes a new value."""

    shape: torch.Size
    floating: bool  # real or complex
    coarse: bool  # of less precision than float32
    is_complex: bool
    needs_gradient: bool
    parameter: str | None
    is_rows: bool  # whether it is a run of a parameter's rows


@dataclass(frozen=True)
class Call:
    """One recorded call. Its tensors are given by their position in `Recording.values`."""

    signature: Signature
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    arguments: dict[str, int] | None  # by name, where the call has a rule
    positions: dict[str, int]  # by position, where the call could be run again to differentiate it
    picks: tuple[tuple[int, int], ...]  # a dimension of the first input, and what picks along it
    mixed_dims: tuple[int, ...]  # the dimensions of the first input that it runs along
    sizers: tuple[int, ...]  # the inputs whose values decide the outputs' shapes
    in_place: bool
    random: bool
    by_frequency: bool  # whether it is a lookup with `scale_grad_by_freq`
    layer: nn.Module | None = field(compare=False)  # that made the call, if one of the model did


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
    with recorder, unrolling(row_loss):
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
        self._layers = set(row_loss.model.modules())

    def number(self, tensor: Tensor) -> int:
        return self._numbers[tensor] if tensor in self._numbers else self._renumber(tensor)

    def _renumber(self, tensor: Tensor) -> int:
        name = self._names.get(id(tensor))
        self._numbers[tensor] = len(self.values)
        floating = tensor.is_floating_point() or tensor.is_complex()
        coarse = floating and tensor.dtype.to_real().itemsize < 4
        is_rows = (rows := as_rows(tensor)) is not None and id(rows.whole) in self._names
        is_complex, needs_gradient = tensor.is_complex(), tensor.requires_grad
        self.values.append(
            Value(tensor.shape, floating, coarse, is_complex, needs_gradient, name, is_rows)
        )
        return len(self.values) - 1

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("max_norm") is not None and name_of(func).startswith("embedding"):
            raise InputError(f"An embedding {RESCALES_ROWS}")
        if spelt_out := decomposition_of(func, args, kwargs):
            with self:
                return spelt_out(*args, **kwargs)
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
        rule = rule_for(func, kwargs)
        arguments = self._numbered(rule.bind(args, kwargs)) if rule else None
        positions = {}
        if (
            isinstance(result, Tensor)
            and result.requires_grad
            and id(result) not in map(id, tensors)
        ):
            positions = self._numbered(by_position(args, kwargs))

        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        outputs = tuple(
            map(self._renumber, tensors_in(args[0] if name == "__setitem__" else result))
        )
        along, random = mixed_dims(name, args, kwargs), is_random(name, kwargs)
        layer = running_layer(walk_stack(None), self._layers)
        by_frequency = scales_by_frequency(result)
        flow, traits = (inputs, outputs, arguments, positions), (in_place, random, by_frequency)
        self.calls.append(Call(seen, *flow, picked, along, sizing, *traits, layer))
        return result

    def _numbered(self, arguments: Arguments) -> dict[str, int]:
        return {key: self.number(x) for key, x in arguments.items() if isinstance(x, Tensor)}


_INDEXING_ALONG_A_DIM = frozenset(
    [
        "gather",
        "index_add",
        "index_copy",
        "index_select",
        "scatter",
        "scatter_add",
        "scatter_reduce",
        "take_along_dim",
    ]
)
_INDEXING_ANYWHERE = frozenset(
    ["bucketize", "index_put", "isin", "masked_scatter", "searchsorted", "take"]
)
_MIXING_ALONG_A_DIM = frozenset(
    [
        "argsort",
        "cummax",
        "cummin",
        "cumprod",
        "cumsum",
        "flip",
        "log_softmax",
        "logcumsumexp",
        "roll",
        "softmax",
        "sort",
    ]
)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_SIZED_BY_VALUES = frozenset(
    [
        "arange",
        "range",
        "argwhere",
        "bincount",
        "masked_select",
        "nonzero",
        "unique",
        "unique_consecutive",
    ]
)


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, slice):
        yield from tensors_in((nested.start, nested.stop, nested.step))
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(item)


def picks(name: str, args: Any, kwargs: Arguments) -> list[tuple[int, Tensor]]:
    """Each dimension of the first argument that the call may reorder, with the tensor it uses."""
    if name in ("__getitem__", "__setitem__"):
        fills_a_mask = name == "__setitem__" and not isinstance(args[2], Tensor)
        found = _indexed_dims(args[0], args[1])
        return [(dim, x) for dim, x in found if not (fills_a_mask and x.dtype == torch.bool)]
    if name == "embedding_bag":
        return [(0, offsets) for offsets in tensors_in(kwargs.get("offsets"))]
    name, tensors = name.removesuffix("_"), list(tensors_in((args, kwargs)))
    if name not in _INDEXING_ALONG_A_DIM | _INDEXING_ANYWHERE:
        return []
    given = _dims_argument(kwargs, next((x for x in args if isinstance(x, int)), None))
    dims = _dims(tensors[0], given if name in _INDEXING_ALONG_A_DIM else None)
    return [(dim, index) for dim in dims for index in tensors[1:]]


def mixed_dims(name: str, args: Any, kwargs: Arguments) -> tuple[int, ...]:
    """The dimensions of the first argument that the call runs along, keeping their size."""
    if name.removesuffix("_") not in _MIXING_ALONG_A_DIM:
        return ()
    default = None if name == "roll" else -1
    positional = args[2:] if name == "roll" else args[1:] if name == "flip" else args[1:2]
    return _dims(next(tensors_in((args, kwargs))), _dims_argument(kwargs, positional or default))


def sizers(name: str, args: Any, kwargs: Arguments, result: Any) -> list[Tensor]:
    """The tensors whose values decide the result's shape, which Python can read unseen."""
    tensors = list(tensors_in((args, kwargs)))
    # Any function that takes a size, from arange to view, also takes it as a lone integer.
    numbers = [x for x in tensors if x.numel() == 1 and x.dtype in _INTEGERS]
    makes_an_array = any(x.dim() for x in tensors_in(result))
    return [*(numbers if makes_an_array else ()), *_sized_by_arrays(name, tensors, args, kwargs)]


def _sized_by_arrays(
    name: str, tensors: list[Tensor], args: Any, kwargs: Arguments
) -> list[Tensor]:
    if name == "__getitem__":
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        bounds = tensors_in([part for part in parts if isinstance(part, slice)])
        return [*bounds, *(x for x in tensors[1:] if x.dtype == torch.bool)]
    if name in ("repeat_interleave", "masked_select"):
        return tensors[-1:] if len(tensors) > 1 or len(args) + len(kwargs) == 1 else []
    open_ended = name == "one_hot" and kwargs.get("num_classes", (*args, -1, -1)[1]) == -1
    lone_where = name == "where" and len(args) + len(kwargs) == 1
    return tensors if name in _SIZED_BY_VALUES or open_ended or lone_where else []


def _dims_argument(kwargs: Arguments, default: Any) -> Any:
    return next((kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs), default)


def _dims(tensor: Tensor, given: Any) -> tuple[int, ...]:
    """Dimensions as non-negative numbers. None stands for all of them."""
    if given is None or tensor.dim() == 0:
        return tuple(range(tensor.dim()))
    return tuple((torch.tensor(given).flatten() % tensor.dim()).tolist())


def _indexed_dims(tensor: Tensor, index: Any) -> Iterator[tuple[int, Tensor]]:
    def width(part: Any) -> int:
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            return part.dim()
        return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1

    parts, dim = index if isinstance(index, tuple) else (index,), 0
    for part in parts:
        taken = tensor.dim() - sum(map(width, parts)) if part is Ellipsis else width(part)
        yield from ((each, x) for each in range(dim, dim + taken) for x in tensors_in(part))
        dim += taken


_UNIFORM = frozenset({"rand", "rand_like", "uniform_"})
_NORMAL = frozenset({"randn", "randn_like", "normal", "normal_"})
_BERNOULLI = frozenset({"bernoulli", "bernoulli_"})
_INTEGER = frozenset({"randint", "randint_like"})
_DRAWS = _UNIFORM | _NORMAL | _BERNOULLI | _INTEGER


def is_random(name: str, kwargs: Arguments) -> bool:
    dropping = "dropout" in name and kwargs.get("training", True) and kwargs.get("p", 1) > 0
    return name in _DRAWS or bool(dropping)
