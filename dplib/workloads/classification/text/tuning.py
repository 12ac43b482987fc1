"""A text classifier set up for training, with a disk cache of its frozen layers' output."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from dplib.cache import Cache
from dplib.data.splits import unit_id
from dplib.privacy.clipping import Batch, Ragged
from dplib.privacy.stream import UnitDraws
from dplib.training.objective import UnitRows
from dplib.workloads.classification.head import StandardizedHead
from dplib.workloads.classification.text.classifier import (
    Backbone,
    Classifier,
    collate,
    example_rows,
    in_batches,
    lengths_and_positions,
)
from dplib.workloads.classification.text.template import Row, Texts, texts_of
from dplib.workloads.classification.text.trainable_layers import (
    TrainableLayers,
    frozen_states,
    trainable_layers,
)
from dplib.workloads.common.text.models import layer_stack
from dplib.workloads.common.text.tokens import on_device


class FrozenStates:
    """Caches `frozen_states` for each record, when it is first asked for.

    The file's name is a hash of the frozen weights and the config, so no other model reads it.
    """

    def __init__(self, backbone: Backbone, layers: int | None, folder: Path | None) -> None:
        self._backbone, self._layers = backbone, layers
        self._width = backbone.network.config.hidden_size
        self.cache = Cache(folder, f"states-{_frozen_digest(backbone, layers)}")

    def batch(self, rows: Sequence[Row], device: torch.device) -> Batch:
        """Return the rows' states, padded with zeros. Missing ones are computed on `device`."""
        keys = [*map(self._key, rows)]
        blobs = self.cache.read(keys)
        if new := {key: row for key, row in zip(keys, rows, strict=True) if key not in blobs}:
            computed = dict(zip(new, self._compute([*new.values()], device), strict=True))
            self.cache.write(computed)
            blobs |= computed
        longest = max([2, *(len(row.tokens) for row in rows)]) if self._layers else 1
        states = np.zeros((len(rows), longest * self._width), dtype=np.float32)
        for padded, key in zip(states, keys, strict=True):
            own = np.frombuffer(blobs[key], dtype=np.float32)
            padded[: len(own)] = own
        shaped = torch.from_numpy(states).view(len(rows), longest, self._width)
        return {"states": shaped} | lengths_and_positions(rows)

    def _key(self, row: Row) -> bytes:
        position = 0 if self._layers else row.position
        return sha256(array("i", (*row.tokens, *row.types, position))).digest()

    def _compute(self, rows: list[Row], device: torch.device) -> list[bytes]:
        blobs = [b""] * len(rows)
        for numbers in in_batches(rows):
            states = self._states([rows[number] for number in numbers], device).cpu().numpy()
            for number, own in zip(numbers, states, strict=True):
                blobs[number] = own[: len(rows[number].tokens)].tobytes()
        return blobs

    def _states(self, rows: list[Row], device: torch.device) -> Tensor:
        batch = on_device(collate(rows), device)
        return frozen_states(self._backbone.to(device), self._layers, batch)


def _frozen_digest(backbone: Backbone, layers: int | None) -> str:
    network = backbone.network
    config = {key: value for key, value in network.config.to_dict().items() if key[0] != "_"}
    form = [config, layers, backbone.mean and not layers]
    digest = sha256(json.dumps(form, sort_keys=True, default=str).encode())
    above = layer_stack(network)[1][layers:] if layers else torch.nn.ModuleList()
    unread = {id(weight) for weight in above.parameters()}
    for values in (*network.parameters(), *network.buffers()):
        if id(values) not in unread:
            digest.update(values.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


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

    @cached_property
    def tuned(self) -> TrainedModules:
        """The modules that are trained, which share their parameters with `module`."""
        backbone = self.module.backbone
        is_frozen = not any(weight.requires_grad for weight in backbone.parameters())
        upper = None if is_frozen else trainable_layers(backbone)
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

    @cached_property
    def _frozen(self) -> FrozenStates | None:
        upper, backbone = self.tuned.upper, self.module.backbone
        if upper is None:
            return _PooledStates(backbone, self.cache)
        return FrozenStates(backbone, upper.skipped, self.cache) if upper.skipped else None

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
