"""From settings to a mechanism, with public figures alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from dplib.params.training import Federated, Privacy, RuleName, Training
from dplib.privacy.accounting import account, calibrate, noise_for_share, stages
from dplib.privacy.mechanism import NoisyStatistic, SampledGaussian, SpacedGaussian, Spacing
from dplib.privacy.statement import Gaussian
from dplib.training.adaptive_clipping.rules import RULES

Survey = Literal["threshold", "loss"]  # what a histogram is taken of

# The top bin gets about a third of the votes, and should stand four deviations above the noise.
_LEAST_VOTERS = 12
_LEAST_EPSILON = 1e-3  # below it, a statistic would need more noise than can be accounted


@dataclass(frozen=True)
class Plan:
    """All that a training will do. The mechanism's first steps are the `surveys`."""

    mechanism: SampledGaussian
    training: Training
    federated: Federated | None
    rule: RuleName
    surveys: tuple[Survey, ...]
    censuses: tuple[NoisyStatistic, ...] = ()  # taken in turn, before the first step

    @property
    def entries(self) -> tuple[Gaussian, ...]:
        """All that is noised, as the ledger charges it and the statement lists it."""
        paid = (entry for census in self.censuses for entry in census.entries)
        return (*self.mechanism.entries, *paid)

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
        needed = math.ceil(
            _LEAST_VOTERS * self.mechanism.noise_multiplier * self.mechanism.sensitivity
        )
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
    statistics: Mapping[str, float] | None = None,
    beside: Sequence[Gaussian] = (),
) -> Plan:
    """The plan for about `expected_units` training units: a public figure, not a count.

    Without `privacy` the sampling is the same, nothing is noised, and nothing clipped unless asked.
    `statistics` gives each one's share of the budget. The entries `beside` are paid for already,
    and take their part of the epsilon too.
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
    censuses = tuple(
        NoisyStatistic(
            name, _census_noise(share, privacy, sample_rate, steps, decay) if privacy else 0.0
        )
        for name, share in (statistics or {}).items()
    )
    if privacy is None:
        noise_multiplier = 0.0
    elif privacy.epsilon is not None:
        paid = [each.cost for each in (*(e for c in censuses for e in c.entries), *beside)]
        noise_multiplier = calibrate(
            privacy.epsilon, privacy.delta, sample_rate, steps, decay, paid
        )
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
    return Plan(mechanism, training, federated, rule, tuple(surveys), censuses)


def plan_spaced(
    privacy: Privacy | None, training: Training, spacing: Spacing, has_public: bool = False
) -> Plan:
    """The plan for one series: every step takes all its tiles, and no statistic is paid for."""
    every_tile = training.model_copy(update={"batch_size": math.ceil(spacing.tiles)})
    plan = plan_training(privacy, every_tile, spacing.tiles, has_public=has_public)
    mechanism = SpacedGaussian(**asdict(plan.mechanism), spacing=spacing)
    return replace(plan, mechanism=mechanism, training=training)


def _census_noise(share: float, privacy: Privacy, rate: float, steps: int, decay: float) -> float:
    """Where the noise of training is given, the share is of what that training costs."""
    epsilon = privacy.epsilon
    if privacy.noise_multiplier:
        epsilon = account(stages(rate, privacy.noise_multiplier, steps, decay), privacy.delta)[0]
    return noise_for_share(share, max(epsilon or 0, _LEAST_EPSILON), privacy.delta)
