"""The clip norm of one training: where it starts, how its rule moves it, and its history."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dplib.params.training import Training
from dplib.privacy.clipping.batches import lengths_of, pack
from dplib.privacy.clipping.bound.state import forgetting
from dplib.privacy.clipping.row_loss import RowLoss
from dplib.privacy.stream import SecretStream, UnitDraws
from dplib.training.adaptive_clipping.histogram import BINS
from dplib.training.adaptive_clipping.rules import RULES, DpLac, State
from dplib.training.objective import Records
from dplib.training.planning import HistogramKind, Plan

_PLOTTED_LOSSES = 10  # how often it is taken for a rule that does not read the public loss


class ClipNormController:
    """Runs a rule for the clip norm. Everything that it holds is public or noised."""

    def __init__(self, plan: Plan, public_loss: Callable[[], float] | None) -> None:
        self._plan, self._public_loss, training = plan, public_loss, plan.training
        self.rule = RULES[plan.rule](training.threshold, training.steps, State())
        if self.rule.reads_public_loss and public_loss is None:
            raise RuntimeError(f"{plan.rule} was planned, and given no public records")
        if public_loss:
            public_loss()  # so that public records of the wrong form fail before any noise
        # Entry t of these is the threshold after t steps, and the loss that it followed.
        unknown = torch.full((training.steps + 1,), math.nan, dtype=torch.float64)
        self.trace = {name: unknown.clone() for name in ("clip_norm", "public_loss", "noised_loss")}
        self.trace |= {f"{kind}_votes": torch.zeros_like(BINS) for kind in plan.histograms}
        if "threshold" not in plan.histograms:
            self._begin_at(plan.mechanism.clip_norm or float(training.clip_norm))

    @property
    def clip_norm(self) -> float:
        """The clip norm for the next step."""
        return self.rule.state.clip_norm

    def start_from(self, kind: HistogramKind, noised_votes: Tensor) -> None:
        """Start the clip norm, or the scale of the losses, at the mode of a histogram."""
        self.trace[f"{kind}_votes"] = noised_votes
        mode = float(BINS[noised_votes.argmax()])
        if kind == "threshold":
            self._begin_at(mode)
        else:
            self.rule.state.loss_scale = mode

    def advance(self, steps_taken: int, feedback: float = math.nan) -> None:
        """Apply the rule after this many updates, given the last one's noised feedback."""
        rule, public_loss = self.rule, math.nan
        plotted = steps_taken % math.ceil(rule.steps / _PLOTTED_LOSSES) == 0
        if self._public_loss and (rule.reads_public_loss or plotted or steps_taken == rule.steps):
            public_loss = self._public_loss()
        if rule.reads_public_loss:
            rule.advance(steps_taken, public_loss)
        elif steps_taken:
            rule.advance(steps_taken, feedback)
        self.trace["clip_norm"][steps_taken] = self.clip_norm
        self.trace["public_loss"][steps_taken] = public_loss
        if steps_taken:  # feedback describes the model as it was before the step
            self.trace["noised_loss"][steps_taken - 1] = rule.state.loss_scale

    def record(self) -> dict[str, Any]:
        """Return the history in plain values, for `dplib.evaluation.diagnostics`."""
        plan, rule = self._plan, self.rule
        listed = {
            name: [x if math.isfinite(x) else None for x in values.tolist()]
            for name, values in self.trace.items()
        }
        histograms = {kind: listed.pop(f"{kind}_votes") for kind in plan.histograms}
        return listed | {
            "rule": plan.rule,
            "floor": rule.floor if isinstance(rule, DpLac) else None,
            "bins": BINS.tolist(),
            "histograms": histograms,
            "vote_noise_std": plan.mechanism.noise_multiplier,
        }

    def state_dict(self) -> dict[str, Tensor]:
        """Return everything that is needed to continue."""
        return self.trace | {"rule": torch.tensor(astuple(self.rule.state), dtype=torch.float64)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from a `state_dict`."""
        self.trace = {name: state[name] for name in self.trace}
        self.rule.state = State(*state["rule"].tolist())

    def _begin_at(self, clip_norm: float) -> None:
        self.rule.state.start = self.rule.state.clip_norm = clip_norm


class PublicLoss:
    """The loss on public records, which DP-LAC may read at no cost in privacy.

    It uses the same rows and draws every time, and no dropout: the rule takes any dip for progress.
    """

    def __init__(
        self, loss: RowLoss, public: Records, training: Training, microbatch_size: int
    ) -> None:
        units = training.threshold.validation_units or 2 * training.batch_size
        self._loss, self._stream = replace(loss, keeps_rows=True), SecretStream(b"validation")
        keys = self._stream.child("units").unit_uniforms(public.unit_ids, 1)[:, 0]
        chosen = np.sort(keys.numpy().argsort()[:units])
        draws = UnitDraws(self._stream.child("loss"), public.unit_ids[chosen])
        self._batch, owners = public.rows(chosen, draws)
        lengths = lengths_of(self._batch, loss.ragged)
        self._microbatches = pack(None, len(owners), microbatch_size, lengths)

    def __call__(self) -> float:
        """The mean loss of the model as it is now, over the rows where that is finite."""
        loss = self._loss
        # `forgetting` puts each module's `training` flag back.
        with forgetting(loss.model), self._stream.child("torch").seeding_torch(loss.device):
            loss.model.eval()
            batches = (loss.take(self._batch, each.rows) for each in self._microbatches)
            # With gradients, since a loss may take some of its own.
            losses = torch.cat([loss.losses(batch).detach() for batch in batches]).double()
        return float(losses[losses.isfinite()].mean())
