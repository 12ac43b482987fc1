"""Turns settings into a mechanism. Only public figures go in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from dplib.params.training import Federated, Privacy, RuleName, Training
from dplib.privacy.accounting import LEAST_EPSILON, account, calibrate, noise_for_share, stages
from dplib.privacy.mechanism import GaussianSum, SampledGaussian, SpacedGaussian, Spacing
from dplib.privacy.statement import Gaussian
from dplib.training.adaptive_clipping.rules import RULES

HistogramKind = Literal["threshold", "loss"]  # what the units vote on

# The top bin gets about a third of the votes, and should stand four deviations above the noise.
_LEAST_VOTERS = 12


@dataclass(frozen=True)
class Plan:
    """All that a training will do. The mechanism's first steps are the `histograms`."""

    mechanism: SampledGaussian
    training: Training
    federated: Federated | None
    rule: RuleName
    histograms: tuple[HistogramKind, ...]
    # Sums over all units, by name, which are noised in turn before the first step.
    statistics: Mapping[str, GaussianSum] = field(default_factory=dict)

    @property
    def entries(self) -> tuple[Gaussian, ...]:
        """All that is noised, as the ledger charges it and the statement lists it."""
        return (*self.mechanism.entries, *_entries(self.statistics))

    def facts(self) -> dict[str, Any]:
        """What the statement says of the method."""
        federation = self.federated and {"simulated_clients": self.federated.clients}
        return {
            "threshold_rule": self.rule,
            "histogram_steps": len(self.histograms),
            "federation": federation,
        }

    def warnings(self) -> list[str]:
        """What is likely to go wrong, as far as public figures tell."""
        size = self.mechanism.expected_batch_size
        needed = math.ceil(
            _LEAST_VOTERS * self.mechanism.noise_multiplier * self.mechanism.sensitivity
        )
        if not self.histograms or size >= needed:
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
    """Plan a training on about `expected_units` units, which is a public figure and not a count.

    Without `privacy` the sampling is the same, there is no noise, and clipping is optional.
    `statistics` gives each statistic's share of the budget. The entries in `beside` were paid for
    earlier, and count towards the same epsilon.
    """
    rule = training.rule(has_public) if privacy else "fixed"
    histograms: list[HistogramKind] = []
    clip_norm = training.clip_norm if privacy or training.keep_clipping else math.inf
    if clip_norm == "auto":
        histograms.append("threshold")
    if RULES[rule].needs_loss_scale:
        histograms.append("loss")

    sample_rate = min(training.batch_size / expected_units, 1.0)
    steps = len(histograms) + training.steps
    decay = training.threshold.noise_decay if rule == "dynamic" else 1.0
    schedule = (sample_rate, steps, decay)
    sums = {
        name: GaussianSum(1, _statistic_noise(share, privacy, *schedule) if privacy else 0.0)
        for name, share in (statistics or {}).items()
    }
    if privacy is None:
        noise_multiplier = 0.0
    elif privacy.epsilon is not None:
        paid = [each.cost for each in (*_entries(sums), *beside)]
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
    return Plan(mechanism, training, federated, rule, tuple(histograms), sums)


def plan_spaced(
    privacy: Privacy | None, training: Training, spacing: Spacing, has_public: bool = False
) -> Plan:
    """Plan for one series. Every step takes all its tiles, and there are no statistics."""
    every_tile = training.model_copy(update={"batch_size": math.ceil(spacing.tiles)})
    plan = plan_training(privacy, every_tile, spacing.tiles, has_public=has_public)
    mechanism = SpacedGaussian(**asdict(plan.mechanism), spacing=spacing)
    return replace(plan, mechanism=mechanism, training=training)


def _entries(statistics: Mapping[str, GaussianSum]) -> list[Gaussian]:
    return [each.entry(name) for name, each in statistics.items() if each.noise_multiplier]


def _statistic_noise(
    share: float, privacy: Privacy, rate: float, steps: int, decay: float
) -> float:
    """Return the noise for a share of epsilon, or of the training's cost if its noise is given."""
    epsilon = privacy.epsilon
    if privacy.noise_multiplier:
        epsilon = account(stages(rate, privacy.noise_multiplier, steps, decay), privacy.delta)[0]
    return noise_for_share(share, max(epsilon or 0, LEAST_EPSILON), privacy.delta)
