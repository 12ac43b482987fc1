"""Fused torch functions, spelt out in calls that the fast path has rules for.

The loop runs torch's own function, so each of these must give the same values on every input, and
NaN in the same places.

Shapes: B rows, H heads, T queries, S keys and a width of E.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.fast.layers import Arguments

# The same function under another identity, so that it is not spelt out a second time.
_attend = torch.ops.aten.scaled_dot_product_attention


def decomposition_of(function: Any, args: Any, kwargs: Arguments) -> Callable[..., Any] | None:
    """Return what to call in place of `function`, or None to call it as it is."""
    if function is F.scaled_dot_product_attention:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        return _attention_with_a_bias if mask is not None and mask.requires_grad else None
    if function is F.multi_head_attention_forward:
        is_static = kwargs["static_k"] is not None or kwargs["static_v"] is not None
        return None if is_static or args[0].dim() != 3 else _multi_head_attention
    # `_lookup_and_pool` does not scale by frequency, and would hide that the call does.
    if function is F.embedding_bag and not kwargs["scale_grad_by_freq"]:
        has_a_rule = kwargs["mode"] != "max" and kwargs["offsets"] is None
        is_a_table = args[1].requires_grad and args[1].is_leaf
        return _lookup_and_pool if is_a_table and not has_a_rule else None
    return None


def _attention_with_a_bias(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Give each row a view of the learnt bias, and so a gradient of its own."""
    sizes = [1] * (query.dim() - attn_mask.dim()) + [*attn_mask.shape]
    return _attend(query, key, value, attn_mask.expand(len(query), *sizes[1:]), *args, **kwargs)


def _multi_head_attention(
    query: Tensor,  # (T, B, E)
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """torch's own flattens the rows behind the positions, where no tap could tell them apart."""
    if options["use_separate_proj_weight"]:
        weights = [options[f"{name}_proj_weight"] for name in "qkv"]
        q, k, v = _project([query, key, value], weights, in_bias)
    else:
        assert in_weight is not None
        # One product serves the projections that read the same tensor.
        inputs = [query, key, value][: 3 if key is not value else 2 if query is not key else 1]
        sizes = [query.shape[2] * n for n in (*[1] * (len(inputs) - 1), 4 - len(inputs))]
        q, k, v = _project(inputs, in_weight.split(sizes) if sizes[1:] else [in_weight], in_bias)

    rows, keys = k.shape[:2]
    if bias_k is not None and bias_v is not None:
        k, v = (torch.cat([x, y.expand(rows, 1, -1)], 1) for x, y in ((k, bias_k), (v, bias_v)))
    if add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))  # (B, H, T, E / H)

    padding, dropout = options["key_padding_mask"], dropout if options["training"] else 0.0
    is_causal = options["is_causal"] and padding is None and not options["need_weights"]
    mask = None if is_causal else _merged_mask(options["attn_mask"], padding, q)
    if mask is not None and k.shape[2] > keys:
        mask = F.pad(mask, (0, k.shape[2] - keys))

    shares = None
    if options["need_weights"]:
        scores = (q / math.sqrt(q.shape[3])) @ k.mT
        shares = F.dropout((scores if mask is None else scores + mask).softmax(3), dropout)
        attended = shares @ v
        shares = shares.mean(1) if options["average_attn_weights"] else shares
    else:
        attended = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
    time_first = attended.permute(2, 0, 1, 3).contiguous().flatten(2)
    return F.linear(time_first, out_weight, out_bias), shares


def _project(inputs: list[Tensor], weights: Any, bias: Tensor | None) -> list[Tensor]:
    """Return the queries, keys and values with the rows first. A weight may give several."""
    biases: Any = [bias] * len(inputs)
    if bias is not None and len(inputs) > 1:
        biases = bias.split([len(weight) for weight in weights])
    return [
        part
        for x, weight, own_bias in zip(inputs, weights, biases, strict=True)
        for part in F.linear(x.transpose(0, 1).contiguous(), weight, own_bias).split(
            inputs[0].shape[2], 2
        )
    ]


def _merged_mask(mask: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
    """Return what to add to the (B, H, T, S) scores."""

    def additive(given: Tensor) -> Tensor:
        if given.is_floating_point():
            return given
        return torch.zeros_like(given, dtype=q.dtype).masked_fill_(given, -math.inf)

    if mask is not None:
        mask = additive(mask.unflatten(0, q.shape[:2]) if mask.dim() == 3 else mask)
    if padding is None:
        return mask
    padding = additive(padding)[:, None, None]
    return padding if mask is None else mask + padding


def _lookup_and_pool(ids: Tensor, table: Tensor, **options: Any) -> Tensor:
    """An embedding bag, as a plain lookup and then bags of the vectors that it gave."""
    mode, scales, padding = options["mode"], options["per_sample_weights"], options["padding_idx"]
    vectors = F.embedding(ids, table).flatten(0, -2)
    places = torch.arange(ids.numel(), device=ids.device, dtype=ids.dtype).view(ids.shape)
    bags = {key: options[key] for key in ("offsets", "include_last_offset")}

    def pool(values: Tensor, mode: str, scales: Tensor | None = None) -> Tensor:
        return F.embedding_bag(places, values, mode=mode, per_sample_weights=scales, **bags)

    if padding is None:
        return pool(vectors, mode, scales)
    is_padding = (ids == padding % len(table)).view(-1, 1)
    counts = pool((~is_padding).to(vectors.dtype), "sum")
    if mode == "max":
        return pool(vectors.masked_fill(is_padding, -math.inf), mode).masked_fill(counts == 0, 0)
    if scales is not None:
        scales = scales.masked_fill(is_padding.view(ids.shape), 0)
    sums = pool(vectors.masked_fill(is_padding, 0), "sum", scales)
    return sums / counts.clamp(min=1) if mode == "mean" else sums
