"""A workload's figures for each class and each declared group, whatever the figures are.

fairness.json is a list with one `Fairness` for each repeat, or null where there are no groups.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from dplib.evaluation.bootstrap import ClusterBootstrap, Estimate, Floats, Integers
from dplib.evaluation.groups import (
    CLASS,
    FEWEST_SHOWN,
    group_columns,
    group_names,
    group_number,
    group_units,
)
from dplib.params.evaluation import GroupSettings

if TYPE_CHECKING:
    import polars as pl

    from dplib.workloads.base import Splits  # which loads torch

# sum(totals) / sum(counts) over one group's rows: as they are, then on each resample of its units.
Mean = Callable[[Floats, Floats], Floats]
Figures = Callable[[Mean], dict[str, Floats]]


class Gradients(TypedDict):
    """Of a sample of a group's training units, at one set of weights."""

    units: int
    median_norm: float  # before clipping
    clip_factor: float  # the mean of the norm after clipping over that before


class Part(TypedDict):
    """Some of the held-out data."""

    units: int
    records: int  # scored records or windows
    too_small: bool  # to judge: it has no say in the worst group, the gap or the parities
    # Classifiers: accuracy, nll and, if attacked, adversarial_accuracy. Generation: nll and
    # untuned_nll. Series: rmse, seasonal_naive_rmse, rmse_vs_seasonal_naive. Empty for a few units.
    figures: dict[str, Estimate]


class Group(Part):
    """One class, or one value of a group column."""

    name: str
    share: float  # of the training units, those with a record in it
    initial_gradients: NotRequired[Gradients | None]
    trained_gradients: NotRequired[Gradients | None]
    # These two are for two-patch data under noise.
    feature_to_noise_ratio: NotRequired[float]
    effective_ratio: NotRequired[float]  # share * trained clip factor * feature_to_noise_ratio


class Grouping(TypedDict):
    """The groups of one column. A figure is None with too few groups that can be judged."""

    groups: list[Group]
    worst: str | None  # a group's name
    worst_value: float | None
    gap: float | None  # between the best group and the worst
    # These two are for a classifier's declared groups.
    demographic_parity: NotRequired[float | None]
    equalized_odds: NotRequired[float | None]


class Fairness(TypedDict):
    """One repeat. Every repeat has the same groups in the same order, on the same records."""

    metric: str  # the figure that decides the worst group: accuracy, rmse or nll
    groupings: dict[str, Grouping]  # "class" and each "group:NAME"
    long_tail: NotRequired[dict[str, Part]]  # of images and tables: "lowest_tenth" and "rest"


class Groups:
    """The groups of the `scored` rows, which are resampled by their `units`."""

    def __init__(
        self,
        splits: "Splits",
        scored: "pl.DataFrame",
        units: Integers,
        settings: GroupSettings,
        seed: int,
        classes: Sequence[str] = (),
    ) -> None:
        self._units, self._least_units, self._seed = units, settings.least_units, seed
        train = splits["train"]
        self._names = {CLASS: [*classes]} if classes else {}
        self._names |= {column: group_names(splits, column) for column in group_columns(train)}
        self.numbers: dict[str, Integers] = {}
        self._shares, everyone = {}, train["unit"].n_unique()
        for grouping, names in self._names.items():
            self.numbers[grouping] = scored.select(group_number(grouping, names)).to_numpy()[:, 0]
            members = group_units(train, grouping, names)
            self._shares[grouping] = [len(own) / everyone for own in members]

    def compare(self, metric: str, figures: Figures) -> Fairness:
        """Each group's `figures`, and who does worst by `metric`."""
        groupings = {}
        for grouping, names in self._names.items():
            numbers, shares = self.numbers[grouping], self._shares[grouping]
            groups = [
                Group(name=name, share=shares[number], **self.describe(numbers == number, figures))
                for number, name in enumerate(names)
            ]
            groupings[grouping] = _ranked(groups, metric)
        return Fairness(metric=metric, groupings=groupings)

    def describe(self, rows: NDArray[np.bool_], figures: Figures) -> Part:
        """The figures of the rows in a mask."""
        units, estimates = len(np.unique(self._units[rows])), {}
        if units >= min(FEWEST_SHOWN, self._least_units):
            resampled = ClusterBootstrap(self._units[rows], self._seed)
            with np.errstate(divide="ignore", invalid="ignore"):
                found = figures(lambda totals, counts: resampled.means(totals[rows], counts[rows]))
            estimates = {figure: resampled.estimate(values) for figure, values in found.items()}
        return Part(
            units=units,
            records=int(rows.sum()),
            too_small=units < self._least_units,
            figures=estimates,
        )


def headline(fairness: Fairness | None) -> dict[str, float | None]:
    """The worst group of any grouping, and the widest gap within one."""
    if fairness is None:
        return {}
    metric, groupings = fairness["metric"], fairness["groupings"].values()
    worst = [value for each in groupings if (value := each["worst_value"]) is not None]
    gaps = [gap for each in groupings if (gap := each["gap"]) is not None]
    return {
        f"worst_group_{metric}": _worst(metric)(worst, default=None),
        "group_gap": max(gaps, default=None),
    }


def metric_names(metric: str, has_groups: bool) -> set[str]:
    """The keys of `headline`."""
    return {f"worst_group_{metric}", "group_gap"} if has_groups else set()


def _ranked(groups: list[Group], metric: str) -> Grouping:
    judged = {
        group["name"]: value
        for group in groups
        if not group["too_small"] and (value := group["figures"][metric]["value"]) is not None
    }
    worst = _worst(metric)(judged, key=judged.get, default=None)
    gap = max(judged.values()) - min(judged.values()) if len(judged) > 1 else None
    return Grouping(groups=groups, worst=worst, worst_value=judged.get(worst), gap=gap)


def _worst(metric: str) -> Callable:
    return min if metric == "accuracy" else max
