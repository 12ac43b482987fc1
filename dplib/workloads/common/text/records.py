"""Text records grouped by their author, or each on its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.privacy.stream import UnitDraws
from dplib.training.records import UnitRows

if TYPE_CHECKING:
    import polars as pl


class TextRecords(UnitRows):
    """Records are encoded as they are drawn, since a short training never sees most of them."""

    def __init__(
        self,
        table: "pl.DataFrame",
        per_unit: int,
        encode: Callable[["pl.DataFrame"], Batch],
        made_up: Batch,
    ) -> None:
        from dplib.data.splits import unit_id

        super().__init__(map(unit_id, table["unit"]), per_unit)
        self._table, self._encode, self._made_up = table, encode, made_up

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        rows, counts = self.pick(chosen, draws)
        return self._encode(self._table[rows]), torch.from_numpy(chosen.repeat(counts))

    def example_batch(self) -> Batch:
        return self._made_up
