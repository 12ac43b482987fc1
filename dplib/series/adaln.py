"""DP-aware AdaLN-Zero (Huang, Meng, Yang, Hou and Chen, arXiv 2602.22610).

An unusual condition gives its example a huge gradient in the conditioning layers, and clipping
then shrinks that example's whole gradient. Bounding the condition and the modulations in the
forward pass shortens that tail. It changes neither the mechanism nor epsilon.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.params.series import Bounds


def project(condition: Tensor, radius: float) -> Tensor:
    """c * min(1, radius / |c|), written so that c = 0 has a finite gradient."""
    squared_norm = condition.square().sum(-1, keepdim=True)
    return condition * radius * squared_norm.clamp(min=radius**2).rsqrt()


def bound(raw: Tensor, limit: float) -> Tensor:
    """The identity near 0, and never beyond `limit`."""
    return limit * torch.tanh(raw / limit)


class AdaLNZero(nn.Module):
    """x + alpha * branch((1 + gamma) * LN(x) + beta), which starts as the identity.

    The paper writes gamma where this has 1 + gamma; with zero initial weights, that would feed
    the branch nothing but zeros. Without `bounds` this is the vanilla block of DiT.
    """

    def __init__(self, width: int, condition_width: int, bounds: Bounds | None) -> None:
        super().__init__()
        self.bounds = bounds
        self.modulation = nn.Linear(condition_width, 3 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def modulations(self, condition: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gamma, beta and alpha, each (rows, 1, width)."""
        if self.bounds:
            condition = project(condition, self.bounds.condition)
        gamma, beta, alpha = self.modulation(condition)[:, None].chunk(3, dim=-1)
        if self.bounds:
            gamma = bound(gamma, self.bounds.gamma)
            beta = bound(beta, self.bounds.beta)
            alpha = bound(alpha, self.bounds.alpha)
        return gamma, beta, alpha

    def forward(self, x: Tensor, condition: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is (rows, tokens, width), and `condition` is (rows, condition_width)."""
        gamma, beta, alpha = self.modulations(condition)
        modulated = torch.addcmul(beta, 1 + gamma, F.layer_norm(x, x.shape[-1:]))
        return torch.addcmul(x, alpha, branch(modulated))
