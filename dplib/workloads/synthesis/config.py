"""An experiment that makes synthetic households: its cap, its model and its evaluation."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dplib.data.series.config import SeriesDataset, SeriesFormat
from dplib.params.experiments import EvaluationSettings, Experiment, Several
from dplib.params.fields import Count, OrNone, Positive, Settings
from dplib.params.recipes import Recipe, batch_size_for
from dplib.params.training import Pretraining, Training
from dplib.workloads.common.series.config import Bounds, SeriesGroupSettings

_SUPPLY = 50.0  # kW: about the most that a domestic connection carries
_FINEST, _COARSEST = timedelta(minutes=1), timedelta(hours=12)
_TUNING = {"steps": 120, "batch_size": 256, "clip_norm": 0.2, "learning_rate": 0.003, "ema": 0.9}
_LARGEST_BATCH = 1024


class SynthesisModel(Settings):
    """The size of the network that denoises a week."""

    width: Count = 32
    depth: Count = 2
    condition_width: Count = 16
    bounds: Bounds = Bounds()


class SynthesisEvaluation(EvaluationSettings):
    """How many homes are made to be set beside real ones. A change here does not train again."""

    households: Annotated[Count, Field(ge=10)] = 1000
    weeks: Several = 4
    fairness: SeriesGroupSettings = SeriesGroupSettings()


class SynthesisExperiment(Experiment):
    """A generator of households, from which anyone may draw."""

    workload: Literal["synthesis"]
    cap: Annotated[Positive | None, OrNone] = None
    model: SynthesisModel = SynthesisModel()
    weeks_per_unit: Count = 2
    pretraining: Annotated[Pretraining | None, OrNone] = Pretraining()
    evaluation: SynthesisEvaluation = SynthesisEvaluation()

    _is_earlier: bool = False

    @model_validator(mode="after")
    def _has_limits(self) -> Self:
        if self.model.bounds.is_calibrated:
            raise ValueError("synthesis does not calibrate `model.bounds`; give each a number")
        return self

    @model_validator(mode="after")
    def _defaults_suit_tuning(self) -> Self:
        vars(self)["training"] = self.training.with_defaults(**_TUNING).serving(self.federated)
        return self

    @property
    def simulated_training(self) -> Training | None:
        """The whole settings of the training on simulated homes, if there is one."""
        defaults = Training(steps=2000, batch_size=32, learning_rate=0.01)
        return self.pretraining.like(defaults) if self.pretraining else None

    @property
    def design(self) -> dict[str, Any]:
        """The workload's keys that differ between versions. params.yaml does not set them."""
        if self._is_earlier:
            return {}
        # More statistics would raise the epsilon of a given noise multiplier.
        return {"simulator": "towns", "paid_texture": not self.has_given_noise}

    def with_earlier_defaults(self) -> Self:
        earlier = super().with_earlier_defaults().model_copy()
        earlier._is_earlier = True
        return earlier

    def recipe(self, units: float, mu: float) -> Recipe:
        return Recipe({"batch_size": batch_size_for(self.training, units, mu, _LARGEST_BATCH)})

    def cap_for(self, data: SeriesFormat) -> float:
        """The largest reading: as declared, or else what a home's supply carries, in kWh or kW."""
        hours = data.frequency / timedelta(hours=1) if data.has_sums else 1
        return self.cap or _SUPPLY * hours

    def check_data(self, dataset: SeriesDataset) -> None:
        if self.predict:
            raise ValueError(
                "synthesis is applied to no file; remove `predict`, and draw households with "
                "`dplib synthesize`"
            )
        if not dataset.unit:
            raise ValueError(
                "synthesis learns from many households; name their column in the data set's `unit`"
            )
        if len(dataset.values) > 1:
            raise ValueError("synthesis makes one channel; name one column in the data's `values`")
        if not _FINEST <= dataset.frequency <= _COARSEST:
            raise ValueError(
                "synthesis needs a `frequency` from 1min to 12h; readings that are finer are "
                "resampled to it"
            )
