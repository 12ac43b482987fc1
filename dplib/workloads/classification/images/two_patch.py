"""The classification workload on two-patch data."""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from dplib.data.two_patch.config import TwoPatchFormat
from dplib.errors import InputError
from dplib.report.card import Usage
from dplib.workloads.classification.arrays import ArrayClassification
from dplib.workloads.classification.images.config import TwoPatchModel, Views
from dplib.workloads.classification.images.networks import TwoLayer
from dplib.workloads.classification.images.views import FEATURE_AXES, with_new_noise
from dplib.workloads.common.applying import Given
from dplib.workloads.common.arrays.model import ArrayModel
from dplib.workloads.common.arrays.records import Augmentation

if TYPE_CHECKING:
    import polars as pl


class TwoPatchWorkload(ArrayClassification):
    """A model from (rows, 2 * width) values, the first patch and then the second, to logits."""

    kind: Literal["two_patch"] = "two_patch"
    data: TwoPatchFormat
    model: TwoPatchModel
    augmentation: Views

    def inputs(self, table: "pl.DataFrame") -> Tensor:
        return torch.tensor(table["pixels"].to_numpy())

    def box(self) -> None:
        return None

    def usage(self) -> Usage:
        inputs = f"# A row of `inputs` is two patches of {self.data.width} values, end to end."
        return self._usage([], [inputs])

    def _read(self, file: str, overrides: dict[str, Any], keep: list[str]) -> Given:
        raise InputError("two-patch data has no files; open this release in Python: dplib.load")

    def _augmentation(self) -> Augmentation | None:
        view, draws = partial(with_new_noise, noise=self.data.noise), self.data.width - FEATURE_AXES
        return Augmentation(self.augmentation, draws, view) if self.augmentation else None

    def _new_model(self) -> ArrayModel:
        width = self.data.width
        network = TwoLayer((1, 1, width), (1, 1), len(self.data.classes), self.model.width)
        return ArrayModel(nn.Sequential(nn.Unflatten(1, (1, 2, width)), network))
