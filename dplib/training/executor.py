"""What the units of one step compute. Nothing here has noise yet."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dplib.params.training import Federated
from dplib.privacy.clipping import Batch, Client, ClippedSum, Clipper, Update
from dplib.privacy.stream import SecretStream, UnitIds
from dplib.training.adaptive_clipping.histogram import histogram_counts, preferred_threshold
from dplib.training.federated import train_locally
from dplib.training.planning import Plan, Survey


@dataclass(frozen=True)
class SampledBatch:
    """The sampled units' rows, and the model to put them to."""

    plan: Plan
    clipper: Clipper
    batch: Batch
    units: Tensor  # each row's unit, as a position in `unit_ids`
    unit_ids: UnitIds
    microbatch_size: int
    stream: SecretStream

    def clipped_sum(self, clip_norm: float, live: dict[str, Tensor]) -> ClippedSum:
        """The units' sum at this clip norm, over the coordinates that are `live`."""
        clipper = self.clipper.bounded_by(clip_norm, live)
        rows = (self.batch, self.units, self.microbatch_size)
        return sum_of_units(clipper, rows, self.plan.federated, self._descend)

    def votes(self, survey: Survey, relative_noise: float) -> Tensor:
        """The counts of a histogram, which one unit moves by at most 1."""

        def threshold(client: Client) -> float:
            descent, own = self._descend(client).tensors, self._own(client).child("simulation")
            preferred = preferred_threshold(client, descent, relative_noise, own)
            return (
                preferred if self.plan.federated else preferred / self.plan.training.learning_rate
            )

        ask = threshold if survey == "threshold" else lambda client: client.loss({})
        answers = self.clipper.ask(self.batch, self.units, self.microbatch_size, ask)
        return histogram_counts(torch.tensor(answers, dtype=torch.float64))

    def _descend(self, client: Client) -> Update:
        """A unit of a central training is tried out as a client that takes one step of SGD."""
        settings = self.plan.federated or Federated(
            local_learning_rate=self.plan.training.learning_rate
        )
        return train_locally(client, settings, self._own(client).child("order"))

    def _own(self, client: Client) -> SecretStream:
        return self.stream.child(int(self.unit_ids[client.unit]))


def sum_of_units(
    clipper: Clipper,
    rows: tuple[Batch, Tensor, int],  # with each one's unit, and the size of a micro-batch
    federated: Federated | None,
    descend: Callable[[Client], Update],
) -> ClippedSum:
    """The clipped sum of the units' gradients or, of federated clients, their whole descents."""
    if federated is None:
        return clipper(*rows)
    if federated.is_one_gradient:  # every client starts from the same weights: one pass
        return clipper(*rows, scale=federated.local_learning_rate)
    return clipper.sum_updates(*rows, descend)
