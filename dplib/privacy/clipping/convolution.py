"""Each unit's gradient of a convolution's kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from dplib.privacy.clipping.factors import Factors, Piece, ghost_is_cheaper
from dplib.privacy.clipping.objective import working_dtype

_KERNEL_GRADIENT: dict[int, Callable[..., Tensor]] = {
    1: conv1d_weight,
    2: conv2d_weight,
    3: conv3d_weight,
}
# A CPU convolution copies its operands into its own layout; this many values stay in the cache.
_CPU_CHUNK = 2**18


class Convolution:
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
            return Factors(left, self._patches().reshape(units, positions, width), height)

        form = partial(self._form, grad, units, positions)
        # Waiting until the backward pass has freed its activations lowers the peak.
        return form if units * height * width > self._input.numel() + grad.numel() else form()

    def _form(self, grad: Tensor, units: int, positions: int) -> Tensor:
        height, width = len(self._weight), self._weight[0].numel()
        formed = grad.new_empty(units, height, width, dtype=working_dtype(self._weight))
        step = max(1, _CPU_CHUNK // (height * max(width, positions))) if grad.is_cpu else units
        inputs, grads = (x.unflatten(0, (units, -1)) for x in (self._input, grad))
        for start in range(0, units, step):
            chunk = slice(start, start + step)
            formed[chunk] = self._grouped(inputs[chunk], grads[chunk]).view(-1, height, width)
        return formed

    def _grouped(self, inputs: Tensor, grads: Tensor) -> Tensor:
        """With each unit as a group of channels, the usual kernel keeps their gradients apart."""
        units, dtype = len(inputs), working_dtype(self._weight)
        inputs, grads = (x.to(dtype).transpose(0, 1).flatten(1, 2) for x in (inputs, grads))
        shape = (units * len(self._weight), *self._weight.shape[1:])
        settings = (self._strides, 0, self._dilations, units * self._groups)
        gradient = _KERNEL_GRADIENT[len(self._spans)]
        return gradient(self._padded(inputs), shape, grads, *settings).contiguous()

    def _patches(self) -> Tensor:
        """A view of what the kernel saw at each place: (rows, *places, channels, *kernel)."""
        values = self._padded(self._input)
        for axis, span in enumerate(self._spans):
            values = values.unfold(2 + axis, span, self._strides[axis])
            values = values[..., :: self._dilations[axis]]
        return values.movedim(1, 1 + len(self._spans))

    def _padded(self, values: Tensor) -> Tensor:
        return F.pad(values, self._sides) if any(self._sides) else values
