"""A metric under attack, against the attack's radius.

robustness.json is a list with one `Robustness` for each repeat, or null where nothing is attacked.
"""

from collections.abc import Iterable
from typing import Literal, TypedDict

from dplib.evaluation.bootstrap import Estimate

MULTIPLES = (0.5, 1, 2, 4)  # of the radius in the settings
HEADLINE = MULTIPLES.index(1)

Norm = Literal["linf", "l2"]
Attack = Literal["pgd", "fgsm", "random"]


class Point(Estimate):
    """The metric at one radius."""

    radius: float  # in the input's units or, for series, in each window's standard deviations


class Curve(TypedDict):
    """Classifiers have `pgd` and `fgsm` in both norms, and series `pgd` and `random` in `linf`."""

    norm: Norm
    attack: Attack
    radius: float  # the point that metrics.json quotes
    points: list[Point]


class Robustness(TypedDict):
    """One repeat. Every repeat is attacked on the same records."""

    metric: str  # accuracy or rmse
    records: int  # attacked records or windows
    clean: Estimate  # on those same records
    curves: list[Curve]
    reason: str | None  # why there are no curves


def curve(norm: Norm, attack: Attack, radius: float, estimates: Iterable[Estimate]) -> Curve:
    """From the estimate at each of MULTIPLES."""
    pairs = zip(MULTIPLES, estimates, strict=True)
    points = [Point(radius=multiple * radius, **estimate) for multiple, estimate in pairs]
    return Curve(norm=norm, attack=attack, radius=radius, points=points)


def headline(robustness: Robustness | None) -> dict[str, float | None]:
    """The metric on the attacked records: as they are, and under PGD in each norm."""
    if robustness is None:
        return {}
    metric = robustness["metric"]
    return {f"clean_{metric}": robustness["clean"]["value"]} | {
        _name(metric, each["norm"]): each["points"][HEADLINE]["value"]
        for each in robustness["curves"]
        if each["attack"] == "pgd"
    }


def metric_names(metric: str, norms: Iterable[Norm]) -> set[str]:
    """The keys of `headline`, for a model that has a gradient."""
    return {f"clean_{metric}", *(_name(metric, norm) for norm in norms)}


def _name(metric: str, norm: Norm) -> str:
    return f"adversarial_{metric}" + ("_l2" if norm == "l2" else "")
