"""What generation and the classification of texts share as workloads."""

from typing import Any, ClassVar, Generic, Self

from dplib.data.text.config import TextDataset, TextFormat
from dplib.params.fields import Count, Seed
from dplib.workloads.base import Model, Workload
from dplib.workloads.common.text.config import TextExperiment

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
