"""Records that are read from a map-style data set when their unit is sampled.

Each unit is read and collated alone, under seeds of its own. So neither padding, nor a collate
function that mixes rows, nor random augmentation can carry anything from one unit to another.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError
from dplib.fitting.collation import flatten
from dplib.fitting.padding import Padding
from dplib.privacy.clipping import Batch
from dplib.privacy.clipping.precision import full_precision
from dplib.privacy.stream import UnitDraws
from dplib.training.objective import ranges

logger = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Any]

ITEMS_TRIED = 4  # at the start, so that a mistake in the data set is refused before any charge
_ROUNDS = 12  # of that, since an augmentation may leave most items as they are
_FEWEST_TO_JUDGE = 8  # units of a step, from which its failures or shapes tell of the data set
_MOST_WARNINGS = 3


class DatasetRecords:
    """`owners` numbers the unit of each item. Without it, each item is a unit.

    Attributes:
        first_items: The first few items, each as a batch of one row.
        structure: That of a batch, as the collate function returns it.
    """

    def __init__(self, dataset: Any, collate_fn: Collate, owners: NDArray[np.intp] | None) -> None:
        self.dataset, self.collate_fn, self._owners = dataset, collate_fn, owners
        if owners is not None:
            self._order, self._counts = owners.argsort(stable=True), np.bincount(owners)
            self._starts = self._counts.cumsum() - self._counts
        self.unit_ids = np.arange(len(dataset if owners is None else self._counts), dtype=np.int64)
        self.first_items, self.structure = self._try_first_items()
        self.stand_in: Batch = {}
        self.padding: Padding | None = None
        self._unreadable: set[int] = set()
        self._has_noted_shapes = False

    def example_batch(self) -> Batch:
        return self.stand_in

    def items_of(self, chosen: NDArray[np.intp]) -> NDArray[np.intp]:
        """Where the chosen units' items are in the data set."""
        if self._owners is None:
            return chosen
        return self._order[ranges(self._starts[chosen], self._counts[chosen])]

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Any, Tensor]:
        """A list with one batch for each shape of rows, and the unit of each row."""
        seeds = (draws.uniform("items", 3) * 2**32).long().tolist()
        loaded = {}
        with _keeping_generators():
            self._check_order()
            for unit, own in zip(chosen.tolist(), seeds, strict=True):
                if (rows := self._read_unit(unit, own)) is not None:
                    loaded[unit] = rows
        if not loaded and len(chosen) >= _FEWEST_TO_JUDGE:
            raise InputError("no item of a batch can be read; check that the data is still there")

        by_shape: dict[object, dict[int, Batch]] = defaultdict(dict)
        for unit in [*loaded]:
            rows = self.padding(loaded.pop(unit)) if self.padding else loaded.pop(unit)
            by_shape[*((x.shape[1:], x.dtype, x.device) for x in rows.values())][unit] = rows
        self._note_shapes(len(by_shape), len(chosen))
        keys, groups = [*self.first_items[0]], by_shape.values()
        batches = [
            {k: torch.cat([rows[k] for rows in each.values()]) for k in keys} for each in groups
        ]
        units = [unit for each in groups for unit, rows in each.items() for _ in rows[keys[0]]]
        return batches, torch.tensor(units, dtype=torch.int64)

    def every_item(self) -> Iterator[Tensor]:
        """Read the whole data set under fixed seeds, so that two copies of it can be compared."""
        with _keeping_generators():
            for unit in range(len(self.unit_ids)):
                yield from (self._read_unit(unit, [0, 0, 0]) or {}).values()

    def _read(self, items: list[int], seeds: list[int]) -> tuple[Batch, Any]:
        torch.default_generator.manual_seed(seeds[0])
        np.random.seed(seeds[1])
        random.seed(seeds[2])
        return flatten(self.collate_fn([self.dataset[item] for item in items]), len(items))

    def _read_unit(self, unit: int, seeds: list[int]) -> Batch | None:
        """A unit that cannot be read counts as zero, since an error would show who was sampled."""
        items = self.items_of(np.array([unit])).tolist()
        try:
            rows, _ = self._read(items, seeds)
            return _with_keys_of(self.first_items[0], rows)
        except MemoryError:
            raise
        except Exception as error:  # its text could quote the item
            if unit not in self._unreadable and len(self._unreadable) < _MOST_WARNINGS:
                self._unreadable.add(unit)
                message = "The unit with item %d cannot be read (%s), so it is left out."
                logger.warning(message, items[0], type(error).__name__)
            return None

    def _try_first_items(self) -> tuple[list[Batch], Any]:
        singles = [[item] for item in range(min(ITEMS_TRIED, len(self.dataset)))]
        # In the precision of a step, where `_check_order` has to get the same values.
        with _keeping_generators(), full_precision(), torch.autocast("cpu", enabled=False):
            tried = [self._try(items, 0) for items in singles]
            first = [_with_keys_of(tried[0][0], rows) for rows, _ in tried]
            if self._owners is not None:
                largest = self.items_of(self._counts.argmax(0, keepdims=True)).tolist()
                _with_keys_of(first[0], self._try(largest, 0)[0])
            for seed in range(_ROUNDS):
                once = [self._try(items, seed)[0] for items in singles] if seed else first
                if not all(map(_is_same, once, (self._try(items, seed)[0] for items in singles))):
                    raise InputError(
                        "the data set or its collate function keeps state or a random generator "
                        "of its own, through which one unit would change the others; draw from "
                        "the global generators of torch, numpy or random, which dplib seeds for "
                        "each unit, and give a collator no `seed`"
                    )
        return first, tried[0][1]

    def _try(self, items: list[int], seed: int) -> tuple[Batch, Any]:
        try:
            return self._read(items, [seed] * 3)
        except InputError:
            raise
        except Exception as error:
            what = "" if len(items) == 1 else ", with the other items of its unit,"
            raise InputError(
                f"item {items[0]} of the data set{what} cannot be read and collated: it raises "
                f"{type(error).__name__}, as shown above. Have each item be tensors in a dict or a "
                "tuple, or pass a `collate_fn` that makes them, and pads any that differ in length"
            ) from error

    def _check_order(self) -> None:
        if len(self.unit_ids) == len(self.dataset):
            return
        for item, first in enumerate(self.first_items):
            try:
                now, _ = self._read([item], [0, 0, 0])
            except Exception:  # its unit will count as zero
                continue
            check_unshuffled(first, now)

    def _note_shapes(self, shapes: int, units: int) -> None:
        is_slow = not self.padding and units >= _FEWEST_TO_JUDGE and shapes > units / 4
        if is_slow and not self._has_noted_shapes:
            self._has_noted_shapes = True
            logger.warning(
                "Only rows of one shape go through the model together, which is exact but slow "
                "here. Have the loss ignore zeros past a row's length. If only some of a batch's "
                "tensors are padded, name those in `ragged`."
            )


def check_unshuffled(first: Batch, now: Batch) -> None:
    """After a shuffle, one person's rows would lie in several units, and count as many."""
    if not _is_same(first, now):
        raise InputError(
            "the data set's first items have changed, so `units` may no longer name each row's "
            "owner; keep its order and its transforms while it is trained on, and leave the "
            "shuffling to dplib"
        )


def _with_keys_of(first: Batch, rows: Batch) -> Batch:
    if rows.keys() != first.keys() or any(rows[key].dim() != first[key].dim() for key in first):
        raise InputError(
            "the items of the data set differ in their keys or their numbers of dimensions; give "
            "them all one form"
        )
    return {key: rows[key] for key in first}


def _is_same(first: Batch, second: Batch) -> bool:
    return first.keys() == second.keys() and all(_is_equal(first[k], second[k]) for k in first)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


@contextmanager
def _keeping_generators() -> Iterator[None]:
    """Restore the global generators, whose states would otherwise tell of the secret seeds."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
