"""The units of a step, shared out among the processes of a team. Nothing here has noise yet.

Process 0 alone has the key, samples, adds the noise and moves the weights. The others keep nothing
from step to step: each gets the weights and its share of the sample, and gives back a clipped sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dplib.optim.optimizers import section
from dplib.privacy.clipping import ClippedSum, Clipper
from dplib.privacy.stream import SecretStream, UnitDraws, UnitIds
from dplib.training.distributed.process_group import (
    Message,
    ProcessGroup,
    as_bytes,
    as_tensor,
    labelled,
)
from dplib.training.executor import SampledBatch
from dplib.training.objective import Objective
from dplib.training.planning import Plan, Survey

_SURVEYS: tuple[Survey, ...] = get_args(Survey)
_BY_UNIT = ("norms", "losses", "weights")  # of a `ClippedSum`


def owners_of(unit_ids: UnitIds, processes: int) -> NDArray[np.intp]:
    """Each unit's process, by a hash of its id: dealt in turn, one unit would move the others."""
    hashes = SecretStream(b"shards").unit_uniforms(unit_ids, 1)[:, 0].numpy()
    return (hashes * processes).astype(np.intp)


class Shards:
    """This process's part in a training."""

    def __init__(
        self,
        group: ProcessGroup,
        objective: Objective,
        plan: Plan,
        clipper: Clipper,
        microbatch_size: int,
    ) -> None:
        self.group, self._objective, self._plan, self._clipper = group, objective, plan, clipper
        self._microbatch_size, self._weights = microbatch_size, clipper.row_loss.parameters
        self._live: dict[str, Tensor] = {}  # as the other processes have it
        if group.size > 1:
            settings = [version("dplib-pipeline"), plan, clipper.row_loss.autocast]
            group.assert_same("settings", settings)
            group.assert_same("units", [torch.tensor(objective.records.unit_ids)])
            group.assert_same("model, or its frozen weights", self._all_that_is_never_sent())

    def cohort(
        self, chosen: NDArray[np.intp], stream: SecretStream, totals: dict[str, Tensor]
    ) -> "SharedCohort":
        """On process 0: the units of the step whose `stream` this is, after noised `totals`."""
        owners = owners_of(self._objective.records.unit_ids[chosen], self.group.size)

        def order(rank: int) -> Message:
            # A child's key tells nothing of its siblings: the noise, the sampling, other steps.
            streams = {purpose: stream.child(purpose) for purpose in ("loss", "clients", "torch")}
            if rank:  # on one seed, units of different processes would share their dropout
                streams["torch"] = streams["torch"].child(rank)
            keys = {purpose: as_tensor(each.export_key()) for purpose, each in streams.items()}
            own = {"chosen": torch.from_numpy(chosen[owners == rank])}
            return own | labelled("key", keys) | labelled("total", totals)

        return SharedCohort(self, [*map(order, range(self.group.size))])

    def serve(self) -> None:
        """On another process: do as process 0 asks, and end with its final weights."""
        statistics = {
            census.statistic: self._objective.statistics[census.statistic]
            for census in self._plan.censuses
        }
        while True:
            order = self.group.recv()
            self.group.broadcast(self._weights.values())
            if not order:
                return
            for name in [*statistics]:  # once, and in turn
                statistics.pop(name).take(order[f"total/{name}"])
            if live := section(order, "live"):
                self._live = {name: x.to(self._weights[name].device) for name, x in live.items()}
            if "survey" in order:
                self.group.send_to_main({"votes": self._votes(order)})
            else:
                gradients, by_unit = self._clipped_sum(order)
                self.group.send_to_main(by_unit)
                self.group.reduce(gradients.values())
                del gradients  # or two sums would be held during the next step

    def dismiss(self) -> None:
        """On process 0: give the others the final weights."""
        self._ask([{}] * self.group.size)

    def _ask(self, orders: list[Message]) -> Message:
        self.group.send(orders[1:])
        self.group.broadcast(self._weights.values())
        return orders[0]

    def _votes(self, order: Message) -> Tensor:
        with self._cohort(order) as cohort:
            return cohort.votes(_SURVEYS[int(order["survey"])], float(order["relative_noise"]))

    def _clipped_sum(self, order: Message) -> tuple[Message, Message]:
        with self._cohort(order) as cohort:
            clipped = cohort.clipped_sum(float(order["clip_norm"]), self._live)
        by_unit = {name: getattr(clipped, name) for name in _BY_UNIT}
        return clipped.gradients, by_unit | {"units": cohort.units.unique()}

    @contextmanager
    def _cohort(self, order: Message) -> Iterator[SampledBatch]:
        records, chosen = self._objective.records, order["chosen"].numpy()
        streams = {
            purpose: SecretStream.from_key(as_bytes(key))
            for purpose, key in section(order, "key").items()
        }
        batch, units = records.rows(chosen, UnitDraws(streams["loss"], records.unit_ids[chosen]))
        rest = (records.unit_ids, self._microbatch_size, streams["clients"])
        with streams["torch"].seeding_torch(self._clipper.row_loss.device):
            yield SampledBatch(self._plan, self._clipper, batch, units, *rest)

    def _all_that_is_never_sent(self) -> Iterator[object]:
        model = self._objective.model
        yield [(name, type(each).__name__, each.training) for name, each in model.named_modules()]
        for name, each in (*model.named_parameters(), *model.named_buffers()):
            yield from (name, (each.shape, each.dtype) if name in self._weights else each)
        yield self._clipper.row_loss.device.type


@dataclass(frozen=True)
class SharedCohort:
    """On process 0: what a `SampledBatch` of all the step's units would compute."""

    shards: Shards
    orders: list[Message]  # for each process

    def clipped_sum(self, clip_norm: float, live: dict[str, Tensor]) -> ClippedSum:
        """Each unit lies whole in one shard, so it moves the sum as it moves that shard's."""
        shards, group = self.shards, self.shards.group
        news = {} if live is shards._live else labelled("live", live)
        shards._live = live
        gradients, own = shards._clipped_sum(self._ask({"clip_norm": _exact(clip_norm)} | news))
        answers = [own, *group.gather()]
        group.reduce(gradients.values())
        joined = {name: torch.cat([each[name].cpu() for each in answers]) for name in own}
        order = joined.pop("units").argsort()
        return ClippedSum(gradients, **{name: each[order] for name, each in joined.items()})

    def votes(self, survey: Survey, relative_noise: float) -> Tensor:
        """The counts of a histogram, which one unit moves by at most 1."""
        question = {"survey": torch.tensor(_SURVEYS.index(survey))}
        own = self.shards._votes(self._ask(question | {"relative_noise": _exact(relative_noise)}))
        return sum((each["votes"] for each in self.shards.group.gather()), own)

    def _ask(self, question: Message) -> Message:
        return self.shards._ask([order | question for order in self.orders])


def _exact(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)
