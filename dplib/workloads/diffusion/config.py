"""An experiment on series: its windows, its model and its evaluation."""

import json
import math
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializeAsAny,
    model_validator,
)

from dplib.data.series.config import SeriesDataset, steps_per_period
from dplib.params.datasets import BaseDataset
from dplib.params.experiments import (
    AttackSettings,
    CountOrZero,
    EvaluationSettings,
    Experiment,
    Several,
    TransformerSize,
)
from dplib.params.fields import (
    Count,
    Duration,
    Number,
    OrNone,
    Positive,
    Probability,
    Settings,
    Words,
    format_duration,
    parse_duration,
    suggest,
    unless_set,
)
from dplib.params.recipes import Recipe, batch_size_for
from dplib.params.training import Pretraining, Privacy, Training
from dplib.registry import is_factory
from dplib.workloads.common.series.config import Bounds, CalibratedBounds, SeriesGroupSettings
from dplib.workloads.diffusion.pretrained_files import DEFAULT as DEFAULT_PRETRAINED

NO_METRICS = (
    "a single series has too few spans for noised metrics to mean anything, so none are "
    "published; remove `release.metrics_epsilon`"
)
FINEST_USUAL = timedelta(minutes=15)  # finer data gets cheaper defaults, as its windows are long

# Every step reads the whole period, so more steps only share out the same signal.
_TRAINING = {"steps": 40, "clip_norm": 1.0, "ema": 0.8}
_RATE_PER_SIGNAL = 1.5e-4  # at those steps
_HIGHEST_RATE = 0.004  # above it, a home's forecasts grew worse than at the start
_PRETRAINING = {"steps": 300, "batch_size": 32, "learning_rate": 0.01}
_LARGEST_BATCH = 512
_ENOUGH_SIGNAL = 32  # units times mu, from which the usual learning rate outruns the noise

# The default forecaster starts well, so training has more to lose by noise than to gain by speed.
_FINE_TUNING = {"clip_norm": 0.3, "ema": 0.9}
_FINE_STEPS, _FINE_RATE = 40, 0.003
_USUAL_SIGNAL = 400  # units times mu, for which that rate is meant
_FURTHER_PRETRAINING = _PRETRAINING | {"learning_rate": 0.002}
_SHIPPED_ONLY = Pretraining()  # no steps beyond those of the shipped start


def tuned_training(experiment: Experiment, dataset: SeriesDataset, length: timedelta) -> Training:
    """Adam moves a weight as far on noise as on signal, so its rate follows their ratio."""
    training = experiment.training.with_defaults(**_TRAINING)
    if experiment.privacy is None:
        return training
    signal = _tiles(dataset, length) * _mu(experiment.privacy, training.steps)
    rate = min(_RATE_PER_SIGNAL * signal, _HIGHEST_RATE)
    rate *= math.sqrt(_TRAINING["steps"] / training.steps)
    return training.with_defaults(learning_rate=float(f"{rate:.2g}"))


def _fine_tuning_rate(signal: float, steps: int) -> float:
    """What the noise costs grows with the square of the rate, and what is gained with the rate."""
    rate = _FINE_RATE * min(signal / _USUAL_SIGNAL, 2) * math.sqrt(_FINE_STEPS / steps)
    return float(f"{rate:.2g}")


def _tiles(dataset: SeriesDataset, length: timedelta) -> float:
    return (_period(dataset) - length + dataset.frequency) / (length + dataset.span)


def _period(dataset: SeriesDataset) -> timedelta:
    start, end = dataset.split.train_start, dataset.split.train_end
    return end - start if start and end else timedelta()


def _mu(privacy: Privacy, steps: int) -> float:
    """Roughly, the whole training's sensitivity over its noise. It prices nothing."""
    if privacy.noise_multiplier:
        return math.sqrt(steps) / privacy.noise_multiplier
    log = -2 * math.log(privacy.delta)
    return math.sqrt(log + 2 * (privacy.epsilon or 0)) - math.sqrt(log)


SAMPLING_STEPS = 16  # of DDIM; with fewer, the intervals are too narrow
FEWEST_FOR_INTERVAL = 19  # samples; fewer cannot span 90%
START = "start-1"  # the weights that ship with dplib
USUAL_CONTEXT, LONGEST_CONTEXT = 7, 21  # in periods
PAPER_SAMPLES = 8  # whose mean is the point forecast of the paper's model


