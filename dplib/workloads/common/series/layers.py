"""DP-aware AdaLN-Zero (Huang, Meng, Yang, Hou and Chen, arXiv 2602.22610), and other layers.

An unusual condition gives its example a huge gradient in the conditioning layers, and clipping
then shrinks that example's whole gradient. Bounding the condition and the modulations in the
forward pass shortens that tail. It changes neither the mechanism nor epsilon.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.workloads.common.series.config import QUANTITIES, Bounds, Operator

_BAND = 0.1  # of the limit, on either side of it


def project(condition: Tensor, radius: Tensor | float) -> Tensor:
    """c * min(1, radius / |c|), written so that c = 0 has a finite gradient."""
    # In units of the largest entry, whose square might overflow.
    size = condition.detach().abs().amax(-1, keepdim=True).clamp(min=radius)
    shrunk, reach = condition / size, radius / size
    return shrunk * radius * shrunk.square().sum(-1, keepdim=True).clamp(min=reach**2).rsqrt()


def _tanh(raw: Tensor, limit: Tensor) -> Tensor:
    return limit * torch.tanh(raw / limit)


def _hard_clamp(raw: Tensor, limit: Tensor) -> Tensor:
    return raw.clamp(-limit, limit)


def _clamp_ste(raw: Tensor, limit: Tensor) -> Tensor:
    """A hard clamp, with the gradient of the identity."""
    return raw.detach().clamp(-limit, limit) + (raw - raw.detach()).nan_to_num()  # inf - inf


def _soft_clamp_band(raw: Tensor, limit: Tensor) -> Tensor:
    """The identity up to the band, flat beyond it, and a parabola within."""
    band = _BAND * limit
    near = raw.clamp(-limit - band, limit + band)
    bent = near - near.sign() * (near.abs() - limit + band).relu().square() / (4 * band)
    return bent.clamp(-limit, limit)  # against rounding


OPERATORS: dict[Operator, Callable[[Tensor, Tensor], Tensor]] = {
    "tanh": _tanh,
    "hard_clamp": _hard_clamp,
    "clamp_ste": _clamp_ste,
    "soft_clamp_band": _soft_clamp_band,
}


class AdaLNZero(nn.Module):
    """x + alpha * branch((1 + gamma) * LN(x) + beta), which starts as the identity.

    The paper writes gamma where this has 1 + gamma; with zero initial weights, that would feed
    the branch nothing but zeros. Bounds tame the gradients; the guarantee comes from clipping.

    Args:
        width: The size of each token.
        condition_width: The size of the vector from which gamma, beta and alpha are computed.
        bounds: Their limits. With `None` this is the vanilla block of DiT.

    Example:
        >>> x, condition = torch.randn(2, 5, 8), torch.randn(2, 3)
        >>> torch.equal(AdaLNZero(8, 3)(x, condition, nn.Linear(8, 8)), x)
        True
    """

    limits: Tensor  # in the order of QUANTITIES
    _PARTS = 3

    def __init__(self, width: int, condition_width: int, bounds: Bounds | None = Bounds()) -> None:  # noqa: B008
        super().__init__()
        self.bounds = bounds = bounds or Bounds(**dict.fromkeys(QUANTITIES))
        self.modulation = nn.Linear(condition_width, self._PARTS * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        given = [getattr(bounds, name) for name in QUANTITIES]
        until_calibrated = [math.sqrt(condition_width), 1.0, 1.0, 1.0]
        limits = [
            limit if isinstance(limit, float) else otherwise
            for limit, otherwise in zip(given, until_calibrated, strict=True)
        ]
        self.register_buffer("limits", torch.tensor(limits), persistent=bounds.is_calibrated)

    def raw_modulations(self, condition: Tensor) -> tuple[Tensor, ...]:
        """Gamma, beta and alpha before their own bounds, each (rows, 1, width)."""
        if self.bounds.condition:
            condition = project(condition, self.limits[0])
        return self.modulation(condition)[:, None].chunk(self._PARTS, dim=-1)

    def modulations(self, condition: Tensor) -> list[Tensor]:
        """Gamma, beta and alpha."""
        bound = OPERATORS[self.bounds.operator]
        each = zip(QUANTITIES[1:], self.raw_modulations(condition), self.limits[1:], strict=False)
        return [
            bound(raw, limit) if getattr(self.bounds, name) else raw for name, raw, limit in each
        ]

    def forward(self, x: Tensor, condition: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is (rows, tokens, width), and `condition` is (rows, condition_width)."""
        gamma, beta, alpha = self.modulations(condition)
        return torch.addcmul(x, alpha, branch(_modulate(x, gamma, beta)))


class FinalAdaLN(AdaLNZero):
    """DiT's last layer: branch((1 + gamma) * LN(x) + beta), with no gate and no residual."""

    _PARTS = 2

    def forward(self, x: Tensor, condition: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return branch(_modulate(x, *self.modulations(condition)))


def _modulate(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    if x.dim() != 3 or gamma.shape != (len(x), 1, x.shape[2]):  # broadcasting could mix the rows
        raise InputError(
            f"AdaLNZero takes x as (rows, tokens, {gamma.shape[-1]}), and one condition for each "
            "row as (rows, condition_width); flatten several axes of tokens, or add one: x[:, None]"
        )
    return torch.addcmul(beta, 1 + gamma, F.layer_norm(x, x.shape[-1:]))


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
