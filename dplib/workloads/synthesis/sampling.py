"""Draw households from a generator, with no real record at hand."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from dplib.workloads.synthesis.features import MEMORY, STYLE, Home, decode, describe, describe_home
from dplib.workloads.synthesis.network import Generator
from dplib.workloads.synthesis.weeks import DAYS

CROWD = 500  # homes that are drawn together, and whose levels and profile are the population's

_STEPS = 12
_POWER = 1.4  # steps shorten towards the end, where a home's standby is resolved
_READINGS_AT_ONCE = 20_000  # so that a pass stays in cache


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
    drawn = []
    for number in range(weeks):
        levels = population.draw_levels(ranks, torch.randn(homes, generator=random))
        known = (torch.arange(MEMORY) < number).expand(homes, -1)
        home = describe_home(memory, known, levels / typical, usual)
        noise = torch.randn(homes, DAYS, population.period, generator=random)
        styles = _styles(generator, torch.randn(homes, STYLE, generator=random), home)
        at_once = max(_READINGS_AT_ONCE // noise[0].numel(), 1)
        pieces = zip(*(each.split(at_once) for each in (noise, styles, *home)), strict=True)
        shapes = torch.cat([_shapes(generator, *piece) for piece in pieces])
        week = population.fit(decode(shapes, levels / typical) * typical, levels)
        if number < MEMORY:
            memory[:, number] = week / typical
        drawn.append(week[:keep].clone())
    return torch.stack(drawn, 1)


def _styles(generator: Generator, noise: Tensor, home: Home) -> Tensor:
    stylist, traits = generator.stylist, home.traits.to(generator.population.count.device)
    own = _denoised(lambda x, t: stylist(x[:, None], t[:, None], traits)[:, 0], noise.to(traits))
    return (stylist.expected(stylist.usual(traits), traits) + own).clamp(-4, 4).cpu()


def _shapes(generator: Generator, *inputs: Tensor) -> Tensor:
    noise, styles, *known = (each.to(generator.population.count.device) for each in inputs)
    home = Home(*known)
    return _denoised(lambda x, t: generator.denoiser(*describe(x, t, home, styles)), noise).cpu()


def _denoised(velocity: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Follow dx/dt = v pi / 2 from pure noise, by second-order Adams-Bashforth steps."""
    earlier, earlier_length = None, 1.0
    for now, then in pairwise((torch.linspace(1, 0, _STEPS + 1) ** _POWER).tolist()):
        v, length = velocity(x, x.new_full((len(x),), now)), now - then
        slope = v if earlier is None else v + (v - earlier) * length / (2 * earlier_length)
        x, earlier, earlier_length = x - math.pi / 2 * length * slope, v, length
    return x
