"""Large float32 products on a CPU, by oneDNN.

torch uses it for its own convolutions and LSTMs, and on some CPUs it is twice as fast as `mm`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE = 2**21  # multiplications
_LARGE_IN_A_BATCH = 2**22  # where each product is a call of its own
_LARGE_TO_TRANSPOSE = 2**26  # where the first matrix has to be copied


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `F.linear`, outside autograd."""
    if _suits(inputs, weight) and inputs.numel() * len(weight) >= _LARGE:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def add_outer_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left.T @ right to `total`."""
    if (
        _suits(left, right)
        and len(left) >= 512
        and len(left) * total.numel() >= _LARGE_TO_TRANSPOSE
    ):
        total += linear(left.T, right.T)
    else:
        total.addmm_(left.T, right)


def matmul_into(out: Tensor, first: Tensor, second: Tensor) -> None:
    """Write a batch of products to `out`, which is contiguous."""
    if _suits(first, second) and out.shape[-2:].numel() * first.shape[-1] >= _LARGE_IN_A_BATCH:
        for own, left, right in zip(*(x.flatten(0, -3) for x in (out, first, second)), strict=True):
            own.copy_(linear(left, right.T))
    else:
        torch.matmul(first, second, out=out)


def _suits(first: Tensor, second: Tensor) -> bool:
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return first.is_cpu and first.dtype == second.dtype == torch.float32 and bool(is_on)
