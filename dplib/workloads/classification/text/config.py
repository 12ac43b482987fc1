"""An experiment that predicts a text's label: its model, its prompt and its evaluation."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dplib.data.text.config import TextDataset
from dplib.params.datasets import BaseDataset
from dplib.params.experiments import CountOrZero, EvaluationSettings, TextGroupSettings
from dplib.params.fields import Count, OrNone, Positive, Settings, Words, suggest
from dplib.params.training import Runtime
from dplib.workloads.classification.config import ClassifierExperiment
from dplib.workloads.common.head_config import HeadExperiment
from dplib.workloads.common.text.config import (
    MASK,
    SENTENCE_ENCODER,
    FreshModel,
    Lora,
    Pooling,
    TextExperiment,
    TextTraining,
)

_PLACE = re.compile(r"\{([^{}]*)\}")


# The model's own weights do not survive the rate that suits a head on states of norm 1.
_RATE_IN_FULL, _RATE_WHEN_FRESH = 0.0002, 0.005
_ROWS_FOR_A_HEAD = 4096


_WORD = re.compile(r"[^\W\d_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ANSWERS = {"yes", "true", "false"}


def in_words(name: str) -> str:
    """A class's name as a text, such as "runway length" for runway_length or runwayLength."""
    return _CAMEL_HUMP.sub(" ", name).replace("_", " ")


def have_meaning(classes: Sequence[str]) -> bool:
    """Whether most names have words of their own, unlike 0 and 1, A12, LABEL_3, or yes and no."""

    def words(name: str) -> tuple[str, ...]:
        found = _WORD.findall(in_words(name).lower())
        return tuple(w for w in found if (len(w) > 2 or not w.isascii()) and w not in _ANSWERS)

    return 2 * len({*filter(None, map(words, classes))}) > len(classes)


class LightLora(Lora):
    """Adapters that are small enough to share a learning rate with the head."""

    rank: Annotated[Count, Field(le=1024)] = 4
    scale: Positive = 0.25
    last_layers: Annotated[Count | None, OrNone] = 1
    freeze_a: bool = True


class ClassifierModel(Settings):
    """Which model is under the head, which of its weights are tuned, and how it reads a record."""

    pretrained: Annotated[Words | None, OrNone] = "distilbert/distilbert-base-uncased"
    lora: Annotated[LightLora | None, OrNone] = LightLora()
    tune_all: bool = False
    fresh: FreshModel = FreshModel()
    pooling: Pooling | None = None
    prompt: Annotated[Words | None, OrNone] = None
    max_input_tokens: Annotated[Count, Field(ge=8, le=2**16)] = 128

    @property
    def in_full(self) -> bool:
        """Whether every weight is trained."""
        return self.tune_all or not self.pretrained

    @property
    def is_frozen(self) -> bool:
        """Whether no weight but the head's is trained."""
        return not (self.in_full or self.lora)

    @property
    def has_mask(self) -> bool:
        """Whether the prompt has a place for the mask token."""
        return MASK in _PLACE.findall(self.prompt or "")

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.pretrained and self.fresh != FreshModel():
            raise ValueError("`fresh` sizes a model without pretraining; add `pretrained: none`")
        if self.in_full and self.lora not in (None, LightLora()):
            raise ValueError("a model that is trained in full has no adapters; set `lora: none`")
        if self.pooling == "mask" and not self.has_mask:
            raise ValueError("`pooling: mask` needs a `prompt` with {mask} in it")
        return self

    def check_prompt(self, columns: Sequence[str]) -> None:
        """Raise `ValueError` unless a prompt has one place for each input column."""
        if MASK in columns:
            raise ValueError("{mask} is the mask token of a prompt; rename that input column")
        if not self.prompt:
            return
        places, known = _PLACE.findall(self.prompt), [*columns, MASK]
        for place in places:
            if place not in known:
                raise ValueError(f"`model.prompt` has {{{place}}}; {suggest(place, known)}")
        for name in known:
            if places.count(name) > 1 or name not in (*places, MASK):
                raise ValueError(f"`model.prompt` should have {{{name}}} once")


class ClassificationTraining(TextTraining):
    """Defaults for a head that starts from zero, on states of norm 1."""

    learning_rate: Positive = 0.05


class ClassificationRuntime(Runtime):
    """Few enough rows that those of a micro-batch are of like length."""

    microbatch_size: Count = 48


class ClassificationEvaluation(EvaluationSettings):
    """How predictions are scored on held-out data. A change here does not train again."""

    records: Count = 1000
    attack_records: CountOrZero = 200
    fairness: TextGroupSettings = TextGroupSettings()


class ClassificationExperiment(TextExperiment, ClassifierExperiment, HeadExperiment):
    """A linear head on a language model, which learns each record's label from its input."""

    workload: Literal["classification"]
    model: ClassifierModel = ClassifierModel()
    class_names: bool = False
    training: ClassificationTraining = ClassificationTraining()
    runtime: ClassificationRuntime = ClassificationRuntime()
    evaluation: ClassificationEvaluation = ClassificationEvaluation()

    @property
    def trains_head_alone(self) -> bool:
        return self.model.is_frozen

    @model_validator(mode="after")
    def _defaults_follow_what_is_tuned(self) -> Self:
        # Federated rounds and Muon are for adapters, and any key but the length chooses a model.
        is_for_adapters = self.federated or self.training.uses_muon
        if not (is_for_adapters or self.model.model_fields_set - {"max_input_tokens"}):
            vars(self)["model"] = self.model.with_defaults(**SENTENCE_ENCODER | {"lora": None})
        self.take_head_defaults()
        if self.model.in_full and not self.averages_updates:
            rate = _RATE_IN_FULL if self.model.pretrained else _RATE_WHEN_FRESH
            vars(self)["training"] = self.training.with_defaults(learning_rate=rate)
        if self.model.is_frozen:
            vars(self)["runtime"] = self.runtime.with_defaults(microbatch_size=_ROWS_FOR_A_HEAD)
        return self

    def take_defaults(self, dataset: BaseDataset) -> None:
        super().take_defaults(dataset)
        if "class_names" not in self.model_fields_set:
            # Other ways of pooling are of models that were not trained to compare texts.
            suits = self.model.is_frozen and self.model.pooling == "mean" and not self.federated
            vars(self)["class_names"] = suits and have_meaning(getattr(dataset, "classes", ()))

    def with_earlier_defaults(self) -> Self:
        earlier = super().with_earlier_defaults().with_defaults(class_names=False)
        adapters = {key: getattr(ClassifierModel(), key) for key in SENTENCE_ENCODER}
        vars(earlier)["model"] = self.model.with_defaults(**adapters)
        if not earlier.model.is_frozen:
            rows = ClassificationRuntime().microbatch_size
            vars(earlier)["runtime"] = self.runtime.with_defaults(microbatch_size=rows)
        return earlier

    def reads_public(self, dataset: BaseDataset) -> bool:
        return dataset.has_public  # the head is centred and scaled on them

    def check_data(self, dataset: object) -> None:
        if not (isinstance(dataset, TextDataset) and dataset.label):
            raise ValueError("classification needs a data set of `kind: text` with a `label`")
        if not dataset.classes:
            raise ValueError("classification needs `classes`; for an amount, use `regression`")
        self.model.check_prompt(dataset.input)
