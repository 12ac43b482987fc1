"""The generator, which is the paid statistics and a denoiser, and drawing households from it."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.training.devices import sized_for
from dplib.workloads.common.series.layers import AdaLNZero, mlp, noise_levels, sinusoids, zeroed
from dplib.workloads.synthesis.config import SynthesisModel
from dplib.workloads.synthesis.features import (
    CONDITIONS,
    LINEAR,
    MEMORY,
    STEP_FEATURES,
    STYLE,
    TRAITS,
    Home,
    decode,
    describe,
    describe_home,
)
from dplib.workloads.synthesis.population import Population
from dplib.workloads.synthesis.weeks import DAYS

_STYLE_WEIGHT, _USUAL_WEIGHT = 0.5, 0.15  # beside the shape's loss
_USUAL_GAIN = 3.0  # Adam moves every weight about equally far, and these have furthest to go
_STYLE_PERSISTENCE = 0.85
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


class StyleDenoiser(nn.Module):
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
        return _USUAL_GAIN * self.by_level(torch.stack([z, (z**2 - 1) / math.sqrt(2)], 1))

    def expected(self, usual: Tensor, traits: Tensor) -> Tensor:
        """(B, STYLE): near the home's own earlier style, if it has one."""
        return usual.to(traits).lerp(traits[:, -STYLE:], _STYLE_PERSISTENCE * traits[:, 1:2])

    def forward(self, noisy: Tensor, time: Tensor, traits: Tensor) -> Tensor:
        """(B, draws, STYLE) from the same, (B, draws) times and (B, TRAITS)."""
        waves = sinusoids(math.pi * time.flatten(), _WAVES, 2.0).unflatten(0, time.shape)
        inputs = torch.cat([noisy, waves, traits[:, None].expand(-1, time.shape[1], -1)], 2)
        return self.out(nn.functional.silu(self.hidden(inputs)))


class Generator(nn.Module):
    """All that a release holds."""

    def __init__(
        self, settings: SynthesisModel, period: int, cap: float, has_texture: bool
    ) -> None:
        super().__init__()
        self.population = Population(period, cap, has_texture)
        self.stylist = StyleDenoiser(settings.width)
        self.denoiser = Denoiser(settings)

    @property
    def module(self) -> nn.Module:
        return self


def loss(generator: Any, batch: Batch) -> Tensor:
    """(weeks,) the mean squared error of v over each week's observed readings, and its style's."""
    v = generator.denoiser(batch["steps"], batch["conditions"])
    errors = (v - batch["v"]).square() * batch["observed"]
    of_shape = errors.sum((1, 2)) / batch["observed"].sum((1, 2)).clamp(min=1)
    return of_shape + _style_loss(generator.stylist, batch)


def _style_loss(stylist: StyleDenoiser, batch: Batch) -> Tensor:
    style, traits, time, drawn = (batch[k] for k in ("style", "traits", "times", "style_noise"))
    usual = stylist.usual(traits)
    clean = (style - stylist.expected(usual.detach(), traits))[:, None]
    signal, noise = (level[..., None] for level in noise_levels(time))
    errors = stylist(signal * clean + noise * drawn, time, traits) - signal * drawn + noise * clean
    of_usual = (usual - style).square().mean(1)
    return _STYLE_WEIGHT * errors.square().mean((1, 2)) + _USUAL_WEIGHT * of_usual


CROWD = 500  # homes that are drawn together, and whose levels and profile are the population's

_STEPS = 12
_POWER = 1.4  # steps shorten towards the end, where a home's standby is resolved
_READINGS_AT_ONCE = 20_000  # so that a pass stays in cache
_SKIPPED = 2  # last steps, whose detail the denoiser cannot tell from noise
_STANDBY_GAIN, _STANDBY_SHIFT = 1.4, -0.3  # about undo the denoiser's pull on those two figures


