"""Texts as token ids. A record's tokens depend on that record and on public settings alone."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import polars as pl
import torch
from torch import Tensor

from dplib.privacy.clipping import Batch


def inputs_of(table: pl.DataFrame) -> list[str]:
    """Each record's input columns, a line each."""
    return ["\n".join(row) for row in table.select(r"^input_\d+$").iter_rows()]


def padded(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """The rows padded on the right with zeros, to a width of at least two, and their lengths."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    is_real = np.arange(lengths.max(initial=2)) < lengths[:, None]
    tokens = np.zeros(is_real.shape, np.int64)
    tokens[is_real] = np.fromiter(chain.from_iterable(rows), np.int64)
    return torch.from_numpy(tokens), torch.from_numpy(lengths)


def by_length(lengths: Sequence[int], tokens_at_once: int) -> Iterator[list[int]]:
    """The rows' numbers in small batches of like length, which need little padding."""
    waiting = np.argsort(np.negative(lengths), stable=True)
    while len(waiting):
        taken, waiting = np.split(waiting, [max(tokens_at_once // lengths[waiting[0]], 1)])
        yield taken.tolist()


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {key: values.to(device) for key, values in batch.items()}
