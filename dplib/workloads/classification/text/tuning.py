"""A classifier in the workspace, where no frozen layer runs twice on one record."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.privacy.clipping import Batch, Ragged
from dplib.workloads.classification.text.backbone import Backbone, collate, made_up_rows
from dplib.workloads.classification.text.classifier import Classifier
from dplib.workloads.classification.text.frozen import FrozenStates
from dplib.workloads.classification.text.head import Head
from dplib.workloads.classification.text.template import Row, Texts, texts_of
from dplib.workloads.classification.text.trainable_layers import Upper, upper_part
from dplib.workloads.common.text.lora import layer_stack
from dplib.workloads.common.text.tokens import on_device

if TYPE_CHECKING:
    import polars as pl


class Tuned(nn.Module):
    """The modules that a step runs: the head and, unless the backbone is frozen, its upper part."""

    def __init__(self, upper: Upper | None, head: Head) -> None:
        super().__init__()
        self.upper, self.head = upper, head

    def pooled(self, batch: Batch) -> Tensor:
        return self.upper(batch) if self.upper else batch["states"][:, 0]

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.pooled(batch))


class _PooledStates(FrozenStates):
    """A frozen backbone's output. Where adapters on the last layer were tuned in this workspace,
    only that layer is left to run.
    """

    def __init__(self, backbone: Backbone, folder: Path | None) -> None:
        super().__init__(backbone, None, folder)
        self._folder = folder

    @cached_property
    def _shortcut(self) -> tuple[FrozenStates, Upper] | None:
        layers = len(layer_stack(self._backbone.network)[1]) - 1
        below = FrozenStates(self._backbone, layers, self._folder)
        if not (layers and below.cache.exists()):
            return None
        last = upper_part(self._backbone, layers)
        return (below, last) if last.skipped else None

    @torch.no_grad()
    def _states(self, rows: list[Row], device: torch.device) -> Tensor:
        if not self._shortcut:
            return super()._states(rows, device)
        below, last = self._shortcut
        return last.to(device)(on_device(below.batch(rows, device), device))[:, None]


def label_nll(tuned: nn.Module, batch: Batch) -> Tensor:
    """For each record, the negative log-likelihood of its label."""
    return F.cross_entropy(tuned(batch), batch["label"], reduction="none")


@dataclass(frozen=True)
class Tuning:
    module: Classifier
    network: Any  # its transformers model, perhaps inside peft's
    tokenizer: Any
    cache: Path | None

    @cached_property
    def tuned(self) -> Tuned:
        """It shares its parameters with `module`."""
        backbone = self.module.backbone
        is_frozen = not any(weight.requires_grad for weight in backbone.parameters())
        return Tuned(None if is_frozen else upper_part(backbone), self.module.head).eval()

    @property
    def ragged(self) -> Ragged:
        """The keys of a batch that are padded on the right."""
        if not (upper := self.tuned.upper):
            return {}
        return dict.fromkeys(["states"] if upper.skipped else ["tokens", "types"], "length")

    def batch(self, table: "pl.DataFrame") -> Batch:
        """The records as the loss takes them."""
        labels = torch.tensor(table["label"].to_list(), dtype=torch.long)
        return self._inputs(self.module.template.rows(texts_of(table))) | {"label": labels}

    def example_batch(self) -> Batch:
        """Made-up rows of the same form."""
        rows = made_up_rows(self.module.backbone.network)
        return self._inputs(rows) | {"label": torch.arange(len(rows)) % 2}

    @torch.no_grad()
    def pooled(self, records: Sequence[Texts]) -> Tensor:
        """The state that the head reads, for each record."""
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
