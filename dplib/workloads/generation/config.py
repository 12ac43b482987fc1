"""An experiment that writes text: its language model, its prompt and its evaluation."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dplib.data.text.config import TextDataset
from dplib.params.experiments import EvaluationSettings, TextGroupSettings
from dplib.params.fields import Count, OneOrSeveral, OrNone, Settings, Words
from dplib.params.recipes import Recipe, batch_size_for
from dplib.params.training import Runtime
from dplib.workloads.common.text.config import FreshModel, Lora, TextExperiment, TextTraining

INPUT = "{input}"  # where a record's input goes in the prompt
_RATE_IN_FULL = 0.0005  # pretrained weights do not survive the rate that suits adapters
_RATE_WHEN_FRESH = 0.01
_LARGEST_BATCH = 256  # time grows with the batch, and a pretrained model is slow


class CausalModel(Settings):
    """Which language model is tuned, which of its weights, and how a record is put to it."""

    pretrained: Annotated[Words | None, OrNone] = "distilbert/distilgpt2"
    lora: Annotated[Lora | None, OrNone] = Lora()
    freeze_embeddings: bool = False
    fresh: FreshModel = FreshModel()
    prompt: str = f"{INPUT}\n"
    max_input_tokens: Annotated[Count, Field(ge=8, le=2**16)] = 256
    max_target_tokens: Annotated[Count, Field(ge=8, le=2**16)] = 128

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.prompt.count(INPUT) != 1:
            raise ValueError(f"`prompt` should have {INPUT} once, where a record's input goes")
        if self.pretrained and self.fresh != FreshModel():
            raise ValueError("`fresh` sizes a model without pretraining; add `pretrained: none`")
        if not self.pretrained and (self.lora not in (None, Lora()) or self.freeze_embeddings):
            raise ValueError(
                "a model without pretraining is trained in full; "
                "remove `lora` and `freeze_embeddings`"
            )
        return self


class TextRuntime(Runtime):
    """Few records at a time, since each has a vocabulary's worth of logits for every token."""

    microbatch_size: Count = 8


class GenerationEvaluation(EvaluationSettings):
    """How written text is scored on held-out data. A change here does not train again."""

    records: Count = 500
    inputs: Count = 200
    beams: Annotated[Count, Field(le=64)] = 1
    examples: Annotated[tuple[Words, ...], OneOrSeveral] = ()
    fairness: TextGroupSettings = TextGroupSettings()


class GenerationExperiment(TextExperiment):
    """A causal language model that learns to write each record's target from its input."""

    workload: Literal["generation"]
    model: CausalModel = CausalModel()
    training: TextTraining = TextTraining()
    runtime: TextRuntime = TextRuntime()
    evaluation: GenerationEvaluation = GenerationEvaluation()

    @model_validator(mode="after")
    def _slows_down_without_adapters(self) -> Self:
        if self.model.pretrained and not self.model.lora and not self.averages_updates:
            vars(self)["training"] = self.training.with_defaults(learning_rate=_RATE_IN_FULL)
        return self

    def recipe(self, units: float, mu: float) -> Recipe:
        batch = {"batch_size": batch_size_for(self.training, units, mu, _LARGEST_BATCH)}
        is_fresh = not self.model.pretrained and self.training.optimizer == "adam"
        return Recipe(batch | {"learning_rate": _RATE_WHEN_FRESH} if is_fresh else batch)

    def check_data(self, dataset: object) -> None:
        if not (isinstance(dataset, TextDataset) and dataset.target):
            raise ValueError("generation needs a data set of `kind: text` with a `target`")
        if self.evaluation.examples and not (self.privacy or dataset.public):
            raise ValueError(
                "without privacy a model may repeat a private record into the report; "
                "set `evaluation: {examples: []}` here"
            )
