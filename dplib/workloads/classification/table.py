"""The classification workload on tables."""

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from dplib.data.table.config import TableFormat
from dplib.evaluation.pgd import Box
from dplib.report.card import PREDICT, Usage
from dplib.workloads.classification.arrays import ArrayClassification
from dplib.workloads.common.applying import Given, read_table
from dplib.workloads.common.arrays.config import TableModel
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.tables import (
    describe_inputs,
    input_width,
    inputs_of,
    table_model,
)

if TYPE_CHECKING:
    import polars as pl


class TableWorkload(ArrayClassification):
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

    def usage(self) -> Usage:
        return self._usage([PREDICT], describe_inputs(self.data))

    def _read(self, file: str, overrides: dict[str, Any], keep: list[str]) -> Given:
        return read_table(file, self.data, overrides, keep)

    def _new_model(self) -> ArrayModel:
        return table_model(self.data, self.model, len(self.data.classes))
