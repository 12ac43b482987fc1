"""Each unit's gradient of the operands of the torch functions that the fast path knows.

Rules are for functions rather than classes, so they cover any module that calls them: subclasses,
Hugging Face's Conv1D and RMSNorms, LoRA adapters and bare parameters.

A rule gets the call's arguments, the operand's name, the gradient of the output and the number of
units. The rows' argument and the gradient hold just those units, in equal shares of their first
dimension.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.privacy.clipping.fast.bags import Bags
from dplib.privacy.clipping.fast.convolutions import Convolution
from dplib.privacy.clipping.fast.factors import Factors, Piece
from dplib.privacy.clipping.fast.recurrent import StepFactors, slot

Arguments = dict[str, Any]

_SCALES = "per_sample_weights"


@dataclass(frozen=True)
class LayerRule:
    signature: tuple[str, ...]  # names of the positional arguments
    operands: frozenset[str]  # the arguments that `piece` can differentiate
    piece: Callable[[Arguments, str, Tensor, int], Piece]
    elementwise: bool = False
    reads_data: bool = True

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        return dict(zip(self.signature, args, strict=False)) | kwargs

    def takes(
        self, shapes: dict[str, torch.Size], data: tuple[str, ...], rank: int, axis: int
    ) -> bool:
        """Whether the rows may lie along `axis` of the `data` and of an output of this rank."""
        if self.elementwise:
            return all(len(shapes[key]) == rank for key in data)
        if self.piece in (_linear, _matmul) and (len(shapes["weight"]) != 2 or rank < 2):
            return False
        if axis and not self._ignores_the_order_of_axes(shapes):
            return False
        if self.piece is _embedding_bag:
            return len(shapes["input"]) == 2 and data in (("input",), ("input", _SCALES))
        return data == ("input",)

    def _ignores_the_order_of_axes(self, shapes: dict[str, torch.Size]) -> bool:
        if self.piece is _prelu:
            return shapes["weight"].numel() == 1
        return self.piece in (_linear, _matmul, _embedding, _layer_norm, _rms_norm)


def _positions(values: Tensor, units: int, trailing: int = 1) -> Tensor:
    """Reshape to (units, positions, *the last `trailing` dimensions)."""
    return values.reshape(units, -1, *values.shape[values.dim() - trailing :])


def _sum_to(values: Tensor, operand: Tensor, units: int) -> Tensor:
    """Undo the broadcast of an operand, within each unit."""
    rows, *rest = values.shape
    values = values.view(units, rows // units, *rest)
    ones = [1] * (values.dim() - 1 - operand.dim())
    return values.sum_to_size(units, *ones, *operand.shape)


def _linear(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    if operand == "bias":
        return _sum_to(grad, call["bias"], units)
    height, _ = call["weight"].shape
    return Factors(_positions(grad, units), _positions(call["input"], units), height)


def _steps(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    piece = _linear(call, operand, grad, units)
    return (
        StepFactors(piece.left, piece.right, piece.height) if isinstance(piece, Factors) else piece
    )


def _matmul(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    """input @ weight + bias: the weight is stored the other way round."""
    if operand == "bias":
        return _sum_to(grad, call["bias"], units)
    height, _ = call["weight"].shape
    return Factors(_positions(call["input"], units), _positions(grad, units), height)


def _embedding(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    ids, grad = call["input"].reshape(units, -1).long(), _positions(grad, units)
    height = len(call["weight"])
    if call.get("padding_idx") is not None:
        grad = grad.masked_fill((ids == call["padding_idx"] % height)[:, :, None], 0)
    return Factors(ids, grad, height)


def _embedding_bag(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    ids, grad = _positions(call["input"], units).long(), _positions(grad, units)
    height, padding = len(call["weight"]), call["padding_idx"]
    counted = ids != (-1 if padding is None else padding % height)
    if call[_SCALES] is not None:
        scales = _positions(call[_SCALES], units).where(counted, 0)
    else:
        scales = counted.to(grad.dtype)
        scales /= scales.sum(2, keepdim=True).clamp(min=1) if call["mode"] == "mean" else 1
    return Bags.of(ids, scales, grad.where(counted.any(2, keepdim=True), 0), height)


def _layer_norm(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    if operand == "weight":
        grad = F.layer_norm(call["input"], call["normalized_shape"], eps=call["eps"]).mul_(grad)
    return _sum_to(grad, call[operand], units)


def _rms_norm(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    normalized = F.rms_norm(call["input"], call["normalized_shape"], eps=call["eps"])
    return _sum_to(normalized.mul_(grad), call["weight"], units)


def _group_norm(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    if operand == "weight":
        grad = F.group_norm(call["input"], call["num_groups"], eps=call["eps"]).mul_(grad)
    return _channel_sums(grad, units)


def _batch_norm(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    """Handle batch normalisation, which reaches here only with fixed statistics."""
    if operand == "weight":
        statistics = call["running_mean"], call["running_var"]
        grad = F.batch_norm(call["input"], *statistics, eps=call["eps"]).mul_(grad)
    return _channel_sums(grad, units)


def _instance_norm(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    if not call["use_input_stats"]:
        return _batch_norm(call, operand, grad, units)
    return _group_norm(call | {"num_groups": grad.shape[1]}, operand, grad, units)


def _prelu(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    products = call["input"].clamp(max=0).mul_(grad)
    if call["weight"].numel() == 1:
        return products.reshape(units, -1).sum(1)
    return _channel_sums(products, units)


def _channel_sums(values: Tensor, units: int) -> Tensor:
    rows, channels = values.shape[:2]
    return values.reshape(units, rows // units, channels, -1).sum((1, 3))


def _convolution(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    if operand == "bias":
        return _channel_sums(grad, units)
    return Convolution(call).kernel_gradients(grad, units)


def _transposed_convolution(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    """Its kernel has the gradient of a convolution from the output back to the input."""
    if operand == "bias":
        return _channel_sums(grad, units)
    return Convolution(call | {"input": grad}).kernel_gradients(call["input"], units)


def _choice(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    chosen = call["condition"] if operand == "input" else ~call["condition"]
    return _sum_to(grad.where(chosen, 0), call[operand], units)


def _shift(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    return _sum_to(grad, call[operand], units)


def _scale(call: Arguments, operand: str, grad: Tensor, units: int) -> Piece:
    other = call["other" if operand == "input" else "input"]
    return _sum_to(grad * other, call[operand], units)


_AFFINE = frozenset({"weight", "bias"})
_WEIGHT = frozenset({"weight"})
_PAIR = ("input", "other")
_CONVOLUTION = LayerRule(
    ("input", "weight", "bias", "stride", "padding", "dilation", "groups"), _AFFINE, _convolution
)
_TRANSPOSED_CONVOLUTION = LayerRule(
    ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"),
    _AFFINE,
    _transposed_convolution,
)
_ADDMM = LayerRule(("bias", "input", "weight"), _AFFINE, _matmul)
_MATMUL = LayerRule(("input", "weight"), _WEIGHT, _matmul)
_ADD = LayerRule(_PAIR, frozenset(_PAIR), _shift, elementwise=True, reads_data=False)
_MUL = LayerRule(_PAIR, frozenset(_PAIR), _scale, elementwise=True)

RULES: dict[Callable[..., Any], LayerRule] = {
    F.linear: LayerRule(("input", "weight", "bias"), _AFFINE, _linear),
    slot: LayerRule(("input", "weight", "bias"), _AFFINE, _steps),
    F.embedding: LayerRule(("input", "weight"), _WEIGHT, _embedding),
    F.layer_norm: LayerRule(("input", "normalized_shape"), _AFFINE, _layer_norm),
    F.rms_norm: LayerRule(("input", "normalized_shape"), _WEIGHT, _rms_norm),
    F.group_norm: LayerRule(("input", "num_groups"), _AFFINE, _group_norm),
    F.batch_norm: LayerRule(("input", "running_mean", "running_var"), _AFFINE, _batch_norm),
    F.instance_norm: LayerRule(("input",), _AFFINE, _instance_norm),
    F.embedding_bag: LayerRule(("input", "weight"), _WEIGHT, _embedding_bag),
    torch.where: LayerRule(("condition", *_PAIR), frozenset(_PAIR), _choice, elementwise=True),
    Tensor.where: LayerRule(
        ("input", "condition", "other"), frozenset(_PAIR), _choice, elementwise=True
    ),
    Tensor.expand: LayerRule(
        ("input",), frozenset({"input"}), _shift, elementwise=True, reads_data=False
    ),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONVOLUTION),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _TRANSPOSED_CONVOLUTION
    ),
    **dict.fromkeys((F.prelu, Tensor.prelu), LayerRule(("input", "weight"), _WEIGHT, _prelu)),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _ADDMM),
    **dict.fromkeys((torch.matmul, Tensor.matmul), _MATMUL),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.add_), _ADD),
    **dict.fromkeys((torch.mul, Tensor.mul), _MUL),
}


def rule_for(function: Callable[..., Any], kwargs: Arguments) -> LayerRule | None:
    """The function's rule, unless the call has an option that the rules leave out."""
    by_batch = kwargs.get("scale_grad_by_freq") or kwargs.get("training")
    if by_batch or kwargs.get("mode") == "max" or kwargs.keys() & {"alpha", "beta", "out"}:
        return None
    return RULES.get(function)
