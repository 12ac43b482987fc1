"""What the denoiser is told of a noisy week, and of the same home's earlier weeks.

The diffusion is over a week's shape: the logarithms of its readings, less their own mean. Readings
and levels are in typical levels here. Training and sampling share this code.

Shapes: B weeks, D days, P steps of a day, M earlier weeks.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dplib.workloads.common.series.layers import noise_levels

MEMORY = 3  # earlier weeks
LINEAR = 14  # the first features of a step, from which a linear filter is formed
STYLE = 10  # figures
TRAITS = 4 + STYLE
STEP_FEATURES, CONDITIONS = 38, 51

_OFFSET = 0.1  # added to a reading, so that zero has a logarithm
_SPREAD = 0.65  # brings a shape's variance near 1
_FURTHEST = 8.0  # of a shape from zero

# Of simulated homes, roughly.
_STYLE_CENTRES = torch.tensor([-0.4, 0.4, -1.2, 1.6, -0.8, -0.6, 0.7, -0.3, -3.0, -2.2])
_STYLE_SPREADS = torch.tensor([0.9, 0.5, 0.5, 0.7, 0.5, 0.5, 0.6, 0.5, 0.7, 0.9])


class Home(NamedTuple):
    """What is known of a week before it is drawn."""

    habits: Tensor  # (B, 4, D, P) the earlier weeks at each step, and the population's profile
    traits: Tensor  # (B, TRAITS)


def encode(loads: Tensor) -> Tensor:
    """The shapes of (..., D, P) weeks."""
    logs = (loads + _OFFSET).log()
    return ((logs - logs.mean((-2, -1), keepdim=True)) / _SPREAD).clamp(-_FURTHEST, _FURTHEST)


def decode(shapes: Tensor, levels: Tensor) -> Tensor:
    """The (B, D, P) weeks that have these shapes and these (B,) levels."""
    ratios = (shapes.clamp(-_FURTHEST, _FURTHEST) * _SPREAD).exp()
    scales = (levels + _OFFSET) / ratios.mean((1, 2))
    return (ratios * scales[:, None, None] - _OFFSET).clamp(min=0)


def describe_home(earlier: Tensor, known: Tensor, levels: Tensor, usual: Tensor) -> Home:
    """From (B, M, D, P) weeks, of which (B, M) are `known`, and the (B, P) usual profile."""
    count = known.sum(1).to(earlier)
    shares, shapes = known / count.clamp(min=1)[:, None], encode(earlier)

    def remembered(by_week: Tensor) -> Tensor:
        return torch.einsum("bm,bm...->b...", shares, by_week)

    week = remembered(shapes)
    day = week.mean(1, keepdim=True)
    deviation = (remembered(shapes.square()).mean(1, keepdim=True) - day.square()).clamp(min=0)
    alike = torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in week.split(5, 1)], 1)
    common = usual.log() - usual.log().mean(1, keepdim=True)
    habits = torch.broadcast_tensors(day, alike, common[:, None], deviation.sqrt())

    level = (levels + _OFFSET).log()
    rise = level[:, None] - (earlier.mean((2, 3)) + _OFFSET).log()
    traits = [
        torch.stack([level, count.clamp(max=1), count / MEMORY, remembered(rise * 3).tanh()], 1),
        remembered(style_of(shapes.flatten(0, 1)).unflatten(0, known.shape)),
    ]
    return Home(torch.stack(habits, 1), torch.cat(traits, 1))


def describe(noisy: Tensor, time: Tensor, home: Home, style: Tensor) -> tuple[Tensor, Tensor]:
    """(B, D, P, STEP_FEATURES) and (B, CONDITIONS), of noisy shapes at (B,) times in [0, 1]."""
    signal, noise = (level[:, None, None] for level in noise_levels(time))
    period, habit = noisy.shape[2], home.habits[:, 0]
    hour, texture = max(period // 24, 1), _texture(noisy)
    before, after, yesterday, tomorrow = (_moved(noisy, by) for by in (1, -1, period, -period))
    daily = noisy.mean(1, keepdim=True)
    evidence = [
        noisy,
        before,
        after,
        _around(noisy, 2 * hour),
        (_around(noisy, 3 * hour) + _around(noisy, 4 * hour)) / 2,
        (yesterday + tomorrow) / 2,
        daily,
        _around(daily, hour),
        noisy.mean(2, keepdim=True),
    ]
    # Weighted by their share of signal, so that pure noise gives one answer: the mean.
    linear = [signal * each for each in evidence]
    linear += [habit, home.habits[:, 1], home.habits[:, 2], _around(habit, hour)]
    wanted = (style * _STYLE_SPREADS.to(style) + _STYLE_CENTRES.to(style))[:, : texture.shape[1]]
    standby = wanted[:, 2, None, None]
    linear.append(standby)

    # Readings that differ by no more than the noise may be equal, as on a home's standby.
    sharpness = signal / (2.5 * noise + 0.05)
    floor = texture[:, 2, None, None]
    others = [
        *(((noisy - each) * sharpness).tanh() for each in (before, after, daily, floor)),
        *(((noisy - each) * sharpness).tanh() for each in (_moved(noisy, 2), _moved(noisy, -2))),
        ((noisy - signal * standby) / (2.5 * noise + 0.05)).tanh(),
        ((noisy - _around(noisy, 1)) / (2 * noise + 0.01)).tanh(),
        ((before - after).abs() * sharpness).tanh(),
        ((before + after - 2 * floor) * sharpness / 2).tanh(),
        signal * (noisy - noisy.amin(2, keepdim=True) - 1),
        signal * (noisy.amax(2, keepdim=True) - noisy - 2) / 2,
        signal * (noisy - floor - 1),
        signal * (noisy - texture[:, 3, None, None] + 2) / 2,
        signal * noisy.amin(1, keepdim=True),
        signal * ((noisy - daily).square().mean(1, keepdim=True) + 0.01).log() / 2,
        home.habits[:, 3],
        (torch.arange(noisy.shape[1]).to(noisy)[:, None] >= 5).to(noisy),
    ]
    angles = (torch.arange(period).to(noisy) + 0.5) * (2 * math.pi / period)
    clock = [wave(order * angles) for order in (1, 2, 3) for wave in (torch.sin, torch.cos)]
    steps = torch.stack(torch.broadcast_tensors(*linear, *others, *clock), 1)

    signal, noise = signal[:, 0], noise[:, 0]
    waves = math.pi * time[:, None] * time.new_tensor([1, 2, 4])
    agreement = [
        ((noisy * each).mean((1, 2)) / (each.square().mean((1, 2)) + 0.1))
        for each in (habit, home.habits[:, 2])
    ]
    conditions = [
        waves.sin(),
        waves.cos(),
        (noise + 0.02).log() / 2 + 0.5,
        signal,
        home.traits[:, 1:4],  # not the level, whose bearing is all in the style
        style,
        signal * (texture - wanted),
        home.traits[:, [4, 6, 7, 10]],
        signal * texture,
        signal * (texture - _texture_of_noise(noisy, signal, noise)),
        signal * torch.stack(agreement, 1),
    ]
    return steps.permute(0, 2, 3, 1), torch.cat(conditions, 1)


def style_of(shapes: Tensor) -> Tensor:
    """(B, STYLE), each about a standard normal: the texture, and how still the standby is."""
    changes = shapes.flatten(1).diff(dim=1).abs()
    stillest = changes.topk(max(changes.shape[1] // 5, 1), largest=False).values.mean(1)
    lows = shapes.amin(2)  # `std` would warn of an empty batch, and a batch's size is secret
    wander = (lows - lows.mean(1, keepdim=True)).norm(dim=1) / (lows.shape[1] - 1) ** 0.5
    standby = torch.stack([stillest, wander], 1).add(0.003).log()
    figures = torch.cat([_texture(shapes), standby], 1)
    return ((figures - _STYLE_CENTRES.to(shapes)) / _STYLE_SPREADS.to(shapes)).clamp(-4, 4)


def _texture(shapes: Tensor) -> Tensor:
    """(B, 8): each week's spread, skew, floor, peak, smoothness and regularity."""
    week = shapes.flatten(1)
    variance, changes = week.square().mean(1) + 0.01, week.diff(dim=1).abs()
    figures = [
        variance.log(),
        ((week**3).mean(1) / variance**1.5 / 2).tanh() * 2,
        shapes.amin(2).mean(1),
        shapes.amax(2).mean(1),
        (changes.mean(1) + 0.02).log(),
        (changes + 0.02).log().mean(1) + 0.7,
        shapes.mean(1).square().mean(1) / variance * 3 - 1,
        shapes.mean(2).square().mean(1).sqrt() * 3 - 1,
    ]
    return torch.stack(figures, 1)


def _texture_of_noise(noisy: Tensor, signal: Tensor, noise: Tensor) -> Tensor:
    """Roughly what `_texture` would be if a week of middling spread had no structure."""
    spread = (0.5 * signal**2 + noise**2).sqrt()
    extreme = math.sqrt(2 * math.log(noisy.shape[2])) * 0.77 * spread
    zero, rough = torch.zeros_like(spread), (0.1 * signal**2 + noise**2).log() / 2
    return torch.cat([2 * spread.log(), zero, -extreme, extreme, rough, rough, zero, zero], 1)


def _moved(days: Tensor, steps: int) -> Tensor:
    """What came so many steps earlier, with the last day running on into the first."""
    return days.flatten(1).roll(steps, 1).view_as(days)


def _around(days: Tensor, steps: int) -> Tensor:
    return (_moved(days, steps) + _moved(days, -steps)) / 2
