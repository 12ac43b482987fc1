"""The paper's transformer: one token for each step, with all channels, which predicts the noise.

Shapes: B rows, C channels, T steps of a window.
"""

import torch
from torch import Tensor, nn

from dplib.workloads.common.series.adaln import FinalAdaLN
from dplib.workloads.common.series.layers import mlp, sinusoids, zeroed
from dplib.workloads.diffusion.config import PaperModel
from dplib.workloads.diffusion.denoiser import Block
from dplib.workloads.diffusion.features import masked_mean

_STATISTICS = 6
_SLOWEST = 1e-4  # the frequency at which the sinusoids end, as in DiT


class StepDenoiser(nn.Module):
    """Untrained, it predicts 0."""

    def __init__(self, channels: int, settings: PaperModel) -> None:
        super().__init__()
        self.width = width = settings.width
        self.time_condition = mlp(width, width, width)
        self.data_condition = mlp(channels * _STATISTICS, width, width)
        self.to_tokens = nn.Linear(3 * channels, width)
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, width, settings.active_bounds)
            for _ in range(settings.depth)
        )
        self.final_adaln = FinalAdaLN(width, width, settings.active_bounds)
        self.from_tokens = zeroed(nn.Linear(width, channels))

    def forward(self, known: Tensor, observed: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
        """(B, C, T) noise. `known` is 0 wherever a step is hidden, and `noisy` wherever not."""
        condition = self.time_condition(self._code(t.to(known.dtype)))
        condition = condition + self.data_condition(_statistics(known, observed).flatten(1))
        planes = torch.cat([known, noisy, observed.to(known.dtype)], 1)
        x = self.to_tokens(planes.mT) + self._code(torch.arange(known.shape[2]).to(known))
        for block in self.blocks:
            x = block(x, condition)
        return self.final_adaln(x, condition, self.from_tokens).mT

    def _code(self, position: Tensor) -> Tensor:
        count = -(-self.width // 2)
        return sinusoids(position, count, _SLOWEST ** (1 / count))[:, : self.width]


def _statistics(known: Tensor, observed: Tensor) -> Tensor:
    """(B, C, 6) of the observed steps. An outlier among them is what gives the condition a tail."""
    mean = masked_mean(known, observed, 2)
    deviation = (masked_mean((known - mean).square(), observed, 2) + 1e-12).sqrt()
    filled = known.where(observed, mean)
    latest = (observed * torch.arange(known.shape[2], device=known.device)).argmax(2, keepdim=True)
    extremes = [filled.amin(2, keepdim=True), filled.amax(2, keepdim=True)]
    share = observed.to(known.dtype).mean(2, keepdim=True)
    return torch.cat([mean, deviation, *extremes, known.gather(2, latest), share], 2)
