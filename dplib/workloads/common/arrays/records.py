"""Labelled arrays grouped by their unit, or each on its own, and perhaps seen in random views."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.privacy.clipping import Batch
from dplib.privacy.stream import UnitDraws
from dplib.training.records import UnitRows
from dplib.workloads.common.arrays.model import ArrayModel, Features, encode

if TYPE_CHECKING:
    import polars as pl


class Augmentation(NamedTuple):
    """`view(inputs, uniforms)` changes each row by its own `draws` uniforms from (0, 1)."""

    views: int
    draws: int
    view: Callable[[Tensor, Tensor], Tensor]


class ArrayRecords(UnitRows):
    """All the views of a unit's records are rows of that unit, so they are clipped as one."""

    def __init__(
        self,
        table: "pl.DataFrame",
        per_unit: int,
        model: ArrayModel,
        features: Features,
        augmentation: Augmentation | None,
    ) -> None:
        from dplib.data.splits import unit_id

        super().__init__(map(unit_id, table["unit"]), per_unit)
        labels = table["label"]
        self.labels = labels.to_numpy().astype(
            np.int64 if labels.dtype.is_integer() else np.float32
        )
        self._model, self._features, self._augmentation = model, features, augmentation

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
            features = self._features.of(self._model, torch.from_numpy(rows))
        batch = {"features": features, "label": torch.from_numpy(self.labels[rows])}
        return batch, torch.from_numpy(chosen.repeat(counts))

    def example_batch(self) -> Batch:
        features = self._features.made_up
        labels = (np.arange(len(features)) % 2).astype(self.labels.dtype)
        return {"features": features, "label": torch.from_numpy(labels)}
