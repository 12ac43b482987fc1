"""The settings of classifiers of tables, images and two-patch data."""

from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from dplib.data.images.config import MAX_SIDE
from dplib.data.table.config import TableDataset
from dplib.params.experiments import AttackSettings, CountOrZero, EvaluationSettings, Experiment
from dplib.params.fields import Count, OrNone, Positive, Settings, Words
from dplib.workloads.common.arrays.config import (
    ArrayExperiment,
    BaseTableExperiment,
    ByModel,
    Width,
)
from dplib.workloads.common.head_config import HeadExperiment


def _read_strength(given: Any) -> float | Literal["auto"]:
    word = given.strip().lower() if isinstance(given, str) else None
    if word == "auto":
        return "auto"
    with suppress(TypeError, ValueError):
        strength = 0.0 if word == "none" else float(given)
        if 0 <= strength <= _MOST_STRENGTH and given is not True:
            return strength
    raise ValueError(f"should be `auto`, or a number from 0 to {_MOST_STRENGTH}; 0 turns it off")


_MOST_STRENGTH = 5
Strength = Annotated[float | Literal["auto"], PlainValidator(_read_strength)]


class ClassifierExperiment(Experiment):
    """What every classifier has: class counts that are paid for, and how they shift its labels."""

    class_counts: bool = True
    logit_adjustment: Strength = "auto"

    def pays_for_counts(self) -> bool:
        """Simulated clients cannot, since a count is bounded for one record and each holds many."""
        return self.class_counts and not (self.federated and self.federated.clients)

    def with_earlier_defaults(self) -> Self:
        return super().with_earlier_defaults().with_defaults(class_counts=False)

    @model_validator(mode="after")
    def _can_adjust(self) -> Self:
        if self.has_given_noise and "class_counts" not in self.model_fields_set:
            vars(self)["class_counts"] = False
        if self.logit_adjustment not in ("auto", 0) and not self.pays_for_counts():
            raise ValueError(
                "`logit_adjustment` needs class counts, which simulated clients cannot pay for, "
                "and which are off by default with `privacy.noise_multiplier`; set it to 0, or "
                "set `class_counts: true`"
            )
        return self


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


class TableExperiment(BaseTableExperiment, ClassifierExperiment):
    """A classifier of a table's rows."""

    DEFAULTS: ClassVar[ByModel] = {
        "linear": {"steps": 300, "batch_size": 1024, "learning_rate": 0.1, "clip_norm": 1.0},
        "mlp": {"steps": 300, "batch_size": 1024, "learning_rate": 0.02, "clip_norm": 1.0},
    }
    WEIGHT_NOISE: ClassVar = {"linear": 0.7, "mlp": 0.7}

    workload: Literal["classification"]
    evaluation: TableEvaluation = TableEvaluation()

    def check_data(self, dataset: TableDataset) -> None:
        super().check_data(dataset)
        if not dataset.classes:
            raise ValueError("classification needs `classes`; list the label's values there")


Views = Annotated[Annotated[Count, Field(le=256)] | None, OrNone]

BACKBONE = "facebook/dinov2-small"


class ImageModel(Settings):
    """Which model reads the images. A key that is left out follows from `name` and the shape."""

    name: Literal["cnn", "two_layer", "scattering", "pretrained"] = "cnn"
    width: Annotated[Width | None, OrNone] = None
    backbone: Annotated[Words | None, OrNone] = None
    resolution: Annotated[Annotated[Count, Field(ge=32, le=MAX_SIDE)] | None, OrNone] = None

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        if self.width and self.name not in ("cnn", "two_layer"):
            raise ValueError(f"{self.name} has only a linear layer to train; set `width: none`")
        if (self.backbone or self.resolution) and self.name != "pretrained":
            raise ValueError("`backbone` and `resolution` go with `name: pretrained`")
        return self


class ImageExperiment(ArrayExperiment, ClassifierExperiment, HeadExperiment):
    """A classifier of images."""

    DEFAULTS: ClassVar[ByModel] = {
        "cnn": {"steps": 300, "batch_size": 256, "learning_rate": 0.01},
        "two_layer": {"steps": 300, "batch_size": 256, "learning_rate": 0.05},
        "scattering": {"batch_size": 1024, "learning_rate": 0.25, "clip_norm": 0.1},
        "pretrained": {"batch_size": 1024, "learning_rate": 0.05, "clip_norm": 0.1},
    }

    workload: Literal["classification"]
    model: ImageModel = ImageModel()
    augmentation: Views = None
    evaluation: ArrayEvaluation = ArrayEvaluation()

    @property
    def trains_head_alone(self) -> bool:
        return self.model.name == "pretrained" and not self.augmentation

    @property
    def starts_afresh(self) -> bool:
        return super().starts_afresh and not self.pretraining

    @model_validator(mode="after")
    def _costs_follow_the_model(self) -> Self:
        self.take_head_defaults()
        if self.model.name == "cnn":
            vars(self)["runtime"] = self.runtime.with_defaults(microbatch_size=640)
        if self.model.name == "pretrained":  # an attack through a backbone takes hours on a CPU
            vars(self)["evaluation"] = evaluation = self.evaluation.model_copy()
            vars(evaluation)["robustness"] = evaluation.robustness.with_defaults(records=0)
        return self


class TwoPatchModel(Settings):
    """The paper's network, with `width` filters for each class."""

    name: Literal["two_layer"] = "two_layer"
    width: Width = 32


class TwoPatchAttack(ArrayAttackSettings):
    """The l2 radius is the length of the largest change in l-infinity, at the default width."""

    records: CountOrZero = 1000
    radius: Positive = 0.02
    steps: Count = 10
    l2_radius: Positive = 0.28


class TwoPatchEvaluation(ArrayEvaluation):
    robustness: TwoPatchAttack = TwoPatchAttack()


class TwoPatchExperiment(ArrayExperiment, ClassifierExperiment):
    """Plain DP-SGD on two-patch data. The rate is large because the logits are divided by width."""

    DEFAULTS: ClassVar[ByModel] = {
        "two_layer": {"steps": 80, "clip_norm": 1.0, "optimizer": "sgd", "learning_rate": 10.0}
        | {"momentum": 0.0, "schedule": "constant", "ema": 0.0}
    }

    workload: Literal["classification"]
    class_counts: bool = False  # the paper's training has none
    model: TwoPatchModel = TwoPatchModel()
    augmentation: Views = None
    evaluation: TwoPatchEvaluation = TwoPatchEvaluation()
