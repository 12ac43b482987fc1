"""Rows grouped into units, and units packed into micro-batches."""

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

    def cohorts(self) -> list[tuple[slice, int]]:
        """Each run of equally large units, as (its rows, how many units): it reshapes for free."""
        cohorts, start = [], 0
        for size, run in groupby(self.sizes):
            count = len(list(run))
            cohorts.append((slice(start, start + count * size), count))
            start += count * size
        return cohorts

    def one_by_one(self) -> Iterator["Microbatch"]:
        for index, rows in enumerate(self.rows.split(self.sizes)):
            yield Microbatch(rows, self.units[index : index + 1], [len(rows)])


def pack(units: Tensor | None, rows: int, limit: int | None) -> list[Microbatch]:
    """Micro-batches of at most `limit` rows. A unit with more rows than that gets its own."""
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise InputError(f"microbatch_size is {limit}; pass a positive number of rows, or None.")
    ids = torch.arange(rows) if units is None else torch.as_tensor(units).cpu()
    if ids.shape != (rows,) or (rows and (ids.is_floating_point() or ids.is_complex())):
        raise InputError("units must be a one-dimensional integer tensor with one id per row.")

    _, unit_of_row, counts = ids.unique(return_inverse=True, return_counts=True)
    unit_order = counts.argsort(stable=True)
    row_order = unit_order.argsort()[unit_of_row].argsort(stable=True)

    packed: list[list[int]] = []
    room = 0
    for size in counts[unit_order].tolist():
        if size > room:
            packed.append([])
            room = limit or rows
        packed[-1].append(size)
        room -= size
    if not packed:
        return []
    row_groups = row_order.split([sum(sizes) for sizes in packed])
    unit_groups = unit_order.split([len(sizes) for sizes in packed])
    return [Microbatch(*fields) for fields in zip(row_groups, unit_groups, packed, strict=True)]
