"""An experiment that trains a regression of the user's own."""

from typing import Any

from dplib.params.experiments import Publication
from dplib.workloads.common.own.config import OwnExperiment, Tokenizer
from dplib.workloads.regression.config import RegressionEvaluation, TextEvaluation


class OwnTableExperiment(OwnExperiment):
    """A regression of a table's rows."""

    TRAINED_BY = "regression"

    evaluation: RegressionEvaluation = RegressionEvaluation()
    release: Publication = Publication()  # type: ignore[assignment]

    def check_data(self, dataset: Any) -> None:
        super().check_data(dataset)
        if self.federated and self.federated.clients:
            raise ValueError("simulated clients need classes; remove `federated.clients`")


class OwnTextExperiment(OwnTableExperiment):
    """A regression of texts."""

    tokenizer: Tokenizer = Tokenizer()
    evaluation: TextEvaluation = TextEvaluation()
