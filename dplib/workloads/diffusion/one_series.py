"""What an experiment may ask of one long series, and the defaults that suit its noise."""

import math
from datetime import timedelta

from dplib.data.series.config import SeriesDataset
from dplib.params.experiments import Experiment
from dplib.params.training import Pretraining, Privacy, Training

NO_METRICS = (
    "a single series has too few spans for noised metrics to mean anything, so none are "
    "published; remove `release.metrics_epsilon`"
)
FINEST_PRETRAINED = timedelta(minutes=15)  # by default; the time grows with a window's steps

# Every step reads the whole period, so more steps only share out the same signal.
_TRAINING = {"steps": 40, "clip_norm": 1.0, "ema": 0.8}
_RATE_PER_SIGNAL = 1.5e-4  # at those steps
_HIGHEST_RATE = 0.004  # above it, a home's forecasts grew worse than at the start
_PRETRAINING = {"steps": 300, "batch_size": 32, "learning_rate": 0.01}


def check_one_series(experiment: Experiment, dataset: SeriesDataset, length: timedelta) -> None:
    """Raise `ValueError` unless it can protect a span, with windows of this `length`."""
    if experiment.release.metrics_epsilon:
        raise ValueError(NO_METRICS)
    if experiment.federated:
        raise ValueError("a single series has no clients; remove `federated`")
    if "batch_size" in experiment.training.model_fields_set:
        raise ValueError("a step takes every tile of a single series; remove `training.batch_size`")
    if _period(dataset) < length + dataset.frequency:
        raise ValueError(
            "the time from `split.train_start` to `split.train_end` is shorter than one window "
            "and a step; lengthen it, or shorten `windows.context` and `windows.horizon`"
        )


def tuned_training(experiment: Experiment, dataset: SeriesDataset, length: timedelta) -> Training:
    """Adam moves a weight as far on noise as on signal, so its rate follows their ratio."""
    training = experiment.training.with_defaults(**_TRAINING)
    if experiment.privacy is None:
        return training
    tiles = (_period(dataset) - length + dataset.frequency) / (length + dataset.span)
    signal = tiles * _mu(experiment.privacy, training.steps)
    rate = min(_RATE_PER_SIGNAL * signal, _HIGHEST_RATE)
    rate *= math.sqrt(_TRAINING["steps"] / training.steps)
    return training.with_defaults(learning_rate=float(f"{rate:.2g}"))


def tuned_pretraining(given: Pretraining | None) -> Pretraining:
    """With sizes of its own, since those of the private training are far too small."""
    return (given or Pretraining()).with_defaults(**_PRETRAINING)


def _period(dataset: SeriesDataset) -> timedelta:
    start, end = dataset.split.train_start, dataset.split.train_end
    return end - start if start and end else timedelta()


def _mu(privacy: Privacy, steps: int) -> float:
    """Roughly, the whole training's sensitivity over its noise. It prices nothing."""
    if privacy.noise_multiplier:
        return math.sqrt(steps) / privacy.noise_multiplier
    log = -2 * math.log(privacy.delta)
    return math.sqrt(log + 2 * (privacy.epsilon or 0)) - math.sqrt(log)
