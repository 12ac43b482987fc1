"""An experiment that predicts a numeric label."""

from typing import ClassVar, Literal

from dplib.data.table.config import TableDataset
from dplib.params.experiments import AttackSettings, CountOrZero, EvaluationSettings, Publication
from dplib.params.fields import Count, Positive
from dplib.workloads.common.arrays.config import BaseTableExperiment, ByModel


class RegressionAttack(AttackSettings):
    """The radius is a share of each number's declared range. Categories stay as they are."""

    radius: Positive = 0.01
    steps: Count = 10
    restarts: Count = 2  # an error can be pushed either way


class RegressionEvaluation(EvaluationSettings):
    """How predictions are scored on held-out data. A change here does not train again."""

    records: Count = 10_000
    attack_records: CountOrZero = 1000
    robustness: RegressionAttack = RegressionAttack()


class NoAttack(RegressionAttack):
    """A text cannot be moved a little."""

    records: Literal[0] = 0


class TextEvaluation(RegressionEvaluation):
    robustness: NoAttack = NoAttack()


class RegressionExperiment(BaseTableExperiment):
    """A model of a table's rows, whose label has a range in place of classes."""

    DEFAULTS: ClassVar[ByModel] = {
        name: {"steps": 300, "batch_size": 1024, "learning_rate": 0.03, "clip_norm": 2.0}
        for name in ("linear", "mlp")
    }
    WEIGHT_NOISE: ClassVar = {"linear": 0.55, "mlp": 0.75}

    workload: Literal["regression"]
    evaluation: RegressionEvaluation = RegressionEvaluation()
    release: Publication = Publication()  # type: ignore[assignment]

    def check_data(self, dataset: TableDataset) -> None:
        super().check_data(dataset)
        if dataset.classes:
            raise ValueError(
                "regression needs a numeric label; remove the data set's `classes`, and give the "
                f"range of {dataset.label!r} under `numbers`"
            )
        if self.federated and self.federated.clients:
            raise ValueError("simulated clients need classes; remove `federated.clients`")
        if self.model.name == "mlp" and not self.model.standardize:
            raise ValueError(
                "an MLP's intervals are too narrow unless its features are standardised; set "
                "`model.standardize: true`, or `model.name: linear`"
            )
