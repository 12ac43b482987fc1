"""A step's units, divided among processes that each run a `LocalExecutor`. Nothing has noise yet.

Only process 0 has the key, samples, adds the noise and moves the weights. Each other process gets
the weights and its share of the sample, and sends back a clipped sum. A unit lies whole in one
share, so it moves the total exactly as it moves that share's sum.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.optim.optimizers import prefixed, section
from dplib.privacy.clipping import ClippedSum
from dplib.privacy.clipping.bound.spectral import singular_vectors
from dplib.privacy.stream import SecretStream, UnitIds
from dplib.training.distributed.process_group import Message, ProcessGroup, as_bytes, as_tensor
from dplib.training.executor import LocalExecutor, Positions, SampledBatch, loss_streams
from dplib.training.objective import Statistic
from dplib.training.planning import HistogramKind

_KINDS: tuple[HistogramKind, ...] = get_args(HistogramKind)
_BY_UNIT = ("norms", "losses", "weights")  # fields of `ClippedSum`


def owners_of(unit_ids: UnitIds, processes: int) -> NDArray[np.intp]:
    """Pick each unit's process by a hash. If they were dealt in turn, one would shift the rest."""
    hashes = SecretStream(b"shards").unit_uniforms(unit_ids, 1)[:, 0].numpy()
    return (hashes * processes).astype(np.intp)


class DistributedExecutor:
    """Process 0 calls this as it would a `LocalExecutor`, while the other processes `serve`.

    `totals` is the table in which the trainer of process 0 keeps the noised `statistics`.
    """

    def __init__(
        self,
        local: LocalExecutor,
        group: ProcessGroup,
        statistics: Mapping[str, Statistic],
        totals: Mapping[str, Tensor],
    ) -> None:
        self._local, self._group, self._statistics, self._totals = local, group, statistics, totals
        self._row_loss, self._weights = local.clipper.row_loss, local.clipper.row_loss.parameters
        self._live: dict[str, Tensor] = {}  # the masks of freezing that were sent last
        settings = [version("dplib-pipeline"), local.plan, self._row_loss.autocast]
        group.assert_same("settings", settings)
        group.assert_same("units", [torch.tensor(local.records.unit_ids)])
        group.assert_same("model, or its frozen weights", self._all_that_is_never_sent())

    def clipped_sum(
        self, chosen: Positions, stream: SecretStream, clip_norm: float, live: dict[str, Tensor]
    ) -> ClippedSum:
        """Return the clipped sum over all processes."""
        request = {"clip_norm": torch.tensor(clip_norm, dtype=torch.float64)}
        if live is not self._live:
            self._live, request = live, request | prefixed("live", live)
        gradients, own = self._own_sum(self._scatter(chosen, stream, request))
        replies = [own, *self._group.gather()]
        self._group.reduce(gradients.values())
        joined = {name: torch.cat([each[name].cpu() for each in replies]) for name in own}
        order = joined.pop("units").argsort()
        return ClippedSum(gradients, **{name: each[order] for name, each in joined.items()})

    def votes(
        self, chosen: Positions, stream: SecretStream, kind: HistogramKind, relative_noise: float
    ) -> Tensor:
        """Return the counts of a histogram over all processes."""
        request = {"histogram": torch.tensor(_KINDS.index(kind))}
        request["relative_noise"] = torch.tensor(relative_noise, dtype=torch.float64)
        own = self._own_votes(self._scatter(chosen, stream, request))
        return sum((each["votes"] for each in self._group.gather()), own)

    def finish(self) -> None:
        """Give the other processes the final weights, and end their `serve`."""
        self._group.send([{}] * (self._group.size - 1))
        self._broadcast_the_model()

    def serve(self) -> None:
        """Answer the requests of process 0 until it finishes."""
        pending = dict(self._statistics)
        while True:
            request = self._group.recv()
            self._broadcast_the_model()
            if not request:
                return
            for name in [*pending]:
                pending.pop(name).take(request[f"total/{name}"])
            if live := section(request, "live"):
                self._live = {name: x.to(self._weights[name].device) for name, x in live.items()}
            if "histogram" in request:
                self._group.send_to_main({"votes": self._own_votes(request)})
            else:
                gradients, by_unit = self._own_sum(request)
                self._group.send_to_main(by_unit)
                self._group.reduce(gradients.values())
                del gradients  # or two sums would be held during the next step

    def _scatter(self, chosen: Positions, stream: SecretStream, request: Message) -> Message:
        """Send each other process its share of the sample, and return the share of process 0."""
        owners, messages = owners_of(self._local.records.unit_ids[chosen], self._group.size), []
        for rank in range(self._group.size):
            streams = loss_streams(stream)
            if rank:  # with one seed, units in different processes would share their dropout
                streams["torch"] = streams["torch"].child(rank)
            keys = {purpose: as_tensor(each.export_key()) for purpose, each in streams.items()}
            own = {"chosen": torch.from_numpy(chosen[owners == rank])}
            messages.append(own | prefixed("key", keys) | prefixed("total", self._totals) | request)
        self._group.send(messages[1:])
        self._broadcast_the_model()
        return messages[0]

    def _broadcast_the_model(self) -> None:
        """Only process 0 reads a checkpoint, so the others need its spectral norms' vectors too."""
        vectors = singular_vectors(self._row_loss.model)
        self._group.broadcast([*self._weights.values(), *vectors.values()])

    def _load(self, request: Message) -> AbstractContextManager[SampledBatch]:
        keys = section(request, "key")
        streams = {purpose: SecretStream.from_key(as_bytes(key)) for purpose, key in keys.items()}
        return self._local.load(request["chosen"].numpy(), streams)

    def _own_votes(self, request: Message) -> Tensor:
        with self._load(request) as batch:
            return batch.votes(_KINDS[int(request["histogram"])], float(request["relative_noise"]))

    def _own_sum(self, request: Message) -> tuple[Message, Message]:
        with self._load(request) as batch:
            clipped = batch.clipped_sum(float(request["clip_norm"]), self._live)
        by_unit = {name: getattr(clipped, name) for name in _BY_UNIT}
        return clipped.gradients, by_unit | {"units": batch.units.unique()}

    def _all_that_is_never_sent(self) -> Iterator[object]:
        model = self._row_loss.model
        yield [(name, type(each).__name__, each.training) for name, each in model.named_modules()]
        for name, each in (*model.named_parameters(), *model.named_buffers()):
            yield from (name, (each.shape, each.dtype) if name in self._weights else each)
        yield self._row_loss.device.type
