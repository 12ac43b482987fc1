"""A model with its loss: the one place where the user's code is called."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping.batches import Batch, Ragged, count_rows, cut
from dplib.privacy.clipping.gpu_guards import CheckedValues, DifferentiableRNNs
from dplib.privacy.clipping.precision import WithoutHalves, widened
from dplib.privacy.transfers import to_device

LossFn = Callable[[nn.Module, Batch], Tensor]


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Return float32 or wider, since half precision could round a gradient past its bound."""
    return torch.promote_types(tensor.dtype, torch.float32)


def eager() -> AbstractContextManager[object]:
    """Run compiled modules and functions as they were written, since clipping follows each call."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and it takes a second to import
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


@dataclass(frozen=True)
class RowLoss:
    """A model and the function that gives its loss for each row."""

    model: nn.Module
    loss_fn: LossFn
    autocast: bool = False
    half: bool = False  # whether float32 copies stand in for half-precision weights
    # Once a loss is known to keep its rows, a scalar for a lone row is just a `squeeze()`.
    keeps_rows: bool = False
    ragged: Ragged = field(default_factory=dict)
    live: dict[str, Tensor] = field(default_factory=dict)  # the coordinates that are not frozen
    may_fail: bool = False  # whether the caller catches errors, and so needs a GPU to survive them

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """The trainable parameters; a tied one appears once."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @cached_property
    def _is_recurrent(self) -> bool:
        return any(isinstance(each, nn.RNNBase | nn.RNNCellBase) for each in self.model.modules())

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def unfrozen(self, name: str, gradients: Tensor) -> Tensor:
        """A parameter's gradient, or one for each unit, with zeros at frozen coordinates."""
        return gradients.where(self.live[name], 0) if name in self.live else gradients

    def take(self, batch: Batch, rows: Tensor) -> Batch:
        """A copy of some rows on the model's device, which the loss is free to overwrite."""
        return {
            key: widened(to_device(values.detach()[to_device(rows, values.device)], self.device))
            for key, values in cut(batch, self.ragged, rows).items()
        }

    def losses(self, batch: Batch) -> Tensor:
        """One loss per row, shaped (rows,). Several values for a row are averaged."""
        rows = count_rows(batch)
        precision = torch.autocast(
            self.device.type, torch.bfloat16, enabled=self.autocast, cache_enabled=False
        )
        with precision, eager(), ExitStack() as modes:
            if self.half and not self.autocast:
                modes.enter_context(WithoutHalves())
            if self.device.type != "cpu" and self._is_recurrent:
                modes.enter_context(DifferentiableRNNs())
            if self.device.type != "cpu" and self.may_fail:
                modes.enter_context(CheckedValues())
            losses = self.loss_fn(self.model, batch)
        if not isinstance(losses, Tensor) or not losses.is_floating_point():
            raise InputError("loss_fn must return a floating-point tensor with one loss per row.")
        if losses.shape[:1] != (rows,) and not (self.keeps_rows and rows == 1 == losses.numel()):
            raise InputError(
                "loss_fn must return one loss per row, in a tensor whose first dimension is the "
                'batch. Use reduction="none" and average within each row only. For a model that '
                "returns its own mean loss, as in transformers, pass dplib.per_sample_loss."
            )
        return losses.reshape(rows, -1).mean(1, dtype=working_dtype(losses))
