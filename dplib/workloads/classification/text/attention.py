"""Attention from the pooled position alone, which is all that a last layer needs of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OneQuery(TorchFunctionMode):
    """After `begin`, torch's attention gives every position the answer of the one at `position`."""

    def __init__(self, position: Tensor) -> None:
        super().__init__()
        self._position, self._has_begun = position, False

    def begin(self, *hooked: Any) -> None:
        self._has_begun = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        narrows = self._has_begun and func is F.scaled_dot_product_attention
        return (self._attend if narrows else func)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,  # (rows, heads, positions, features)
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        rows, _, width, _ = query.shape
        position = self._position[:, None, None, None]

        def pick(values: Tensor) -> Tensor:
            every = values.expand(rows, -1, width, -1)
            return every.gather(2, position.expand(-1, every.shape[1], 1, every.shape[3]))

        mask = None if attn_mask is None else pick(attn_mask)
        if is_causal:
            mask = torch.arange(width, device=position.device) <= position
        answer = F.scaled_dot_product_attention(pick(query), key, value, mask, **options)
        # Laid out so that the model's own transpose and reshape copy nothing.
        return answer.transpose(1, 2).contiguous().expand(-1, width, -1, -1).transpose(1, 2)
