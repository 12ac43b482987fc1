"""What a workload hands to the training loop: a model, a loss, and records grouped by unit.

A workload never touches noise or accounting.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping import Batch, LossFn, Ragged, stand_in_like
from dplib.privacy.clipping.batches import check_ragged, is_padding
from dplib.privacy.stream import UnitDraws, UnitIds


class Records(Protocol):
    """The training data, grouped by whoever is protected."""

    @property
    def unit_ids(self) -> UnitIds:
        """One distinct integer for each unit."""

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        """The rows of the units at positions `chosen`, and the unit of each row.

        A unit's rows may depend on its own data and its own `draws`, and on nothing else.
        """

    def example_batch(self) -> Batch:
        """A few made-up rows of the right form, on which the clipping path is chosen."""


class Statistic(NamedTuple):
    """A sum over all the training units that a model needs before it is trained."""

    # (units, size). A row may depend on its unit's data and on earlier statistics, and on nothing
    # else. It is clipped to norm 1, so a mean needs a constant entry, whose sum counts the units.
    by_unit: Callable[[], Tensor]
    take: Callable[[Tensor], None]  # puts what follows from the noised sum into the model's buffers
    take_noise: Callable[[float], None] = lambda deviation: None  # of each entry; before `take`


@dataclass(frozen=True)
class Objective:
    """A model, its loss for each row, and its data."""

    model: nn.Module
    loss_fn: LossFn
    records: Records
    # Names the part of the model that a parameter belongs to, for the gradient diagnostics.
    part_of: Callable[[str], str] = lambda name: "model"
    # Each right-padded key of a batch, and the key with its rows' lengths; see `Clipper`.
    ragged: Ragged = field(default_factory=dict)
    # Each unit's class, where a unit is one labelled record. Simulated clients differ in their mix.
    labels: NDArray[np.int64] | None = None
    # By the names of `Workload.statistics`.
    statistics: Mapping[str, Statistic] = field(default_factory=dict)
    # Those of them that are summed after the last step, and so may depend on the final weights.
    closing_statistics: Mapping[str, Statistic] = field(default_factory=dict)


def ranges(starts: NDArray[np.intp], counts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Concatenate range(start, start + count) for each start and count."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


class TensorRecords:
    """Rows held in tensors. A sampled unit gives all of its rows."""

    def __init__(
        self,
        data: Batch,
        units: Tensor | None,
        example_batch: Batch | None = None,
        ragged: Ragged | None = None,
    ) -> None:
        if not data or not all(isinstance(each, Tensor) and each.ndim for each in data.values()):
            raise InputError("data should be a dict of tensors, each with one row per record")
        rows = len(next(iter(data.values())))
        given = units.cpu() if isinstance(units, Tensor) else units
        owners = np.arange(rows) if given is None else np.asarray(given)
        if owners.dtype.kind not in "iu" or owners.ndim != 1:
            raise InputError("units should be one integer for each row; number the units first")
        if any(len(each) != rows for each in (owners, *data.values())):
            raise InputError("the tensors of data, and units, should all have as many rows")
        self.data, self._example_batch = data, dict(example_batch or stand_in_like(data, ragged))
        if ragged:
            _pad_alike(self._example_batch, data, ragged)
        self.order = owners.argsort(stable=True)
        ids, self.starts, self.counts = np.unique(
            owners[self.order], return_index=True, return_counts=True
        )
        self.unit_ids = ids.astype(np.int64)

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        counts = self.counts[chosen]
        rows = torch.from_numpy(self.order[ranges(self.starts[chosen], counts)])
        batch = {key: column[rows] for key, column in self.data.items()}
        return batch, torch.from_numpy(chosen.repeat(counts))

    def example_batch(self) -> Batch:
        return self._example_batch


def _pad_alike(example_batch: Batch, data: Batch, ragged: Ragged) -> None:
    """Give the example batch the data's padding value, which the loss must ignore."""
    check_ragged(data, ragged)
    check_ragged(example_batch, ragged)
    for key, length in ragged.items():
        filler = data[key][is_padding(data[key], data[length])].flatten()
        if not len(filler):
            continue
        if not filler.isclose(filler[0], rtol=0, atol=0, equal_nan=True).all():
            raise InputError(
                f"data[{key!r}] has several values past the lengths in {length!r}; "
                "correct the lengths, and pad on the right with one value"
            )
        example_batch[key] = example_batch[key].clone()
        example_batch[key][is_padding(example_batch[key], example_batch[length])] = filler[0].item()


class UnitRows:
    """Picks the rows of sampled units: all of a unit's, or a new `per_unit` of them each time."""

    def __init__(self, owners: Iterable[int], per_unit: int) -> None:
        ids = np.fromiter(owners, dtype=np.int64)
        self.per_unit, self._order = per_unit, ids.argsort(stable=True)
        self.unit_ids, self._starts, self._counts = np.unique(
            ids[self._order], return_index=True, return_counts=True
        )

    @property
    def first_rows(self) -> NDArray[np.intp]:
        """Where each unit's first record is in the table."""
        return self._order[self._starts]

    @property
    def owners(self) -> NDArray[np.intp]:
        """The unit of each record in the table, as a position in `unit_ids`."""
        return np.arange(len(self._counts)).repeat(self._counts)[self._order.argsort()]

    def pick(
        self, chosen: NDArray[np.intp], draws: UnitDraws
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where the chosen units' picks are in the table, and how many each unit has."""
        counts = self._counts[chosen, None]
        taken = np.minimum(counts, self.per_unit)
        # Evenly spaced from a random start: all differ, and each record is as likely as the next.
        start = (draws.uniform("records", 1).numpy() * counts).astype(np.intp)
        places = np.arange(taken.max(initial=0))
        within = (start + places * counts // taken) % counts
        return self._order[(self._starts[chosen, None] + within)[places < taken]], taken[:, 0]
