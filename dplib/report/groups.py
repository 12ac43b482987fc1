"""An experiment's figures by class and by group, over its repeats."""

from typing import NamedTuple

from dplib.evaluation.bootstrap import Estimate
from dplib.evaluation.fairness import Fairness, Group, Grouping, Part
from dplib.evaluation.groups import CLASS
from dplib.report.quality import SHARES, Score, over_repeats, written
from dplib.report.results import Arms, ExperimentResult

FIGURES = {
    "accuracy": "Accuracy",
    "rmse": "Forecast RMSE",
    "rmse_vs_seasonal_naive": "Against seasonal naive",
    "nll": "NLL",
    "untuned_nll": "Untuned NLL",
    "denoising_loss": "Denoising loss",
    "untuned_denoising_loss": "Before tuning",
    "adversarial_accuracy": "Under attack",
}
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


def metric_of(result: ExperimentResult) -> str:
    """The figure by which its groups are compared."""
    return result.fairness[0]["metric"]


def groups_in(repeat: Fairness) -> dict[Place, Group]:
    """Every group of every grouping."""
    groupings = repeat["groupings"].items()
    return {Place(key, each["name"]): each for key, found in groupings for each in found["groups"]}


def places_of(arms: Arms) -> dict[Place, bool]:
    """Each group that one of the arms has, and whether it is too small to judge in any."""
    places: dict[Place, bool] = {}
    for repeat in (arm.fairness[0] for arm in arms if arm.fairness):
        for place, group in groups_in(repeat).items():
            places[place] = places.get(place, False) or group["too_small"]
    return places


def telling_places(arms: Arms) -> list[Place]:
    """The groups that can be judged in one grouping: the first declared, or else the classes."""
    judged = [place for place, too_small in places_of(arms).items() if not too_small]
    chosen = next((place.grouping for place in judged if place.grouping != CLASS), CLASS)
    return [place for place in judged if place.grouping == chosen]


def figure_of(part: Part, key: str) -> Estimate:
    """A group's figure, unless it has none or too few of its records were attacked to resample."""
    found = part["figures"].get(key)
    if found is None or (key == "adversarial_accuracy" and found["low"] is None):
        return Estimate(value=None, low=None, high=None)
    return found


def group_score(result: ExperimentResult, place: Place, key: str | None = None) -> Score | None:
    """A group's figure, by default the one by which groups are compared."""
    key, found = key or metric_of(result), [groups_in(each).get(place) for each in result.fairness]
    if (score := over_repeats([each and figure_of(each, key) for each in found])) is None:
        return None
    high = min(score.high, 1) if key in SHARES else score.high
    return Score(score.value, max(score.low, 0), high)


def gap_is_clear(found: Grouping, metric: str) -> bool:
    """Whether the intervals of the best group and the worst are apart."""
    judged = (each for each in found["groups"] if not each["too_small"])
    scores = sorted(filter(None, (over_repeats([figure_of(each, metric)]) for each in judged)))
    return scores[0].high < scores[-1].low


def worst_in(repeat: Fairness) -> Place | None:
    """Who does worst in any grouping, among those who can be judged."""
    values = {
        Place(key, found["worst"]): found["worst_value"] or 0.0
        for key, found in repeat["groupings"].items()
        if found["worst"] is not None
    }
    sign = sign_of(repeat["metric"])
    return min(values, key=lambda place: sign * values[place], default=None)


def worst_score(result: ExperimentResult) -> Score | None:
    """The figure of each repeat's own worst group."""
    found = [(place := worst_in(each)) and groups_in(each)[place] for each in result.fairness]
    return over_repeats([each["figures"][metric_of(result)] if each else None for each in found])


def worst_name(result: ExperimentResult) -> str:
    """The worst group, if there is one and the repeats agree on it."""
    gaps = {found["gap"] for repeat in result.fairness for found in repeat["groupings"].values()}
    if gaps - {None} == {0}:
        return "all alike"
    places = {place for repeat in result.fairness if (place := worst_in(repeat))}
    return "varies" if len(places) > 1 else "".join(map(str, places))


def sign_of(metric: str) -> int:
    """1 where more of the metric is better, and -1 where less is."""
    return 1 if metric == "accuracy" else -1


def axis_label(result: ExperimentResult) -> str:
    """The metric with its unit."""
    if (metric := metric_of(result)) == "rmse":
        return f"forecast RMSE in {result.scores['unit']}"
    return "NLL in nats a token" if metric == "nll" else metric.replace("_", " ")


def describe_worst(result: ExperimentResult) -> str:
    """The worst group in one line, as a mean over the repeats."""
    if (worst := worst_score(result)) is None:
        return "No group is large enough to judge"
    value = written(worst.value, metric_of(result))
    return f"Worst group ({worst_name(result)}): {axis_label(result)} {value}"
