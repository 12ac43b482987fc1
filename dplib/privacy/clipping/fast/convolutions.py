"""The gradient of a convolution's kernel.

Shapes: U units, R rows and T positions in a unit, and a kernel of M rows and N columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import mod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.fast.factors import Factors, Piece, ghost_is_cheaper
from dplib.privacy.clipping.fast.products import matmul_into
from dplib.privacy.clipping.row_loss import working_dtype

# How many values of patches to hold at once: a CPU's cache, or enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**26
_SHIFTS = 64  # summing the shifted products of two pixels costs about as much as this many channels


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
        self._places = grad.shape[2:]
        positions = grad.numel() // (units * height)
        depth = min(self._depth_by_windows(grad), width)
        if self._groups == 1 and ghost_is_cheaper(positions, height, width, False, depth):
            left = grad.movedim(1, -1).reshape(units, positions, height)
            if depth < width:
                pixels = self._input.movedim(1, -1).reshape(units, -1, self._input.shape[1])
                return Windows(left, pixels, height, geometry=self._geometry)
            return Factors(left, self._patches(self._input).view(units, positions, width), height)

        form = partial(self._form, grad, units, positions)
        # Waiting until the backward pass has freed its activations lowers the peak.
        return form if units * height * width > self._input.numel() + grad.numel() else form()

    def _depth_by_windows(self, grad: Tensor) -> float:
        """The products that `Windows` take for each entry of a Gram matrix, if they can be used."""
        is_tiled = not any(map(mod, self._spans, self._strides)) and max(self._dilations) == 1
        is_even = self._sides[::2] == self._sides[1::2]
        # A NaN that no window sees would pass the norm, and torch's sum may multiply it by zero.
        sees_all = min(self._geometry.ends) >= 0
        # cuDNN may sum by a transform, which rounds worse. A derived weight needs the patches.
        if not (is_tiled and is_even and sees_all and grad.is_cpu and self._weight.is_leaf):
            return math.inf
        tile = math.prod(self._strides)
        excess = math.prod(self._geometry.covered) / (tile * self._places.numel())
        return excess**2 * (self._weight.shape[1] * tile + _SHIFTS)

    @property
    def _geometry(self) -> "Geometry":
        image = self._input.shape[2:]
        return Geometry(image, self._sides[::-2], self._spans, self._strides, self._places)

    def _form(self, grad: Tensor, units: int, positions: int) -> Tensor:
        groups, width, dtype = self._groups, self._weight[0].numel(), working_dtype(self._weight)
        formed = grad.new_empty(units, groups, len(self._weight) // groups, width, dtype=dtype)
        step = max(1, (_CPU_CHUNK if grad.is_cpu else _GPU_CHUNK) // (positions * groups * width))
        chunks = (x.unflatten(0, (units, -1)).split(step) for x in (self._input, grad))
        for inputs, grads, out in zip(*chunks, formed.split(step), strict=True):
            left = grads.transpose(1, 2).reshape(len(out), groups, -1, positions)
            right = self._patches(inputs.flatten(0, 1)).view(len(out), positions, groups, width)
            matmul_into(out, left.to(dtype), right.transpose(1, 2).to(dtype))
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
            # A transposed convolution's output padding may leave room for more places.
            index = index.narrow(1 + axis, 0, self._places[axis])
        return index.movedim(0, len(self._spans)).flatten()


class Geometry(NamedTuple):
    """A row's convolution, with a size for each axis."""

    image: Sequence[int]
    padding: Sequence[int]
    kernel: Sequence[int]
    strides: Sequence[int]
    places: Sequence[int]

    @property
    def covered(self) -> list[int]:
        """The pixels that the windows see, with the padding."""
        sizes = zip(self.places, self.strides, self.kernel, strict=True)
        return [(count - 1) * stride + size for count, stride, size in sizes]

    @property
    def ends(self) -> list[int]:
        """How much padding the windows see after the image."""
        sizes = zip(self.covered, self.padding, self.image, strict=True)
        return [covered - before - size for covered, before, size in sizes]


@dataclass
class Windows(Factors):
    """Factors whose right side is a window of pixels at each position. Each pixel is held once.

    So `right` is (U, R * pixels, channels). The pixels fall into tiles of one stride, and the
    product of two windows is a sum of products of tiles, which overlapping windows share.
    """

    geometry: Geometry = field(kw_only=True)

    @property
    def width(self) -> int:
        return self.right.shape[2] * math.prod(self.geometry.kernel)

    def right_gram(self) -> Tensor:
        (units, positions, _), tiles = self.left.shape, self._covered()
        for axis, stride in enumerate(self.geometry.strides, 2):
            tiles = tiles.unflatten(axis, (-1, stride)).movedim(axis + 1, -2)
        grid = tiles.shape[1 : 2 + len(self.geometry.strides)]
        tiles = tiles.reshape(units, grid.numel(), -1)
        gram = torch.bmm(tiles, tiles.mT).view(units, *grid, *grid)
        for axis, count in enumerate(self.geometry.places, 2):
            first, *others = (
                gram.narrow(axis, shift, count).narrow(axis + len(grid), shift, count)
                for shift in range(gram.shape[axis] - count + 1)
            )
            gram = sum(others, first)
        return gram.reshape(units, positions, positions)

    def plain(self) -> Factors:
        patches, geometry = self._covered(), self.geometry
        for axis, sizes in enumerate(zip(geometry.kernel, geometry.strides, strict=True), 2):
            patches = patches.unfold(axis, *sizes)
        return Factors(self.left, patches.reshape(*self.left.shape[:2], self.width), self.height)

    def instantiate(self) -> Tensor:
        return self.plain().instantiate()

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if not len(weights):
            return
        image, padding, _, strides, places = self.geometry
        grad = (self.left * weights.reshape(-1, 1, 1)).reshape(-1, *places, self.height)
        inputs = self.right.reshape(len(grad), *image, -1)
        tensors = grad.movedim(-1, 1), inputs.movedim(-1, 1), total
        total += torch.ops.aten.convolution_backward(
            *tensors, None, strides, padding, [1], False, [0], 1, [False, True, False]
        )[1]

    def _covered(self) -> Tensor:
        """(U, R, *pixels, channels): the images with their padding."""
        margins = [*zip(self.geometry.padding, self.geometry.ends, strict=True), (0, 0)]
        sides = [side for pair in reversed(margins) for side in pair]
        return F.pad(self.right.unflatten(1, (-1, *self.geometry.image)), sides)