def households(generator: Generator, count: int, weeks: int, seed: int) -> Iterator[Tensor]:
    """(homes, weeks, DAYS, period) readings, a crowd at a time.

    Asking for more homes or more weeks leaves the first ones as they were.
    """
    seeds = torch.Generator().manual_seed(seed)
    for first in range(0, count, CROWD):
        own = int(torch.randint(2**32, (), generator=seeds))
        yield crowd(generator, CROWD, weeks, own, keep=count - first)


@torch.no_grad()
def crowd(
    generator: Generator, homes: int, weeks: int, seed: int, keep: int | None = None
) -> Tensor:
    """(homes, weeks, DAYS, period) readings on the CPU, or the first `keep` homes of them."""
    population, random = generator.population, torch.Generator().manual_seed(seed)
    typical, usual = float(population.typical), population.usual().expand(homes, -1)
    ranks = torch.randn(homes, generator=random)
    # Later weeks follow the first ones, not the latest, so habits cannot drift away over a year.
    memory = torch.zeros(homes, MEMORY, DAYS, population.period)
    drawn, readings_at_once = [], sized_for(population.typical.device, _READINGS_AT_ONCE)
    for number in range(weeks):
        levels = population.draw_levels(ranks, torch.randn(homes, generator=random))
        known = (torch.arange(MEMORY) < number).expand(homes, -1)
        home = describe_home(memory, known, levels / typical, usual)
        noise = torch.randn(homes, DAYS, population.period, generator=random)
        styles = _styles(generator, torch.randn(homes, STYLE, generator=random), home)
        at_once = max(readings_at_once // noise[0].numel(), 1)
        pieces = zip(*(each.split(at_once) for each in (noise, styles, *home)), strict=True)
        shapes = torch.cat([_shapes(generator, *piece) for piece in pieces])
        week = population.fit(decode(shapes, levels / typical) * typical, levels)
        if number < MEMORY:
            memory[:, number] = week / typical
        drawn.append(population.metered(week[:keep]).clone())
    return torch.stack(drawn, 1)


def _styles(generator: Generator, noise: Tensor, home: Home) -> Tensor:
    stylist, traits = generator.stylist, home.traits.to(generator.population.count.device)
    own = _denoised(lambda x, t: stylist(x[:, None], t[:, None], traits)[:, 0], noise.to(traits))
    return (stylist.expected(stylist.usual(traits), traits) + own).clamp(-4, 4).cpu()


def _shapes(generator: Generator, *inputs: Tensor) -> Tensor:
    noise, styles, *known = (each.to(generator.population.count.device) for each in inputs)
    home, skipped = Home(*known), 0
    if generator.population.has_texture:
        # The denoiser makes a standby rougher than its style asks, and more like other homes'.
        standby = (_STANDBY_GAIN * styles[:, -2:] + _STANDBY_SHIFT).clamp(-4, 4)
        styles, skipped = torch.cat([styles[:, :-2], standby], 1), _SKIPPED

    def velocity(x: Tensor, time: Tensor) -> Tensor:
        return generator.denoiser(*describe(x, time, home, styles))

    return _denoised(velocity, noise, skipped).cpu()


def _denoised(velocity: Callable[[Tensor, Tensor], Tensor], x: Tensor, skipped: int = 0) -> Tensor:
    """Follow dx/dt = v pi / 2 from pure noise, by second-order Adams-Bashforth steps.

    In place of any `skipped` last steps, it takes the mean of what they could lead to.
    """
    times = (torch.linspace(1, 0, _STEPS + 1) ** _POWER).tolist()[: _STEPS + 1 - skipped]
    earlier, earlier_length = None, 1.0
    for now, then in pairwise(times):
        v, length = velocity(x, x.new_full((len(x),), now)), now - then
        slope = v if earlier is None else v + (v - earlier) * length / (2 * earlier_length)
        x, earlier, earlier_length = x - math.pi / 2 * length * slope, v, length
    if not skipped:
        return x
    angle = math.pi / 2 * times[-1]
    return math.cos(angle) * x - math.sin(angle) * velocity(x, x.new_full((len(x),), times[-1]))
