"""Each unit's gradient of a convolution's kernel."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.fast.factors import Factors, Piece, ghost_is_cheaper
from dplib.privacy.clipping.row_loss import working_dtype

# How many values of patches to hold at once: a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26


class Convolution:
    """A convolution is a linear layer on the patches that its kernel sees."""

    def __init__(self, call: dict[str, Any]) -> None:
        self._input: Tensor = call["input"]
        self._weight: Tensor = call["weight"]
        self._groups: int = call.get("groups", 1)
        kernel = self._weight.shape[2:]

        def per_axis(setting: int | Sequence[int]) -> list[int]:
            settings = [setting] if isinstance(setting, int) else list(setting)
            return settings * (len(kernel) // len(settings))

        self._strides = per_axis(call.get("stride", 1))
        self._dilations = per_axis(call.get("dilation", 1))
        self._spans = [(k - 1) * step + 1 for k, step in zip(kernel, self._dilations, strict=True)]
        padding = call.get("padding", 0)
        if padding == "same":
            margins = [((span - 1) // 2, span // 2) for span in self._spans]
        else:
            margins = [(side, side) for side in per_axis(0 if padding == "valid" else padding)]
        self._sides = [side for pair in reversed(margins) for side in pair]

    def kernel_gradients(self, grad: Tensor, units: int) -> Piece:
        height, width = len(self._weight), self._weight[0].numel()
        positions = grad.numel() // (units * height)
        if self._groups == 1 and ghost_is_cheaper(positions, height, width, one_hot=False):
            left = grad.movedim(1, -1).reshape(units, positions, height)
            return Factors(left, self._patches(self._input).view(units, positions, width), height)

        form = partial(self._form, grad, units, positions)
        # Waiting until the backward pass has freed its activations lowers the peak.
        return form if units * height * width > self._input.numel() + grad.numel() else form()

    def _form(self, grad: Tensor, units: int, positions: int) -> Tensor:
        groups, width, dtype = self._groups, self._weight[0].numel(), working_dtype(self._weight)
        formed = grad.new_empty(units, groups, len(self._weight) // groups, width, dtype=dtype)
        step = max(1, (_CPU_CHUNK if grad.is_cpu else _GPU_CHUNK) // (positions * groups * width))
        chunks = (x.unflatten(0, (units, -1)).split(step) for x in (self._input, grad))
        for inputs, grads, out in zip(*chunks, formed.split(step), strict=True):
            left = grads.transpose(1, 2).reshape(len(out), groups, -1, positions)
            right = self._patches(inputs.flatten(0, 1)).view(len(out), positions, groups, width)
            torch.matmul(left.to(dtype), right.transpose(1, 2).to(dtype), out=out)
        return formed

    def _patches(self, inputs: Tensor) -> Tensor:
        """(rows, places * channels * kernel). Indexing is faster than copying a strided view."""
        padded = F.pad(inputs, self._sides) if any(self._sides) else inputs
        return padded.flatten(1).index_select(1, self._patch_index)

    @cached_property
    def _patch_index(self) -> Tensor:
        shape = F.pad(self._input[0], self._sides).shape
        index = torch.arange(shape.numel(), device=self._input.device).view(shape)
        for axis, span in enumerate(self._spans):
            index = index.unfold(1 + axis, span, self._strides[axis])[..., :: self._dilations[axis]]
        return index.movedim(0, len(self._spans)).flatten()
