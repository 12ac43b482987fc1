"""A regression of the user's own, for each kind of data."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from dplib.data.table.config import TableFormat
from dplib.workloads.common.own.shapes import TableShape, TextShape
from dplib.workloads.common.own.workload import OwnModel, OwnTextModel, made_up_floats, table_shape
from dplib.workloads.common.text.arrays import word_weights
from dplib.workloads.regression.evaluation import Yardstick, ridge
from dplib.workloads.regression.model import OUTPUTS
from dplib.workloads.regression.workload import CalibratedRegression, TableRegression


class OwnTableRegression(OwnModel, CalibratedRegression, TableRegression):
    """The user's network under the regression's head."""

    kind: Literal["table"] = "table"
    data: TableFormat

    def shape(self) -> TableShape:
        return table_shape(self.data, OUTPUTS)

    def _example_inputs(self) -> Tensor:
        return made_up_floats(self.shape().features)


class OwnTextRegression(OwnTextModel, CalibratedRegression):
    """The same for token ids."""

    def shape(self) -> TextShape:
        return self._text_shape(OUTPUTS)

    def _yardsticks(self, device: torch.device) -> dict[str, Yardstick]:
        return {"ridge": partial(ridge, word_weights)}
