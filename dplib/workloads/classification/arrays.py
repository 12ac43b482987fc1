"""The classification workload on arrays, as the pipeline sees it."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor

from dplib.evaluation.pgd import Box
from dplib.params.evaluation import ArrayEvaluation
from dplib.params.fields import Count, Seed
from dplib.params.training import Training
from dplib.privacy.clipping import stand_in_like
from dplib.training.objective import Objective
from dplib.training.pretraining import pretrain
from dplib.workloads.base import Evaluated, Splits, UnitScores, Workload
from dplib.workloads.classification import array_evaluation as arrays
from dplib.workloads.classification import scores as classification
from dplib.workloads.classification.scores import labels_of, units_of
from dplib.workloads.common.arrays.classifier import Classifier, label_nll
from dplib.workloads.common.arrays.config import ArrayExperiment
from dplib.workloads.common.arrays.features import Features, encode
from dplib.workloads.common.arrays.records import ArrayRecords, Augmentation

if TYPE_CHECKING:
    import polars as pl

_COPIES = "A record with several copies, each of which is a record of its own."


class ArrayWorkload(Workload[Classifier]):
    """A kind of data says what its model is, what that reads, and what an attack may change."""

    workload: Literal["classification"]
    data: Any  # a format, with `classes` and `unit`
    model: Any
    records_per_unit: Count
    pretraining: Training | None
    seed: Seed

    # By the id of a table, which is kept so that no other gets that id. Repeats share them.
    _features: dict[int, tuple["pl.DataFrame", Features]] = PrivateAttr(default_factory=dict)

    @classmethod
    def of(cls, dataset: Any, experiment: ArrayExperiment) -> Self:
        given = {key: value for key, value in experiment if key in cls.model_fields}
        return cls(**given | {"data": dataset.format, "pretraining": experiment.public_training})

    @abstractmethod
    def inputs(self, table: "pl.DataFrame") -> Tensor:
        """What the model reads: a float32 array for each record, from that record alone."""

    @abstractmethod
    def box(self) -> Box | None:
        """The bounds within which an attack keeps an input."""

    @abstractmethod
    def _classifier(self) -> Classifier:
        """A new model, from torch's global generator."""

    def _augmentation(self) -> Augmentation | None:
        return None

    def unit_facts(self) -> dict[str, Any]:
        return {"unit": self.data.unit or "record"}

    def caveats(self) -> tuple[str, ...]:
        return () if self.data.unit else (_COPIES,)

    def build(self) -> Classifier:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            return self._classifier().eval()

    def start(self, model: Classifier, public: "pl.DataFrame | None") -> None:
        if self.pretraining and public is not None:
            pretrain(self.objective(model, public), self.pretraining, self.seed)

    def objective(self, model: Classifier, table: "pl.DataFrame") -> Objective:
        if id(table) not in self._features:
            inputs = self.inputs(table)
            made_up = encode(model, stand_in_like({"inputs": inputs})["inputs"])
            self._features[id(table)] = table, Features(inputs, made_up)
        _, features = self._features[id(table)]
        records = ArrayRecords(table, self.records_per_unit, model, features, self._augmentation())
        labels = None if self.data.unit else records.labels[records.first_rows]
        return Objective(model.head, label_nll, records, labels=labels)

    def check(self, model: Classifier, splits: Splits) -> list[str]:
        return []

    def evaluate(
        self,
        models: Iterable[Classifier],
        splits: Splits,
        settings: ArrayEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluated]:
        data = (self.inputs, self.box(), splits, self.data.classes)
        return arrays.grade(models, *data, settings, device, public, self._cache)

    def metric_names(self, dataset: Any, settings: ArrayEvaluation) -> set[str]:
        return arrays.metric_names(dataset, settings)

    def unit_scores(
        self, model: Classifier, test: "pl.DataFrame", device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        model, test = model.to(device), test.sort("unit", maintain_order=True)
        # One unit to a call, and with gradients on, which bypasses any cache, so that not even a
        # unit's rounding depends on another.
        units = self.inputs(test).split(test["unit"].rle().struct.field("len").to_list())
        with torch.enable_grad():
            logits = torch.cat([model(own.to(device)).detach() for own in units])
        exact = logits.cpu().double().numpy()
        return classification.unit_scores(exact, labels_of(test), units_of(test), cap)
