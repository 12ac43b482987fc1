"""An experiment that trains a model of the user's own on a table, on texts or on images."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from dplib.params.fields import Count, OrNone, Settings, Words
from dplib.params.recipes import Recipe
from dplib.registry import is_factory
from dplib.workloads.common.arrays.config import ArrayExperiment, ArrayRuntime

_HASHED_WORDS = 4096
# For a small network that starts from random weights. A lower clip norm makes it overconfident.
_TRAINING = {
    "batch_size": 256,
    "learning_rate": 0.02,
    "clip_norm": 2.0,
    "momentum": 0.8,
    "ema": 0.9,
}


def _check_factory(name: str) -> str:
    if not is_factory(name):
        raise ValueError(f"{name!r} is not like package.module:factory")
    return name


def _refuse_built_in(given: Any) -> None:
    if given is not None and str(given).lower() != "none":
        raise ValueError(
            "this chooses one of dplib's models; remove it or write none, and give your "
            "factory's arguments in `options`"
        )


Factory = Annotated[str, AfterValidator(_check_factory)]


class Tokenizer(Settings):
    """How texts become ids. Neither way learns anything from the data."""

    pretrained: Annotated[Words | None, OrNone] = None
    vocab_size: Annotated[Count, Field(ge=16, le=2**22)] = _HASHED_WORDS
    max_length: Annotated[Count, Field(ge=8, le=2**16)] = 128

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        if self.pretrained and self.vocab_size != _HASHED_WORDS:
            raise ValueError("a pretrained tokenizer has its own vocabulary; remove `vocab_size`")
        return self


class OwnRuntime(ArrayRuntime):
    """The model's size is unknown, so a step is taken in pieces that suit a large one too."""

    microbatch_size: Count = 256


class OwnExperiment(ArrayExperiment):
    """A subclass says which workload trains the model, and has that workload's `evaluation`."""

    workload: Factory
    model: Annotated[None, BeforeValidator(_refuse_built_in)] = None
    options: dict[str, JsonValue] = Field(default_factory=dict)
    runtime: OwnRuntime = OwnRuntime()

    @model_validator(mode="after")
    def _defaults_follow_the_model(self) -> Self:
        training = self.training.with_defaults(**_TRAINING)
        vars(self)["training"] = training.serving(self.federated)
        return self

    def recipe(self, units: float, mu: float) -> Recipe:
        """A quarter of the units in each step, up to what a CPU takes in a few seconds."""
        return Recipe({"batch_size": min(max(round(units / 4), 64), 1024)})

    def check_data(self, dataset: Any) -> None:
        super().check_data(dataset)
        if getattr(dataset, "target", None):
            raise ValueError(
                "a model of your own predicts a `label`; to write a `target` with one, save it "
                "with transformers, and name its folder in `model.pretrained` of `generation`"
            )
