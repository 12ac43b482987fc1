"""L2 norms that do not overflow, underflow or drift."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

# One long float32 sum stops growing once its terms are small beside it, which underestimates.
_BLOCK = 1024
# Below this many values, widening to float64 is cheaper than looking out for overflow.
_FEW = 2**14


def row_norms(values: Tensor) -> Tensor:
    """The norm of each row of a matrix, in float64. It is finite if the row's values are."""
    if values.dtype != torch.float64 and values.numel() <= _FEW:
        return vector_norm(values, dim=1, dtype=torch.float64)
    norms = _blockwise_norms(values)
    limits = torch.finfo(values.dtype)
    least = (values.shape[1] * limits.tiny / limits.eps) ** 0.5
    out_of_range = norms.clamp(least, limits.max) != norms
    if out_of_range.any():
        extreme = values[out_of_range]
        scale = extreme.abs().amax(1).clamp(min=limits.tiny)
        norms[out_of_range] = scale * _blockwise_norms(extreme.div_(scale[:, None]))
    return norms


def _blockwise_norms(values: Tensor) -> Tensor:
    rows, width = values.shape
    if width <= _BLOCK:
        return vector_norm(values, dim=1).double()
    blocks = width // _BLOCK
    whole, rest = values.split([blocks * _BLOCK, width % _BLOCK], dim=1)
    partial = [
        vector_norm(whole.reshape(rows, blocks, _BLOCK), dim=2),
        vector_norm(rest, dim=1, keepdim=True),
    ]
    return vector_norm(torch.cat(partial, dim=1), dim=1, dtype=torch.float64)
