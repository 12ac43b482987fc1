"""The settings that experiments on images, two-patch data and tables share."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment, NllPublication
from dplib.params.fields import Count, OrNone, Settings
from dplib.params.recipes import Recipe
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
    standardize: bool = False  # as in a stored config without the key; an experiment turns it on

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        if self.name == "linear" and self.width != type(self).model_fields["width"].default:
            raise ValueError("a linear model has no `width`; add `name: mlp`")
        return self


class BaseTableExperiment(ArrayExperiment):
    """An experiment with one of dplib's models of a table."""

    # About the noise that a run of Adam leaves in a weight on which the data says nothing.
    WEIGHT_NOISE: ClassVar[dict[str, float]]

    model: TableModel = TableModel()

    @model_validator(mode="after")
    def _standardizes(self) -> Self:
        pays = not (self.federated or self.has_given_noise)
        vars(self)["model"] = model = self.model.with_defaults(standardize=pays)
        if model.standardize and self.federated and self.federated.clients:
            raise ValueError("simulated clients cannot pay for `model.standardize`; remove it")
        if model.standardize and not self.federated:
            rate = self._rate(self.training.steps)
            vars(self)["training"] = self.training.with_defaults(learning_rate=rate)
        return self

    def with_earlier_defaults(self) -> Self:
        earlier = super().with_earlier_defaults()
        training = earlier.training.with_defaults(**self.DEFAULTS[self.model.name])
        model = self.model.with_defaults(standardize=False)
        vars(earlier).update(model=model, training=training.serving(self.federated))
        return earlier

    def recipe(self, units: float, mu: float) -> Recipe:
        """More signal can resolve rarer features, which takes more steps."""
        if not self.model.standardize:
            return Recipe()
        steps = min(max(int(round(math.sqrt(units * mu), -1)), 100), 200)
        steps *= 2 if self.model.name == "mlp" else 1
        steps = self.training.with_defaults(steps=steps).steps
        # At a noise multiplier of 2, sampling adds little to the noise of a full batch.
        size = min(max(2 * mu * units / math.sqrt(steps), 1024), 8192)
        values = {"steps": steps, "batch_size": 256 * math.ceil(size / 256)}
        return Recipe(values | {"learning_rate": self._rate(steps), "momentum": 0.8, "ema": 0.9})

    def _rate(self, steps: int) -> float:
        return float(f"{self.WEIGHT_NOISE[self.model.name] / math.sqrt(max(steps, 25)):.2g}")
