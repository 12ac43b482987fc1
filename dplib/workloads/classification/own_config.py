"""An experiment that trains a classifier of the user's own."""

from typing import Literal

from dplib.workloads.classification.config import (
    ArrayAttackSettings,
    ArrayEvaluation,
    ClassifierExperiment,
    TableEvaluation,
    Views,
)
from dplib.workloads.common.own.config import OwnExperiment, Tokenizer


class OwnClassifierExperiment(OwnExperiment, ClassifierExperiment):
    """What the three kinds of data share."""

    TRAINED_BY = "classification"


class OwnTableExperiment(OwnClassifierExperiment):
    """A classifier of a table's rows."""

    evaluation: TableEvaluation = TableEvaluation()


class OwnImageExperiment(OwnClassifierExperiment):
    """A classifier of images."""

    augmentation: Views = None
    evaluation: ArrayEvaluation = ArrayEvaluation()


class NoAttack(ArrayAttackSettings):
    """Tokens cannot be moved a little."""

    records: Literal[0] = 0


class TextEvaluation(ArrayEvaluation):
    robustness: NoAttack = NoAttack()


class OwnTextExperiment(OwnClassifierExperiment):
    """A classifier of texts."""

    tokenizer: Tokenizer = Tokenizer()
    evaluation: TextEvaluation = TextEvaluation()
