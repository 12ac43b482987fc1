"""The classification workload on tables."""

from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from dplib.data.table.config import TableFormat
from dplib.evaluation.pgd import Box
from dplib.workloads.classification.arrays import ArrayWorkload
from dplib.workloads.common.arrays.classifier import Classifier, LinearHead
from dplib.workloads.common.arrays.config import TableModel
from dplib.workloads.common.arrays.encoding import RowFeatures, input_width, inputs_of

if TYPE_CHECKING:
    import polars as pl


class TableWorkload(ArrayWorkload):
    """A model from the rows of `inputs_of` to logits."""

    kind: Literal["table"] = "table"
    data: TableFormat
    model: TableModel

    def inputs(self, table: "pl.DataFrame") -> Tensor:
        return inputs_of(table, self.data)

    def box(self) -> Box:
        """Numbers move within their ranges. The rest has its bounds crossed, and so stays."""
        moves = torch.arange(input_width(self.data)) < len(self.data.numbers)
        return (~moves).float(), moves.float()

    def _classifier(self) -> Classifier:
        encoder, classes = RowFeatures(self.data, self.model.pieces), len(self.data.classes)
        if self.model.name == "linear":
            return Classifier(LinearHead(encoder.width, classes), encoder)
        hidden = nn.Linear(encoder.width, self.model.width, bias=False)  # a column's sum is one
        nn.init.normal_(hidden.weight, std=0.5)  # for features of norm 1
        output = nn.Linear(self.model.width, classes)
        return Classifier(nn.Sequential(hidden, nn.Tanh(), output), encoder)
