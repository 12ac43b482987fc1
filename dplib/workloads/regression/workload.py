"""The regression workload as the pipeline sees it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from dplib.data import Splits
from dplib.data.table.config import TableDataset, TableFormat
from dplib.evaluation import fairness, pgd
from dplib.evaluation.bootstrap import Floats
from dplib.report.card import ON_FRAME, PREDICT, Usage
from dplib.results.evaluation import Evaluation
from dplib.training.devices import resolve_device
from dplib.training.objective import Objective, Statistic
from dplib.workloads.base import Columns, UnitScores
from dplib.workloads.common.applying import Given, beside, read_table
from dplib.workloads.common.arrays.built_in import BuiltInTableModel
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.tables import columns_of, describe_inputs, inputs_of
from dplib.workloads.common.arrays.workload import ArrayWorkload
from dplib.workloads.common.predictor import Request
from dplib.workloads.common.scoring import as_both_splits, unit_means, units_of
from dplib.workloads.regression import calibration
from dplib.workloads.regression.config import RegressionAttack, RegressionEvaluation
from dplib.workloads.regression.evaluation import Evaluator, Yardstick, row_terms
from dplib.workloads.regression.model import OUTPUTS, SHARES, RegressionHead, SkewedHead
from dplib.workloads.regression.report import COVERAGE, MAE, RMSE, SCORED
from dplib.workloads.regression.yardsticks import additive_ridge, boosted_trees


class Regression(ArrayWorkload):
    """A model from a record's inputs to the label's mean, q05 and q95."""

    HEAD: ClassVar[type[RegressionHead]] = RegressionHead

    workload: Literal["regression"]

    @abstractmethod
    def _read(self, request: Request) -> Given:
        """The records of a file that `dplib predict` is given."""

    @abstractmethod
    def _yardsticks(self, device: torch.device) -> dict[str, Yardstick]:
        """The models without privacy beside which it is scored, by their names in the report."""

    @abstractmethod
    def _describe_inputs(self) -> list[str]:
        """What the model reads in Python, as comments for its card."""

    def _head(self, network: nn.Module) -> RegressionHead:
        """The head around a network that has `OUTPUTS` outputs."""
        return self.HEAD(network, *self.data.numbers[self.data.label])

    def statistics(self) -> dict[str, float]:
        return SHARES

    def objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        labels, units = torch.tensor(table["label"].to_numpy()), units_of(table)

        def means(of: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.from_numpy(unit_means(of(labels).numpy(), units))

        head: Any = model.head
        records = self.records(model, table)
        return Objective(head, type(head).loss, records, statistics=head.statistics(means))

    def pretrain(self, model: ArrayModel, public: pl.DataFrame | None) -> None:
        if self.pretraining and public is not None:  # public labels need no noise
            for statistic in self.objective(model, public).statistics.values():
                statistic.take(statistic.by_unit().sum(0))
        super().pretrain(model, public)

    def evaluate(
        self,
        models: Iterable[ArrayModel],
        splits: Splits,
        settings: RegressionEvaluation,
        device: torch.device,
        public: bool,
    ) -> Iterator[Evaluation]:
        evaluator = Evaluator(self, splits, settings, self._yardsticks(device))
        return (evaluator.score(model.to(device)) for model in models)

    def score(
        self,
        model: ArrayModel,
        data: pl.DataFrame,
        settings: RegressionEvaluation,
        device: torch.device,
    ) -> Evaluation:
        no_attacks = {"attack_records": 0, "robustness": RegressionAttack(records=0)}
        settings = settings.model_copy(update=no_attacks)
        evaluator = Evaluator(self, as_both_splits(data), settings, yardsticks={})
        return evaluator.score(model.to(device))

    def metric_names(self, dataset: TableDataset, settings: RegressionEvaluation) -> set[str]:
        names = {each.key for each in SCORED} | fairness.metric_names(RMSE, bool(dataset.groups))
        return names | (pgd.metric_names(RMSE, ["linf"]) if settings.robustness.records else set())

    def unit_scores(
        self, model: ArrayModel, test: pl.DataFrame, device: torch.device, cap: float
    ) -> dict[str, UnitScores]:
        test, (low, high) = (
            test.sort("unit", maintain_order=True),
            self.data.numbers[self.data.label],
        )
        terms = row_terms(self.outputs_unit_by_unit(model.to(device), test), test)
        caps = {MAE.key: cap * (high - low), COVERAGE.key: 1.0}
        return {key: UnitScores(unit_means(terms[key], units_of(test)), caps[key]) for key in caps}

    def apply(self, model: ArrayModel, request: Request) -> pl.DataFrame:
        records, own = self._read(request)
        outputs = self._answer(model.to(resolve_device("auto")), records)
        return beside(pl.DataFrame(outputs.numpy(), self.output_columns(), orient="row"), own)

    def _answer(self, model: ArrayModel, records: pl.DataFrame) -> Tensor:
        """The outputs for the records of a user's file."""
        return self.outputs(model, records)

    def output_columns(self) -> Columns:
        return dict.fromkeys(["mean", "q05", "q95"], pl.Float32)

    def service_losses(self, model: ArrayModel, test: pl.DataFrame, device: torch.device) -> Floats:
        errors = self.unit_scores(model, test, device, 0.25)[MAE.key]  # of the label's range
        return np.nan_to_num(errors.values / errors.cap, nan=1.0).clip(max=1)

    def usage(self) -> Usage:
        python = ["# In Python.", *self._describe_inputs()]
        python += ['model, statement = dplib.load("FOLDER")', "mean, q05, q95 = model(inputs).T"]
        return Usage(
            [PREDICT, ON_FRAME, "", *python], "The labels of held-out units, in their own unit"
        )


