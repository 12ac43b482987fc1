"""An experiment that predicts an amount from a text."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dplib.data.text.config import TextDataset
from dplib.params.experiments import Publication
from dplib.params.fields import Count, Settings, Words
from dplib.params.recipes import Recipe
from dplib.workloads.common.arrays.config import ArrayExperiment
from dplib.workloads.common.head_config import HeadExperiment
from dplib.workloads.common.text.config import SENTENCE_ENCODER
from dplib.workloads.regression.config import TextEvaluation

_TRAINING = {"steps": 60, "batch_size": 1024, "learning_rate": 0.06, "clip_norm": 1.0}
_TRAINING |= {"momentum": 0.8, "ema": 0.0}
_LARGEST_BATCH = 16_384


class Encoder(Settings):
    """The frozen model under the head, and how its states are pooled."""

    prompt: ClassVar[None] = None
    has_mask: ClassVar[bool] = False

    pretrained: Words = SENTENCE_ENCODER["pretrained"]
    pooling: Literal["first", "last", "mean"] = "mean"
    max_input_tokens: Annotated[Count, Field(ge=8, le=2**16)] = 128

    @model_validator(mode="after")
    def _is_pretrained(self) -> Self:
        if self.pretrained.lower() == "none":
            raise ValueError(
                "a regression of texts needs a pretrained encoder; to do without one, name a "
                "factory of your own in `workload`"
            )
        return self


class TextRegressionExperiment(ArrayExperiment, HeadExperiment):
    """A linear head on a frozen encoder, which learns each record's amount from its texts."""

    workload: Literal["regression"]
    model: Encoder = Encoder()
    evaluation: TextEvaluation = TextEvaluation()
    release: Publication = Publication()  # type: ignore[assignment]

    @property
    def trains_head_alone(self) -> bool:
        return True

    @property
    def starts_afresh(self) -> bool:
        return super().starts_afresh and not self.pretraining

    @property
    def starts(self) -> list[str]:
        return [*super().starts, self.model.pretrained]

    @model_validator(mode="after")
    def _defaults_follow_the_model(self) -> Self:
        vars(self)["training"] = self.training.with_defaults(**_TRAINING).serving(self.federated)
        self.take_head_defaults()
        return self

    def recipe(self, units: float, mu: float) -> Recipe:
        """Steps on all the units. More signal can resolve fainter features, in more steps."""
        steps = min(max(int(round(1.3 * math.sqrt(units * mu), -1)), 60), 200)
        return Recipe({"steps": steps, "batch_size": min(math.ceil(units), _LARGEST_BATCH)})

    def check_data(self, dataset: TextDataset) -> None:
        super().check_data(dataset)
        if not dataset.numbers:
            raise ValueError(
                "regression needs a numeric label; name it in the data set's `label`, and give its "
                "range in `numbers` in place of any `classes`"
            )
        if self.federated and self.federated.clients:
            raise ValueError("simulated clients need classes; remove `federated.clients`")
