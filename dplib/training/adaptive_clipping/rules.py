"""Six rules for the clip norm C. `Fixed` defines their interface.

A rule reads its own state, the loss on public records, and the noised mean of its feedback. So the
clip norm is post-processing, and costs only the feedback's share of each step.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from dplib.params.training import LEAST_LOSS, RuleName, Threshold
from dplib.privacy.clipping.bound.gradients import row_norms
from dplib.privacy.mechanism import SampledGaussian

_RANGE = (2.0**-40, 2.0**40)  # a random walk must not reach zero or infinity


@dataclass
class State:
    """All that a rule remembers. NaN stands for what is not known yet."""

    start: float = math.nan  # C_0
    clip_norm: float = math.nan  # C, for the next step
    loss_scale: float = math.nan  # what the next step's losses are centred on
    loss: float = math.nan  # the latest v
    first_loss: float = math.nan


@dataclass
class Fixed:
    """C keeps its first value (Abadi et al. 2016). Automatic clipping uses this rule too."""

    settings: Threshold
    steps: int
    state: State

    moves: ClassVar[bool] = False
    reads_public_loss: ClassVar[bool] = False
    needs_loss_scale: ClassVar[bool] = False

    def feedback(self, mechanism: SampledGaussian) -> tuple[float, float] | None:
        """Return the bound on `unit_values` and their share of a step's privacy, if it has any."""
        return None

    def unit_values(self, norms: Tensor, losses: Tensor) -> Tensor:
        """Return each unit's feedback, from that unit's own row of `norms` and its own loss."""
        raise NotImplementedError

    def advance(self, steps_taken: int, observed: float) -> None:
        """Set the next clip norm. `observed` is the public loss, or the noised mean feedback."""


class DpLac(Fixed):
    """C_t = C_{t-1} min(1, v_{t-1} / v_{t-2}), where v is the loss on public records."""

    moves = reads_public_loss = True
    ratchets: ClassVar[bool] = True

    @property
    def floor(self) -> float:
        return self.settings.floor * self.state.start

    def advance(self, steps_taken: int, observed: float) -> None:
        state, v = self.state, observed if 0 < observed < math.inf else math.nan
        if math.isnan(state.first_loss):
            state.first_loss = v
        if self.ratchets if self.settings.ratchet is None else self.settings.ratchet:
            proposed = state.clip_norm * v / state.loss
        else:  # C_0 min(v_0, ..., v_t) / v_0, which a dip lowers only if it is the deepest yet
            proposed = state.start * v / state.first_loss
        if proposed < state.clip_norm:  # false for NaN
            state.clip_norm = max(proposed, self.floor)
        state.loss = v


class DpClac(DpLac):
    """DP-LAC in which v is the noised mean of the units' own losses.

    The losses are centred on the last estimate, since their mean would sink if they were only
    capped there. Noise would drive a ratchet down to the floor, so by default there is no ratchet.
    """

    reads_public_loss = ratchets = False
    needs_loss_scale = True

    def feedback(self, mechanism: SampledGaussian) -> tuple[float, float]:
        return self.state.loss_scale, self.settings.loss_share

    def unit_values(self, norms: Tensor, losses: Tensor) -> Tensor:
        return losses - self.state.loss_scale

    def advance(self, steps_taken: int, observed: float) -> None:
        v = self.state.loss_scale + observed
        self.state.loss_scale = min(max(v, LEAST_LOSS), _RANGE[1])
        super().advance(steps_taken, v if v > LEAST_LOSS else math.nan)


class Quantile(Fixed):
    """C <- C exp(-eta (b - gamma)), where b is the share left unclipped (Andrew et al. 2021)."""

    moves = True

    def feedback(self, mechanism: SampledGaussian) -> tuple[float, float]:
        # The paper's m / 20, unless that would leave the updates less than 3/4 of the privacy.
        count_std = max(mechanism.expected_batch_size / 20, mechanism.noise_multiplier)
        return 0.5, (mechanism.noise_multiplier / (2 * count_std)) ** 2

    def unit_values(self, norms: Tensor, losses: Tensor) -> Tensor:
        return torch.where(row_norms(norms) <= self.state.clip_norm, 0.5, -0.5)

    def advance(self, steps_taken: int, observed: float) -> None:
        excess = 0.5 + observed - self.settings.quantile
        exponent = min(-self.settings.quantile_rate * excess, 100)
        proposed = self.state.clip_norm * math.exp(exponent)
        self.state.clip_norm = min(max(proposed, _RANGE[0]), _RANGE[1])


class Dynamic(Fixed):
    """C_t = C_0 r^(t / T), while the mechanism lowers its noise (Du et al. 2021)."""

    moves = True

    def advance(self, steps_taken: int, observed: float) -> None:
        progress = steps_taken / self.steps
        self.state.clip_norm = self.state.start * self.settings.clip_decay**progress


RULES: dict[RuleName, type[Fixed]] = {
    "fixed": Fixed,
    "dp_lac": DpLac,
    "dp_clac": DpClac,
    "quantile": Quantile,
    "dynamic": Dynamic,
    "automatic": Fixed,  # the clipper's style does the work
}
