"""A classifier of the user's own, for each kind of data."""

import polars as pl
from torch import Tensor

from dplib.data.images.config import ImageFormat
from dplib.data.table.config import TableFormat
from dplib.evaluation.bootstrap import Floats
from dplib.report.card import ON_FRAME, PREDICT, Usage
from dplib.workloads.classification.arrays import ArrayClassification, TableClassification
from dplib.workloads.classification.images.workload import ImageClassification
from dplib.workloads.classification.scores import word_logits
from dplib.workloads.common.own.shapes import ImageShape, TableShape, TextShape
from dplib.workloads.common.own.workload import OwnModel, OwnTextModel, made_up_floats, table_shape


class OwnTableClassifier(OwnModel, TableClassification):
    """A model from the rows of `inputs_of` to logits."""

    data: TableFormat

    def shape(self) -> TableShape:
        return table_shape(self.data, len(self.data.classes or ()))

    def _example_inputs(self) -> Tensor:
        return made_up_floats(self.shape().features)


class OwnImageClassifier(OwnModel, ImageClassification):
    """A model from pixels to logits."""

    data: ImageFormat

    def shape(self) -> ImageShape:
        return ImageShape(*self.data.chw, len(self.data.classes))

    def _example_inputs(self) -> Tensor:
        return made_up_floats(*self.data.chw)


class OwnTextClassifier(OwnTextModel, ArrayClassification):
    """A model from token ids to logits."""

    def shape(self) -> TextShape:
        return self._text_shape(len(self.data.classes or ()))

    def box(self) -> None:
        return None

    def usage(self) -> Usage:
        return self._own_usage(self._usage([PREDICT, ON_FRAME], self._describe_inputs()))

    def _logistic(self, known: pl.DataFrame, asked: pl.DataFrame) -> Floats:
        """On the texts' words, since an id is no amount."""
        return word_logits(known, asked, self.shape().outputs)
