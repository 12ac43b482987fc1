"""Text records grouped by their author, or each on its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.privacy.stream import UnitDraws

if TYPE_CHECKING:
    import polars as pl


class TextRecords:
    """A unit that is sampled gives all its records or, if it has more, `per_unit` picked anew.

    Records are encoded as they are drawn, since a short training never sees most of them.
    """

    def __init__(
        self,
        table: "pl.DataFrame",
        per_unit: int,
        encode: Callable[["pl.DataFrame"], Batch],
        made_up: Batch,
    ) -> None:
        from dplib.data.splits import unit_id

        self._table, self._per_unit, self._encode, self._made_up = table, per_unit, encode, made_up
        owners = np.array([unit_id(name) for name in table["unit"]], dtype=np.int64)
        self._order = owners.argsort(stable=True)
        self.unit_ids, self._starts, self._counts = np.unique(
            owners[self._order], return_index=True, return_counts=True
        )

    @property
    def first_rows(self) -> NDArray[np.intp]:
        """Where each unit's first record is in the table."""
        return self._order[self._starts]

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        counts = self._counts[chosen, None]
        taken = np.minimum(counts, self._per_unit)
        # Evenly spaced from a random start: all differ, and each record is as likely as the next.
        start = (draws.uniform("records", 1).numpy() * counts).astype(np.intp)
        places = np.arange(taken.max(initial=0))
        within = (start + places * counts // taken) % counts
        rows = self._order[(self._starts[chosen, None] + within)[places < taken]]
        return self._encode(self._table[rows]), torch.from_numpy(chosen.repeat(taken[:, 0]))

    def stand_in(self) -> Batch:
        return self._made_up
