"""What is wrong with an experiment, and the key in params.yaml that most likely mends it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dplib.data.quality import quality_warnings
from dplib.params.datasets import BaseDataset
from dplib.params.experiments import Experiment
from dplib.privacy.accounting import attack_ceiling, strength
from dplib.report.descriptions import count, noise_over_clip_norm
from dplib.report.results import DatasetResult, Result
from dplib.report.scores import (
    describe_small,
    group_score,
    places_of,
    score_of,
    worst_name,
    worst_places,
    worst_score,
)
from dplib.results.evaluation import FALSE_POSITIVE_RATE
from dplib.results.run import RunFacts

_MOST_CLIPPED = 0.95
_LEAST_SIGNAL = 0.25
_LEAST_POSSIBLE_SIGNAL = 100
_LEAST_OF_OVERALL = 0.5  # a group's accuracy over everyone's
_MOST_NAMED = 5
_UNBEATEN = ("no clear gap", "worse")
_MOST_SCORE_ERROR = 0.03  # about what separates a good candidate of a search from a poor one


class Kind(NamedTuple):
    """A fault, the key that most likely mends it, and how."""

    title: str
    key: str
    remedy: str


class Finding(NamedTuple):
    """A fault, and the figures that show it."""

    kind: Kind
    evidence: str


_LOWER_EPSILON = "Lower `privacy.epsilon` to 10 or less, or raise `privacy.noise_multiplier`."
# The gravest first.
KINDS = (
    GATE := Kind(
        "A gate failed",
        "require",
        "A private model is then withheld, and any earlier release stays. Improve the model, or "
        "change `require`, which does not train again.",
    ),
    UNCONFIRMED := Kind(
        "Settings from the data are not confirmed as public",
        "unconfirmed",
        "No release is written until you have checked each key in the data set's "
        "`unconfirmed`, and removed that line. That does not train again.",
    ),
    LEAK := Kind(
        "The membership attack does better than epsilon allows",
        "test_path",
        "Held-out data of another kind or time can cause this: check `test_path` and `split`. If "
        "it is like the training data, do not share the release, and run `dplib audit`.",
    ),
    NO_GUARANTEE := Kind(
        "Epsilon is too large to mean anything", "privacy.epsilon", _LOWER_EPSILON
    ),
    WEAK := Kind("Epsilon is weak", "privacy.epsilon", _LOWER_EPSILON),
    LARGE_DELTA := Kind(
        "Delta would allow a whole unit to leak",
        "privacy.delta",
        "Set `privacy.delta` well below 1 / `population`.",
    ),
    MISREAD := Kind(
        "The data may have been misread",
        "datasets",
        "Check its entry under `datasets`. A change there trains again.",
    ),
    BASELINE := Kind(
        "The model does not beat a simple baseline",
        "privacy.epsilon",
        "Use the baseline, or raise `privacy.epsilon`. An arm with `privacy: none` shows whether "
        "privacy is the cause.",
    ),
    UNTRAINED := Kind(
        "Even without privacy, the model does not beat a simple baseline",
        "training.learning_rate",
        "More epsilon will not help. Change `training.learning_rate`, `training.steps` or `model`.",
    ),
    LEFT_BEHIND := Kind(
        "A group is left behind",
        "privacy.epsilon",
        "Rare groups lose most. For a class, a higher `logit_adjustment` or a lower `--threshold` "
        "of `dplib predict` finds more of it, and trains nothing. For another group, get more of "
        "its data, or raise `privacy.epsilon`.",
    ),
    NOISE := Kind(
        "Noise drowns the signal",
        "privacy.epsilon",
        "Raise `privacy.epsilon`, or train on more units. Where the noise is given, lower "
        "`privacy.noise_multiplier` or raise `training.batch_size`. A single series has no batch "
        "size, and needs a longer period or a shorter `windows.context`.",
    ),
    BLIND_SEARCH := Kind(
        "Too few units are held out for a search",
        "search",
        "The choice is mostly chance. Without `search`, the final run gets the whole budget.",
    ),
    THRESHOLD := Kind(
        "Check the clipping threshold",
        "training.threshold",
        "The rule in `training.threshold` may not have found a good one.",
    ),
    CLIPPED := Kind(
        "Nearly everything is clipped",
        "training.clip_norm",
        "That is often harmless, but rare and hard cases then pull no more than easy ones. If "
        "they do badly, raise `training.clip_norm`, which adds noise too, or set it to `auto`.",
    ),
    SMALL_GROUP := Kind(
        "A group is too small to judge",
        "split.test_fraction",
        "Hold out more with `split.test_fraction`, which trains again, or accept rougher figures "
        "with a lower `evaluation.fairness.least_units`.",
    ),
)


def findings_of(
    result: Result, twin: Result | None, dataset: DatasetResult | None = None
) -> list[Finding]:
    """Those of a finished experiment."""
    found = [Finding(GATE, failure) for failure in result.gates.failed]
    found += [*result.report.findings(result)]
    found += [Finding(THRESHOLD, each) for each in result.threshold_warnings]
    found += [
        Finding(MISREAD, each) for each in quality_warnings(dataset.quality if dataset else {})
    ]
    found += [*_baseline(result, twin), *_groups(result, twin)]
    if result.epsilon is not None:
        found += [*_guarantee(result.run, result.epsilon), *_leak(result)]
        found += [*_noise(result), *_clipping(result), *_unconfirmed(result.to_confirm)]
        found += _blind_search(result.run)
    return found


def preflight_findings(
    dataset: BaseDataset,
    experiment: Experiment,
    run: RunFacts,
    epsilon: float | None,
    threshold_warnings: Sequence[str],
) -> list[Finding]:
    """Those that follow from the settings alone."""
    found = [Finding(THRESHOLD, warning) for warning in threshold_warnings]
    if epsilon is not None:
        found += [*_guarantee(run, epsilon), *_too_noisy(run), *_unconfirmed(dataset.to_confirm)]
        found += _blind_search(run)
    held_out = round((dataset.population or 0) * (1 - dataset.training_share))
    # A unit may have records of several classes, so only records are sure to be shared out.
    parts = 0 if dataset.unit else len(getattr(dataset, "classes", None) or ())
    parts, least = parts or 2 * bool(dataset.groups), experiment.evaluation.fairness.least_units
    if 0 < held_out < parts * least:
        evidence = f"about {held_out:,} units are held out, and {parts} groups need {least} each"
        found.append(Finding(SMALL_GROUP, evidence))
    return found


def by_kind(findings: Mapping[str, list[Finding]]) -> dict[Kind, dict[str, list[str]]]:
    """For each kind that was found, each piece of evidence with the experiments that have it."""
    kinds: dict[Kind, dict[str, list[str]]] = {kind: {} for kind in KINDS}
    for name, own in findings.items():
        for kind, evidence in own:
            kinds.setdefault(kind, {}).setdefault(evidence, []).append(name)
    return {kind: found for kind, found in kinds.items() if found}


def _guarantee(run: RunFacts, epsilon: float) -> Iterator[Finding]:
    if strength(epsilon) == "weak":
        odds = f"one unit may make an outcome {math.exp(epsilon):.2g} times as likely"
        yield Finding(WEAK, f"at epsilon {epsilon:g}, {odds}")
    elif strength(epsilon) == strength(math.inf):
        yield Finding(NO_GUARANTEE, f"at epsilon {epsilon:g}, treat it as you would the data")
    units = run.simulated_clients or run.population
    if units and run.delta and run.delta * units >= 1:
        yield Finding(LARGE_DELTA, f"delta is {run.delta:g}, among {units:,} units")


def _unconfirmed(keys: Sequence[str]) -> Iterator[Finding]:
    if keys:
        yield Finding(UNCONFIRMED, f"epsilon does not cover {', '.join(keys)}")


def _leak(result: Result) -> Iterator[Finding]:
    if (attack := result.membership) and (guarantee := result.run.guarantee):
        # Among few held-out units the true rate may be far above the one seen (Clopper-Pearson).
        accused = int(FALSE_POSITIVE_RATE * attack.others)
        found = attack.true_positive_rate.low or 0
        if found <= attack_ceiling(accused / max(attack.others, 1), *guarantee):
            return
        from scipy.special import betaincinv  # slow to load, and seldom needed

        most = attack_ceiling(betaincinv(accused + 1, attack.others - accused, 0.975), *guarantee)
        if found > most:
            share = f"it finds {attack.true_positive_rate.value:.1%} of the training units"
            yield Finding(LEAK, f"{share}, and epsilon allows {most:.1%}")


def _baseline(result: Result, twin: Result | None) -> Iterator[Finding]:
    best = result.report.best_baseline(result)
    if best is None or best.standing not in _UNBEATEN:
        return
    metric, of_twin = result.report.METRICS.headline, twin and twin.report.best_baseline(twin)
    own = metric.format(score.value if (score := score_of(result, metric)) else None)
    gap = "is worse than" if best.standing == "worse" else "is within the spread of"
    blameless = result.is_plain or (of_twin and of_twin.standing in _UNBEATEN)
    evidence = f"{metric.label} {own} {gap} {best.value} ({best.name.lower()})"
    yield Finding(UNTRAINED if blameless else BASELINE, evidence)


def _groups(result: Result, twin: Result | None) -> Iterator[Finding]:
    if small := [str(place) for place, is_small in places_of([result]).items() if is_small]:
        named = ", ".join(small[:_MOST_NAMED])
        more = f" and {len(small) - _MOST_NAMED} more" if small[_MOST_NAMED:] else ""
        yield Finding(SMALL_GROUP, f"{describe_small(result)}: {named}{more}")
    if not (result.is_private and result.fairness and (metric := result.group_metric).is_share):
        return
    worst, overall = worst_score(result), score_of(result, metric)
    if worst and overall and worst.high < _LEAST_OF_OVERALL * overall.value:
        evidence = (
            f"the worst group ({worst_name(result)}) has {metric.noun} {worst.value:.1%}, "
            f"against {overall.value:.1%} overall"
        )
        place, *others = {*worst_places(result)}
        if twin and place and not others and (without := group_score(twin, place)):
            evidence += f"; without privacy it has {without.value:.1%}"
        yield Finding(LEFT_BEHIND, evidence)


def _noise(result: Result) -> Iterator[Finding]:
    """Over T steps a steady signal grows by T, and the noise by its root."""
    free, costly = result.report.best_baseline(result), result.report.best_yardstick(result)
    if free and costly and free.standing == "better" and costly.standing != "worse":
        return  # near its best weights, a model that has learnt all it can has no signal left
    ratios = [each.signal_to_noise for each in result.diagnostics.blocks.blocks]
    best = max((ratio for ratio in ratios if ratio is not None), default=math.inf)
    steps = result.run.training.steps
    if (signal := best * math.sqrt(steps)) < _LEAST_SIGNAL:
        over = f"added up over {count(steps, result.run.terms.step)}"
        yield Finding(NOISE, f"{over}, the best block's signal is {signal:.0%} of its noise")
    else:
        yield from _too_noisy(result.run)


def _too_noisy(run: RunFacts) -> Iterator[Finding]:
    """The most signal there can be: every unit pulls the same way, at full length, at each step."""
    pull = run.expected_batch_size * math.sqrt(run.training.steps)
    if (signal := pull / noise_over_clip_norm(run)) < _LEAST_POSSIBLE_SIGNAL:
        yield Finding(
            NOISE,
            f"even if all units agreed, their signal would be only {signal:.3g} times the noise "
            f"on a single weight, where learning takes about {_LEAST_POSSIBLE_SIGNAL}",
        )


def _blind_search(run: RunFacts) -> Iterator[Finding]:
    if run.search and (error := run.search.score_error) > _MOST_SCORE_ERROR:
        yield Finding(BLIND_SEARCH, f"each score, from 0 to 1, has noise of about {error:g}")


def _clipping(result: Result) -> Iterator[Finding]:
    """Automatic clipping rescales every gradient by design, so it is left out."""
    gradients, terms = result.diagnostics.gradients, result.run.terms
    rate = gradients.get("clip_rate", 0)
    if rate >= _MOST_CLIPPED and result.run.clipping_rule != "automatic":
        lost = f"and lost {gradients['clip_severity']:.0%} of their length on average"
        yield Finding(CLIPPED, f"{rate:.1%} of {terms.gradient}s were clipped, {lost}")
