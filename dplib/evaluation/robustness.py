"""A metric under attack, against the attack's radius."""

from collections.abc import Iterable

from dplib.results.evaluation import (
    RADIUS_MULTIPLES,
    Attack,
    Curve,
    Estimate,
    MetricValues,
    Norm,
    Point,
    Robustness,
)
from dplib.results.metrics import Metric, attack_metrics


def curve(norm: Norm, attack: Attack, radius: float, estimates: Iterable[Estimate]) -> Curve:
    """A curve from the estimate at each of `RADIUS_MULTIPLES`."""
    pairs = zip(RADIUS_MULTIPLES, estimates, strict=True)
    points = [Point(radius=multiple * radius, **dict(estimate)) for multiple, estimate in pairs]
    return Curve(norm=norm, attack=attack, radius=radius, points=points)


def headline(robustness: Robustness | None, metric: Metric) -> MetricValues:
    """The metric on the attacked records: as they are, and under PGD in each norm."""
    if robustness is None:
        return {}
    keys, curves = _keys(metric), (each for each in robustness.curves if each.attack == "pgd")
    attacked = {keys[each.norm]: each.at_radius.value for each in curves}
    return {keys["clean"]: robustness.clean.value} | attacked


def metric_names(metric: Metric, norms: Iterable[Norm]) -> set[str]:
    """The keys of `headline`, for a model that has a gradient."""
    return {_keys(metric)[each] for each in ("clean", *norms)}


def _keys(metric: Metric) -> dict[str, str]:
    clean, linf, l2 = attack_metrics(metric)
    return {"clean": clean.key, "linf": linf.key, "l2": l2.key}
