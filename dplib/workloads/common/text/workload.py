"""What generation and the classification of texts share as workloads."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.data.text.config import TextDataset, TextFormat
from dplib.params.fields import Count, Seed
from dplib.privacy.clipping import Batch
from dplib.privacy.stream import UnitDraws
from dplib.training.records import UnitRows
from dplib.workloads.base import Model, Workload
from dplib.workloads.common.text.config import TextExperiment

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


_PRETRAINING = "Whatever the pretrained model had learnt, also from these same texts."


class TextWorkload(Workload[Model], Generic[Model]):
    """A language model, tuned on each author's records or on each record alone."""

    REPEATED: ClassVar[str]  # what is not covered where a record is the unit

    workload: str
    data: TextFormat
    model: Any  # with `pretrained`
    records_per_unit: Count
    seed: Seed

    @classmethod
    def from_experiment(cls, dataset: TextDataset, experiment: TextExperiment) -> Self:
        return cls(
            workload=experiment.workload,
            data=dataset.format,
            model=experiment.model,
            records_per_unit=experiment.records_per_unit,
            seed=experiment.seed,
        )

    def unit_facts(self) -> dict[str, Any]:
        return {"unit": self.data.unit or "record"}

    def caveats(self) -> tuple[str, ...]:
        applies = {self.REPEATED: not self.data.unit, _PRETRAINING: self.model.pretrained}
        return tuple(caveat for caveat in applies if applies[caveat])


def cut_warning(cut: int, records: int, part: str, limit: int) -> str:
    """That so many training inputs, or targets, are over their limit of tokens."""
    return (
        f"{cut:,} of {records:,} training {part}s are over {limit} tokens, and lose their end; "
        f"to keep them whole, raise `model.max_{part}_tokens`"
    )
