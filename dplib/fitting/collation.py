"""Turns what a collate function returns into the flat dict of tensors that is clipped, and back."""

from collections import UserDict
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from dplib.errors import InputError
from dplib.privacy.clipping import Batch

# The nested dicts and tuples of a batch. In place of each tensor is its key in the flat dict.
Structure = Any


def collate_rows(items: list[Any]) -> Any:
    """Stack items as torch does, except that a dict's lists are rows, as in a Hugging Face set."""
    if isinstance(items[0], Mapping):
        items = [{key: _as_row(value) for key, value in item.items()} for item in items]
    return default_collate(items)


def _as_row(value: Any) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, Number):
        return torch.as_tensor(value)
    return "" if first is None else value  # torch cannot stack None, and text is left out later


def flatten(batch: Any, rows: int | None = None) -> tuple[Batch, Structure]:
    """Return a batch's tensors and its structure. Text, such as file names, is left out."""
    flat: Batch = {}

    def visit(value: Any, key: str) -> Structure:
        prefix = f"{key}/" if key else ""
        if isinstance(value, PackedSequence):
            raise InputError(
                "the collate function packs its sequences, which mixes their rows; return them "
                "padded, with their lengths, and call `pack_padded_sequence` in the model"
            )
        if _is_text(value):
            return None
        if isinstance(value, Mapping):
            kept = {k: visit(each, f"{prefix}{k}") for k, each in value.items()}
            return _like(value, {k: each for k, each in kept.items() if each is not None})
        if isinstance(value, list | tuple) and not all(isinstance(x, Number) for x in value):
            return _like(value, [visit(each, f"{prefix}{i}") for i, each in enumerate(value)])
        key = key or "0"
        flat[key] = _with_rows(value, key, rows)
        return key

    structure = visit(batch, "")
    if not flat:
        raise InputError("a batch has no tensors; pass a `collate_fn` that turns items into them")
    return flat, structure


def unflatten(flat: Batch, structure: Structure) -> Any:
    """Put tensors back into the structure that `flatten` found."""
    if isinstance(structure, Mapping):
        return _like(structure, {key: unflatten(flat, each) for key, each in structure.items()})
    if isinstance(structure, list | tuple):
        return _like(structure, [unflatten(flat, each) for each in structure])
    return None if structure is None else flat[structure]


def _like(container: Any, contents: Any) -> Any:
    if hasattr(container, "_fields"):
        return type(container)(*contents)
    # A tokenizer's output is a UserDict, whose `to` and attributes a loss may use.
    return type(container)(contents) if isinstance(container, UserDict | tuple) else contents


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_text, value))
    return value is None or isinstance(value, str | bytes)


def _with_rows(value: Any, key: str, rows: int | None) -> Tensor:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if not (is_numeric or isinstance(value, Tensor | list | tuple)):
        raise InputError(
            f"part {key!r} of a batch is of type {type(value).__name__}; have the collate function "
            "return tensors with one row for each item, in dicts or tuples"
        )
    tensor = torch.as_tensor(value)
    if not tensor.dim() or rows not in (None, len(tensor)):
        raise InputError(
            f"part {key!r} of a batch does not have one row for each item; have the collate "
            "function put the items first, as `batch_first=True` does, and leave out any figure "
            "of the whole batch"
        )
    return tensor
