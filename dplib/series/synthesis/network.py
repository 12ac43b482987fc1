"""The generator: the paid statistics, and a denoiser of a week's shape.

Shapes: B weeks, D days, S steps of each day, W the width.
"""

import math

import torch
from torch import Tensor, nn

from dplib.params.synthesis import SynthesisModel
from dplib.privacy.clipping import Batch
from dplib.series.adaln import AdaLNZero
from dplib.series.denoiser import mlp, noise_levels, sinusoids, zeroed
from dplib.series.synthesis.features import CONDITIONS, LINEAR, STEP_FEATURES, STYLE, TRAITS
from dplib.series.synthesis.population import Population

_STYLE_WEIGHT = 0.5
_LEVER = 4.0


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
    """Predicts v for a week's style, which is drawn before the week."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.centre = zeroed(nn.Linear(2, STYLE))
        self.hidden = mlp(STYLE + TRAITS + 6, 2 * width, width)
        self.out = zeroed(nn.Linear(width, STYLE))

    def forward(self, noisy: Tensor, time: Tensor, traits: Tensor) -> Tensor:
        """(B, draws, STYLE) from the same, (B, draws) times and (B, TRAITS)."""
        waves = sinusoids(math.pi * time.flatten(), 3, 2.0).unflatten(0, time.shape)
        signal, noise = (level[..., None] for level in noise_levels(time))
        # A population differs from the simulated ones most in its mean style at each level, so a
        # few weights with a long lever move that. It applies less once a home's own past is known.
        level, is_known = traits[:, 0].clamp(-2, 2), traits[:, 1:2]
        centre = self.centre(torch.stack([level, level.abs()], 1)) * _LEVER * (1 - 0.7 * is_known)
        centre, traits = centre[:, None], traits[:, None].expand(-1, time.shape[1], -1)
        hidden = self.hidden(torch.cat([noisy - signal * centre, waves, traits], 2))
        return self.out(nn.functional.silu(hidden)) - noise * centre


class Generator(nn.Module):
    """All that a release holds."""

    def __init__(self, settings: SynthesisModel, period: int, cap: float) -> None:
        super().__init__()
        self.population = Population(period, cap)
        self.stylist = Stylist(settings.width)
        self.denoiser = Denoiser(settings)


def loss(generator: nn.Module, batch: Batch) -> Tensor:
    """(weeks,) the mean squared error of v, over each week's observed readings."""
    v = generator.get_submodule("denoiser")(batch["steps"], batch["conditions"])
    errors = (v - batch["v"]).square() * batch["observed"]
    of_week = errors.sum((1, 2)) / batch["observed"].sum((1, 2)).clamp(min=1)
    v = generator.get_submodule("stylist")(batch["styles"], batch["style_times"], batch["traits"])
    return of_week + _STYLE_WEIGHT * (v - batch["style_v"]).square().mean((1, 2))
