"""Experiments that classify images, two-patch data or the rows of a table."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dplib.params.datasets import BaseDataset
from dplib.params.evaluation import ArrayAttackSettings, ArrayEvaluation, CountOrZero
from dplib.params.experiments import Experiment, NllPublication
from dplib.params.fields import Count, OrNone, Positive, Settings
from dplib.params.images import MAX_SIDE
from dplib.params.text import Words
from dplib.params.training import Pretraining, Runtime, Training

Width = Annotated[Count, Field(le=4096)]
Views = Annotated[Annotated[Count, Field(le=256)] | None, OrNone]
_ByModel = dict[str, dict[str, Any]]


class ArrayRuntime(Runtime):
    """Small models, whose steps are quickest in one piece."""

    microbatch_size: Count = 4096


class ArrayExperiment(Experiment):
    """What the three kinds share. Each model has defaults of its own under `training`."""

    DEFAULTS: ClassVar[_ByModel]

    workload: Literal["classification"]
    model: Any
    records_per_unit: Count = 8
    pretraining: Annotated[Pretraining | None, OrNone] = None
    runtime: ArrayRuntime = ArrayRuntime()
    release: NllPublication = NllPublication()

    @property
    def public_training(self) -> Training | None:
        """The whole settings of the pretraining, if there is one."""
        return self.pretraining.like(self.training) if self.pretraining else None

    @model_validator(mode="after")
    def _defaults_follow_the_model(self) -> Self:
        training = self.training.with_defaults(**self.DEFAULTS[self.model.name])
        vars(self)["training"] = training.serving(self.federated)
        return self

    def reads_public(self, dataset: BaseDataset) -> bool:
        return bool(self.pretraining) or super().reads_public(dataset)

    def check_data(self, dataset: Any) -> None:
        if self.pretraining and not dataset.has_public:
            raise ValueError(
                "`pretraining` adds no noise, so it needs records that anyone may see; name them "
                "in the data set's `public_path` or `public_records`"
            )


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


class ImageExperiment(ArrayExperiment):
    """A classifier of images."""

    DEFAULTS: ClassVar[_ByModel] = {
        "cnn": {"steps": 300, "batch_size": 256, "learning_rate": 0.01},
        "two_layer": {"steps": 300, "batch_size": 256, "learning_rate": 0.05},
        "scattering": {"batch_size": 1024, "learning_rate": 0.25, "clip_norm": 0.1},
        "pretrained": {"batch_size": 1024, "learning_rate": 0.05, "clip_norm": 0.1},
    }

    model: ImageModel = ImageModel()
    augmentation: Views = None
    evaluation: ArrayEvaluation = ArrayEvaluation()

    @model_validator(mode="after")
    def _costs_follow_the_model(self) -> Self:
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


class TwoPatchExperiment(ArrayExperiment):
    """Plain DP-SGD on two-patch data. The rate is large because the logits are divided by width."""

    DEFAULTS: ClassVar[_ByModel] = {
        "two_layer": {"steps": 80, "clip_norm": 1.0, "optimizer": "sgd", "learning_rate": 10.0}
        | {"momentum": 0.0, "schedule": "constant", "ema": 0.0}
    }

    model: TwoPatchModel = TwoPatchModel()
    augmentation: Views = None
    evaluation: TwoPatchEvaluation = TwoPatchEvaluation()


class TableModel(Settings):
    """Which model reads the rows. `width` is that of the MLP's hidden layer."""

    name: Literal["linear", "mlp"] = "linear"
    width: Width = 64
    pieces: Annotated[Count, Field(le=256)] = 8

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        if self.name == "linear" and self.width != type(self).model_fields["width"].default:
            raise ValueError("a linear model has no `width`; add `name: mlp`")
        return self


class TableAttack(ArrayAttackSettings):
    """Radii are shares of each number's declared range. Categories stay as they are."""

    radius: Positive = 0.01
    steps: Count = 10
    l2_radius: Positive = 0.02


class TableEvaluation(ArrayEvaluation):
    robustness: TableAttack = TableAttack()


class TableExperiment(ArrayExperiment):
    """A classifier of a table's rows."""

    DEFAULTS: ClassVar[_ByModel] = {
        "linear": {"steps": 300, "batch_size": 1024, "learning_rate": 0.1, "clip_norm": 1.0},
        "mlp": {"steps": 300, "batch_size": 1024, "learning_rate": 0.02, "clip_norm": 1.0},
    }

    model: TableModel = TableModel()
    evaluation: TableEvaluation = TableEvaluation()
