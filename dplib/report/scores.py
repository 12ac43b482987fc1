"""A figure with its spread, and when a difference is large enough to be called a win."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from dplib.report.results import Result
from dplib.results.evaluation import Estimate
from dplib.results.metrics import Metric

Standing = Literal["better", "no clear gap", "worse"]


class Score(NamedTuple):
    """A figure and its spread: one deviation between repeats, or else its 95% interval."""

    value: float
    low: float
    high: float


class Comparison(NamedTuple):
    """Another method's headline figure, and where the model stands against it."""

    name: str
    value: str
    standing: Standing


def beats(metric: Metric, one: Score, other: Score) -> bool:
    """Whether `one` is the better, and the two spreads do not even touch."""
    return one.low > other.high if metric.higher_is_better else one.high < other.low


def standing(metric: Metric, own: Score | None, other: Score) -> Standing:
    """Where `own` stands. A model that diverged has no score, and is worse."""
    if own is None or beats(metric, other, own):
        return "worse"
    return "better" if beats(metric, own, other) else "no clear gap"


def score_of(result: Result, metric: Metric) -> Score | None:
    """The model's figure over all its repeats. A model that diverged has none."""
    mean, deviation = (result.metrics.get(f"{metric.key}_{part}") for part in ("mean", "sd"))
    if mean is None or deviation is None:
        return as_score(result.scores.methods["model"][metric.key])
    return Score(mean, mean - deviation, mean + deviation)


def ranking_score(result: Result) -> Score | None:
    """The figure by which the model is compared with others."""
    return score_of(result, result.report.METRICS.ranking)


def as_score(estimate: Estimate | None) -> Score | None:
    """One training's figure. With too few held-out units to resample, it has no spread."""
    if estimate is None or (value := estimate.value) is None:
        return None
    if estimate.low is None or estimate.high is None:
        return Score(value, value, value)
    return Score(value, min(estimate.low, value), max(estimate.high, value))


def over_repeats(repeats: Sequence[Estimate | None]) -> Score | None:
    """A figure from its estimate in each repeat, provided that all have one."""
    scores = [score for each in repeats if (score := as_score(each))]
    if len(scores) != len(repeats) or len(scores) < 2:
        return scores[0] if len(scores) == len(repeats) == 1 else None
    values = [score.value for score in scores]
    mean, deviation = fmean(values), stdev(values)
    return Score(mean, mean - deviation, mean + deviation)


def minus(one: Score | None, other: Score | None, sign: int = 1) -> Score | None:
    """`sign * (one - other)`, whose spread leaves out zero only where theirs do not overlap."""
    if one is None or other is None:
        return None
    one, other = (one, other) if sign > 0 else (other, one)
    return Score(one.value - other.value, one.low - other.high, one.high - other.low)


def is_clear(change: Score, metric: Metric) -> bool:
    """Whether a difference's spread leaves out zero, by enough to show when it is written."""
    nearest = max(change.low, -change.high)
    return nearest > 0 and float(metric.format_change(nearest)) > 0


def format_deviation(result: Result, metric: Metric) -> str | None:
    """Like `± 0.4 in 3`, where the training was repeated. That of a share is in points."""
    if (deviation := result.metrics.get(f"{metric.key}_sd")) is None:
        return None
    size = f"{100 * deviation:.1f}" if metric.is_share else f"{deviation:.2g}"
    return f"± {size} in {result.metrics['repeats']:g}"
