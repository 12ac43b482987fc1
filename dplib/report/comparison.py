"""A model against the two things that a reader would use in its place: a baseline and its twin."""

from typing import NamedTuple

from dplib.report.differences import differing
from dplib.report.quality import (
    COLUMNS,
    HEADLINES,
    METHODS,
    Score,
    Standing,
    baselines,
    headline_score,
    over_repeats,
    score_of,
    standing,
    written,
)
from dplib.report.results import Arms, ExperimentResult

# The real homes, and fits to the private records without noise: none of them could be released.
_YARDSTICKS = {"real", "ridge", "logistic"}


class Comparison(NamedTuple):
    """Another method's main figure, and where the model stands against it."""

    name: str
    value: str
    standing: Standing


def main_key(result: ExperimentResult) -> str:
    """The one metric that a summary gives."""
    return next(iter(COLUMNS[result.family]))


def twin_of(result: ExperimentResult, experiments: Arms) -> ExperimentResult | None:
    """The same model on the same data without privacy: if possible plain, and with its clients."""
    twins = (
        other
        for other in experiments
        if result.is_private and not other.is_private
        if (other.dataset, other.run["config"]) == (result.dataset, result.run["config"])
    )

    def distance(twin: ExperimentResult) -> tuple[bool, bool, int]:
        other_clients = twin.run.get("federated") != result.run.get("federated")
        return twin.only_clips, other_clients, len(differing([result, twin]))

    return min(twins, key=distance, default=None)


def against_twin(result: ExperimentResult, twin: ExperimentResult) -> Comparison | None:
    """What privacy cost. A twin that diverged says nothing of that."""
    key, other = main_key(twin), headline_score(twin)
    if other is None or (figure := score_of(twin, key)) is None:
        return None
    found = HEADLINES[result.family].standing(headline_score(result), other)
    return Comparison(twin.name, written(figure.value, key), found)


def best_baseline(result: ExperimentResult) -> Comparison | None:
    """The best of the simple methods that could be used in the model's place."""
    if result.family == "series":
        return _best_forecast(result)
    scores = {name: score for name, score in baselines(result).items() if name not in _YARDSTICKS}
    if not scores:
        return None
    headline = HEADLINES[result.family]
    best = min(scores, key=lambda name: headline.rank(scores[name]))
    return Comparison(
        METHODS[best], written(scores[best].value, headline.key), standing(result, best)
    )


def _best_forecast(result: ExperimentResult) -> Comparison | None:
    methods = result.scores["tasks"]["forecast"]["methods"]
    errors = {
        name: error
        for name, figures in methods.items()
        if name not in {"model", *_YARDSTICKS} and (error := figures["rmse"]["value"]) is not None
    }
    if not errors:
        return None
    best = min(errors, key=errors.__getitem__)
    # Both are scored on the same windows, so how much the held-out units differ is left out.
    if "rmse_sd" in result.metrics or not errors[best]:
        own, other = score_of(result, "rmse"), errors[best]
    else:
        own, other = over_repeats([methods[best]["rmse_ratio"]]), 1.0
    found = HEADLINES["series"].standing(own, Score(other, other, other))
    name = "Last reading" if best == "interpolation" else METHODS[best]
    return Comparison(name, written(errors[best]), found)
