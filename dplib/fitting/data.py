"""Turns the data that a Python caller has into records grouped by unit, and tells data apart."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from dplib.errors import InputError
from dplib.fitting.collation import collate_rows, flatten, unflatten
from dplib.fitting.datasets import ITEMS_TRIED, Collate, DatasetRecords, check_unshuffled
from dplib.fitting.padding import Padding
from dplib.params.training import needs_public_records
from dplib.privacy.clipping import Batch, LossFn, stand_in_like
from dplib.privacy.clipping.batches import check_ragged
from dplib.privacy.stream import UnitDraws
from dplib.training.distributed.process_group import as_bytes, digest
from dplib.training.objective import Objective, TensorRecords, ranges

Units = Tensor | NDArray[Any] | Sequence[int] | Sequence[str] | str

_SLACK = 0.5  # public rows from elsewhere may be commonplace ones
_HASHED_AT_ONCE = 256  # rows
_INTEGERS = (torch.int32, torch.int64)
_WHAT_TO_PASS = (
    "pass a dict of tensors with one row for each record, a map-style `Dataset`, a Hugging Face "
    "data set, or a `DataLoader`"
)


class _CallersTensors(TensorRecords):
    """The caller still holds these tensors, and so could shuffle them in place."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._first = {key: each[:ITEMS_TRIED].clone() for key, each in self.data.items()}

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        if len(self.unit_ids) < len(self.order):
            check_unshuffled(self._first, {k: each[:ITEMS_TRIED] for k, each in self.data.items()})
        return super().rows(chosen, draws)


@dataclass(frozen=True)
class TensorData:
    """Rows that are all in memory."""

    objective: Objective
    records: TensorRecords

    @classmethod
    def of(
        cls, model: nn.Module, loss_fn: LossFn, records: TensorRecords, ragged: Any
    ) -> "TensorData":
        return cls(Objective(model, loss_fn, records, ragged=ragged), records)

    def contents(self) -> Iterator[object]:
        """All of the data, in order."""
        yield from (self.records.data[key] for key in sorted(self.records.data))
        yield from map(torch.from_numpy, (self.records.order, self.records.counts))

    def fingerprint(self) -> bytes:
        """A hash by which a checkpoint knows its data."""
        return as_bytes(digest(self.contents()))

    def grouping(self) -> tuple[bytes, bytes]:
        """Hashes of the rows and of their units, whatever their order and the units' numbers."""
        records = self.records
        hashes = np.array(_row_hashes(records.data), np.int64)
        by_unit = hashes[records.order].tolist()
        spans = zip(records.starts.tolist(), records.counts.tolist(), strict=True)
        each = [hash(tuple(sorted(by_unit[start : start + count]))) for start, count in spans]
        rows, units = (sha256(np.sort(part).tobytes()).digest() for part in (hashes, each))
        return rows, units

    def items_of(self, chosen: NDArray[np.intp]) -> NDArray[np.intp]:
        """Where the chosen units' rows are in the data."""
        return self.records.order[ranges(self.records.starts[chosen], self.records.counts[chosen])]

    def collated(self, items: list[int]) -> Any:
        """These rows as one batch."""
        return {key: column[items] for key, column in self.records.data.items()}

    def public_records(self, public: Batch) -> TensorRecords:
        """Rows that were declared public, unless they look like copies of the private ones."""
        private = self.records
        records = TensorRecords(public, None, private.example_batch(), self.objective.ragged)
        if public.keys() != private.data.keys() or not len(records.unit_ids):
            raise InputError("public_data should have some rows, and the same keys as data")
        copies, theirs = Counter(_row_hashes(private.data)), set(_row_hashes(public))
        # A stranger's row is new as often as a private one is alone of its kind (Good-Turing).
        novelty = sum(count == 1 for count in copies.values()) / max(copies.total(), 1)
        if len(theirs - copies.keys()) < len(theirs) * (novelty - _SLACK):
            raise InputError(needs_public_records("pass other rows than those of `data`"))
        return records


