"""What a workload hands to the training loop. It never touches noise or accounting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from dplib.privacy.clipping import Batch, LossFn, Ragged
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
