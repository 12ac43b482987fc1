"""The text classifier that is released: a backbone, and a linear head on its pooled state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping import Batch
from dplib.workloads.common.head import StandardizedHead
from dplib.workloads.common.text.backbone import Backbone, collate, in_batches
from dplib.workloads.common.text.template import Row, Template
from dplib.workloads.common.text.tokens import on_device


class Classifier(nn.Module):
    """`classifier(texts)`, or `classifier(firsts, seconds)`, gives logits in order of `classes`."""

    def __init__(
        self, backbone: Backbone, template: Template, classes: Sequence[str], head: StandardizedHead
    ) -> None:
        super().__init__()
        self.backbone, self.template, self.classes = backbone, template, tuple(classes)
        self.head = head

    def forward(self, *columns: Sequence[str]) -> Tensor:
        """(records, classes), from a list of texts for each input column."""
        names = self.template.columns
        lists = [column for column in columns if not isinstance(column, str)]
        if not len(lists) == len(columns) == len(names) or len({*map(len, lists)}) > 1:
            raise InputError(f"pass a list of texts, all equally long, for each of {names}")
        rows = self.template.rows([*zip(*columns, strict=True)])
        return self.head(self.pool(rows, self.backbone, collate))

    def pool(
        self, rows: Sequence[Row], body: Any, batch_of: Callable[[list[Row]], Batch]
    ) -> Tensor:
        """Run `body` on batches of rows of similar length, and return each row's pooled state."""
        states = torch.empty(len(rows), self.head.in_features, device=self.head.weight.device)
        for numbers in in_batches(rows, states.device):
            states[numbers] = body(on_device(batch_of([rows[n] for n in numbers]), states.device))
        return states
