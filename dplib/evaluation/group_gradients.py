"""Why a group pays: how large its gradients are, how hard they are clipped, and against what noise.

The three causes are those of Xu and Chen, "Differential Privacy in Two-Layer Networks" (2026).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from dplib.data import Split
from dplib.errors import InputError
from dplib.evaluation.fairness import FEWEST_SHOWN, group_number, group_units, rows_of
from dplib.params.training import Federated
from dplib.privacy.clipping import Client, ClippedSum, Clipper, Style, Update
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.results.evaluation import Fairness, Gradients
from dplib.training.executor import sum_of_units
from dplib.training.federated import train_locally
from dplib.training.objective import Objective, Records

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
class Gauge:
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
