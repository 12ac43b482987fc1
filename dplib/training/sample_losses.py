"""The loss of each row, from a model that returns the mean over a batch.

The model's own code runs, so its shifts and masks need no copy here. Only its call of one of
torch's losses is changed, to average within each row.
"""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dplib.errors import InputError
from dplib.privacy.clipping.batches import Batch, count_rows
from dplib.privacy.clipping.row_loss import eager

_OF_CLASSES = (functional.cross_entropy, functional.nll_loss)
_ELEMENTWISE = (
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.huber_loss,
    functional.l1_loss,
    functional.mse_loss,
    functional.smooth_l1_loss,
)
_CASTS = {"clone", "contiguous", "double", "float", "to", "type", "type_as"}
# Calls whose result has an element for each of the first argument's, in the same order.
_KEEPING_ORDER = _CASTS | {
    *("clamp", "detach", "flatten", "long", "masked_fill"),
    *("reshape", "squeeze", "unsqueeze", "view", "view_as"),
}
# What a model may do with its scalar losses, and that means the same for a vector of them.
_ARITHMETIC = _CASTS | {"add", "add_", "div", "div_", "mul", "mul_", "neg", "sub", "sub_"}
_OWN_LOSS = 'write a loss_fn of your own, with reduction="none"'


def per_sample_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Return, for each row, the loss that `model(**batch).loss` gives for that row alone.

    Pass it to `fit` as the `loss_fn`. A row whose labels are all ignored has a loss of 0. One pass
    serves the whole batch if the model averages one of torch's losses over the labels, as the
    usual heads of transformers do. Any other model is called once for each row.

    Args:
        model: Returns an object or a dict with a `loss`, a tuple that starts with it, or the loss.
        batch: The model's keyword arguments, with the labels among them.

    Example:
        >>> class Regression(nn.Linear):
        ...     def forward(self, x, labels):
        ...         return functional.mse_loss(super().forward(x), labels)
        >>> batch = {"x": torch.zeros(2, 4), "labels": torch.tensor([[1.0], [3.0]])}
        >>> per_sample_loss(Regression(4, 1, bias=False), batch).tolist()
        [1.0, 9.0]
    """
    if count_rows(batch) > 1:
        try:
            with _WithinRows(batch) as mode:
                losses = _loss_of(model, batch)
            if mode.is_loss(losses):
                return losses
        except _NotByRow:
            pass
    rows = zip(*(values.split(1) for values in batch.values()), strict=True)
    return torch.cat([_lone_loss(model, dict(zip(batch, row, strict=True))) for row in rows])


def _lone_loss(model: nn.Module, row: Batch) -> Tensor:
    with _LoneRow():
        loss = _loss_of(model, row)
    if loss.numel() != 1:
        raise _no_loss(row)
    return loss.reshape(1)


def _loss_of(model: nn.Module, batch: Batch) -> Tensor:
    with eager():
        output = model(**batch)
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif hasattr(output, "loss"):
        loss = output.loss
    else:
        loss = output[0] if isinstance(output, tuple | list) and output else output
        # Without a name, only its lack of dimensions tells a loss from a prediction.
        if count_rows(batch) == 1 and isinstance(loss, Tensor) and loss.dim():
            loss = None
    if not isinstance(loss, Tensor):
        raise _no_loss(batch)
    return loss


def _no_loss(batch: Batch) -> InputError:
    return InputError(
        f"per_sample_loss: the model returns no loss for the keys {', '.join(batch)}; put the "
        f"targets under the key that it expects, which is `labels` in transformers, or {_OWN_LOSS}"
    )


def _is_mean(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call is a known loss, averaged. torch hands over the options by name."""
    if func not in _OF_CLASSES and func not in _ELEMENTWISE:
        return False
    others = ("size_average", "reduce", *["weight"] * (func not in _OF_CLASSES))
    return kwargs.get("reduction") == "mean" and all(kwargs.get(key) is None for key in others)


