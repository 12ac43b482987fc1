"""How well a model does, and when a difference is large enough to be called a win."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

from dplib.report.descriptions import number
from dplib.report.results import ExperimentResult

# The heading of each family's columns, by its key in metrics.json.
COLUMNS = {
    "series": {
        "rmse": "Forecast RMSE",
        "rmse_vs_mean_profile": "Against the mean profile",
        "crps": "CRPS",
    },
    "synthesis": {
        "auc": "Classifier AUC",
        "profile_error": "Profile error",
        "forecast_ratio": "Forecast RMSE ratio",
    },
    "generation": {"nll": "NLL", "bleu": "BLEU", "rouge_l": "ROUGE-L"},
    "classification": {"accuracy": "Accuracy", "nll": "NLL", "macro_f1": "Macro F1"},
}
METHODS = {
    "model": "This model",
    "untrained": "Untrained model",
    "untuned": "Untuned model",
    "gaussian": "Gaussian",
    "real": "Real homes",
    "seasonal_naive": "Seasonal naive",
    "mean_profile": "Mean profile",
    "interpolation": "Linear interpolation",
    "ridge": "Ridge, not private",
    "majority": "Majority class",
    "public_only": "Public rows only",
    "logistic": "Logistic, not private",
}
# These are written as percentages.
SHARES: tuple[str, ...] = ("accuracy", "adversarial_accuracy", "macro_f1")
SHARES += tuple(f"{each}_error" for each in ("profile", "p5", "p50", "p95", "total", "peak"))
_PLANNED_BY = ("profile", "total", "peak")

Standing = Literal["better", "no clear gap", "worse"]


class Score(NamedTuple):
    """A figure and its spread: one deviation between repeats, or else its 95% interval."""

    value: float
    low: float
    high: float


class Headline(NamedTuple):
    """The metric by which a family's models are ranked."""

    key: str
    label: str
    higher_is_better: bool

    def beats(self, one: Score, other: Score) -> bool:
        """Whether `one` is the better, and the two spreads do not even touch."""
        return one.low > other.high if self.higher_is_better else one.high < other.low

    def standing(self, own: Score | None, other: Score) -> Standing:
        """Where `own` stands. A model that diverged has no score, and is worse."""
        if own is None or self.beats(other, own):
            return "worse"
        return "better" if self.beats(own, other) else "no clear gap"

    def rank(self, score: Score) -> float:
        """Lowest for the best."""
        return -score.value if self.higher_is_better else score.value


HEADLINES = {
    # The ratio is paired, so its interval leaves out how much the held-out units differ.
    "series": Headline("rmse_vs_mean_profile", "RMSE over the mean profile's", False),
    "synthesis": Headline("auc", "AUC of telling synthetic from real", False),
    "generation": Headline("nll", "NLL in nats a token", False),
    "classification": Headline("accuracy", "accuracy", True),
}


def estimates(result: ExperimentResult) -> dict[str, Any]:
    """The first training's figure in each column, with its interval."""
    if result.family != "series":
        return result.scores["methods"]["model"]
    forecast = result.scores["tasks"]["forecast"]["methods"]
    return forecast["model"] | {"rmse_vs_mean_profile": forecast["mean_profile"]["rmse_ratio"]}


def headline_score(result: ExperimentResult) -> Score | None:
    """The model's headline figure over all its repeats. A model that diverged has none."""
    return score_of(result, HEADLINES[result.family].key)


def score_of(result: ExperimentResult, key: str) -> Score | None:
    """The figure in one column, over all the repeats."""
    mean, deviation = (result.metrics.get(f"{key}_{part}") for part in ("mean", "sd"))
    if mean is None or deviation is None:
        return _score(estimates(result)[key])
    return Score(mean, mean - deviation, mean + deviation)


def over_repeats(repeats: Sequence[Mapping[str, Any] | None]) -> Score | None:
    """A figure from its estimate in each repeat, provided that all have one."""
    scores = [score for each in repeats if each and (score := _score(each))]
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


