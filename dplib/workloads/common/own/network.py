"""A user's module as the workloads call it, and its trial on made-up rows."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping.precision import in_float32
from dplib.workloads.common.own.tokens import PADDING


class OwnNetwork(nn.Module):
    """Calls the user's `module` on a tensor of inputs, and checks the shape of what it returns."""

    def __init__(self, module: nn.Module, outputs: int) -> None:
        super().__init__()
        self.module, self.outputs = module, outputs
        self._modes = [each.training for each in module.modules()]

    def forward(self, inputs: Tensor) -> Tensor:
        with in_float32(self.module):
            found = self._call(inputs)
        found = getattr(found, "logits", found)  # as transformers' models give them
        if not isinstance(found, Tensor):
            raise self._wrong_output(f"a {type(found).__name__}")
        if found.shape != (len(inputs), self.outputs):
            # The number of rows of a private batch is itself private.
            rows = "rows" if found.shape[:1] == inputs.shape[:1] else "not rows"
            sizes = ", ".join([rows, *map(str, found.shape[1:])])
            raise self._wrong_output(f"one of shape ({sizes})")
        return found

    def _call(self, inputs: Tensor) -> Any:
        return self.module(inputs)

    def _wrong_output(self, found: str) -> InputError:
        return InputError(
            f"{type(self.module).__name__}.forward should return a tensor of shape (rows, "
            f"{self.outputs}), and returns {found}. End it with a layer like nn.Linear(width, "
            "shape.outputs), with no softmax or squeeze after that"
        )

    def restore_modes(self) -> None:
        """Put each layer back in the mode, training or evaluation, that the factory left it in."""
        for layer, training in zip(self.module.modules(), self._modes, strict=True):
            layer.training = training

    def try_on(self, made_up: Tensor, factory: str) -> None:
        """Refuse a module that fails on these rows, since a failure in training would be charged.

        The clipping's own checks follow when the training begins, and find rows that are mixed.
        """
        name = f"the model of {factory}"
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                self.eval()(made_up[:1].clone())  # which gives any lazy layers their shapes
                weights = [each for each in self.parameters() if each.requires_grad]
                outputs = self(made_up.clone())
                if outputs.requires_grad:
                    torch.autograd.grad(outputs.sum(), weights, allow_unused=True)
        except InputError:
            raise
        except Exception as error:  # no record is involved, so the error's own words may be shown
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{name} fails on made-up rows of shape (rows, "
                f"{', '.join(map(str, made_up.shape[1:]))}). Size its layers from the factory's "
                f"`shape`, and let it take any number of rows. {type(error).__name__}: {cause}"
            ) from None
        if not outputs.requires_grad:
            raise InputError(
                f"{name} has no trainable parameter that reaches its output; set requires_grad on "
                "some, and return the output without .detach() or argmax"
            )
        if not outputs.isfinite().all():
            raise InputError(
                f"{name} gives outputs that are not finite on made-up rows; look for a division "
                "by zero, or for a logarithm"
            )


class OwnTextNetwork(OwnNetwork):
    """The same for rows of ids, of which the module gets the ids and their mask."""

    tokenizer_digest: Tensor

    def __init__(self, module: nn.Module, outputs: int, tokenizer_digest: Tensor) -> None:
        super().__init__(module, outputs)
        self.register_buffer("tokenizer_digest", tokenizer_digest)
        # In transformers' models, the mask is not always the second argument.
        self._by_name = "attention_mask" in inspect.signature(module.forward).parameters

    def _call(self, inputs: Tensor) -> Any:
        ids, mask = inputs.clamp(min=0).long(), inputs != PADDING
        return self.module(ids, attention_mask=mask) if self._by_name else self.module(ids, mask)