@dataclass(frozen=True)
class LazyData:
    """Items that are read when they are needed. It has the methods of `TensorData`."""

    objective: Objective
    records: DatasetRecords
    owners: NDArray[np.intp] | None

    def contents(self) -> Iterator[object]:
        yield self.fingerprint()
        yield from self.records.every_item()

    def fingerprint(self) -> bytes:
        return b"".join(self._hashes)

    def grouping(self) -> tuple[bytes, bytes]:
        return self._hashes

    @cached_property
    def _hashes(self) -> tuple[bytes, bytes]:
        """The length and the first items stand for the rows, which are never all read."""
        first = (values for item in self.records.first_items for values in item.values())
        rows, units = digest([len(self.records.dataset), *first]), b""
        if self.owners is not None and len(self.records.unit_ids) < len(self.owners):
            first_rows = np.unique(self.owners, return_index=True)[1]
            units = sha256(first_rows[self.owners].tobytes()).digest()
        return as_bytes(rows), units

    def items_of(self, chosen: NDArray[np.intp]) -> NDArray[np.intp]:
        return self.records.items_of(chosen)

    def collated(self, items: list[int]) -> Any:
        return self.records.collate_fn([self.records.dataset[item] for item in items])

    def public_records(self, public: Batch) -> TensorRecords:
        raise InputError(
            "`public_data` is checked against every private row, so it needs `data` as a dict of "
            'tensors; pass that, or leave it out for the rule "dp_clac"'
        )


def read_data(
    model: nn.Module,
    loss_fn: LossFn,
    data: Any,
    *,
    units: Units | None,
    collate_fn: Collate | None,
    stand_in: Any,
    ragged: Mapping[Any, Any] | None,
) -> TensorData | LazyData:
    """Pair a model and its loss with the caller's data, or say what to pass instead."""
    if isinstance(data, Mapping):
        if collate_fn:
            raise InputError("`collate_fn` is for a data set, and `data` is a dict; leave it out")
        if not all(isinstance(each, Tensor) for each in data.values()):
            raise InputError(
                f"`data` is a dict whose values are not all tensors; {_WHAT_TO_PASS}. If it holds "
                'splits, pass one, like `data["train"]`'
            )
        owners: Any = data.get(units, units) if isinstance(units, str) else units
        records = _CallersTensors(dict(data), owners, stand_in, ragged)
        return TensorData.of(model, loss_fn, records, ragged or {})
    if isinstance(data, DataLoader):
        data, collate_fn = _unwrapped(data, collate_fn)
    _check_is_dataset(data, collate_fn)
    owners = None if units is None else _owners(data, units)
    if isinstance(units, str) and hasattr(data, "remove_columns"):
        data = data.remove_columns(units)  # a tokenizer cannot pad ids that are text
    if type(data) is list:
        data = data.copy()  # the caller may shuffle theirs, which would part rows from their owners
    lazy = DatasetRecords(data, collate_fn or collate_rows, owners)

    def flat_loss(model: nn.Module, batch: Batch) -> Tensor:
        return loss_fn(model, unflatten(batch, lazy.structure))

    lengths = {str(key): str(length) for key, length in (ragged or {}).items()}
    largest = max(lazy.first_items, key=lambda item: sum(each.numel() for each in item.values()))
    check_ragged(largest, lengths)
    if collate_fn not in (None, default_collate) or lengths:  # or else rows have one shape
        lazy.padding = Padding.of(model, flat_loss, largest, lengths)
    if stand_in is None:
        like = lazy.padding(largest) if lazy.padding else largest
        lazy.stand_in = stand_in_like(like, lengths or _likely_lengths(lazy.first_items))
    elif (given := flatten(stand_in)[0]).keys() == largest.keys():
        lazy.stand_in = given
    else:
        raise InputError("`stand_in` should have the form of a batch from the collate function")
    return LazyData(Objective(model, flat_loss, lazy), lazy, owners)


