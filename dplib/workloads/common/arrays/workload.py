"""The base of the workloads whose records are arrays of one shape, and their training rows."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from pydantic import PrivateAttr
from torch import Tensor, nn

from dplib.data.splits import unit_id
from dplib.params.fields import Count, Seed
from dplib.params.training import Training
from dplib.privacy.clipping import Batch, stand_in_like
from dplib.privacy.stream import UnitDraws
from dplib.training.devices import sized_for
from dplib.training.objective import UnitRows
from dplib.training.pretraining import pretrain
from dplib.workloads.base import Workload
from dplib.workloads.common.arrays.config import ArrayExperiment
from dplib.workloads.common.arrays.model import ArrayModel, Features, encode


class Augmentation(NamedTuple):
    """`view(inputs, uniforms)` changes each row by its own `draws` uniforms from (0, 1)."""

    views: int
    draws: int
    view: Callable[[Tensor, Tensor], Tensor]


class ArrayRecords(UnitRows):
    """All the views of a unit's records are rows of that unit, so they are clipped as one."""

    def __init__(
        self,
        table: pl.DataFrame,
        per_unit: int,
        model: ArrayModel,
        features: Features,
        augmentation: Augmentation | None,
    ) -> None:
        super().__init__(map(unit_id, table["unit"]), per_unit)
        dtype = np.int64 if table["label"].dtype.is_integer() else np.float32
        self.labels = table["label"].to_numpy().astype(dtype)
        self._model, self._features, self._augmentation = model, features, augmentation

    def features_of(self, rows: Tensor) -> Tensor:
        """What the head reads of the records at these positions in the table."""
        return self._features.of(self._model, rows)

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        rows, counts = self.pick(chosen, draws)
        if self._augmentation and len(rows):
            views, each, view = self._augmentation
            rows, counts = rows.repeat(views), counts * views
            # A longer draw starts with the shorter one, so the largest unit changes no other's.
            uniforms = draws.uniform("views", counts.max(), each)
            own = uniforms[torch.from_numpy(np.arange(counts.max()) < counts[:, None])]
            features = encode(self._model, view(self._features.inputs[rows], own))
        else:
            features = self.features_of(torch.from_numpy(rows))
        batch = {"features": features, "label": torch.from_numpy(self.labels[rows])}
        return batch, torch.from_numpy(chosen.repeat(counts))

    def example_batch(self) -> Batch:
        features = self._features.made_up
        labels = (np.arange(len(features)) % 2).astype(self.labels.dtype)
        return {"features": features, "label": torch.from_numpy(labels)}


_ROWS_AT_ONCE = 256
_COPIES = "A record with several copies, each of which is a record of its own."


class ArrayWorkload(Workload[ArrayModel]):
    """A subclass says what its model is, what that reads, and how it is trained and scored."""

    workload: str
    data: Any  # a format, with `unit`
    model: Any
    records_per_unit: Count
    pretraining: Training | None
    seed: Seed

    # By the id of a table, which is kept so that no other gets that id. Repeats share them.
    _features: dict[int, tuple[pl.DataFrame, Features]] = PrivateAttr(default_factory=dict)

    @classmethod
    def _derived(cls, dataset: Any, experiment: ArrayExperiment) -> dict[str, Any]:
        return {"pretraining": experiment.public_training}

    @abstractmethod
    def inputs(self, table: pl.DataFrame) -> Tensor:
        """What the model reads: a float32 array for each record, from that record alone."""

    def _head(self, network: nn.Module) -> nn.Module:
        """A network with whatever the workload trains on top of it."""
        return network

    def _augmentation(self) -> Augmentation | None:
        return None

    def caveats(self) -> tuple[str, ...]:
        return () if self.data.unit else (_COPIES,)

    def build(self) -> ArrayModel:
        return super().build().eval()

    def pretrain(self, model: ArrayModel, public: pl.DataFrame | None) -> None:
        if self.pretraining and public is not None:
            pretrain(self.objective(model, public), self.pretraining, self.seed)

    def records(self, model: ArrayModel, table: pl.DataFrame) -> ArrayRecords:
        """A table's records, whose features are computed once for all repeats."""
        if id(table) not in self._features:
            inputs = self.inputs(table)
            made_up = encode(model, stand_in_like({"inputs": inputs})["inputs"])
            self._features[id(table)] = table, Features(inputs, made_up)
        _, features = self._features[id(table)]
        return ArrayRecords(table, self.records_per_unit, model, features, self._augmentation())

    @torch.no_grad()
    def outputs(self, model: ArrayModel, table: pl.DataFrame) -> Tensor:
        """The model's output for each record, on the CPU."""
        pieces = table.iter_slices(sized_for(model.device, _ROWS_AT_ONCE))
        return torch.cat([model(self.inputs(rows).to(model.device)).cpu() for rows in pieces])

    def outputs_unit_by_unit(self, model: ArrayModel, table: pl.DataFrame) -> Tensor:
        """The same for a table that is sorted by unit, such that no unit affects another's.

        Each unit has a call of its own, with gradients on, which bypasses any cache. So not even
        a unit's rounding depends on another.
        """
        units = self.inputs(table).split(table["unit"].rle().struct.field("len").to_list())
        with torch.enable_grad():
            return torch.cat([model(own.to(model.device)).detach().cpu() for own in units])
