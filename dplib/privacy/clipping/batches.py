"""Batches of rows: their size and padding, made-up ones, and how units go into micro-batches."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError

Ragged = Mapping[str, str]  # a padded key of the batch, and the key that has each row's length

LEAST_WIDTH = 2  # a dimension of 1 broadcasts, so routes treat it apart
Batch = dict[str, Tensor]
Batches = Batch | list[Batch]  # rows that differ in shape come in several batches, end to end
ROWS = 3
_Integers = NDArray[np.int64]


def check_ragged(batch: Mapping[str, Tensor], ragged: Ragged) -> None:
    """Refuse keys that are missing or of the wrong form. No value is read."""
    for key, length in ragged.items():
        for name in (key, length):
            if name not in batch:
                raise InputError(f"ragged names {name!r}, but the keys are {', '.join(batch)}.")
        if batch[key].dim() < 2:
            raise InputError(f"ragged names {key!r}, which has no second dimension to cut.")
        lengths = batch[length]
        if lengths.dim() != 1 or lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise InputError(f"batch[{length!r}] must hold one integer length for each row.")


def cut(batch: Mapping[str, Tensor], ragged: Ragged, rows: Tensor) -> dict[str, Tensor]:
    """A view of the whole batch, without the positions that are padding in all of `rows`."""
    narrow = dict(batch)
    for key, length in ragged.items():
        longest = int(batch[length][rows.to(batch[length].device)].max())
        narrow[key] = batch[key][:, : max(longest, LEAST_WIDTH)]
    return narrow


def lengths_of(batch: Mapping[str, Tensor], ragged: Ragged) -> Tensor | None:
    """Return the rows' lengths as a matrix, with one column for each key that holds lengths."""
    columns = [batch[length].cpu().long() for length in dict.fromkeys(ragged.values())]
    return torch.stack(columns, 1) if columns else None


def is_padding(values: Tensor, lengths: Tensor) -> Tensor:
    """Return a (rows, width) mask that is true past each row's length."""
    return torch.arange(values.shape[1], device=values.device) >= lengths.to(values.device)[:, None]


def count_rows(batch: Batch) -> int:
    """The leading dimension that every tensor of the batch shares."""
    if not (isinstance(batch, Mapping) and batch):
        raise InputError(
            "The batch has no tensors; pass a dict of tensors with one row per record."
        )
    for key, values in batch.items():
        if not isinstance(values, Tensor) or values.dim() == 0:
            raise InputError(f"batch[{key!r}] must be a tensor with one row per record.")
    first, *others = batch
    for key in others:
        if len(batch[key]) != len(batch[first]):
            raise InputError(
                f"batch[{key!r}] and batch[{first!r}] differ in length; "
                "give every tensor one row per record."
            )
    return len(batch[first])


def stand_in_like(batch: Batch, ragged: Ragged | None = None) -> Batch:
    """Make up an example batch, so that private rows never choose how gradients are computed.

    Floats lie in (0, 1) and integers are 0 or 1, which suits token ids, labels, masks and counts.

    Args:
        batch: Gives the keys, trailing shapes and dtypes. Its values and its length are not used.
        ragged: The padded keys, as for `Clipper`. They get three lengths, and zeros past them.

    Example:
        >>> stand_in_like({"x": torch.zeros(100, 8)})["x"].shape
        torch.Size([3, 8])
    """
    count_rows(batch)
    ragged = ragged or {}
    check_ragged(batch, ragged)
    generator = torch.Generator().manual_seed(0)
    made_up = {
        key: _made_up((ROWS, *values.shape[1:]), values.dtype, generator)
        for key, values in batch.items()
    }
    for key, length in ragged.items():
        width = min(batch[each].shape[1] for each in ragged if ragged[each] == length)
        # A loss may read past a row's end only where the row is very short.
        lengths = [width, 2 if width > 3 else 1, max(width - 1, 1)]
        made_up[length] = torch.tensor(lengths, dtype=batch[length].dtype)
        made_up[key][is_padding(made_up[key], made_up[length])] = 0
    return made_up


def _made_up(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(_made_up((*shape, 2), torch.float32, generator)).to(dtype)
    uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    if dtype.is_floating_point:
        return (0.05 + 0.9 * uniform).to(dtype)
    bits = (uniform < 0.5).reshape(ROWS, -1)
    bits[0] = True  # as a mask, one row has no padding
    bits[:, :2] = True  # every row keeps something, also after a shift by one
    bits[1, -1:] = False  # and one row is padded
    return bits.reshape(shape).to(dtype)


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


def pack_batches(
    batches: Batches, units: Tensor | None, microbatch_size: int | None, ragged: Ragged
) -> list[tuple[Batch, Tensor, Microbatch]]:
    """Each micro-batch, after the batch that it comes from and the units of that batch's rows."""
    batches = batches if isinstance(batches, list) else [batches]
    counts = [*map(count_rows, batches)]
    ids = _ids(units, sum(counts))
    everyone, packed = ids.unique(), []
    for batch, owners in zip(batches, ids.split(counts), strict=True):
        check_ragged(batch, ragged)
        places = torch.searchsorted(everyone, owners.unique())
        for each in pack(owners, len(owners), microbatch_size, lengths_of(batch, ragged)):
            packed.append((batch, owners, replace(each, units=places[each.units])))
    if sum(len(each.sizes) for _, _, each in packed) != len(everyone):
        raise InputError("A unit has rows in two batches, and would count twice; put them in one.")
    return packed


def _ids(units: Tensor | None, rows: int) -> Tensor:
    ids = torch.arange(rows) if units is None else torch.as_tensor(units).cpu()
    if ids.shape != (rows,) or (rows and (ids.is_floating_point() or ids.is_complex())):
        raise InputError("units must be a one-dimensional integer tensor with one id per row.")
    return ids.long()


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
    ids = _ids(units, rows)
    if not rows:
        return []

    _, unit_of_row, counts = ids.unique(return_inverse=True, return_counts=True)
    if lengths is None:
        groups = _by_size(counts, microbatch_size or rows)
    else:
        longest = lengths.new_zeros(len(counts), lengths.shape[1])
        longest.scatter_reduce_(0, unit_of_row[:, None].expand_as(lengths), lengths, "amax")
        arrays = np.arange(len(counts)), counts.numpy(), longest.numpy()
        groups = [*map(torch.from_numpy, _by_length(*arrays, microbatch_size or rows))]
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
    units: _Integers, counts: _Integers, lengths: _Integers, microbatch_size: int
) -> list[_Integers]:
    """Halve the units along whichever length varies most, as a k-d tree does.

    With two lengths, sorting by one of them or by their sum would leave the other uneven.
    """
    rows = int(counts[units].sum())
    if rows <= microbatch_size or len(units) == 1:
        return [units[counts[units].argsort(kind="stable")]]
    own = lengths[units]
    units = units[own[:, own.var(0).argmax()].argsort(kind="stable")]
    # Whole micro-batches, so that few run short.
    first_rows = math.ceil(rows / microbatch_size) // 2 * microbatch_size
    middle = max(int((counts[units].cumsum(0) <= first_rows).sum()), 1)
    halves = (units[:middle], units[middle:])
    return [
        group for half in halves for group in _by_length(half, counts, lengths, microbatch_size)
    ]
