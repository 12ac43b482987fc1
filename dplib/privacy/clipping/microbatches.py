"""Rows grouped into units, and units packed into micro-batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from dplib.errors import InputError


@dataclass(frozen=True)
class Microbatch:
    """Whole units, smallest first, each with its rows side by side."""

    rows: Tensor  # positions in the batch
    units: Tensor  # positions among the sorted unit ids
    sizes: list[int]  # rows in each unit

    def size_groups(self) -> list[tuple[slice, int]]:
        """Return (rows, count) for each run of equally large units, which reshapes for free."""
        size_groups, start = [], 0
        for size, run in groupby(self.sizes):
            count = len(list(run))
            size_groups.append((slice(start, start + count * size), count))
            start += count * size
        return size_groups

    def one_by_one(self) -> Iterator["Microbatch"]:
        for index, rows in enumerate(self.rows.split(self.sizes)):
            yield Microbatch(rows, self.units[index : index + 1], [len(rows)])


def pack(
    units: Tensor | None, rows: int, microbatch_size: int | None, lengths: Tensor | None = None
) -> list[Microbatch]:
    """Micro-batches of at most `microbatch_size` rows. A unit with more gets its own.

    Given (rows, keys) `lengths`, units of like lengths go together.
    """
    if microbatch_size is not None and not (
        isinstance(microbatch_size, int) and microbatch_size >= 1
    ):
        raise InputError(
            f"microbatch_size is {microbatch_size}; pass a positive number of rows, or None."
        )
    ids = torch.arange(rows) if units is None else torch.as_tensor(units).cpu()
    if ids.shape != (rows,) or (rows and (ids.is_floating_point() or ids.is_complex())):
        raise InputError("units must be a one-dimensional integer tensor with one id per row.")
    if not rows:
        return []

    _, unit_of_row, counts = ids.unique(return_inverse=True, return_counts=True)
    if lengths is None:
        groups = _by_size(counts, microbatch_size or rows)
    else:
        longest = lengths.new_zeros(len(counts), lengths.shape[1])
        longest.scatter_reduce_(0, unit_of_row[:, None].expand_as(lengths), lengths, "amax")
        groups = _by_length(
            torch.arange(len(counts)), counts, longest.double(), microbatch_size or rows
        )
    sizes = [counts[group].tolist() for group in groups]
    row_order = torch.cat(groups).argsort()[unit_of_row].argsort(stable=True)
    row_groups = row_order.split([sum(each) for each in sizes])
    return [Microbatch(*fields) for fields in zip(row_groups, groups, sizes, strict=True)]


def _by_size(counts: Tensor, microbatch_size: int) -> list[Tensor]:
    order = counts.argsort(stable=True)
    members: list[int] = []
    room = 0
    for size in counts[order].tolist():
        if size > room:
            members.append(0)
            room = microbatch_size
        members[-1] += 1
        room -= size
    return list(order.split(members))


def _by_length(
    units: Tensor, counts: Tensor, lengths: Tensor, microbatch_size: int
) -> list[Tensor]:
    """Halve the units along whichever length varies most, as a k-d tree does.

    With two lengths, sorting by one of them or by their sum would leave the other uneven.
    """
    rows = int(counts[units].sum())
    if rows <= microbatch_size or len(units) == 1:
        return [units[counts[units].argsort(stable=True)]]
    own = lengths[units]
    units = units[own[:, own.var(0).argmax()].argsort(stable=True)]
    first_rows = (
        math.ceil(rows / microbatch_size) // 2 * microbatch_size
    )  # whole micro-batches, so that few run short
    middle = max(int((counts[units].cumsum(0) <= first_rows).sum()), 1)
    halves = (units[:middle], units[middle:])
    return [
        group for half in halves for group in _by_length(half, counts, lengths, microbatch_size)
    ]
