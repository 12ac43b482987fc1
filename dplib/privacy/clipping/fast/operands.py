"""Operands that come from one parameter in a simple way, which spares each unit a backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dplib.privacy.clipping.fast import products
from dplib.privacy.clipping.fast.factors import Factors


class Rows(NamedTuple):
    """A run of a parameter's rows, such as the queries' third of a packed attention weight."""

    whole: Tensor
    start: int


def as_rows(operand: Tensor) -> Rows | None:
    whole = operand._base
    if whole is None or operand.grad_fn is None or not (whole.is_leaf and operand.numel()):
        return None
    is_alike = operand.dim() == whole.dim() > 0 and operand.shape[1:] == whole.shape[1:]
    if not (is_alike and operand.is_contiguous() and whole.is_contiguous()):
        return None
    offset = int(operand.storage_offset() - whole.storage_offset())
    start, remainder = divmod(offset, whole.numel() // len(whole))
    return None if remainder else Rows(whole, start)


class Lookup(NamedTuple):
    """Rows of a table that all units share, such as GPT-2's position embeddings."""

    table: Tensor
    ids: Tensor

    def factors(self, gradients: Tensor) -> Factors:
        ids = self.ids.reshape(1, -1).long().expand(len(gradients), -1)
        return Factors(ids, gradients.reshape(*ids.shape, -1), len(self.table))


def as_lookup(operand: Tensor) -> Lookup | None:
    """Recognise a plain lookup, whose gradient needs no pass through the whole table."""
    node: Any = operand.grad_fn
    if node is None or node.name() != "EmbeddingBackward0" or node._saved_scale_grad_by_freq:
        return None
    table = getattr(node.next_functions[0][0], "variable", None)
    # No padding index is saved as -1, which torch may return unsigned.
    if table is None or 0 <= node._saved_padding_idx < len(table):
        return None
    return Lookup(table, node._saved_indices)


class Normalised(NamedTuple):
    """weight / sigma, where sigma = u @ weight @ v for fixed u and v: a spectral norm."""

    weight: Tensor
    sigma: Tensor
    u: Tensor
    v: Tensor

    def of_values(self, gradients: Tensor) -> Tensor:
        """From the quotient's gradients G, give the weight's: (G - <G, quotient> u v) / sigma."""
        flat = gradients.flatten(1)
        along = flat @ self._quotient().flatten()
        return flat.addr(along, self.u.outer(self.v).flatten(), alpha=-1).div_(self.sigma)

    def of_factors(self, factors: Factors) -> Factors:
        """The same for dense factors, where the second term is one more position."""
        left, right = factors.left, factors.right
        along = products.linear(right, self._quotient()).mul_(left).sum((1, 2), keepdim=True)
        left = torch.cat([left, -along * self.u], 1).div_(self.sigma)
        right = torch.cat([right, self.v.expand(len(right), 1, -1)], 1)
        return Factors(left, right, factors.height)

    def _quotient(self) -> Tensor:
        return self.weight.detach().flatten(1) / self.sigma


def as_normalised(operand: Tensor) -> Normalised | None:
    """Recognise the graph of either of torch's spectral norms, along a weight's first axis."""
    match _graph(operand.grad_fn, depth=5):
        case (
            "DivBackward0",
            division,
            [
                Tensor() as weight,
                (
                    "DotBackward0" | "VdotBackward0",
                    dot,
                    [None, ("MvBackward0", product, [matrix, None])],
                ),
            ],
        ):
            is_a_view = isinstance(matrix, tuple) and matrix[0] == "ViewBackward0"
            source = matrix[2][0] if is_a_view else matrix
            if source is weight and weight.dim() > 1 and len(dot._saved_self) == len(weight):
                sigma = division._saved_other.detach()
                return Normalised(weight, sigma, dot._saved_self, product._saved_vec)
    return None


def _graph(node: Any, depth: int) -> Any:
    """A node as (name, node, inputs), a leaf as its tensor, and a constant as None."""
    if node is None or not depth or hasattr(node, "variable"):
        return getattr(node, "variable", node)
    return node.name(), node, [_graph(earlier, depth - 1) for earlier, _ in node.next_functions]
