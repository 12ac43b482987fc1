"""From settings to a mechanism, with public figures alone."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from dplib.params.federated import Federated
from dplib.params.threshold import RuleName
from dplib.params.training import Privacy, Training
from dplib.privacy.accounting import calibrate
from dplib.privacy.mechanism import SampledGaussian
from dplib.training.thresholds.rules import RULES

Survey = Literal["threshold", "loss"]  # what a histogram is taken of

# The top bin gets about a third of the votes, and should stand four deviations above the noise.
_LEAST_VOTERS = 12


@dataclass(frozen=True)
class Plan:
    """All that a training will do. The mechanism's first steps are the `surveys`."""

    mechanism: SampledGaussian
    training: Training
    federated: Federated | None
    rule: RuleName
    surveys: tuple[Survey, ...]

    def facts(self) -> dict[str, Any]:
        """What the statement says of the method."""
        federation = self.federated and {"simulated_clients": self.federated.clients}
        return {
            "threshold_rule": self.rule,
            "histogram_steps": len(self.surveys),
            "federation": federation,
        }

    def warnings(self) -> list[str]:
        """What is likely to go wrong, as far as public figures tell."""
        size = self.mechanism.expected_batch_size
        needed = math.ceil(_LEAST_VOTERS * self.mechanism.noise_multiplier)
        if not self.surveys or size >= needed:
            return []
        voters = "clients in a round" if self.federated else "units in a step"
        return [
            f"{size:g} {voters} are too few for the histogram, which needs about {needed} "
            "at this noise, so the threshold may start anywhere; raise `training.batch_size`, "
            "lower `training.steps`, or give `training.clip_norm` a number and the rule `fixed`"
        ]


def plan_training(
    privacy: Privacy | None,
    training: Training,
    expected_units: float,
    federated: Federated | None = None,
    has_public: bool = False,
) -> Plan:
    """The plan for about `expected_units` training units: a public figure, not a count.

    Without `privacy` the sampling is the same, nothing is noised, and nothing clipped unless asked.
    """
    rule = training.rule(has_public) if privacy else "fixed"
    surveys: list[Survey] = []
    clip_norm = training.clip_norm if privacy or training.keep_clipping else math.inf
    if clip_norm == "auto":
        surveys.append("threshold")
    if RULES[rule].needs_loss_scale:
        surveys.append("loss")

    sample_rate = min(training.batch_size / expected_units, 1.0)
    steps = len(surveys) + training.steps
    decay = training.threshold.noise_decay if rule == "dynamic" else 1.0
    if privacy is None:
        noise_multiplier = 0.0
    elif privacy.epsilon is not None:
        noise_multiplier = calibrate(privacy.epsilon, privacy.delta, sample_rate, steps, decay)
    else:
        assert privacy.noise_multiplier is not None
        noise_multiplier = privacy.noise_multiplier
    mechanism = SampledGaussian(
        sample_rate=sample_rate,
        expected_batch_size=min(training.batch_size, expected_units),
        steps=steps,
        clip_norm=None if clip_norm == "auto" or RULES[rule].moves else clip_norm,
        noise_multiplier=noise_multiplier,
        noise_decay=decay,
    )
    return Plan(mechanism, training, federated, rule, tuple(surveys))
