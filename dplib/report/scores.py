"""An experiment's figures over its repeats: overall, by group and under attack.

Each figure has a spread, and a difference counts as a win only where the spreads do not overlap.
"""

from collections.abc import Sequence
from decimal import Decimal
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from dplib.report.results import Arms, Result
from dplib.results.evaluation import (
    CLASS,
    Curve,
    Estimate,
    Fairness,
    Group,
    Grouping,
    Robustness,
    Subset,
)
from dplib.results.metrics import Metric

Standing = Literal["better", "no clear gap", "worse"]
# A gain that is too small to call a win; and labels that gain nothing, from risks that do.
Verdict = Standing | Literal["far short", "ranks better"]


class Score(NamedTuple):
    """A figure and its spread: one deviation between repeats, or else its 95% interval."""

    value: float
    low: float
    high: float


class Comparison(NamedTuple):
    """Another method's headline figure, and where the model stands against it."""

    name: str
    value: str
    standing: Verdict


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
        return as_score(result.scores.methods["model"].get(metric.key))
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
    plain = f"{Decimal(f'{deviation:.2g}'):f}"  # never with an exponent
    size = f"{100 * deviation:.1f}" if metric.is_share else plain
    return f"± {size} in {result.metrics['repeats']:g}"


TAIL = {"lowest_tenth": "Hardest tenth", "rest": "The rest"}


class Place(NamedTuple):
    """Where a group is in fairness.json."""

    grouping: str
    name: str

    def __str__(self) -> str:
        title = title_of(self.grouping)
        return self.name if self.name.startswith(f"{title} ") else f"{title}: {self.name}"


def title_of(grouping: str) -> str:
    """`class`, or the name of a group column."""
    return grouping.removeprefix("group:")


def groups_in(repeat: Fairness) -> dict[Place, Group]:
    """Every group of every grouping."""
    groupings = repeat.groupings.items()
    return {Place(key, each.name): each for key, found in groupings for each in found.groups}


def places_of(arms: Arms) -> dict[Place, bool]:
    """Each group that one of the arms has, and whether it is too small to judge in any."""
    places: dict[Place, bool] = {}
    for repeat in (arm.fairness[0] for arm in arms if arm.fairness):
        for place, group in groups_in(repeat).items():
            places[place] = places.get(place, False) or group.too_small
    return places


def judged_places(arms: Arms) -> list[Place]:
    """The groups that can be judged in one grouping: the first declared, or else the classes."""
    judged = [place for place, too_small in places_of(arms).items() if not too_small]
    chosen = next((place.grouping for place in judged if place.grouping != CLASS), CLASS)
    return [place for place in judged if place.grouping == chosen]


def figure_of(subset: Subset, metric: Metric) -> Estimate:
    """A group's figure, unless it has none or too few of its records were attacked to resample."""
    found = subset.figures.get(metric.key)
    if found is None or (metric.is_adversarial and found.low is None):
        return Estimate(value=None)
    return found


def group_score(result: Result, place: Place, metric: Metric | None = None) -> Score | None:
    """A group's figure, by default in the metric by which groups are compared."""
    metric = metric or result.group_metric
    found = (groups_in(repeat).get(place) for repeat in result.fairness)
    if (score := over_repeats([figure_of(x, metric) if x else None for x in found])) is None:
        return None
    high = min(score.high, 1) if metric.is_share else score.high
    return Score(score.value, max(score.low, 0), high)


def gap_is_clear(grouping: Grouping, metric: Metric) -> bool:
    """Whether the intervals of the best group and the worst are apart."""
    judged = (each for each in grouping.groups if not each.too_small)
    scores = sorted(filter(None, (as_score(figure_of(each, metric)) for each in judged)))
    return scores[0].high < scores[-1].low


def worst_places(result: Result) -> list[Place | None]:
    """In each repeat, who does worst in any grouping, among those who can be judged."""

    def worst_in(repeat: Fairness) -> Place | None:
        values = {
            Place(key, found.worst): result.group_metric.sign * (found.worst_value or 0.0)
            for key, found in repeat.groupings.items()
            if found.worst is not None
        }
        return min(values, key=values.__getitem__, default=None)

    return [worst_in(repeat) for repeat in result.fairness]


def worst_score(result: Result) -> Score | None:
    """The figure of each repeat's own worst group."""
    worst = zip(result.fairness, worst_places(result), strict=True)
    return over_repeats([at and groups_in(each)[at].figures[each.metric] for each, at in worst])


def worst_name(result: Result) -> str:
    """The worst group, if there is one and the repeats agree on it."""
    gaps = {found.gap for repeat in result.fairness for found in repeat.groupings.values()}
    if gaps - {None} == {0}:
        return "all alike"
    places = {*filter(None, worst_places(result))}
    return "varies" if len(places) > 1 else "".join(map(str, places))


def describe_worst(result: Result) -> str:
    """The worst group in one line, as a mean over the repeats."""
    if (worst := worst_score(result)) is None:
        return "No group is large enough to judge"
    label, value = result.axis_label(result.group_metric), result.group_metric.format(worst.value)
    return f"Worst group ({worst_name(result)}): {label} {value}" + (
        f"; {small}" if (small := describe_small(result)) else ""
    )


def describe_small(result: Result) -> str | None:
    """How many classes and groups have no say in the worst group, if any."""
    small = [*places_of([result]).values()]
    return f"{sum(small)} of {len(small)} groups too small to judge" if any(small) else None


def attacked_score(result: Result) -> Score | None:
    """The metric under PGD in l-infinity, at the radius of the settings."""
    curves = map(_main_curve, result.robustness)
    return over_repeats([each.at_radius if each else None for each in curves])


def clean_score(result: Result) -> Score | None:
    """The metric on the attacked records, as they are."""
    return over_repeats([each.clean for each in result.robustness])


def describe_attack(result: Result) -> str:
    """The attack in one line, as a mean over the repeats."""
    if (curve := _main_curve(result.robustness[0])) is None:
        return f"Not attacked: {result.robustness[0].reason}"
    metric, scores = result.attack_metric, (attacked_score(result), clean_score(result))
    attacked, clean = (metric.format(score.value if score else None) for score in scores)
    return (
        f"Under attack (PGD, l-infinity radius {curve.radius:.3g}): {metric.noun} "
        f"{attacked}, from {clean}"
    )


def _main_curve(repeat: Robustness) -> Curve | None:
    return {(each.attack, each.norm): each for each in repeat.curves}.get(("pgd", "linf"))