HELD_OUT = timedelta(weeks=2)  # of each unit's series, by default


def _held_out(given: Any) -> timedelta | str | None:
    return given if given in (None, "none") else parse_duration(given)


# "none" must stay in the dumps by which paid models are found, and a key left out must not.
HeldOut = Annotated[
    timedelta | Literal["none"] | None,
    PlainValidator(_held_out),
    PlainSerializer(
        lambda value: format_duration(value) if isinstance(value, timedelta) else value
    ),
    Field(exclude_if=lambda value: value is None),
]


class Windows(Settings):
    """How a series is cut into training rows. Lengths left out follow from the frequency."""

    context: Duration | None = None
    horizon: Duration | None = None
    stride: Duration | None = None
    per_unit: Count = 4
    held_out: HeldOut = None  # the end of each unit's series, which training leaves out

    def held_out_steps(self, frequency: timedelta) -> int:
        """`held_out`, rounded up to whole steps."""
        return -(-self.held_out // frequency) if isinstance(self.held_out, timedelta) else 0

    def steps(self, frequency: timedelta, whole_period: bool = True) -> tuple[int, int, int]:
        """Context, horizon and stride, in steps: by default 7 periods, 1 period and 1 step."""
        for key in ("context", "horizon", "stride"):
            if (length := getattr(self, key)) and length % frequency:
                raise ValueError(f"windows.{key} should be a multiple of the data's frequency")
        period = steps_per_period(frequency)
        horizon = self.horizon // frequency if self.horizon else period
        context = (
            self.context // frequency if self.context else max(USUAL_CONTEXT * period, horizon)
        )
        if context < max(horizon, period * whole_period):
            raise ValueError(
                "windows.context should be at least the horizon, and at least a day "
                "(a week, for daily data)"
            )
        return context, horizon, self.stride // frequency if self.stride else 1

    def overhang(self, frequency: timedelta) -> tuple[int, int]:
        """The context of the default forecaster, and how much of it a series may lack."""
        context, horizon, _ = self.steps(frequency)
        period = steps_per_period(frequency)
        needed = min(context, max(USUAL_CONTEXT * period, horizon))
        if not self.context and frequency >= FINEST_USUAL:
            context = max(context, LONGEST_CONTEXT * period)
        return context, context - needed


class _Transformer(TransformerSize):
    adaln: Literal["bounded", "vanilla"] = "bounded"
    bounds: Bounds = Bounds()

    @property
    def active_bounds(self) -> Bounds | None:
        """Those that the blocks apply."""
        return self.bounds if self.adaln == "bounded" else None


class DiffusionModel(_Transformer):
    """The size and form of our small diffusion transformer."""

    preset: Literal["small"] = "small"
    width: Count = 32
    depth: CountOrZero = 1  # 0 leaves out the transformer
    heads: Count = 1
    condition_width: Count = 16
    step_width: Count = 16


class Scaling(Settings):
    """For each channel, its public mean and deviation; or a public range, to pay for them in."""

    mean: tuple[Number, ...] | None = None
    deviation: tuple[Positive, ...] | None = None
    low: tuple[Number, ...] | None = None
    high: tuple[Number, ...] | None = None
    share: Annotated[Probability, Field(le=0.5)] = 0.05  # of the budget

    @property
    def given(self) -> dict[str, tuple[float, ...]]:
        """The lists that were set."""
        return {key: each for key, each in self if isinstance(each, tuple)}

    @model_validator(mode="after")
    def _is_public_or_paid_for(self) -> Self:
        if [*self.given] not in (["mean", "deviation"], ["low", "high"]):
            raise ValueError(
                "give `mean` and `deviation` if they are public, or else `low` and `high`"
            )
        if any(low >= high for low, high in zip(self.low or (), self.high or (), strict=False)):
            raise ValueError("each `low` should be below its `high`")
        return self


class PaperModel(_Transformer):
    """The model of the DP-aware AdaLN-Zero paper, by default at its size."""

    preset: Literal["paper"]
    width: Count = 256
    depth: Count = 8
    heads: Count = 8
    bounds: CalibratedBounds = CalibratedBounds()
    scaling: Scaling
    # Departures from the paper, without which a small model learns too slowly. Paid models are
    # found by their settings, so each of these stays out of them unless it is used.
    prediction: Literal["noise", "v"] = unless_set("noise")
    centred: bool = unless_set(False)
    profile: bool = unless_set(False)


def _model(given: Any) -> DiffusionModel | PaperModel:
    preset = given.get("preset") if isinstance(given, dict) else getattr(given, "preset", None)
    name = "small" if preset is None else str(preset).lower()
    if name not in ("small", "paper"):
        raise ValueError(f"there is no preset {name!r}; {suggest(name, ['small', 'paper'])}")
    return (PaperModel if name == "paper" else DiffusionModel).model_validate(given)


AnyModel = Annotated[DiffusionModel | PaperModel, PlainValidator(_model), SerializeAsAny()]

_PAPER_TRAINING = {"steps": 20_000, "batch_size": 96, "clip_norm": 1.0, "learning_rate": 7e-4}
_PAPER_TRAINING |= {"weight_decay": 2e-5, "ema": 0.999}
_MOST_CALIBRATION_STEPS = 2000
_ATTACKED_STEPS, _FEWEST_ATTACKED = 15_200, 10  # by default with a blend: steps, and windows


class HistoryAttackSettings(AttackSettings):
    """A change to each observed reading, of at most `radius` standard deviations of its window."""

    records: CountOrZero = 100  # windows
    radius: Positive = 0.1
    steps: Count = 6
    restarts: Count = 2  # an error can be pushed either way


class SeriesEvaluation(EvaluationSettings):
    """How the model is scored on held-out data. A change here does not train again."""

    readings: Count = 240_000
    sampled_readings: Count = 20_000
    samples: Several = 20
    sampling_steps: Count = SAMPLING_STEPS
    standardize: bool | None = None
    fairness: SeriesGroupSettings = SeriesGroupSettings()
    robustness: HistoryAttackSettings = HistoryAttackSettings()

    def standardizes(self, channels: int) -> bool:
        """Whether errors are in standard deviations. Channels in different units need that."""
        return channels > 1 if self.standardize is None else self.standardize

    def of_paper(self) -> Self:
        """With the paper's defaults."""
        settings = self.with_defaults(
            readings=20_000, samples=PAPER_SAMPLES, sampling_steps=50, standardize=True
        )
        # An attack through every sampling step takes hours on a CPU.
        vars(settings)["robustness"] = settings.robustness.with_defaults(records=0)
        return settings


class Blend(Settings):
    """A pretrained forecaster, whose forecasts are averaged with the model's."""

    model: Words  # its name on the Hugging Face hub, or its folder
    weight: Probability | None = None  # its share of the average; by default it suits the model
    revision: Words | None = None  # a commit, a tag or a branch on the hub


def _blend(given: Any) -> Any:
    """A model's name alone stands for the block."""
    if isinstance(given, bool):
        raise ValueError(f"name a pretrained model, like {DEFAULT_PRETRAINED}, or write none")
    if isinstance(given, str):
        return None if given.lower() == "none" else {"model": given}
    return given


def _check_workload(name: str) -> str:
    if not (is_factory(name) or name.lower() == "diffusion"):
        raise ValueError(f"{name!r} is not a workload of series")
    return name if is_factory(name) else "diffusion"


WorkloadName = Annotated[str, AfterValidator(_check_workload)]

_WITH_OTHER_DEFAULTS = ("model", "training", "pretraining")


def _has_profile_base(release: str | None) -> bool:
    """Whether the release in `init_from` is an earlier dplib's, whose model must be kept."""
    try:
        return release is not None and "base" not in json.loads(
            Path(release, "config.json").read_bytes()
        )
    except (OSError, ValueError):  # yet to be made; or damaged, which training reports
        return False


class SeriesExperiment(Experiment):
    """Forecasts and filled gaps, by diffusion or by a model of the user's own."""

    workload: WorkloadName
    windows: Windows = Windows()
    model: AnyModel = DiffusionModel()
    pretraining: Annotated[Pretraining | None, OrNone] = None
    options: dict[str, JsonValue] = Field(default_factory=dict)
    blend: Annotated[Blend | None, BeforeValidator(_blend)] = None
    evaluation: SeriesEvaluation = SeriesEvaluation()
    # The values that the defaults of the mixture of quantiles took the place of.
    _earlier: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _sizes_its_own_workload(self) -> Self:
        if self.workload == "diffusion" and self.options:
            raise ValueError("`options` go to a factory of your own; size diffusion under `model`")
        if self.workload != "diffusion" and self.model != DiffusionModel():
            raise ValueError("`model` sizes diffusion; give your factory's arguments in `options`")
        if self.blend and self.model.preset == "paper":
            raise ValueError("the paper's model is scored on its own masks; remove `blend`")
        if self.model.preset == "small" and self.evaluation.samples < FEWEST_FOR_INTERVAL:
            raise ValueError(f"evaluation.samples should be at least {FEWEST_FOR_INTERVAL}")
        return self

    @model_validator(mode="after")
    def _defaults_follow_the_preset(self) -> Self:
        if self.model.preset == "paper":
            training = self.training.with_defaults(**_PAPER_TRAINING, schedule="warm_up")
            evaluation = self.evaluation.of_paper()
            vars(self).update(training=training.serving(self.federated), evaluation=evaluation)
        return self

    @property
    def mixes_quantiles(self) -> bool:
        """Whether the model is the default forecaster, and not that of an earlier dplib."""
        return bool(self._earlier)

    @property
    def start(self) -> str | None:
        """The shipped weights from which it starts, unless `pretraining` is none."""
        return START if self.mixes_quantiles and self.pretraining else None

    @property
    def public_training(self) -> Training | None:
        """The whole settings of the pretraining, if there is one."""
        if not self.pretraining or (self.mixes_quantiles and self.pretraining == _SHIPPED_ONLY):
            return None
        return self._without_noise(self.pretraining)

    @property
    def calibration(self) -> Training | None:
        """Those of the run without bounds from which `auto` limits are taken, if there are any."""
        bounds = self.model.active_bounds
        short = Pretraining(steps=min(self.training.steps, _MOST_CALIBRATION_STEPS))
        return self._without_noise(short) if bounds and bounds.is_calibrated else None

    def _without_noise(self, settings: Pretraining) -> Training:
        """Clipped all the same, since one odd window would otherwise outweigh its batch."""
        clip_norm = 1.0 if self.training.clip_norm == "auto" else self.training.clip_norm
        return settings.like(self.training, keep_clipping=True, clip_norm=clip_norm)

    def recipe(self, units: float, mu: float) -> Recipe:
        if self.model.preset == "paper":  # which keeps the paper's
            return Recipe()
        if self.start:
            training = self.training.with_defaults(steps=_FINE_STEPS)
            rate = _fine_tuning_rate(units * mu, training.steps)
            batch = batch_size_for(training, units, mu, _LARGEST_BATCH)
            return Recipe({"steps": training.steps, "batch_size": batch, "learning_rate": rate})
        rate = self.training.learning_rate * min(units * mu / _ENOUGH_SIGNAL, 1) ** 2
        batch = batch_size_for(self.training, units, mu, _LARGEST_BATCH)
        return Recipe({"batch_size": batch, "learning_rate": float(f"{rate:.2g}")})

    def reads_public(self, dataset: BaseDataset) -> bool:
        learns_first = not self.init_from and (self.public_training or self.calibration)
        return bool(learns_first and dataset.has_public) or super().reads_public(dataset)

    @property
    def reads_covariates(self) -> bool:
        return self.model.preset != "paper"

    def check_data(self, dataset: SeriesDataset) -> None:
        self.windows.steps(dataset.frequency, whole_period=self.model.preset == "small")
        for key, values in self.model.scaling.given.items() if self.model.preset == "paper" else ():
            if len(values) != len(dataset.values):
                raise ValueError(f"model.scaling.{key} should have a number for each of `values`")
        if dataset.span_hours:
            self._check_one_series(dataset)
        if steps := self.windows.held_out_steps(dataset.frequency):
            if dataset.has_fixed_dates:
                raise ValueError(
                    "the data set's `split` already holds out later time; remove `windows.held_out`"
                )
            if steps < self.windows.steps(dataset.frequency, whole_period=False)[1]:
                raise ValueError("windows.held_out should be at least the horizon, or none")

    def _hold_out_later_time(self, dataset: SeriesDataset) -> None:
        if not dataset.has_fixed_dates:
            horizon = self.windows.steps(dataset.frequency)[1] * dataset.frequency
            vars(self)["windows"] = self.windows.with_defaults(held_out=max(HELD_OUT, 2 * horizon))

    def _check_one_series(self, dataset: SeriesDataset) -> None:
        if self.release.metrics_epsilon:
            raise ValueError(NO_METRICS)
        if self.federated:
            raise ValueError("a single series has no clients; remove `federated`")
        if "batch_size" in self.training.model_fields_set:
            raise ValueError(
                "a step takes every tile of a single series; remove `training.batch_size`"
            )
        if _period(dataset) < self._length(dataset) + dataset.frequency:
            raise ValueError(
                "the time from `split.train_start` to `split.train_end` is shorter than one window "
                "and a step; lengthen it, or shorten `windows.context` and `windows.horizon`"
            )
        if self.windows.stride:
            raise ValueError(
                "the tiles of a single series space themselves; remove `windows.stride`"
            )
        if self.model.preset == "paper" and self.model.scaling.low:
            raise ValueError(
                "a single series has too few spans to pay for its scaling; give `model.scaling` a "
                "public `mean` and `deviation`"
            )

    def take_defaults(self, dataset: BaseDataset) -> None:
        if self.blend and isinstance(dataset, SeriesDataset):
            self._shorten_attack(self.windows.overhang(dataset.frequency)[0])
        if not isinstance(dataset, SeriesDataset) or self.model.preset == "paper":
            return
        self._hold_out_later_time(dataset)
        given = {key: getattr(self, key) for key in _WITH_OTHER_DEFAULTS}
        if dataset.span_hours:
            self._take_defaults_of_one_series(dataset)
        if self.workload == "diffusion" and not _has_profile_base(self.init_from):
            self._earlier = {key: getattr(self, key) for key in _WITH_OTHER_DEFAULTS}
            vars(self).update(given)
            self._take_defaults_of_mixture(dataset)

    def with_earlier_defaults(self) -> Self:
        earlier = self.model_copy()
        vars(earlier).update(self._earlier, windows=self.windows.with_defaults(held_out=None))
        vars(earlier)["training"] = earlier.training.with_earlier_clipping()
        earlier._earlier = {}
        return earlier

    def _take_defaults_of_mixture(self, dataset: SeriesDataset) -> None:
        own = vars(self)
        own["model"] = self.model.with_defaults(depth=0)  # a transformer adds only noise
        is_left_out = "pretraining" not in self.model_fields_set
        if self.pretraining or (is_left_out and dataset.span_hours and dataset.has_public):
            further = self.pretraining or Pretraining()
            own["pretraining"] = further.with_defaults(**_FURTHER_PRETRAINING)
        elif is_left_out:
            own["pretraining"] = _SHIPPED_ONLY
        training, signal = self.training, float(_USUAL_SIGNAL)
        if dataset.span_hours:
            training = training.with_defaults(steps=_FINE_STEPS)
            if self.privacy:
                signal = _tiles(dataset, self._length(dataset)) * _mu(self.privacy, training.steps)
        if self.start:  # whose steps and batch are left to the recipe, which a given noise has not
            rate = _fine_tuning_rate(signal, training.steps)
            training = training.with_defaults(**_FINE_TUNING, learning_rate=rate)
            own["training"] = training.serving(self.federated)
        else:
            own["training"] = self._earlier["training"]

    def _take_defaults_of_one_series(self, dataset: SeriesDataset) -> None:
        own = vars(self)  # past pydantic, which would count these among the keys that the user set
        own["training"] = tuned_training(self, dataset, self._length(dataset))
        pretrains = False
        if self.workload == "diffusion":
            own["model"] = self.model.with_defaults(depth=0)  # fewer weights take less noise
            is_left_out = "pretraining" not in self.model_fields_set
            pretrains = is_left_out and dataset.frequency >= FINEST_USUAL
        if self.pretraining or pretrains:  # the sizes of the private training are far too small
            own["pretraining"] = (self.pretraining or Pretraining()).with_defaults(**_PRETRAINING)

    def _shorten_attack(self, context: int) -> None:
        """An attack through the pretrained model takes a second for each hourly window."""
        usual = self.evaluation.robustness
        records = min(usual.records, max(_ATTACKED_STEPS // context, _FEWEST_ATTACKED))
        evaluation = self.evaluation.model_copy()
        vars(evaluation)["robustness"] = usual.with_defaults(records=records)
        vars(self)["evaluation"] = evaluation

    def _length(self, dataset: SeriesDataset) -> timedelta:
        context, horizon, _ = self.windows.steps(dataset.frequency, whole_period=False)
        return (context + horizon) * dataset.frequency
