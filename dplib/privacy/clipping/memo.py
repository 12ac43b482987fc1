"""The last verdict on each model, so that repeated calls do not repeat the checks.

It is reused only for the same loss function, stand-in, layers and settings. Anything else that
changes the model's calls takes the pass off its routes, and so to the loop.
"""

import weakref
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from dplib.privacy.clipping.batches import Batch
from dplib.privacy.clipping.row_loss import RowLoss
from dplib.privacy.clipping.validation.model import ValidationResult


@dataclass(frozen=True)
class _Memo:
    loss_fn: weakref.ref  # weak, since a loss that closes over its model would keep it alive
    fingerprint: list[Any]
    example_batch: Batch
    validation: ValidationResult


_MEMOS: dict[int, _Memo] = {}


def recall(row_loss: RowLoss, example_batch: Batch) -> ValidationResult | None:
    memo = _MEMOS.get(id(row_loss.model))
    if memo is None or memo.loss_fn() != row_loss.loss_fn:
        return None
    if memo.fingerprint != _fingerprint(row_loss, example_batch):
        return None
    same = all(
        torch.equal(memo.example_batch[key], values) for key, values in example_batch.items()
    )
    return memo.validation if same else None


def remember(row_loss: RowLoss, example_batch: Batch, validation: ValidationResult) -> None:
    loss_fn, key = row_loss.loss_fn, id(row_loss.model)
    reference = weakref.WeakMethod if isinstance(loss_fn, MethodType) else weakref.ref
    try:
        weak = reference(loss_fn)
    except TypeError:  # a callable with __slots__
        return
    if key not in _MEMOS:
        weakref.finalize(row_loss.model, _MEMOS.pop, key, None)
    copy = {name: values.detach().clone() for name, values in example_batch.items()}
    _MEMOS[key] = _Memo(weak, _fingerprint(row_loss, example_batch), copy, validation)


def _fingerprint(row_loss: RowLoss, example_batch: Batch) -> list[Any]:
    parameters = row_loss.model.named_parameters(remove_duplicate=False)
    cells = getattr(row_loss.loss_fn, "__closure__", None) or ()
    return [
        row_loss.autocast,
        row_loss.half,
        dict(row_loss.ragged),
        [(key, x.shape, x.dtype, x.device) for key, x in example_batch.items()],
        [(name, id(p), p.shape, p.dtype, p.device, p.requires_grad) for name, p in parameters],
        [_settings(module) for module in row_loss.model.modules()],
        _plain(getattr(row_loss.loss_fn, "__dict__", {})),
        _plain({index: _contents(cell) for index, cell in enumerate(cells)}),
    ]


def _settings(module: nn.Module) -> tuple[Any, ...]:
    hooks = [
        list(value)
        for key, value in vars(module).items()
        if key.endswith("_hooks") and isinstance(value, dict)
    ]
    return id(module), type(module), _plain(vars(module)), hooks


def _plain(attributes: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in attributes.items() if isinstance(x, bool | int | float | str)}


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None
