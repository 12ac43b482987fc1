"""Large float32 products on a CPU, by oneDNN.

torch uses it for its own convolutions and LSTMs, and on some CPUs it is twice as fast as `mm`. It
compiles a kernel for each new shape and keeps it, at about a millisecond and most of a megabyte.
Every Poisson batch has another number of rows, so it gets blocks of one size, and `mm` the rest.
A recurrent step has too few rows for a block, so they are padded to one of a few sizes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK = 256  # rows
_LARGE = 2**22  # multiplications in one call
_LARGE_STEP = 2**21  # the same in a recurrent layer
_MOST_COPIED = 2**22  # values of a weight, which a call may hold a second time


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`."""
    is_fixed = not weight.requires_grad and (
        bias is None or (_suits(bias) and not bias.requires_grad and bias.shape == weight.shape[:1])
    )
    if is_fixed and _has_blocks(input, weight) and input.shape[-1] == weight.shape[1]:
        return _Linear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        output = inputs.new_empty(*inputs.shape[:-1], len(weight))
        blocks = (x.flatten(0, -2).split(_BLOCK) for x in (inputs, output))
        for rows, own in zip(*blocks, strict=True):
            own.copy_((_by_onednn if len(rows) == _BLOCK else F.linear)(rows, weight, bias))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [weight] = ctx.saved_tensors
        return linear(grad, weight.T), None, None


def add_outer_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left.T @ right to `total`."""
    if _has_blocks(left, total) and _suits(right):
        while len(left) >= _BLOCK:
            total += _by_onednn(left[:_BLOCK].T, right[:_BLOCK].T)
            left, right = left[_BLOCK:], right[_BLOCK:]
    if len(left):
        total.addmm_(left.T, right)


def matmul_into(out: Tensor, first: Tensor, second: Tensor) -> None:
    """Write a batch of products to `out`, which is contiguous."""
    if _suits(first, second) and out.shape[-2:].numel() * first.shape[-1] >= _LARGE:
        for own, left, right in zip(*(x.flatten(0, -3) for x in (out, first, second)), strict=True):
            own.copy_(_by_onednn(left, right.T))
    else:
        torch.matmul(first, second, out=out)


def is_worth_padding(values: Tensor, multiplications: int) -> bool:
    return multiplications >= _LARGE_STEP and _suits(values)


def padded_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`, where no gradient is needed."""
    if not is_worth_padding(inputs, inputs.numel() * len(weight)):
        return F.linear(inputs, weight, bias)
    rows = inputs.flatten(0, -2)
    return _by_onednn(_padded(rows), weight, bias)[: len(rows)].view(*inputs.shape[:-1], -1)


def padded_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return left.T @ right, for sides that are worth padding."""
    return _by_onednn(_padded(left).T, _padded(right).T)


def _padded(rows: Tensor) -> Tensor:
    """Add up to an eighth in rows of zeros, which leaves eight sizes between two powers of two."""
    missing = -len(rows) % 2 ** max(len(rows).bit_length() - 4, 0)
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def _by_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It reads a weight by rows or by columns, and a bias without gaps."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _has_blocks(rows: Tensor, matrix: Tensor) -> bool:
    fits = matrix.dim() == 2 and _LARGE // _BLOCK <= matrix.numel() <= _MOST_COPIED
    return fits and _suits(rows, matrix) and rows.shape[:-1].numel() >= _BLOCK


def _suits(*tensors: Tensor) -> bool:
    return (
        all(
            type(x) in (Tensor, nn.Parameter)
            and x.is_cpu
            and x.dtype == torch.float32
            and not x.is_nested
            and x.layout == torch.strided
            for x in tensors
        )
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )
