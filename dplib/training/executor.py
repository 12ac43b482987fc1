"""The bounded sums over one step's units, computed in this process. Nothing here has noise yet."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.errors import InputError
from dplib.params.training import Federated, Runtime
from dplib.privacy.clipping import Client, ClippedSum, Clipper, Update
from dplib.privacy.clipping.batches import Batches
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.adaptive_clipping.histogram import (
    bearable_threshold,
    histogram_counts,
    preferred_threshold,
)
from dplib.training.devices import sized_for
from dplib.training.federated import train_locally
from dplib.training.objective import Records
from dplib.training.planning import HistogramKind, Plan

Positions = NDArray[np.intp]  # of the sampled units, in `Records.unit_ids`

logger = logging.getLogger(__name__)
_MOST_ROWS = 4096  # of a default micro-batch
_UNITS_TRIED = 2


def loss_streams(step: SecretStream) -> dict[str, SecretStream]:
    """Return the streams that a step's losses draw on. They reveal no noise and no sampling."""
    return {purpose: step.child(purpose) for purpose in ("loss", "clients", "torch")}


def _can_regroup(clipper: Clipper, plan: Plan) -> bool:
    """Whether the micro-batch size may depend on the data, as it does once memory has run out.

    On the fast path, the size changes only how float32 rounds. In the loop, a model may round to
    bfloat16, and a client's local steps magnify any rounding. There, one unit that changed the size
    could move the other units' results, and so the sum, by more than the clip norm.
    """
    return clipper.path == "fast" and (plan.federated is None or plan.federated.is_one_gradient)


def first_microbatch_size(runtime: Runtime, clipper: Clipper, plan: Plan) -> int:
    """The size that the user set, or else a default that is larger where it can be halved again."""
    size = runtime.microbatch_size
    if "microbatch_size" in runtime.model_fields_set or not _can_regroup(clipper, plan):
        return size
    return max(size, min(sized_for(clipper.row_loss.device, size), _MOST_ROWS))


@dataclass
class LocalExecutor:
    """Puts the rows of the sampled units through the model."""

    records: Records
    plan: Plan
    clipper: Clipper
    microbatch_size: int  # in votes, where it never changes
    rows_at_once: int  # in a clipped sum; it is halved when a GPU's memory runs out

    def check_runs(self) -> None:
        """Refuse a model that fails on the example batch and on real rows too.

        Made-up rows alone prove nothing, since a model may need realistic ones. The sum is dropped.
        """
        if not self.clipper.failure:
            return
        chosen = np.arange(min(_UNITS_TRIED, len(self.records.unit_ids)))
        try:
            self.clipped_sum(chosen, SecretStream(), 1.0, {})
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # its text could quote the rows
            row_loss = self.clipper.row_loss
            remedy = "correct the model or its loss"
            if row_loss.autocast:
                remedy += ", or turn `autocast` off"
            if row_loss.device.type != "cpu":
                remedy += "; every tensor that they use must be on the GPU, or `device` be cpu"
            raise InputError(
                f"the model cannot run, so nothing was trained or charged. It raises "
                f"{type(error).__name__} on the data, and on made-up rows it gives "
                f"{self.clipper.failure.rstrip('.')}. To train it, {remedy}"
            ) from error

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
    rows: Batches
    units: Tensor  # each row's unit, as a position in `Records.unit_ids`
    stream: SecretStream

    def clipped_sum(self, clip_norm: float, live: dict[str, Tensor]) -> ClippedSum:
        executor, clipper = self.executor, self.executor.clipper.bounded_by(clip_norm, live)
        while True:
            size = executor.rows_at_once
            try:
                rows = (self.rows, self.units, size)
                return sum_of_units(clipper, rows, executor.plan.federated, self._descend)
            except torch.OutOfMemoryError:
                if size == 1 or not _can_regroup(clipper, executor.plan):
                    raise
            # The partial sum is dropped, and has had no noise. The same units are summed again.
            gc.collect()
            executor.rows_at_once = size // 2
            logger.warning(
                "The GPU's memory ran out, so `microbatch_size` is now %d rows.", size // 2
            )

    def votes(self, kind: HistogramKind, relative_noise: float) -> Tensor:
        executor, plan, training = self.executor, self.executor.plan, self.executor.plan.training

        def threshold(client: Client) -> float:
            (loss, descent), own = self._descend(client), self._own(client)
            vote = preferred_threshold(client, descent, relative_noise, own.child("simulation"))
            if not plan.federated:
                return vote / training.learning_rate
            # Adam and Muon divide by the noise, so theirs does not grow with the clip norm.
            if training.optimizer != "sgd" or not (limit := training.threshold.noise_limit):
                return vote
            gain = training.learning_rate * math.sqrt(training.steps) / (1 - training.momentum)
            noise, most_loss = gain * relative_noise, limit * float(loss)
            return bearable_threshold(client, vote, noise, most_loss, own.child("run"))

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
    rows: tuple[Batches, Tensor, int],  # the rows, each row's unit, and the size of a micro-batch
    federated: Federated | None,
    descend: Callable[[Client], Update],
) -> ClippedSum:
    """Return the clipped sum of the units' gradients, or of federated clients' whole updates."""
    if federated is None:
        return clipper(*rows)
    if federated.is_one_gradient:  # every client starts from the same weights, so one pass does
        return clipper(*rows, scale=federated.local_learning_rate)
    return clipper.sum_updates(*rows, descend)
