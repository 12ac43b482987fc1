"""The private step: sample units, clip each one's gradient, sum, add noise, divide, update."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from dplib.errors import InputError
from dplib.optim.optimizers import section
from dplib.optim.scheduled import ScheduledOptimizer
from dplib.params.training import Runtime
from dplib.privacy.clipping import ClippedSum, Clipper
from dplib.privacy.clipping.bound.gradients import row_norms
from dplib.privacy.clipping.precision import Float32Copies, full_precision
from dplib.privacy.mechanism import GaussianSum, Query
from dplib.privacy.stream import SecretStream
from dplib.training.adaptive_clipping.controller import ClipNormController, Validation
from dplib.training.adaptive_clipping.rules import Poll
from dplib.training.devices import resolve_device, take_own_device
from dplib.training.diagnostics import BlockHistory, History, spectra
from dplib.training.distributed.executor import Shards, SharedCohort
from dplib.training.distributed.process_group import ProcessGroup
from dplib.training.freezing import Freezing
from dplib.training.objective import Objective, Records
from dplib.training.planning import Plan


class Trainer:
    """One training. Building it runs every check, so nothing is refused once noise has flowed.

    A step is a round of federated training too: its units are then the clients of one cohort.
    `public` records may be read without noise, by the threshold's rule.

    In a `group`, every process builds and runs one, and the steps are taken by process 0 alone.

    Half-precision weights would lose small updates, so float32 copies are trained. Between calls
    the model holds them rounded to its own dtype.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        runtime: Runtime,
        stream: SecretStream | None = None,
        public: Records | None = None,
        group: ProcessGroup | None = None,
    ) -> None:
        self.records, self.plan, self.runtime = objective.records, plan, runtime
        self.mechanism, training = plan.mechanism, plan.training
        if len(np.unique(self.records.unit_ids)) != len(self.records.unit_ids):
            # Two units with one id would share a coin, and the sampling would not be Poisson.
            raise InputError("two units have the same id; give each unit an id of its own")
        self.stream = stream or SecretStream()
        self.group = group = group or ProcessGroup()
        self.device = (take_own_device if group.size > 1 else resolve_device)(runtime.device)
        self.model = objective.model.to(self.device)
        self.clipper = Clipper(
            self.model,
            objective.loss_fn,
            self.records.example_batch(),
            clip_norm=1.0,  # each step sets its own
            style="flat" if self.mechanism.clip_norm == math.inf else training.clipping,
            autocast=runtime.autocast,
            ragged=objective.ragged,
        )
        units = training.threshold.validation_units or 2 * training.batch_size
        size = runtime.microbatch_size
        validate = Validation(self.clipper.row_loss, public, units, size) if public else None
        self._copies = Float32Copies(self.model)
        with self._in_float32():
            self.threshold = ClipNormController(plan, validate)
            self.optimizer = ScheduledOptimizer(self.model, training)
        self.freezing = Freezing(self.optimizer.weights, training)
        self.history = History(objective.part_of)
        self.block_history = BlockHistory(self.clipper.blocks)
        self.statistics = {each: objective.statistics[each.statistic] for each in plan.censuses}
        self.totals: dict[str, Tensor] = {}  # the noised sum of each statistic
        self.steps_taken = 0
        self._shards = Shards(group, objective, plan, self.clipper, size)

    def run(self, progress: bool = False, after_step: Callable[[], None] = lambda: None) -> None:
        """Take the remaining steps, and leave the final weights in the model."""
        remaining, console = range(self.steps_taken, self.mechanism.steps), Console(stderr=True)
        with self._in_float32():
            if not self.group.is_main:
                return self._shards.serve()
            for _ in track(remaining, "Training", console=console, disable=not progress):
                self.step()
                after_step()
            self.optimizer.finish()
            self._shards.dismiss()

    def step(self) -> None:
        """Take one step. An empty batch still gets its noise, and counts."""
        step = self.steps_taken
        if not self.group.is_main:
            raise RuntimeError("only process 0 takes steps")
        if step >= self.mechanism.steps:
            raise RuntimeError("every step that the mechanism accounts for has been taken")
        self.steps_taken += 1  # first, so that a step that fails never lends its noise to another
        stream, unit_ids = self.stream.child(step), self.records.unit_ids
        if step == 0:
            self._take_censuses(stream)

        chosen = self.mechanism.sample(unit_ids, stream.child("sampling"))
        cohort = self._shards.cohort(chosen, stream, self.totals)
        with self._in_float32():
            if step < len(self.plan.surveys):
                self._survey(step, cohort, stream)
            else:
                self._update(step, cohort, stream)

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        with (
            self._copies.in_use(write_back=True),
            full_precision(),
            torch.autocast(self.device.type, enabled=False),  # the caller's
        ):
            yield

    def _take_censuses(self, stream: SecretStream) -> None:
        with self._in_float32():
            for census, statistic in self.statistics.items():
                total = census.total(statistic.by_unit(), stream.child("census"))
                self.totals[census.statistic] = total
                statistic.take(total)

    def _survey(self, step: int, cohort: SharedCohort, stream: SecretStream) -> None:
        """Noise a histogram, and leave the weights as they are."""
        [noise], survey = self.mechanism.answer(step, [Query(bound=1.0)]), self.plan.surveys[step]
        votes = cohort.votes(survey, noise.noise_multiplier / noise.expected_batch_size)
        shares = noise.privatize({"votes": votes}, stream.child("noise"))["votes"]
        self.threshold.count(survey, shares * noise.expected_batch_size)

    def _update(self, step: int, cohort: SharedCohort, stream: SecretStream) -> None:
        """Move the weights by the noised mean, and the threshold by its rule."""
        mechanism, threshold, updates = (
            self.mechanism,
            self.threshold,
            step - len(self.plan.surveys),
        )
        if updates == 0:
            threshold.advance(0)
        poll = threshold.rule.poll(mechanism.noise_multiplier, mechanism.expected_batch_size)
        polls = [Query(poll.bound, poll.share)] if poll else []
        rest = 1 - sum(query.share for query in polls)
        noise, *poll_noise = mechanism.answer(step, [Query(threshold.clip_norm, rest), *polls])

        self.freezing.reach(updates)
        clipped = cohort.clipped_sum(noise.bound, self.freezing.live)
        self.history.record(updates, clipped)
        if updates >= self.plan.training.steps // 2:  # zero-initialised layers hide others at first
            self.block_history.record(clipped, noise.noise_std)

        gradients = noise.privatize(clipped.gradients, stream.child("noise"))
        with stream.child("probes").seeding_torch(self.device), self.freezing.holding(gradients):
            self.optimizer.step(updates, gradients, noise.noise_std / noise.expected_batch_size)
        polled = _take(poll, clipped, poll_noise[0], stream.child("poll")) if poll else math.nan
        threshold.advance(updates + 1, polled)

    def diagnostics(self) -> dict[str, Tensor]:
        """Exact figures for `dplib.evaluation.blocks`. They are private, and never released."""
        muon = self.optimizer.muon
        return self.block_history.arrays() | (spectra(muon) if muon else {})

    def state_dict(self) -> dict[str, Tensor]:
        """All that is needed to continue. The stream is not part of it: a new process has a new
        key, so steps that are taken again never meet the noise that they had before.
        """
        with self._in_float32():
            optimizer = self.optimizer.state_dict()
        sections = {
            "updater": optimizer,
            "threshold": self.threshold.state_dict(),
            "live": self.freezing.live,
            "history": self.history.columns(),
            "blocks": self.block_history.totals,
            "statistics": self.totals,
        }
        state = {f"{part}/{name}": x for part in sections for name, x in sections[part].items()}
        return state | {"steps_taken": torch.tensor(self.steps_taken)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from `state`."""
        self.steps_taken = int(state["steps_taken"])
        self.threshold.load_state_dict(section(state, "threshold"))
        self.freezing.load_state_dict(section(state, "live"))
        self.history.pieces = {name: [column] for name, column in section(state, "history").items()}
        self.block_history.load_state_dict(section(state, "blocks"))
        self.totals = section(state, "statistics")  # noised once, however often a training resumes
        with self._in_float32():
            self.optimizer.load_state_dict(section(state, "updater"))
            for census, statistic in self.statistics.items():
                statistic.take(self.totals[census.statistic])


def _take(poll: Poll, clipped: ClippedSum, noise: GaussianSum, stream: SecretStream) -> float:
    """The noised mean of the units' answers. One that is NaN counts as zero."""
    answers = poll.ask(row_norms(clipped.norms), clipped.losses).cpu().double()
    total = answers.nan_to_num(nan=0.0).clamp(-noise.bound, noise.bound).sum()
    return float(noise.privatize({"poll": total[None]}, stream)["poll"])
