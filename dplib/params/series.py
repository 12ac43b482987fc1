"""An experiment on series: its windows, its model and its evaluation."""

import re
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from dplib.params.datasets import SeriesDataset
from dplib.params.evaluation import AttackSettings, CountOrZero, GroupSettings, Several
from dplib.params.experiments import Experiment, TransformerSize
from dplib.params.fields import Count, Duration, Positive, Seed, Settings

SAMPLING_STEPS = 16  # of DDIM; with fewer, the intervals are too narrow


class Windows(Settings):
    """How a series is cut into training rows. Lengths left out follow from the frequency."""

    context: Duration | None = None
    horizon: Duration | None = None
    stride: Duration | None = None
    per_unit: Count = 4

    def steps(self, frequency: timedelta) -> tuple[int, int, int]:
        """Context, horizon and stride, in steps: by default 7 periods, 1 period and 1 step."""
        for key in ("context", "horizon", "stride"):
            if (length := getattr(self, key)) and length % frequency:
                raise ValueError(f"windows.{key} should be a multiple of the data's frequency")
        period = steps_per_period(frequency)
        horizon = self.horizon // frequency if self.horizon else period
        context = self.context // frequency if self.context else max(7 * period, horizon)
        if context < max(horizon, period):
            raise ValueError(
                "windows.context should be at least the horizon, and at least a day "
                "(a week, for daily data)"
            )
        return context, horizon, self.stride // frequency if self.stride else 1


def steps_per_period(frequency: timedelta) -> int:
    """The steps after which a series tends to repeat: a day's, or a week's for daily data."""
    steps_per_day = timedelta(days=1) // frequency
    return steps_per_day if steps_per_day > 1 else 7


class Bounds(Settings):
    """The limits of DP-aware AdaLN-Zero: on the condition's norm, and on each modulation."""

    condition: Positive = 2.0
    gamma: Positive = 1.0
    beta: Positive = 1.0
    alpha: Positive = 1.0


class DiffusionModel(TransformerSize):
    """The size and form of the diffusion transformer."""

    width: Count = 32
    depth: Count = 1
    heads: Count = 1
    condition_width: Count = 16
    step_width: Count = 16
    adaln: Literal["bounded", "vanilla"] = "bounded"
    bounds: Bounds = Bounds()


class SeriesGroupSettings(GroupSettings):
    """Few units make a group, since each has many windows."""

    least_units: Several = 10


class HistoryAttackSettings(AttackSettings):
    """A change to each observed reading, of at most `radius` standard deviations of its window."""

    records: CountOrZero = 100  # windows
    radius: Positive = 0.1
    steps: Count = 6
    restarts: Count = 2  # an error can be pushed either way


class Evaluation(Settings):
    """How the model is scored on held-out data. A change here does not train again."""

    readings: Count = 240_000
    sampled_readings: Count = 20_000
    samples: Annotated[Count, Field(ge=19)] = 20  # fewer cannot span a 90% interval
    sampling_steps: Count = SAMPLING_STEPS
    standardize: bool | None = None
    seed: Seed = 0
    fairness: SeriesGroupSettings = SeriesGroupSettings()
    robustness: HistoryAttackSettings = HistoryAttackSettings()


def is_for_series(workload: str) -> bool:
    """Whether this names diffusion, or a factory of the user's own."""
    return workload.lower() == "diffusion" or bool(re.fullmatch(r"\w+(\.\w+)*:\w+", workload))


def _check_workload(name: str) -> str:
    if not is_for_series(name):
        raise ValueError(f"{name!r} is not a workload of series")
    return name if ":" in name else "diffusion"


WorkloadName = Annotated[str, AfterValidator(_check_workload)]


class SeriesExperiment(Experiment):
    """Forecasts and filled gaps, by diffusion or by a model of the user's own."""

    workload: WorkloadName
    windows: Windows = Windows()
    model: DiffusionModel = DiffusionModel()
    options: dict[str, JsonValue] = Field(default_factory=dict)
    evaluation: Evaluation = Evaluation()

    @model_validator(mode="after")
    def _sizes_its_own_workload(self) -> Self:
        if self.workload == "diffusion" and self.options:
            raise ValueError("`options` go to a factory of your own; size diffusion under `model`")
        if self.workload != "diffusion" and self.model != DiffusionModel():
            raise ValueError("`model` sizes diffusion; give your factory's arguments in `options`")
        return self

    def check_data(self, dataset: object) -> None:
        if not isinstance(dataset, SeriesDataset):
            raise ValueError(f"{self.workload} needs a data set of `kind: series`")
        self.windows.steps(dataset.frequency)