class CalibratedRegression(Regression):
    """The ends of its interval are not trained, but set by a paid statistic after the last step."""

    def _head(self, network: nn.Module) -> RegressionHead:
        head: Any = super()._head(network)
        head.quantiles = calibration.MeasuredEnds()
        return head

    def statistics(self) -> dict[str, float]:
        return super().statistics() | calibration.SHARES

    def _network_outputs(self, model: Any, table: pl.DataFrame) -> Tensor:
        """What the network under the head gives, unit by unit, for a table sorted by unit."""
        return self.outputs_unit_by_unit(ArrayModel(model.head.network, model.encoder), table)

    def objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        head: Any = model.head

        def histograms() -> Tensor:
            rows = table.sort("unit", maintain_order=True)
            outputs = self._network_outputs(model, rows)
            errors = head.scaled_errors(outputs, torch.tensor(rows["label"].to_numpy()))
            return calibration.error_histograms(errors, torch.from_numpy(units_of(rows) - 1))

        closing = {calibration.ERRORS: Statistic(histograms, head.quantiles.take)}
        return replace(super().objective(model, table), closing_statistics=closing)


class TableRegression(Regression):
    """Its inputs are the rows of `inputs_of`."""

    data: TableFormat

    def inputs(self, table: pl.DataFrame) -> Tensor:
        return inputs_of(table, self.data.without_label)

    def input_columns(self) -> list[str]:
        return columns_of(self.data)

    def _read(self, request: Request) -> Given:
        return read_table(request.data, request.format, request.options.keep)

    def _yardsticks(self, device: torch.device) -> dict[str, Yardstick]:
        fits = {"ridge": additive_ridge, "trees": boosted_trees}
        return {name: partial(fit, self.data.without_label) for name, fit in fits.items()}

    def _describe_inputs(self) -> list[str]:
        return describe_inputs(self.data.without_label)


class RegressionWorkload(BuiltInTableModel, TableRegression):
    """dplib's own model of a table."""

    def _new_model(self) -> ArrayModel:
        model, ends = self._table_model(OUTPUTS), self.data.numbers[self.data.label]
        model.head = (SkewedHead if self.model.standardize else RegressionHead)(model.head, *ends)
        return model