def _likely_lengths(items: list[Batch]) -> dict[str, str]:
    """Pair each sequence with the key that holds its length, so that made-up rows make sense."""
    first = items[0]
    numbers = [key for key, x in first.items() if x.dim() == 1 and x.dtype in _INTEGERS]
    return {
        key: length
        for key, length in product((key for key in first if first[key].dim() > 1), numbers)
        if all(item[length] == item[key].shape[1] for item in items)
    }


def _unwrapped(loader: DataLoader[Any], collate_fn: Collate | None) -> tuple[Any, Collate | None]:
    if loader.batch_sampler is None and not collate_fn:
        raise InputError(
            "the `DataLoader` does no batching of its own, so its items may be whole batches; pass "
            "a data set with one record in each item"
        )
    if not isinstance(loader.dataset, IterableDataset) and not _takes_all_alike(loader):
        warnings.warn(
            "a `DataLoader`'s sampler is never used, so this trains on all of its data set alike; "
            "to train on a part, pass `torch.utils.data.Subset(dataset, indices)`, and put any "
            "weights into `loss_fn`",
            stacklevel=5,
        )
    return loader.dataset, collate_fn or loader.collate_fn


def _takes_all_alike(loader: DataLoader[Any]) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, RandomSampler | SequentialSampler):
        return len(sampler.data_source) == len(loader.dataset)  # type: ignore[arg-type]
    return isinstance(sampler, DistributedSampler)


def _check_is_dataset(data: Any, collate_fn: Collate | None) -> None:
    kind = type(data).__name__
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, IterableDataset) or (hasattr(data, "__iter__") and not is_indexed):
        raise InputError(
            f"`data` is a stream ({kind}), from which units cannot be sampled; {_WHAT_TO_PASS}"
        )
    # A pair like (x, y) would pass for a data set of two records.
    is_columns = isinstance(data, list | tuple) and not collate_fn
    is_columns = is_columns and any(isinstance(each, Tensor | np.ndarray) for each in data)
    is_table = isinstance(data, str | bytes | Tensor | np.ndarray) or hasattr(data, "to_numpy")
    if is_columns or is_table or not is_indexed:
        example = 'like `{"x": x, "y": y}`'
        raise InputError(f"`data` is of type {kind}; {_WHAT_TO_PASS}. A dict is {example}")
    if not len(data):
        raise InputError("the data set is empty; check its path and its filters")


def _owners(data: Any, units: Units) -> NDArray[np.intp]:
    if isinstance(units, str):
        if units not in getattr(data, "column_names", ()):
            raise InputError(
                f"`units` is {units!r}, and the data set has no such column; pass the id of each "
                "item's owner, in a list or a tensor"
            )
        units = data[units]
    units = units if isinstance(units, Iterable) else []
    given = units.cpu().numpy() if isinstance(units, Tensor) else [*units]
    ids = np.asarray(given)
    # Among texts, NumPy would make a missing id the text "nan".
    is_text = ids.dtype.kind == "U" and all(isinstance(each, str) for each in given)
    if ids.shape != (len(data),) or not (is_text or ids.dtype.kind in "iu"):
        raise InputError("units should be one integer or text for each item, with none missing")
    return np.unique(ids, return_inverse=True)[1]


def _row_hashes(data: Batch) -> list[int]:
    hashes: list[int] = []
    # In parts, since a copy of all the images in float64 may not fit in memory.
    pieces = (data[key].detach().split(_HASHED_AT_ONCE) for key in sorted(data))
    for parts in zip(*pieces, strict=True):
        columns = [
            part.cpu().to(torch.complex128 if part.is_complex() else torch.float64).numpy()
            for part in parts
        ]
        hashes += (
            hash(tuple(cell.tobytes() for cell in row)) for row in zip(*columns, strict=True)
        )
    return hashes
