"""Operands that come from one parameter in a simple way, which spares each unit a backward pass."""

from typing import Any, NamedTuple

from torch import Tensor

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
