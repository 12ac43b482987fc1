"""From settings to a mechanism, with public figures alone."""

import math

from dplib.params.training import Privacy, Training
from dplib.privacy.accounting import calibrate
from dplib.privacy.mechanism import SampledGaussian


def plan_mechanism(
    privacy: Privacy | None, training: Training, expected_units: float
) -> SampledGaussian:
    """The mechanism for about `expected_units` training units: a public figure, not a count.

    Without `privacy` the sampling is the same, and nothing is clipped or noised.
    """
    sample_rate = min(training.batch_size / expected_units, 1.0)
    if privacy is None:
        noise_multiplier = 0.0
    elif privacy.epsilon is not None:
        noise_multiplier = calibrate(privacy.epsilon, privacy.delta, sample_rate, training.steps)
    else:
        assert privacy.noise_multiplier is not None
        noise_multiplier = privacy.noise_multiplier
    return SampledGaussian(
        sample_rate=sample_rate,
        expected_batch_size=min(training.batch_size, expected_units),
        steps=training.steps,
        clip_norm=training.clip_norm if privacy else math.inf,
        noise_multiplier=noise_multiplier,
    )
