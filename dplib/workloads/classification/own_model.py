"""A classifier of the user's own, for each kind of data."""

import numpy as np
import polars as pl
from torch import Tensor

from dplib.data.images.config import ImageFormat
from dplib.data.table.config import TableFormat
from dplib.evaluation.bootstrap import Floats
from dplib.report.card import ON_FRAME, PREDICT, Usage
from dplib.workloads.classification.arrays import ArrayClassification, TableClassification
from dplib.workloads.classification.images.workload import ImageClassification
from dplib.workloads.classification.scores import labels_of
from dplib.workloads.common.own.shapes import ImageShape, TableShape, TextShape
from dplib.workloads.common.own.workload import OwnModel, OwnTextModel, made_up_floats, table_shape
from dplib.workloads.common.text.arrays import word_weights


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
        from scipy import sparse
        from sklearn.linear_model import LogisticRegression

        (x, new), classes = word_weights(known, asked), self.shape().outputs
        # One more record of each class, with no words, since the records may lack a class.
        x = sparse.vstack([x, sparse.csr_matrix((classes, x.shape[1]))])
        labels = np.append(labels_of(known), range(classes))
        return LogisticRegression(C=10, max_iter=200).fit(x, labels).predict_log_proba(new)
