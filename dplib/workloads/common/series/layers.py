"""Layers and noise levels that the denoisers of series share."""

import math

import torch
from torch import Tensor, nn


def part_of(parameter: str) -> str:
    """`conditioning` for the layers that carry the condition to gamma, beta and alpha."""
    return "conditioning" if "condition" in parameter or "modulation" in parameter else "other"


def noise_levels(time: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine schedule: x_t = signal * x_0 + noise * e, from clean at 0 to pure noise at 1."""
    return torch.sin(math.pi / 2 * (1 - time)), torch.sin(math.pi / 2 * time)


def sinusoids(position: Tensor, count: int, ratio: float) -> Tensor:
    """Sines and cosines at the frequencies 1, ratio, ratio^2 and so on."""
    angles = position[:, None] * ratio ** torch.arange(count).to(position)
    return torch.cat([angles.sin(), angles.cos()], 1)


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    """One hidden layer."""
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))


def zeroed(layer: nn.Linear) -> nn.Linear:
    """The layer, with every weight 0."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
