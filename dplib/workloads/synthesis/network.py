"""The generator: the paid statistics, and a denoiser of a week's shape.

Shapes: B weeks, D days, S steps of each day, W the width.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.workloads.common.series.adaln import AdaLNZero
from dplib.workloads.common.series.layers import mlp, noise_levels, sinusoids, zeroed
from dplib.workloads.synthesis.config import SynthesisModel
from dplib.workloads.synthesis.features import CONDITIONS, LINEAR, STEP_FEATURES, STYLE, TRAITS
from dplib.workloads.synthesis.population import Population

_STYLE_WEIGHT, _USUAL_WEIGHT = 0.5, 0.15  # beside the shape's loss
_LEVER = 3.0  # Adam moves every weight about equally far, and these have furthest to go
_LOYALTY = 0.85
_WAVES = 3


class Denoiser(nn.Module):
    """Predicts v. Steps hear of each other through means alone, so any of a day's will do."""

    def __init__(self, settings: SynthesisModel) -> None:
        super().__init__()
        width, condition_width = settings.width, settings.condition_width
        self.condition = mlp(CONDITIONS, 2 * width, condition_width)
        self.to_steps = nn.Linear(STEP_FEATURES, width)
        self.adalns = nn.ModuleList(
            AdaLNZero(width, condition_width, settings.bounds) for _ in range(settings.depth)
        )
        self.mlps = nn.ModuleList(mlp(width, width, width) for _ in range(settings.depth))
        self.pools = nn.ModuleList(Pool(width, condition_width) for _ in range(settings.depth - 1))
        self.condition_readout = zeroed(nn.Linear(condition_width, width + LINEAR))
        self.from_steps = zeroed(nn.Linear(width, 1))

    def forward(self, steps: Tensor, conditions: Tensor) -> Tensor:
        """(B, D, S) from (B, D, S, STEP_FEATURES) and (B, CONDITIONS)."""
        condition, days = self.condition(conditions), steps.shape[1]
        x = self.adalns[0](self.to_steps(steps.flatten(1, 2)), condition, self.mlps[0])
        for pool, adaln, branch in zip(self.pools, self.adalns[1:], self.mlps[1:], strict=True):
            x, condition = pool(x.unflatten(1, (days, -1)), condition)
            x = adaln(x, condition, branch)
        # The best linear filter differs with the noise and the home, so its taps are predicted.
        readout, taps = self.condition_readout(condition)[:, None].split([x.shape[2], LINEAR], 2)
        filtered = (steps[..., :LINEAR].flatten(1, 2) * taps).sum(2)
        v = self.from_steps(x)[..., 0] + (x * readout).mean(2) + filtered
        return v.unflatten(1, (days, -1))


class Pool(nn.Module):
    """Tells each step of its time of day and of its day, and the condition of the whole week."""

    def __init__(self, width: int, condition_width: int) -> None:
        super().__init__()
        self.by_time, self.by_day = mlp(width, width, width), nn.Linear(width, width)
        self.to_condition = mlp(width, width, condition_width)

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is (B, D, S, W), and comes back as (B, D * S, W)."""
        times, days = x.mean(1), x.mean(2)
        x = x + self.by_time(times)[:, None] + self.by_day(days)[:, :, None]
        return x.flatten(1, 2), condition + self.to_condition(days.mean(1))


class Stylist(nn.Module):
    """Predicts v for a week's style, less the style that is expected of its home."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.by_level = zeroed(nn.Linear(2, STYLE))
        self.hidden = mlp(STYLE + TRAITS + 2 * _WAVES, 2 * width, width)
        self.out = zeroed(nn.Linear(width, STYLE))

    def usual(self, traits: Tensor) -> Tensor:
        """(B, STYLE) the mean style at each week's level.

        A population differs from the simulated ones most in this, and the diffusion's loss is slow
        to move it. So it has a few weights and a loss of its own.
        """
        z = (1.5 * traits[:, 0]).clamp(-2.5, 2.5)  # about standard, so these terms are orthogonal
        return _LEVER * self.by_level(torch.stack([z, (z**2 - 1) / math.sqrt(2)], 1))

    def expected(self, usual: Tensor, traits: Tensor) -> Tensor:
        """(B, STYLE): near the home's own earlier style, if it has one."""
        return usual.lerp(traits[:, -STYLE:], _LOYALTY * traits[:, 1:2])

    def forward(self, noisy: Tensor, time: Tensor, traits: Tensor) -> Tensor:
        """(B, draws, STYLE) from the same, (B, draws) times and (B, TRAITS)."""
        waves = sinusoids(math.pi * time.flatten(), _WAVES, 2.0).unflatten(0, time.shape)
        inputs = torch.cat([noisy, waves, traits[:, None].expand(-1, time.shape[1], -1)], 2)
        return self.out(nn.functional.silu(self.hidden(inputs)))


class Generator(nn.Module):
    """All that a release holds."""

    def __init__(self, settings: SynthesisModel, period: int, cap: float) -> None:
        super().__init__()
        self.population = Population(period, cap)
        self.stylist = Stylist(settings.width)
        self.denoiser = Denoiser(settings)


def loss(generator: Any, batch: Batch) -> Tensor:
    """(weeks,) the mean squared error of v over each week's observed readings, and its style's."""
    v = generator.denoiser(batch["steps"], batch["conditions"])
    errors = (v - batch["v"]).square() * batch["observed"]
    of_shape = errors.sum((1, 2)) / batch["observed"].sum((1, 2)).clamp(min=1)
    return of_shape + _style_loss(generator.stylist, batch)


def _style_loss(stylist: Stylist, batch: Batch) -> Tensor:
    style, traits, time, drawn = (batch[k] for k in ("style", "traits", "times", "style_noise"))
    usual = stylist.usual(traits)
    clean = (style - stylist.expected(usual.detach(), traits))[:, None]
    signal, noise = (level[..., None] for level in noise_levels(time))
    errors = stylist(signal * clean + noise * drawn, time, traits) - signal * drawn + noise * clean
    of_usual = (usual - style).square().mean(1)
    return _STYLE_WEIGHT * errors.square().mean((1, 2)) + _USUAL_WEIGHT * of_usual
