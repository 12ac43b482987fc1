"""What the classifier and the regression of a table share when they train one of dplib's models."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dplib.data.table.config import TableFormat
from dplib.files import read_json
from dplib.privacy.clipping import Batch, LossFn
from dplib.privacy.stream import UnitDraws, UnitIds
from dplib.release.folder import CONFIG
from dplib.training.objective import Objective, Records
from dplib.workloads.common.arrays.config import ArrayExperiment, TableModel
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.standardized import Standardizer, standardized_model
from dplib.workloads.common.arrays.tables import table_model
from dplib.workloads.common.arrays.workload import ArrayWorkload

HISTOGRAMS = "the columns' histograms"  # the statistic, as the statement names it

_SHARE = 0.03  # of the budget


class BuiltInTableModel(ArrayWorkload):
    """A linear model or an MLP of a table. It comes first among a subclass's bases."""

    data: TableFormat
    model: TableModel

    @classmethod
    def _derived(cls, dataset: Any, experiment: ArrayExperiment) -> dict[str, Any]:
        """A model that starts from a release has that release's features by default."""
        derived = super()._derived(dataset, experiment)
        if experiment.init_from and (file := Path(experiment.init_from, CONFIG)).is_file():
            standardize = bool((read_json(file).get("model") or {}).get("standardize"))
            derived["model"] = experiment.model.with_defaults(standardize=standardize)
        return derived

    def config(self) -> dict[str, Any]:
        config = super().config()
        if not self.model.standardize:  # so that it equals the stored configs of such models
            del config["model"]["standardize"]
        return config

    def statistics(self) -> dict[str, float]:
        is_paid = self.model.standardize and not self.pretraining
        return super().statistics() | ({HISTOGRAMS: _SHARE} if is_paid else {})

    def objective(self, model: ArrayModel, table: pl.DataFrame) -> Objective:
        """With standardised features, each record counts alike, and not each unit.

        A unit's rows are averaged before clipping. Left at that, a model would learn the mean over
        units, which is too low a risk if those at risk come back more often.
        """
        objective: Objective = super().objective(model, table)  # type: ignore[safe-super]
        if not self.model.standardize:
            return objective
        records: Any = objective.records
        histograms = standardizer_of(model).statistic(records)
        objective = replace(objective, statistics={**objective.statistics, HISTOGRAMS: histograms})
        if not self.data.unit:
            return objective
        loss = _WeightedLoss(objective.loss_fn)
        return replace(objective, loss_fn=loss, records=_CountedRecords(records))

    def pretrain(self, model: ArrayModel, public: pl.DataFrame | None) -> None:
        if self.model.standardize and self.pretraining and public is not None:
            histograms = self.objective(model, public).statistics[HISTOGRAMS]
            histograms.take(histograms.by_unit().sum(0))  # public records need no noise
        super().pretrain(model, public)

    def _table_model(self, outputs: int) -> ArrayModel:
        build = standardized_model if self.model.standardize else table_model
        return build(self.data.without_label, self.model, outputs)


def standardizer_of(model: nn.Module) -> Standardizer:
    """The one that is somewhere within a model or its head."""
    return next(each for each in model.modules() if isinstance(each, Standardizer))


@dataclass(frozen=True)
class _CountedRecords:
    """Adds `records` to each row: how many rows its own unit has in the batch."""

    records: Records

    @property
    def unit_ids(self) -> UnitIds:
        return self.records.unit_ids

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        batch, units = self.records.rows(chosen, draws)
        return {**batch, "records": units.bincount()[units].float()}, units

    def example_batch(self) -> Batch:
        batch = self.records.example_batch()
        return {**batch, "records": torch.ones(len(batch["features"]))}


@dataclass(frozen=True)
class _WeightedLoss:
    """The weight is applied before clipping, so it cannot change what one unit can add."""

    loss: LossFn

    def __call__(self, head: nn.Module, batch: Batch) -> Tensor:
        return self.loss(head, batch) * batch["records"] / standardizer_of(head).records
