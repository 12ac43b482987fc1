"""What generation and the classification of texts share as workloads."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.data.splits import unit_id
from dplib.data.text.config import TextFormat
from dplib.params.fields import Count, Seed
from dplib.privacy.clipping import Batch
from dplib.privacy.stream import UnitDraws
from dplib.training.objective import UnitRows
from dplib.workloads.base import Model, Workload
from dplib.workloads.common.text.arrays import text_columns_of


class TextRecords(UnitRows):
    """Records are encoded as they are drawn, since a short training never sees most of them."""

    def __init__(
        self,
        table: pl.DataFrame,
        per_unit: int,
        encode: Callable[[pl.DataFrame], Batch],
        made_up: Batch,
    ) -> None:
        super().__init__(map(unit_id, table["unit"]), per_unit)
        self._table, self._encode, self._made_up = table, encode, made_up

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        rows, counts = self.pick(chosen, draws)
        return self._encode(self._table[rows]), torch.from_numpy(chosen.repeat(counts))

    def example_batch(self) -> Batch:
        return self._made_up


PRETRAINING = "Whatever the pretrained model had learnt, also from these same texts."


class TextWorkload(Workload[Model], Generic[Model]):
    """A language model, tuned on each author's records or on each record alone."""

    REPEATED: ClassVar[str]  # what is not covered where a record is the unit

    workload: str
    data: TextFormat
    model: Any  # with `pretrained`
    records_per_unit: Count
    seed: Seed

    def input_columns(self) -> list[str]:
        return text_columns_of(self.data)

    def caveats(self) -> tuple[str, ...]:
        applies = {self.REPEATED: not self.data.unit, PRETRAINING: self.model.pretrained}
        return tuple(caveat for caveat in applies if applies[caveat])


def cut_warnings(counts: Mapping[str, int], model: Any) -> list[str]:
    """Warn if any of the training `records` have `inputs` or `targets` that are cut short."""
    return [
        f"{counts[part]:,} of {counts['records']:,} training {part} are over "
        f"{getattr(model, key)} tokens, and lose their end; to keep them whole, raise `model.{key}`"
        for part, key in (("inputs", "max_input_tokens"), ("targets", "max_target_tokens"))
        if counts.get(part)
    ]
