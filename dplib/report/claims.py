"""Judge a claim by the paired differences between the repeats of its two experiments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Literal

from dplib.params.claims import Claim
from dplib.report.results import Arms, Result
from dplib.report.scores import TAIL, Score
from dplib.results.diagnostics import GRADIENT_METRICS
from dplib.results.evaluation import Fairness
from dplib.results.metrics import Metric

Verdict = Literal["reproduced", "smaller than claimed", "absent", "reversed", "inconclusive"]


@dataclass(frozen=True)
class Judgement:
    """`differences` and `interval` are in the terms of the claimed change."""

    name: str
    claim: Claim
    metric: Metric
    verdict: Verdict = "inconclusive"
    reason: str | None = None  # why it is inconclusive
    means: Sequence[float] = ()  # of the arm, and of the control
    differences: Sequence[float] = ()
    interval: Score | None = None

    def format(self, change: float) -> str:
        """A change with its sign, on which a verdict may turn however small the change is."""
        is_relative = self.claim.change.is_relative
        if not (is_relative or self.metric.is_share):
            return self.metric.format_change(change)
        size = change if is_relative else 100 * change
        return f"{size:+.{1 if round(size, 1) else 2}f}" + "%" * is_relative

    def describe(self) -> str:
        """The verdict and its figures, in a line."""
        verdict = f"{self.verdict}, since {self.reason}" if self.reason else self.verdict
        if not self.interval:
            return f"{verdict}."
        value, low, high = map(self.format, self.interval)
        claimed = self.format(self.claim.change.size)
        points = " in points" * (self.metric.is_share and not self.claim.change.is_relative)
        figures = f"{value} ({low} to {high}){points}, against a claimed {claimed}"
        return f"{verdict}. {self.metric.label}: {figures}."


def judge_claims(claims: Mapping[str, Claim], experiments: Arms) -> list[Judgement]:
    """A judgement of each claim whose experiments have both finished."""
    results = {each.name: each for each in experiments}
    return [
        judge(name, claim, results[claim.arm], results[claim.control])
        for name, claim in claims.items()
        if {claim.arm, claim.control} <= results.keys()
    ]


def judge(name: str, claim: Claim, arm: Result, control: Result) -> Judgement:
    """Pair each repeat of the arm with the same repeat of the control."""
    metric = (arm.report.METRICS | GRADIENT_METRICS)[claim.metric]
    own, other = (figures_of(result, metric, claim.long_tail) for result in (arm, control))
    if claim.long_tail:
        metric = replace(metric, label=f"{metric.label} of the long tail, less the rest's")
    if len(differences := paired_differences(own, other, claim.change.is_relative)) < 2:
        return Judgement(name, claim, metric, reason="some training has no such figure")
    interval = t_interval(differences)
    verdict, reason = verdict_of(interval, claim.change.size), None
    if not any(each.report.beats_baselines(each, metric) for each in (arm, control)):
        verdict, reason = "inconclusive", "neither model beats the simple baselines"
    elif verdict == "inconclusive":
        reason = "the interval is too wide"
    means = fmean(own), fmean(other)
    return Judgement(name, claim, metric, verdict, reason, means, differences, interval)


def paired_differences(own: list[float], other: list[float], is_relative: bool) -> list[float]:
    """As they are, or in percent of the other's mean. Figures that do not pair up have none."""
    if not len(own) == len(other) > 0 or (is_relative and not fmean(other)):
        return []
    scale = 100 / abs(fmean(other)) if is_relative else 1
    return [scale * (one - two) for one, two in zip(own, other, strict=True)]


def t_interval(differences: Sequence[float]) -> Score:
    """The mean, and its 95% interval by Student's t."""
    from scipy.special import stdtrit

    mean, pairs = fmean(differences), len(differences)
    margin = float(stdtrit(pairs - 1, 0.975)) * stdev(differences) / math.sqrt(pairs)
    return Score(mean, mean - margin, mean + margin)


def verdict_of(interval: Score, claimed: float) -> Verdict:
    """An interval counts only if it leaves out half the claim, or is narrow enough to have."""
    low, high = sorted(end / claimed for end in (interval.low, interval.high))
    if high < 0:
        return "reversed"
    if low <= 0:
        return "absent" if high < 0.5 else "inconclusive"
    if high < 1:
        return "smaller than claimed"
    return "reproduced" if low >= 0.5 or high - low <= 1 else "inconclusive"


def figures_of(result: Result, metric: Metric, long_tail: bool = False) -> list[float]:
    """One for each repeat. Leaving out only those that diverged would flatter the arm."""
    figures = [each.get(metric.key) for each in result.scores.repeats]
    if long_tail:
        figures = [_tail_gap(each, metric.key) for each in result.fairness]
    elif metric.key in GRADIENT_METRICS:
        figures = [result.diagnostics.of_repeat(metric.key, each) for each in range(len(figures))]
    return [] if None in figures else figures


def _tail_gap(repeat: Fairness, key: str) -> float | None:
    parts = (repeat.long_tail.get(name) for name in TAIL)
    tail, rest = (
        part.figures[key].value if part and key in part.figures else None for part in parts
    )
    return None if tail is None or rest is None else tail - rest