def baselines(result: ExperimentResult) -> dict[str, Score]:
    """The headline figure of each method that needs no private training."""
    if result.family == "series":
        return {"mean_profile": Score(1.0, 1.0, 1.0)}
    key, methods = HEADLINES[result.family].key, result.scores["methods"]
    scores = {name: _score(figures[key]) for name, figures in methods.items() if name != "model"}
    return {name: score for name, score in scores.items() if score}


def standing(result: ExperimentResult, baseline: str) -> Standing:
    """Where the model stands against a baseline."""
    return HEADLINES[result.family].standing(headline_score(result), baselines(result)[baseline])


def describe_standings(result: ExperimentResult) -> str:
    """A classifier against each of its baselines, in one sentence."""
    phrases = {
        "better": "beats {}",
        "no clear gap": "does not beat {} by more than the spread",
        "worse": "is worse than {}",
    }
    names = {"majority": "the majority class", "public_only": "the public rows alone"}
    names["logistic"] = "a logistic regression without privacy"
    clauses = (
        phrases[standing(result, name)].format(f"{names[name]} ({score.value:.1%})")
        for name, score in baselines(result).items()
    )
    return f"It {', and '.join(clauses)}."


def describe_quality(result: ExperimentResult) -> str:
    """How well a model does, in one line."""
    metrics = result.metrics
    if result.family == "classification":
        accuracy = written(metrics["accuracy"], "accuracy")
        if deviation := written_deviation(result, "accuracy"):
            accuracy = f"{written(metrics['accuracy_mean'], 'accuracy')} {deviation} repeats"
        return f"Accuracy {accuracy}. {describe_standings(result)}"
    if result.family == "synthesis":
        errors = (written(metrics[f"{each}_error"], "peak_error") for each in _PLANNED_BY)
        return (
            "Off by {} in the mean profile, {} in weekly totals and {} in daily peaks; ".format(
                *errors
            )
            + f"told from real homes with AUC {number(metrics['auc'])} "
            f"(before tuning {number(metrics['untuned_auc'])})"
        )
    if result.family == "generation":
        return ", ".join(
            f"{label} {number(metrics[key])} (untuned {number(metrics[f'untuned_{key}'])})"
            for key, label in COLUMNS["generation"].items()
        )
    return (
        f"{result.scores['horizon']} forecast RMSE {number(metrics['rmse'])} "
        f"{result.scores['unit']}: {number(metrics['rmse_vs_seasonal_naive'])} of seasonal naive, "
        f"{number(metrics['rmse_vs_mean_profile'])} of the mean profile"
    )


def written(value: float | None, key: str | None = None) -> str:
    """A figure of the metric `key`."""
    return f"{value:.1%}" if key in SHARES and value is not None else number(value)


def written_spread(low: float, high: float, key: str | None) -> str:
    """Its two ends. A deviation may reach past 0 or 100%, where no share can lie."""
    if key in SHARES:
        return f"{100 * max(low, 0):.1f}\N{EN DASH}{100 * min(high, 1):.1f}"
    return f"{number(low)}\N{EN DASH}{number(high)}"


def written_gap(value: float, key: str) -> str:
    """The size of a difference. That of a share is in points."""
    return f"{100 * value:.1f} points" if key in SHARES else number(value)


def written_change(value: float, key: str) -> str:
    """A difference with its sign. That of a share is in points."""
    return f"{100 * value:+z.1f}" if key in SHARES else f"{value:+z.2g}"


def is_clear(change: Score, key: str) -> bool:
    """Whether a difference's spread leaves out zero, by enough to show when it is written."""
    nearest = max(change.low, -change.high)
    return nearest > 0 and float(written_change(nearest, key)) > 0


def written_deviation(result: ExperimentResult, key: str) -> str | None:
    """Like `± 0.4 in 3`, where the training was repeated. That of a share is in points."""
    if (deviation := result.metrics.get(f"{key}_sd")) is None:
        return None
    size = f"{100 * deviation:.1f}" if key in SHARES else f"{deviation:.2g}"
    return f"± {size} in {result.metrics['repeats']}"


def _score(estimate: Mapping[str, Any]) -> Score | None:
    if (value := estimate["value"]) is None:
        return None
    if None in (estimate["low"], estimate["high"]):  # too few held-out units to resample
        return Score(value, value, value)
    return Score(value, min(estimate["low"], value), max(estimate["high"], value))
