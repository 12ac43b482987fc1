"""The torch calls that draw random numbers, or that can let one row reach another."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dplib.privacy.clipping.fast.layers import Arguments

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
