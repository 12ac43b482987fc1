"""The settings that classifiers of images and of tables share, and those of tables."""

from typing import ClassVar, Literal

from dplib.params.experiments import AttackSettings, CountOrZero, EvaluationSettings
from dplib.params.fields import Count, Positive
from dplib.workloads.common.arrays.config import ArrayExperiment, ByModel, TableModel


class ArrayAttackSettings(AttackSettings):
    """A classifier is attacked in l2 as well."""

    l2_radius: Positive = 0.5


class ArrayEvaluation(EvaluationSettings):
    """How a classifier of images or of a table's rows is scored on held-out data."""

    records: Count = 10_000
    attack_records: CountOrZero = 1000
    robustness: ArrayAttackSettings = ArrayAttackSettings()


class TableAttack(ArrayAttackSettings):
    """Radii are shares of each number's declared range. Categories stay as they are."""

    radius: Positive = 0.01
    steps: Count = 10
    l2_radius: Positive = 0.02


class TableEvaluation(ArrayEvaluation):
    robustness: TableAttack = TableAttack()


class TableExperiment(ArrayExperiment):
    """A classifier of a table's rows."""

    DEFAULTS: ClassVar[ByModel] = {
        "linear": {"steps": 300, "batch_size": 1024, "learning_rate": 0.1, "clip_norm": 1.0},
        "mlp": {"steps": 300, "batch_size": 1024, "learning_rate": 0.02, "clip_norm": 1.0},
    }

    workload: Literal["classification"]
    model: TableModel = TableModel()
    evaluation: TableEvaluation = TableEvaluation()
