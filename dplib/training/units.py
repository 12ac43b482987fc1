"""The rows of a table, grouped by the unit that they belong to."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dplib.privacy.stream import UnitDraws


class UnitRows:
    """A unit that is sampled gives all its records or, if it has more, `per_unit` picked anew."""

    def __init__(self, owners: Iterable[int], per_unit: int) -> None:
        ids = np.fromiter(owners, dtype=np.int64)
        self._per_unit, self._order = per_unit, ids.argsort(stable=True)
        self.unit_ids, self._starts, self._counts = np.unique(
            ids[self._order], return_index=True, return_counts=True
        )

    @property
    def first_rows(self) -> NDArray[np.intp]:
        """Where each unit's first record is in the table."""
        return self._order[self._starts]

    def pick(
        self, chosen: NDArray[np.intp], draws: UnitDraws
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where the chosen units' picks are in the table, and how many each unit has."""
        counts = self._counts[chosen, None]
        taken = np.minimum(counts, self._per_unit)
        # Evenly spaced from a random start: all differ, and each record is as likely as the next.
        start = (draws.uniform("records", 1).numpy() * counts).astype(np.intp)
        places = np.arange(taken.max(initial=0))
        within = (start + places * counts // taken) % counts
        return self._order[(self._starts[chosen, None] + within)[places < taken]], taken[:, 0]
