"""A workload's figures for each class and each declared group, and why a group does worse.

The causes that are measured are those of Xu and Chen, "Differential Privacy in Two-Layer Networks"
(2026): how large a group's gradients are, how hard they are clipped, and against what noise.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from dplib.data import Split, Splits
from dplib.data.groups import group_columns
from dplib.errors import InputError
from dplib.evaluation.bootstrap import ClusterBootstrap, Floats, Integers
from dplib.params.experiments import GroupSettings
from dplib.params.training import Federated
from dplib.privacy.clipping import Client, ClippedSum, Clipper, Style, Update
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.results.evaluation import (
    CLASS,
    Fairness,
    Gradients,
    Group,
    Grouping,
    MetricValues,
    Subset,
)
from dplib.results.metrics import Metric, group_metrics
from dplib.training.executor import sum_of_units
from dplib.training.federated import train_locally
from dplib.training.objective import Objective, Records

UNKNOWN, OTHER = "(unknown)", "(other)"

FEWEST_SHOWN = 5  # units; a rarer value could be as good as somebody's id, or a figure their own
_MOST_NAMED = 30


def group_names(splits: Splits, column: str) -> list[str]:
    """The column's common values in order, then OTHER for all the rest, then UNKNOWN."""
    tables = (rows_of(splits[split]) for split in ("train", "test"))
    pairs = pl.concat(table.select("unit", column).unique() for table in tables)
    counts = dict(pairs.unique().group_by(column).len().iter_rows())
    has_unknown = counts.pop("", 0) + counts.pop(UNKNOWN, 0)
    common = [name for name in counts if counts[name] >= FEWEST_SHOWN and name != OTHER]
    named = sorted(sorted(common, key=lambda name: (-counts[name], name))[:_MOST_NAMED])
    return named + [OTHER] * (len(named) < len(counts)) + [UNKNOWN] * bool(has_unknown)


def group_number(grouping: str, names: Sequence[str]) -> pl.Expr:
    """Each row's group, as a position in `names`."""
    if grouping == CLASS:
        return pl.col("label").cast(pl.Int64).alias("number")
    numbers = {name: number for number, name in enumerate(names)}
    values = pl.col(grouping).replace("", UNKNOWN).alias("number")
    return values.replace_strict(numbers, default=numbers.get(OTHER), return_dtype=pl.Int64)


def group_units(table: pl.DataFrame, grouping: str, names: Sequence[str]) -> list[pl.Series]:
    """For each group, the sorted units that have a record in it."""
    pairs = table.select("unit", "label" if grouping == CLASS else grouping).unique()
    pairs = pairs.select("unit", group_number(grouping, names)).unique().sort("unit")
    return [pairs["unit"].filter(pairs["number"] == number) for number in range(len(names))]


def rows_of(split: Split) -> pl.DataFrame:
    """The table of a split's units and groups, with a row for each record or for each series."""
    return split if isinstance(split, pl.DataFrame) else split.units


# sum(totals) / sum(counts) over one group's rows: as they are, then on each resample of its units.
Mean = Callable[[Floats, Floats], Floats]
Figures = Callable[[Mean], dict[str, Floats]]


class Groups:
    """The groups of the `scored` rows, which are resampled by their `units`."""

    def __init__(
        self,
        splits: Splits,
        scored: pl.DataFrame,
        units: Integers,
        settings: GroupSettings,
        seed: int,
        classes: Sequence[str] = (),
    ) -> None:
        self._units, self._least_units, self._seed = units, settings.least_units, seed
        train = rows_of(splits["train"])
        self._names = {CLASS: [*classes]} if classes else {}
        self._names |= {column: group_names(splits, column) for column in group_columns(train)}
        self.numbers: dict[str, Integers] = {}
        self._shares, everyone = {}, train["unit"].n_unique()
        for grouping, names in self._names.items():
            self.numbers[grouping] = scored.select(group_number(grouping, names)).to_numpy()[:, 0]
            members = group_units(train, grouping, names)
            self._shares[grouping] = [len(own) / everyone for own in members]

    def compare(self, metric: Metric, figures: Figures) -> Fairness:
        """Each group's `figures`, and who does worst by `metric`."""
        groupings = {}
        for grouping, names in self._names.items():
            numbers, shares = self.numbers[grouping], self._shares[grouping]
            groups = [
                Group(name=name, share=shares[n], **dict(self.describe(numbers == n, figures)))
                for n, name in enumerate(names)
            ]
            groupings[grouping] = _ranked(groups, metric)
        return Fairness(metric=metric.key, groupings=groupings)

    def describe(self, rows: NDArray[np.bool_], figures: Figures) -> Subset:
        """The figures of the rows in a mask."""
        units, estimates = len(np.unique(self._units[rows])), {}
        if units >= min(FEWEST_SHOWN, self._least_units):
            resampled = ClusterBootstrap(self._units[rows], self._seed)
            with np.errstate(divide="ignore", invalid="ignore"):
                found = figures(lambda totals, counts: resampled.means(totals[rows], counts[rows]))
            estimates = {figure: resampled.estimate(values) for figure, values in found.items()}
        return Subset(
            units=units,
            records=int(rows.sum()),
            too_small=units < self._least_units,
            figures=estimates,
        )


