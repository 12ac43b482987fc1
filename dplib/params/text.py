"""An experiment on text: its language model, its adapters and its evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dplib.params.datasets import TextDataset
from dplib.params.evaluation import TextGroupSettings
from dplib.params.experiments import Experiment, NllPublication, TransformerSize
from dplib.params.fields import Count, Decay, OneOrSeveral, OrNone, Positive, Seed, Settings
from dplib.params.training import Runtime, Training

INPUT = "{input}"  # where a record's input goes in the prompt
_RATE_IN_FULL = 0.0005  # pretrained weights do not survive the rate that suits adapters


Words = Annotated[str, Field(pattern=r"\S")]


class Lora(Settings):
    """Low-rank adapters: a weight W acts as W + scale * B A, and W stays as it is."""

    rank: Annotated[Count, Field(le=1024)] = 2
    scale: Positive = 8.0
    modules: Annotated[tuple[Words, ...] | None, OneOrSeveral] = None
    last_layers: Count | None = None
    freeze_a: bool = False


class FreshModel(TransformerSize):
    """The size of a GPT-2 over bytes that starts from random weights."""

    width: Count = 64
    depth: Count = 2
    heads: Count = 2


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


class TextTraining(Training):
    """Defaults for tuning a language model."""

    steps: Count = 100
    batch_size: Count = 64
    learning_rate: Positive = 0.003
    ema: Decay = 0.0


class TextRuntime(Runtime):
    """Few records at a time, since each has a vocabulary's worth of logits for every token."""

    microbatch_size: Count = 8


class GenerationEvaluation(Settings):
    """How written text is scored on held-out data. A change here does not train again."""

    records: Count = 500
    inputs: Count = 200
    beams: Annotated[Count, Field(le=64)] = 1
    examples: Annotated[tuple[Words, ...], OneOrSeveral] = ()
    seed: Seed = 0
    fairness: TextGroupSettings = TextGroupSettings()


class TextExperiment(Experiment):
    """What generation and classification share."""

    model: Any  # with `pretrained`
    records_per_unit: Count = 8
    release: NllPublication = NllPublication()

    @property
    def starts(self) -> list[str]:
        return [*super().starts, *filter(None, [self.model.pretrained])]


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

    def check_data(self, dataset: object) -> None:
        if not (isinstance(dataset, TextDataset) and dataset.target):
            raise ValueError("generation needs a data set of `kind: text` with a `target`")
        if self.evaluation.examples and not (self.privacy or dataset.public):
            raise ValueError(
                "without privacy a model may repeat a private record into the report; "
                "set `evaluation: {examples: []}` here"
            )
