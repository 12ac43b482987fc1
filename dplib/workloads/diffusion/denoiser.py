"""The diffusion transformer: one token for each channel and day, then a small net for each step.

Shapes: B rows, C channels, D days of a window, H hidden steps, W the width.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.workloads.common.series.adaln import AdaLNZero
from dplib.workloads.common.series.config import Bounds
from dplib.workloads.common.series.layers import mlp, noise_levels, sinusoids, zeroed
from dplib.workloads.diffusion.config import DiffusionModel
from dplib.workloads.diffusion.features import MOST_BINS, STATISTICS, STEP_FEATURES, Context
from dplib.workloads.diffusion.windows import WindowShape

_TIME_FREQUENCIES = 4


class Denoiser(nn.Module):
    """Predicts v for the hidden steps of a window. Untrained, it predicts 0."""

    def __init__(self, shape: WindowShape, settings: DiffusionModel) -> None:
        super().__init__()
        width, step_width = settings.width, settings.step_width
        condition_width = settings.condition_width
        bounds = settings.active_bounds
        self.period, self.bins = shape.period, min(shape.period, MOST_BINS)
        self.days = math.ceil(shape.length / shape.period)

        self.time_condition = mlp(2 * _TIME_FREQUENCIES, condition_width, condition_width)
        self.data_condition = mlp(shape.channels * STATISTICS, condition_width, condition_width)
        if settings.depth:
            self.to_tokens = nn.Linear(3 * self.bins, width)
            self.channel_code = nn.Embedding(shape.channels, width)
            nn.init.normal_(self.channel_code.weight, std=0.1)
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, condition_width, bounds) for _ in range(settings.depth)
        )
        if settings.depth:
            self.from_tokens = zeroed(nn.Linear(width, self.bins))

        self.to_steps = nn.Linear(STEP_FEATURES + 4, step_width)
        self.step_adaln = AdaLNZero(step_width, condition_width, bounds)
        self.step_mlp = mlp(step_width, step_width, step_width)
        self.from_steps = zeroed(nn.Linear(step_width, 1))
        self.skip = zeroed(nn.Linear(STEP_FEATURES, 1))

    def forward(self, noisy: Tensor, time: Tensor, context: Context) -> Tensor:
        """(B, C, H) v, from (B, C, H) noisy residuals at (B,) times in [0, 1]."""
        signal, noise = (level[:, None, None] for level in noise_levels(time))
        # Weighted by its share of signal, so that pure noise gives one answer: the mean.
        evidence = signal * noisy * context.wanted
        condition = self.time_condition(sinusoids(math.pi * time, _TIME_FREQUENCIES, 2.0))
        condition = condition + self.data_condition(context.statistics.flatten(1))

        hint = self._transform(evidence, condition, context) if self.blocks else 0 * evidence
        extras = torch.broadcast_tensors(evidence, hint, signal, noise)
        steps = torch.cat([context.features, torch.stack(extras, 3)], 3).flatten(1, 2)
        steps = self.step_adaln(self.to_steps(steps), condition, self.step_mlp)  # (B, C * H, w)
        # If the residual is N(mu, 1), the best v is -noise * mu: the skip estimates mu.
        mu = self.skip(context.features.flatten(1, 2)).view_as(noisy)
        return self.from_steps(F.silu(steps)).view_as(noisy) - noise * mu

    def is_blank(self) -> bool:
        """Whether its last layers are still 0, so that it predicts 0 whatever it is shown."""
        last = (*self.from_steps.parameters(), *self.skip.parameters())
        return not any(weight.any() for weight in last)

    def _transform(self, evidence: Tensor, condition: Tensor, context: Context) -> Tensor:
        """(B, C, H) what the transformer has to say of each hidden step."""
        cells = context.positions * self.bins // self.period  # each hidden step's bin, of D * bins
        x = self._tokens(evidence, cells, context)  # (B, C * D, W)
        for block in self.blocks:
            x = block(x, condition)
        by_bin = self.from_tokens(F.layer_norm(x, x.shape[-1:])).view(*evidence.shape[:2], -1)
        return by_bin.gather(2, cells)

    def _tokens(self, evidence: Tensor, cells: Tensor, context: Context) -> Tensor:
        rows, channels, _ = evidence.shape
        hidden = torch.zeros_like(context.binned_residuals).scatter_add(2, cells, evidence)
        planes = [
            context.binned_residuals,
            context.binned_observed,
            hidden * self.bins / self.period,
        ]
        days = torch.cat([plane.view(rows, -1, self.bins) for plane in planes], 2)
        channel = torch.arange(channels, device=evidence.device).expand(rows, -1)
        day = torch.arange(self.days, device=evidence.device).to(evidence.dtype)
        tokens = self.to_tokens(days).view(rows, channels, self.days, -1)
        width = tokens.shape[3]
        day_code = sinusoids(day, math.ceil(width / 2), 0.75)[:, :width]
        return (tokens + self.channel_code(channel)[:, :, None] + day_code).flatten(1, 2)


class Block(nn.Module):
    """Attention, then an MLP, each under its own AdaLN-Zero."""

    def __init__(self, width: int, heads: int, condition_width: int, bounds: Bounds | None) -> None:
        super().__init__()
        self.heads = heads
        self.attention_adaln = AdaLNZero(width, condition_width, bounds)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_adaln = AdaLNZero(width, condition_width, bounds)
        self.mlp = mlp(width, 2 * width, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x = self.attention_adaln(x, condition, self._attend)
        return self.mlp_adaln(x, condition, self.mlp)

    def _attend(self, x: Tensor) -> Tensor:
        parts = self.query_key_value(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts.unbind())  # (B, heads, tokens, W / heads)
        return self.attention_out(attended.transpose(1, 2).flatten(2))