def headline(fairness: Fairness | None, metric: Metric) -> MetricValues:
    """The worst group of any grouping, and the widest gap within one."""
    if fairness is None:
        return {}
    groupings, (worst, gap) = fairness.groupings.values(), group_metrics(metric)
    values = [each.worst_value for each in groupings if each.worst_value is not None]
    return {
        worst.key: min(values, key=lambda value: metric.sign * value, default=None),
        gap.key: max((each.gap for each in groupings if each.gap is not None), default=None),
    }


def metric_names(metric: Metric, has_groups: bool) -> set[str]:
    """The keys of `headline`."""
    return {each.key for each in group_metrics(metric) if has_groups}


def _ranked(groups: list[Group], metric: Metric) -> Grouping:
    judged = {
        group.name: value
        for group in groups
        if not group.too_small and (value := group.figures[metric.key].value) is not None
    }
    worst = min(judged, key=lambda name: metric.sign * judged[name], default=None)
    gap = max(judged.values()) - min(judged.values()) if len(judged) > 1 else None
    return Grouping(groups=groups, worst=worst, worst_value=judged.get(worst or ""), gap=gap)


Place = tuple[str, int]  # a grouping, and a group's position in it

_FEATURE = "group:feature"


def sample_groups(train: Split, fairness: Fairness, units: int, seed: int) -> dict[Place, Split]:
    """For each group with more than a few training units, its rows of at most `units` units."""
    samples, random = {}, np.random.default_rng(seed)
    for grouping, found in fairness.groupings.items():
        names = [group.name for group in found.groups]
        for number, members in enumerate(group_units(rows_of(train), grouping, names)):
            if len(members) >= FEWEST_SHOWN:
                chosen = members[random.permutation(len(members))[:units]]
                rows = train.filter(pl.col("unit").is_in(chosen.implode()))
                samples[grouping, number] = rows.filter(group_number(grouping, names) == number)
    return samples


@dataclass(frozen=True)
class GradientMeter:
    """Measures units as a step of training does, and leaves the weights as they are."""

    style: Style
    federated: Federated | None
    device: torch.device
    microbatch_size: int

    def measure(
        self,
        objective_of: Callable[[Split], Objective],
        samples: Mapping[Place, Split],
        clip_norm: float,
    ) -> dict[Place, Gradients]:
        """The figures of each sample that has a finite gradient, for one model."""
        found, clipper = {}, None
        for place, table in samples.items():
            try:
                objective = objective_of(table)
            except InputError:  # as when all of a group's series are shorter than a window
                continue
            clipper = clipper or Clipper(
                objective.model.to(self.device),
                objective.loss_fn,
                objective.records.example_batch(),
                clip_norm=clip_norm,
                style="flat" if math.isinf(clip_norm) else self.style,
                ragged=objective.ragged,
            )
            if figures := _summary(self._clipped(clipper, objective.records)):
                found[place] = figures
        return found

    def _clipped(self, clipper: Clipper, records: Records) -> ClippedSum:
        stream, ids = SecretStream(b"groups"), records.unit_ids  # the same draws for every model
        rows = (*records.rows(np.arange(len(ids)), UnitDraws(stream, ids)), self.microbatch_size)

        def descend(client: Client) -> Update:
            assert self.federated
            return train_locally(client, self.federated, stream.child(client.unit))

        with stream.child("torch").seeding_torch(self.device):
            return sum_of_units(clipper, rows, self.federated, descend)


def add_gradients(
    fairness: Fairness, initial: Mapping[Place, Gradients], trained: Mapping[Place, Gradients]
) -> None:
    """Give each group its figures at both sets of weights."""
    for grouping, found in fairness.groupings.items():
        for number, group in enumerate(found.groups):
            group.initial_gradients = initial.get((grouping, number))
            group.trained_gradients = trained.get((grouping, number))


def add_ratios(fairness: Fairness, feature_norms: Mapping[str, float], noise_std: float) -> None:
    """Set each two-patch feature against `noise_std`, which is that on the averaged gradient."""
    for group in fairness.groupings[_FEATURE].groups:
        if group.name in feature_norms:
            ratio = group.feature_to_noise_ratio = feature_norms[group.name] / noise_std
            if gradients := group.trained_gradients:
                group.effective_ratio = group.share * gradients.clip_factor * ratio


def _summary(clipped: ClippedSum) -> Gradients | None:
    before, after = clipped.norms.norm(dim=1), (clipped.norms * clipped.weights).norm(dim=1)
    finite = before.isfinite()
    if not finite.any():
        return None
    return Gradients(
        units=int(finite.sum()),
        median_norm=float(before[finite].quantile(0.5)),
        clip_factor=float(torch.where(before == 0, 1, after / before)[finite].mean()),
    )
