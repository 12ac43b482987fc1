"""The settings that experiments on images, two-patch data and tables share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment, NllPublication
from dplib.params.fields import Count, OrNone, Settings
from dplib.params.training import Pretraining, Runtime, Training

Width = Annotated[Count, Field(le=4096)]
ByModel = dict[str, dict[str, Any]]


class ArrayRuntime(Runtime):
    """Small models, whose steps are quickest in one piece."""

    microbatch_size: Count = 4096


class ArrayExperiment(Experiment):
    """An experiment on records of one shape. Each model has its own `training` defaults."""

    DEFAULTS: ClassVar[ByModel]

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
