"""The private step: sample units, clip each one's gradient, sum, add noise, divide, update."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.optim.scheduled import ScheduledOptimizer, Updater
from dplib.params.training import Runtime, Training
from dplib.privacy.clipping import Clipper
from dplib.privacy.clipping.precision import Float32Copies, full_precision
from dplib.privacy.stream import SecretStream
from dplib.training.adaptive_clipping.controller import ClipNormController, PublicLoss
from dplib.training.devices import resolve_device, take_own_device
from dplib.training.diagnostics import BlockHistory, History
from dplib.training.distributed.executor import DistributedExecutor
from dplib.training.distributed.process_group import ProcessGroup
from dplib.training.executor import LocalExecutor, Positions, first_microbatch_size
from dplib.training.freezing import Freezing
from dplib.training.objective import Objective, Records
from dplib.training.planning import Plan


class Trainer:
    """One training. The constructor runs every check, so nothing is refused after the first noise.

    In federated training a step is a round, and its units are clients. The clip norm's rule may
    read the `public` records without noise. Every process of a `group` builds and runs a trainer,
    but only process 0 takes steps.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        runtime: Runtime,
        stream: SecretStream | None = None,
        public: Records | None = None,
        group: ProcessGroup | None = None,
        updater: Callable[[nn.Module, Training], Updater] = ScheduledOptimizer,
    ) -> None:
        self.records, self.runtime = objective.records, runtime
        self.plan, self.mechanism = plan, plan.mechanism
        ids = self.records.unit_ids
        if not (ids[1:] > ids[:-1]).all() and len(np.unique(ids)) != len(ids):
            # Two units with one id would share a coin, and the sampling would not be Poisson.
            raise InputError("two units have the same id; give each unit an id of its own")
        self.stream, self.group = stream or SecretStream(), group or ProcessGroup()
        self.device = (take_own_device if self.group.size > 1 else resolve_device)(runtime.device)
        self.model = objective.model.to(self.device)
        training, size = plan.training, runtime.microbatch_size
        self.clipper = Clipper(
            self.model,
            objective.loss_fn,
            self.records.example_batch(),
            clip_norm=1.0,  # each step sets its own
            style="flat" if self.mechanism.clip_norm == math.inf else training.clipping,
            autocast=runtime.autocast,
            ragged=objective.ragged,
        )
        public_loss = PublicLoss(self.clipper.row_loss, public, training, size) if public else None
        self._copies = Float32Copies(self.model)
        with self.in_float32():
            self.threshold = ClipNormController(plan, public_loss)
            self.optimizer = updater(self.model, training)
        self.freezing = Freezing(self.optimizer.weights, training)
        self.history = History(objective.part_of)
        self.block_history = BlockHistory(self.clipper.blocks, training.steps, self.optimizer.muon)
        offered, self._closing = dict(objective.statistics), objective.closing_statistics
        self.statistics = {name: (offered | dict(self._closing))[name] for name in plan.statistics}
        for name, noise in plan.statistics.items():
            self.statistics[name].take_noise(noise.noise_std)
        self.totals: dict[str, Tensor] = {}  # the noised sum of each statistic
        self.steps_taken = 0
        rows_at_once = first_microbatch_size(runtime, self.clipper, plan)
        local = LocalExecutor(self.records, plan, self.clipper, size, rows_at_once)
        with self.in_float32():
            local.check_runs()
        self.executor: LocalExecutor | DistributedExecutor = local
        if self.group.size > 1:
            opening = {name: offered[name] for name in plan.statistics if name in offered}
            self.executor = DistributedExecutor(local, self.group, opening, self.totals)

    def run(
        self,
        progress: bool = False,
        after_step: Callable[[], None] = lambda: None,
        label: str = "Training",
    ) -> None:
        """Take the remaining steps, and leave the final weights in the model."""
        remaining, console = range(self.steps_taken, self.mechanism.steps), Console(stderr=True)
        distributed = self.executor if isinstance(self.executor, DistributedExecutor) else None
        with self.in_float32():
            if distributed and not self.group.is_main:
                return distributed.serve()
            for _ in track(remaining, label, console=console, disable=not progress):
                self.step()
                after_step()
            self.optimizer.finish()
            if distributed:
                distributed.finish()

    def close(self) -> None:
        """Give the finished model the noised sums that depend on its final weights.

        They are accounted once, so only the training whose weights are kept may call this.
        """
        if self.steps_taken < self.mechanism.steps:
            raise RuntimeError("the training has steps left")
        with self.in_float32():
            for name in (name for name in self.plan.statistics if name in self._closing):
                if name not in self.totals:  # or else a checkpoint had it
                    noise, by_unit = self.plan.statistics[name], self._closing[name].by_unit()
                    stream = self.stream.child("closing")
                    self.totals[name] = noise.privatize_vectors(name, by_unit, stream)
                self._closing[name].take(self.totals[name])

    def sample(self, step: int) -> Positions:
        """The units of a step. They are secret, and the same however often they are asked for."""
        coins = self.stream.child(step).child("sampling")
        return self.mechanism.sample(self.records.unit_ids, coins)

    def step(self) -> None:
        """Take one step. An empty batch still gets its noise, and counts as a step."""
        step = self.steps_taken
        if not self.group.is_main:
            raise RuntimeError("only process 0 takes steps")
        if step >= self.mechanism.steps:
            raise RuntimeError("every step that the mechanism accounts for has been taken")
        self.steps_taken += 1  # first, so that the noise of a step that fails is never used again
        # A paired training has a known key, so renaming a stream would change its weights.
        stream = self.stream.child(step)
        with self.in_float32():
            if step == 0:
                self._noise_statistics(stream.child("census"))
            chosen = self.sample(step)
            if step < len(self.plan.histograms):
                self._noise_histogram(step, chosen, stream)
            else:
                self._update(step, chosen, stream)

    def _update(self, step: int, chosen: Positions, stream: SecretStream) -> None:
        """Move the weights by the noised mean gradient, and then the clip norm by its rule."""
        threshold, updates = self.threshold, step - len(self.plan.histograms)
        if updates == 0:
            threshold.advance(0)
        self.freezing.reach(updates)
        noise, feedback = self.mechanism.sum_at(step, threshold.clip_norm), None
        if bound_and_share := threshold.rule.feedback(self.mechanism):
            noise, feedback = noise.split(*bound_and_share)

        clipped = self.executor.clipped_sum(chosen, stream, noise.bound, self.freezing.live)
        self.history.record(updates, clipped)
        self.block_history.record(updates, clipped, noise.noise_std)
        gradients = noise.privatize(clipped.gradients, stream.child("noise"))
        with stream.child("probes").seeding_torch(self.device), self.freezing.holding(gradients):
            self.optimizer.step(updates, gradients, noise.noise_std / noise.expected_batch_size)

        observed = math.nan
        if feedback:
            values = threshold.rule.unit_values(clipped.norms, clipped.losses)
            observed = feedback.privatize_scalars("poll", values, stream.child("poll"))
        threshold.advance(updates + 1, observed)

    def _noise_histogram(self, step: int, chosen: Positions, stream: SecretStream) -> None:
        """Find a starting value from the units' noised votes. The weights stay as they are."""
        noise, kind = self.mechanism.sum_at(step, bound=1.0), self.plan.histograms[step]
        relative_noise = noise.noise_multiplier / noise.expected_batch_size
        votes = self.executor.votes(chosen, stream, kind, relative_noise)
        shares = noise.privatize({"votes": votes}, stream.child("noise"))["votes"]
        self.threshold.start_from(kind, shares * noise.expected_batch_size)

    def _noise_statistics(self, stream: SecretStream) -> None:
        """Give the model the noised sums over all units that it needs before its first step."""
        for name, noise in self.plan.statistics.items():
            if name in self._closing:
                continue
            statistic = self.statistics[name]
            if name not in self.totals:  # the trials of a search and its final run share one draw
                self.totals[name] = noise.privatize_vectors(name, statistic.by_unit(), stream)
            statistic.take(self.totals[name])

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Compute on float32 copies of half-precision weights, which would lose small updates.

        Outside this block, the model holds the trained weights rounded to its own dtype.
        """
        with (
            self._copies.in_use(write_back=True),
            full_precision(),
            torch.autocast(self.device.type, enabled=False),  # the caller may have turned it on
        ):
            yield
