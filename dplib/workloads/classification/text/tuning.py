"""A text classifier set up for training, with a disk cache of its frozen layers' output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from dplib.data.splits import unit_id
from dplib.privacy.clipping import Batch, Ragged
from dplib.privacy.stream import UnitDraws
from dplib.training.objective import UnitRows
from dplib.workloads.classification.text.classifier import Classifier
from dplib.workloads.classification.text.trainable_layers import TrainableLayers, trainable_layers
from dplib.workloads.common.head import StandardizedHead
from dplib.workloads.common.text.backbone import Backbone, collate, example_rows
from dplib.workloads.common.text.models import layer_stack
from dplib.workloads.common.text.states import FrozenStates
from dplib.workloads.common.text.template import Row, Texts, texts_of
from dplib.workloads.common.text.tokens import on_device


class TrainedModules(nn.Module):
    """The modules that a step runs: the head, and the backbone's trainable layers if any."""

    def __init__(self, upper: TrainableLayers | None, head: StandardizedHead) -> None:
        super().__init__()
        self.upper, self.head = upper, head  # stored checkpoints have these names in their keys

    def pooled(self, batch: Batch) -> Tensor:
        return self.upper(batch) if self.upper else batch["states"][:, 0]

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.pooled(batch))


class _PooledStates(FrozenStates):
    """The cached output of a frozen backbone.

    If another experiment has cached the input of the last layer, only that layer is run.
    """

    def __init__(self, backbone: Backbone, folder: Path | None) -> None:
        super().__init__(backbone, None, folder)
        self._folder = folder

    @cached_property
    def _shortcut(self) -> tuple[FrozenStates, TrainableLayers] | None:
        layers = len(layer_stack(self._backbone.network)[1]) - 1
        below = FrozenStates(self._backbone, layers, self._folder)
        if not (layers and below.cache.exists()):
            return None
        last = trainable_layers(self._backbone, layers)
        return (below, last) if last.skipped else None

    @torch.no_grad()
    def _states(self, rows: list[Row], device: torch.device) -> Tensor:
        if not self._shortcut:
            return super()._states(rows, device)
        below, last = self._shortcut
        return last.to(device)(on_device(below.batch(rows, device), device))[:, None]


def label_nll(tuned: nn.Module, batch: Batch) -> Tensor:
    """Return the negative log-likelihood of each record's label."""
    return F.cross_entropy(tuned(batch), batch["label"], reduction="none")


@dataclass(frozen=True)
class Tuning:
    """A classifier with its tokenizer and the folder that caches its frozen states."""

    module: Classifier
    network: Any  # its transformers model, perhaps inside peft's
    tokenizer: Any
    cache: Path | None
    alone: bool = False  # as in `FrozenStates`

    @cached_property
    def tuned(self) -> TrainedModules:
        """The modules that are trained, which share their parameters with `module`."""
        upper = None if self._is_frozen else trainable_layers(self.module.backbone)
        return TrainedModules(upper, self.module.head).eval()

    @property
    def ragged(self) -> Ragged:
        """The keys of a batch that are padded on the right."""
        if not (upper := self.tuned.upper):
            return {}
        return dict.fromkeys(["states"] if upper.skipped else ["tokens", "types"], "length")

    def batch(self, table: pl.DataFrame) -> Batch:
        """Turn a table of records into a batch for the loss."""
        labels = torch.tensor(table["label"].to_list(), dtype=torch.long)
        return self._inputs(self.module.template.rows(texts_of(table))) | {"label": labels}

    def example_batch(self) -> Batch:
        """Return made-up rows in the form that `batch` gives."""
        rows = example_rows(self.module.backbone.network)
        return self._inputs(rows) | {"label": torch.arange(len(rows)) % 2}

    @torch.no_grad()
    def pooled(self, records: Sequence[Texts]) -> Tensor:
        """Return the pooled state of each record, which the head reads."""
        return self.module.pool(self.module.template.rows(records), self.tuned.pooled, self._inputs)

    @torch.no_grad()
    def logits_apart(self, units: Sequence[Sequence[Texts]]) -> Tensor:
        """Return each record's logits. Not even their rounding depends on another unit."""
        classifier = self.module
        if not (self.cache and self._is_frozen and self._frozen):
            return torch.cat([classifier(*zip(*records, strict=True)) for records in units])
        # The trials of a search differ only in the head, and each scores every held-out unit.
        rows = [classifier.template.rows(records) for records in units]
        states = self._frozen.apart(rows, classifier.head.weight.device)
        return torch.cat([classifier.head(each) for each in states])

    @property
    def _is_frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.module.backbone.parameters())

    @cached_property
    def _frozen(self) -> FrozenStates | None:
        upper, backbone = self.tuned.upper, self.module.backbone
        if upper is None and not self.alone:
            return _PooledStates(backbone, self.cache)
        layers = upper.skipped if upper else None
        return None if layers == 0 else FrozenStates(backbone, layers, self.cache, self.alone)

    def _inputs(self, rows: list[Row]) -> Batch:
        device = self.module.head.weight.device
        return self._frozen.batch(rows, device) if self._frozen else collate(rows)


class FrozenRecords(UnitRows):
    """The records of a head that is trained alone. Their states stay in memory once drawn."""

    def __init__(self, table: pl.DataFrame, per_unit: int, model: Tuning) -> None:
        super().__init__(map(unit_id, table["unit"]), per_unit)
        self._table, self._model = table, model
        self._labels = torch.tensor(table["label"].to_list(), dtype=torch.long)
        self._states = torch.empty(len(table), model.module.head.in_features)
        self._known = torch.zeros(len(table), dtype=torch.bool)

    def states_of(self, rows: Tensor) -> Tensor:
        """The pooled states of the records at these positions in the table."""
        if len(new := rows[~self._known[rows]]):
            self._states[new] = self._model.pooled(texts_of(self._table[new.numpy()])).cpu()
            self._known[new] = True
        return self._states[rows]

    def rows(self, chosen: NDArray[np.intp], draws: UnitDraws) -> tuple[Batch, Tensor]:
        picks, counts = self.pick(chosen, draws)
        rows = torch.from_numpy(picks)
        batch = {"states": self.states_of(rows)[:, None], "label": self._labels[rows]}
        return batch, torch.from_numpy(chosen.repeat(counts))

    def example_batch(self) -> Batch:
        made_up = self._model.example_batch()
        return {key: made_up[key] for key in ("states", "label")}
