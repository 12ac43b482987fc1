"""An experiment's headline figures under attack."""

from dplib.evaluation.bootstrap import Estimate
from dplib.evaluation.robustness import HEADLINE, Curve, Robustness
from dplib.report.quality import Score, over_repeats, written
from dplib.report.results import ExperimentResult

NORMS = {"linf": "l-infinity", "l2": "l2"}
ATTACKS = {"pgd": "PGD", "fgsm": "FGSM", "random": "Random change"}
METRICS = {"accuracy": "accuracy", "rmse": "forecast RMSE"}

_UNITS = {"images": "pixel ranges", "table": "shares of each number's range"}


def attacked_score(result: ExperimentResult) -> Score | None:
    """The metric under PGD in l-infinity, at the radius of the settings."""
    curves = map(_headline_curve, result.robustness)
    points: list[Estimate | None] = [each and each["points"][HEADLINE] for each in curves]
    return over_repeats(points)


def clean_score(result: ExperimentResult) -> Score | None:
    """The metric on the attacked records, as they are."""
    return over_repeats([each["clean"] for each in result.robustness])


def radius_unit(result: ExperimentResult) -> str:
    """What a radius is measured in."""
    if result.family == "series":
        return "standard deviations of the window"
    return _UNITS.get(result.settings["data.kind"], "the input's units")


def describe_attack(result: ExperimentResult) -> str:
    """The attack in one line, as a mean over the repeats."""
    first = result.robustness[0]
    if (curve := _headline_curve(first)) is None:
        return f"Not attacked: {first['reason']}"
    metric, scores = first["metric"], (attacked_score(result), clean_score(result))
    attacked, clean = (written(score.value if score else None, metric) for score in scores)
    return (
        f"Under attack (PGD, l-infinity radius {curve['radius']:.3g}): {METRICS[metric]} "
        f"{attacked}, from {clean}"
    )


def _headline_curve(repeat: Robustness) -> Curve | None:
    return {(each["attack"], each["norm"]): each for each in repeat["curves"]}.get(("pgd", "linf"))
