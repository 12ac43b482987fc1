"""The bounded sums over one step's units, computed in this process. Nothing here has noise yet."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.params.training import Federated
from dplib.privacy.clipping import Batch, Client, ClippedSum, Clipper, Update
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.adaptive_clipping.histogram import histogram_counts, preferred_threshold
from dplib.training.federated import train_locally
from dplib.training.objective import Records
from dplib.training.planning import HistogramKind, Plan

Positions = NDArray[np.intp]  # of the sampled units, in `Records.unit_ids`


def loss_streams(step: SecretStream) -> dict[str, SecretStream]:
    """Return the streams that a step's losses draw on. They reveal no noise and no sampling."""
    return {purpose: step.child(purpose) for purpose in ("loss", "clients", "torch")}


@dataclass(frozen=True)
class LocalExecutor:
    """Puts the rows of the sampled units through the model."""

    records: Records
    plan: Plan
    clipper: Clipper
    microbatch_size: int

    def clipped_sum(
        self, chosen: Positions, stream: SecretStream, clip_norm: float, live: dict[str, Tensor]
    ) -> ClippedSum:
        """Return the units' clipped sum, over the coordinates that are `live`."""
        with self.load(chosen, loss_streams(stream)) as batch:
            return batch.clipped_sum(clip_norm, live)

    def votes(
        self, chosen: Positions, stream: SecretStream, kind: HistogramKind, relative_noise: float
    ) -> Tensor:
        """Return the counts of a histogram, which one unit moves by at most 1."""
        with self.load(chosen, loss_streams(stream)) as batch:
            return batch.votes(kind, relative_noise)

    @contextmanager
    def load(
        self, chosen: Positions, streams: Mapping[str, SecretStream]
    ) -> Iterator["SampledBatch"]:
        """Read the units' rows, and seed torch's generators in secret while they are used."""
        draws = UnitDraws(streams["loss"], self.records.unit_ids[chosen])
        rows, units = self.records.rows(chosen, draws)
        with streams["torch"].seeding_torch(self.clipper.row_loss.device):
            yield SampledBatch(self, rows, units, streams["clients"])


@dataclass(frozen=True)
class SampledBatch:
    """The rows of one step, with the two sums that `LocalExecutor` takes over them."""

    executor: LocalExecutor
    rows: Batch
    units: Tensor  # each row's unit, as a position in `Records.unit_ids`
    stream: SecretStream

    def clipped_sum(self, clip_norm: float, live: dict[str, Tensor]) -> ClippedSum:
        clipper = self.executor.clipper.bounded_by(clip_norm, live)
        rows = (self.rows, self.units, self.executor.microbatch_size)
        return sum_of_units(clipper, rows, self.executor.plan.federated, self._descend)

    def votes(self, kind: HistogramKind, relative_noise: float) -> Tensor:
        executor, plan = self.executor, self.executor.plan

        def threshold(client: Client) -> float:
            descent, own = self._descend(client).tensors, self._own(client).child("simulation")
            preferred = preferred_threshold(client, descent, relative_noise, own)
            return preferred if plan.federated else preferred / plan.training.learning_rate

        ask = threshold if kind == "threshold" else lambda client: client.loss({})
        answers = executor.clipper.ask(self.rows, self.units, executor.microbatch_size, ask)
        return histogram_counts(torch.tensor(answers, dtype=torch.float64))

    def _descend(self, client: Client) -> Update:
        """Train one client. In a central training, a unit acts as one that takes one SGD step."""
        plan = self.executor.plan
        settings = plan.federated or Federated(local_learning_rate=plan.training.learning_rate)
        return train_locally(client, settings, self._own(client).child("order"))

    def _own(self, client: Client) -> SecretStream:
        return self.stream.child(int(self.executor.records.unit_ids[client.unit]))


def sum_of_units(
    clipper: Clipper,
    rows: tuple[Batch, Tensor, int],  # the batch, each row's unit, and the size of a micro-batch
    federated: Federated | None,
    descend: Callable[[Client], Update],
) -> ClippedSum:
    """Return the clipped sum of the units' gradients, or of federated clients' whole updates."""
    if federated is None:
        return clipper(*rows)
    if federated.is_one_gradient:  # every client starts from the same weights, so one pass does
        return clipper(*rows, scale=federated.local_learning_rate)
    return clipper.sum_updates(*rows, descend)