def _row_means(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], rows: int) -> Tensor:
    """Average a loss within each row, over the same count as torch would for that row alone."""
    target, losses = args[1], func(*args, **kwargs | {"reduction": "none"})
    losses = losses.reshape(rows, -1)
    if func not in _OF_CLASSES or target.is_floating_point():
        return losses.mean(1)
    target = target.reshape(rows, -1)
    counted = target != kwargs["ignore_index"]
    if (weight := kwargs.get("weight")) is not None:
        if target.shape[1] == 1:
            raise InputError(
                "per_sample_loss: the model divides by the weights of the batch's classes, so "
                f"they would cancel out in a row of one label; {_OWN_LOSS}"
            )
        counted = weight[target.where(counted, 0)] * counted
    counts = counted.sum(1)
    return losses.sum(1) / counts.where(counts != 0, 1)


class _NotByRow(Exception):
    """The model does something that is not known to keep the rows' losses apart."""


class _LoneRow(TorchFunctionMode):
    """Gives a row with no label a loss of 0. torch's NaN would void its unit's other rows."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OF_CLASSES and _is_mean(func, kwargs) and args[1].numel():
            return _row_means(func, args, kwargs, 1).squeeze()
        return func(*args, **kwargs)


class _WithinRows(TorchFunctionMode):
    """Makes a mean loss a vector, if its target is known to list the rows one after another.

    It reads shapes and no values, so private rows never decide how the loss is computed.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._rows = count_rows(batch)
        # By id. The tensors are held so that no other can take their ids.
        self._in_order = {id(values): values for values in batch.values()}
        self._losses: dict[int, Tensor] = {}

    def is_loss(self, value: Any) -> bool:
        return id(value) in self._losses

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_mean(func, kwargs):
            self._check_pairs(func, *args[:2])
            return self._noted(_row_means(func, args, kwargs, self._rows))
        if self._losses and any(map(self.is_loss, _arguments(args, kwargs))):
            return self._on_losses(func, args, kwargs)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if args and isinstance(result, Tensor) and self._keeps_order(name, args, result):
            self._in_order[id(result)] = result
        return result

    def _noted(self, losses: Tensor) -> Tensor:
        self._losses[id(losses)] = losses
        return losses

    def _check_pairs(self, func: Any, prediction: Tensor, target: Tensor) -> None:
        if func in _OF_CLASSES:
            is_paired = prediction.dim() > 1 and id(target) in self._in_order
        else:  # with other shapes, broadcasting would pair each row with every other
            is_known = id(target) in self._in_order or id(prediction) in self._in_order
            is_paired = is_known and prediction.shape == target.shape
        if not is_paired or len(target) % self._rows:
            raise _NotByRow

    def _on_losses(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and isinstance(found := func(*args), torch.dtype | torch.device):
            return found
        if name in ("mean", "sum") and len(args) == 1 and not kwargs:  # of a scalar, to the model
            return args[0]
        operands = args[:1] if name in _CASTS else _arguments(args, kwargs)
        # Any other tensor, such as a router's balance, may be a statistic of the batch.
        if name not in _ARITHMETIC or not all(
            self.is_loss(each) or isinstance(each, Real) for each in operands
        ):
            raise _NotByRow
        return self._noted(func(*args, **kwargs))

    def _keeps_order(self, name: str, args: Any, result: Tensor) -> bool:
        source = args[0]
        if name == "cat":  # as prompt tuning lengthens the labels; no row may have been added
            is_known = any(id(part) in self._in_order for part in source)
            return is_known and {len(part) for part in (*source, result)} == {self._rows}
        if id(source) not in self._in_order:
            return False
        if name in _KEEPING_ORDER:
            return bool(result.numel() == source.numel())
        if name == "__getitem__" and isinstance(index := args[1], tuple):
            is_plain = all(part is ... or isinstance(part, slice | int) for part in index)
            spares_rows = is_plain and index[:1] in ((...,), (slice(None),))
        else:
            spares_rows = name == "pad" and len(args[1]) < 2 * source.dim()
        return spares_rows and source.shape[:1] == result.shape[:1] == (self._rows,)


def _arguments(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """A call's arguments, with the items of any list among them, as `torch.stack` takes."""
    nested = (*args, *kwargs.values())
    return [x for each in nested for x in (each if isinstance(each, list | tuple) else [each])]
