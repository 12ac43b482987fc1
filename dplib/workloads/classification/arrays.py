"""The classification workload on arrays, as the pipeline sees it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import polars as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.data import Splits
from dplib.data.table.config import TableFormat
from dplib.evaluation.bootstrap import Floats, Integers
from dplib.evaluation.pgd import Box
from dplib.privacy.clipping import Batch
from dplib.report.card import ON_FRAME, PREDICT, Usage
from dplib.results.evaluation import Evaluation
from dplib.training.devices import resolve_device
from dplib.training.objective import Objective
from dplib.workloads.base import UnitScores
from dplib.workloads.classification import array_evaluation as arrays
from dplib.workloads.classification import scores as classification
from dplib.workloads.classification.config import ArrayEvaluation
from dplib.workloads.classification.scores import labels_of
from dplib.workloads.classification.workload import COUNTS, ClassifierWorkload
from dplib.workloads.common.applying import Given, beside, read_table
from dplib.workloads.common.arrays.built_in import BuiltInTableModel
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.standardized import StandardizedNetwork
from dplib.workloads.common.arrays.tables import columns_of, describe_inputs, input_width, inputs_of
from dplib.workloads.common.arrays.workload import ArrayWorkload
from dplib.workloads.common.predictor import Request
from dplib.workloads.common.scoring import units_of


class ArrayClassification(ClassifierWorkload[ArrayModel], ArrayWorkload):
    """A kind of data says what its model is, what that reads, and what an attack may change."""

    workload: Literal["classification"]

    @abstractmethod
    def box(self) -> Box | None:
        """The bounds within which an attack keeps an input."""

    @abstractmethod
    def _read(self, request: Request) -> Given:
        """The records of a file that `dplib predict` is given."""

    def _usage(
        self, commands: list[str], inputs: list[str], pretrained: str | None = None
    ) -> Usage:
        python = [f"# In Python. The logits are those of {[*self.data.classes]!r}.", *inputs]
        python += ['model, statement = dplib.load("FOLDER")', "logits = model(inputs)"]
        python += self.describe_labels()
        return Usage([*commands, "", *python], classification.MEASURED, pretrained)

    def objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        records = self.records(model, table)
        labels = None if self.data.unit else labels_of(table)[records.first_rows]
        return Objective(model.head, label_nll, records, labels=labels)

    def evaluate(
        self,
        models: Iterable[ArrayModel],
        splits: Splits,
        settings: ArrayEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        data = (self.inputs, self.box(), splits, self.data.classes)
        fitting = (self._baseline(device), self.adjustment, self._trees())
        return arrays.evaluate(models, *data, settings, device, public, *fitting)

    def _baseline(self, device: torch.device) -> Callable[[pl.DataFrame, pl.DataFrame], Floats]:
        """What a model without privacy, fitted to the first records, says of the second."""
        return self._logistic

    def _logistic(self, known: pl.DataFrame, asked: pl.DataFrame) -> Floats:
        """The logits at `asked` of a logistic regression that is fitted to `known`."""
        return arrays.logistic(known, asked, self.inputs, len(self.data.classes), self._cache)

    def _trees(self) -> Callable[[pl.DataFrame, pl.DataFrame], Floats] | None:
        """A second yardstick, for the kinds of data that boosted trees suit."""
        return None

    def score(
        self, model: ArrayModel, data: pl.DataFrame, settings: ArrayEvaluation, device: torch.device
    ) -> Evaluation:
        def logits_of(rows: pl.DataFrame) -> Floats:
            return self.outputs(model.to(device).eval(), rows).double().numpy()

        adjustment = self.adjustment(model)
        return classification.score_alone(logits_of, data, self.classes, settings, adjustment)

    def metric_names(self, dataset: Any, settings: ArrayEvaluation) -> set[str]:
        return arrays.metric_names(dataset, settings, *["trees"] * bool(self._trees()))

    def unit_scores(
        self, model: ArrayModel, test: pl.DataFrame, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        records = self._unit_by_unit(model, test, device)
        return classification.unit_scores(*records, cap, self.offsets(model))

    def service_losses(self, model: ArrayModel, test: pl.DataFrame, device: torch.device) -> Floats:
        return classification.service_losses(*self._unit_by_unit(model, test, device))

    def _unit_by_unit(
        self, model: ArrayModel, test: pl.DataFrame, device: torch.device
    ) -> tuple[Floats, Integers, Integers]:
        """Each record's logits, label and unit."""
        test = test.sort("unit", maintain_order=True)
        exact = self.outputs_unit_by_unit(model.to(device), test).double().numpy()
        return exact, labels_of(test), units_of(test)

    def apply(self, model: ArrayModel, request: Request) -> pl.DataFrame:
        records, own = self._read(request)
        logits = self.outputs(model.to(resolve_device("auto")), records)
        table = beside(self.predictions(logits, model, request), own)
        return table.insert_column(0, records["name"]) if "name" in records.columns else table


def label_nll(head: nn.Module, batch: Batch) -> Tensor:
    """Each row's cross-entropy."""
    return F.cross_entropy(head(batch["features"]), batch["label"], reduction="none")


class TableClassification(ArrayClassification):
    """A model from the rows of `inputs_of` to logits."""

    kind: Literal["table"] = "table"
    data: TableFormat

    def inputs(self, table: pl.DataFrame) -> Tensor:
        return inputs_of(table, self.data)

    def box(self) -> Box:
        """Numbers move within their ranges. The rest has its bounds crossed, and so stays."""
        moves = torch.arange(input_width(self.data)) < len(self.data.numbers)
        return (~moves).float(), moves.float()

    def _logistic(self, known: pl.DataFrame, asked: pl.DataFrame) -> Floats:
        return arrays.table_logistic(known, asked, self.data)

    def _trees(self) -> Callable[[pl.DataFrame, pl.DataFrame], Floats]:
        return partial(arrays.boosted_trees, format=self.data)

    def _wrong_gradient(self) -> float:
        return 1.0  # at the default clip norm, a table's risks are measured to be about true

    def input_columns(self) -> list[str]:
        return columns_of(self.data)

    def usage(self) -> Usage:
        return self._usage([PREDICT, ON_FRAME], describe_inputs(self.data))

    def _read(self, request: Request) -> Given:
        return read_table(request.data, request.format, request.options.keep)


class TableWorkload(BuiltInTableModel, TableClassification):
    """One of dplib's own models of a table."""

    def _new_model(self) -> ArrayModel:
        return self._table_model(len(self.data.classes or ()))

    def training_objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        """A new model starts at the paid shares of the classes, since a rare one's is far off."""
        objective, head = super().training_objective(model, table), model.head
        if not isinstance(head, StandardizedNetwork) or head.standardizer.is_fitted:
            return objective
        counts = objective.statistics[COUNTS]

        def take(total: Tensor) -> None:
            counts.take(total)
            paid = self.adjustment(model)
            assert paid
            shares = F.normalize(total.clamp(min=max(paid.counts.noise, 1)), p=1, dim=0)
            head.offset.copy_(shares.log())

        statistics = {**objective.statistics, COUNTS: counts._replace(take=take)}
        return replace(objective, statistics=statistics)
