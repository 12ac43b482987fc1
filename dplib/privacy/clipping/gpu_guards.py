"""Guards for two things that work on a CPU and fail on a GPU: bad values, and RNNs in eval mode.

On a CPU, an index that is out of range raises an error that can be caught. On CUDA it is a
device-side assert, after which every call of the process fails.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_A_DIM = frozenset(
    [
        "gather",
        "index_add",
        "index_copy",
        "index_reduce",
        "index_select",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    ]
)
_WITH_CLASSES = frozenset(["multi_margin_loss", "nll_loss_forward", "nll_loss2d_forward"])
_LOOKUPS = frozenset(["embedding", "_embedding_bag", "_embedding_bag_forward_only"])
_RECURRENT = frozenset(["gru", "lstm", "rnn_relu", "rnn_tanh"])


class CheckedValues(TorchDispatchMode):
    """Raises, as a CPU would, before a bad index or probability reaches a GPU's kernel.

    Each check makes the host wait, so this is for passes that are allowed to fail.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        # torch leaves out an argument that equals its default, such as a dropout rate of 0.5.
        defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
        if not _is_valid(name, defaults | dict(zip(defaults, args, strict=False)) | kwargs):
            raise RuntimeError(f"{name} was given an index or a probability that is out of range")
        return func(*args, **kwargs)


def _is_valid(name: str, given: Mapping[str, Any]) -> bool:
    """Whether an operation's arguments pass the asserts of its CUDA kernel."""
    values: Any = given.get("self")
    if name in _ALONG_A_DIM or name == "index_fill":
        size = values.shape[given["dim"]] if values.dim() else 1
        return _within(given["index"], -size if name == "index_fill" else 0, size - 1)
    if name in ("index", "index_put", "_index_put_impl"):
        return _indices_fit(values, given["indices"])
    if name in ("take", "put"):
        return _within(given["index"], -values.numel(), values.numel() - 1)
    if name in _LOOKUPS:
        return _within(given["indices"], 0, len(given["weight"]) - 1)
    if name in _WITH_CLASSES:
        target, classes = given["target"], values.shape[min(values.dim() - 1, 1)]
        return _within(target.where(target != given.get("ignore_index", 0), 0), 0, classes - 1)
    if name == "binary_cross_entropy":
        return _within(values, 0, 1) and _within(given["target"], 0, 1)
    if name == "bernoulli":
        chances = given.get("p", values)
        return not isinstance(chances, Tensor) or _within(chances, 0, 1)
    if name in ("multinomial", "poisson"):
        has_mass = name == "poisson" or bool((values.sum(-1) > 0).all())
        return has_mass and _within(values, 0, torch.finfo(values.dtype).max)
    return name != "_assert_async" or bool(values)


def _indices_fit(values: Tensor, indices: list[Tensor | None]) -> bool:
    dim = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()  # torch checks a mask's shape on the host
            continue
        if index is not None and not _within(index, -values.shape[dim], values.shape[dim] - 1):
            return False
        dim += 1
    return True


def _within(values: Tensor, low: float, high: float) -> bool:
    return bool(((values >= low) & (values <= high)).all())  # which NaN fails


class DifferentiableRNNs(TorchFunctionMode):
    """Runs an RNN that is in eval mode as one in training mode without dropout.

    The outputs are the same, and cuDNN has a backward pass only for the second.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RECURRENT and torch.is_grad_enabled():
            # In each of their signatures, `dropout` is the only float, and `train` follows it.
            at = next((at for at, value in enumerate(args[:-1]) if isinstance(value, float)), None)
            if at is not None and not args[at + 1]:
                args = (*args[:at], 0.0, True, *args[at + 2 :])
        return func(*args, **(kwargs or {}))
