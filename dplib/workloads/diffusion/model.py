"""The diffusion transformer, its v-prediction loss, and DDIM sampling of the hidden steps."""

import math
from dataclasses import fields, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.workloads.common.series.config import Bounds
from dplib.workloads.common.series.layers import AdaLNZero, mlp, noise_levels, sinusoids, zeroed
from dplib.workloads.diffusion.config import DiffusionModel
from dplib.workloads.diffusion.features import (
    MOST_BINS,
    STATISTICS,
    STEP_FEATURES,
    Context,
    masked_mean,
    summarize,
)
from dplib.workloads.diffusion.forecaster import Prediction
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


# A home that stood empty and then fills is thousands of spreads from its base.
_LARGEST_RESIDUAL = 30.0


class Diffusion(nn.Module):
    """One model for forecasting and imputation: both ask for hidden steps, given observed ones."""

    def __init__(self, shape: WindowShape, settings: DiffusionModel) -> None:
        super().__init__()
        self.shape = shape
        self.denoiser = Denoiser(shape, settings)

    def loss(self, batch: Batch) -> Tensor:
        """(rows,) mean squared error of v, over each row's own hidden readings."""
        context = summarize(batch, self.shape.period)
        clean = (batch["target"] - context.base) / context.spread
        clean = clean.clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
        signal, noise = (level[:, None, None] for level in noise_levels(batch["time"]))
        noisy = signal * clean + noise * batch["noise"]
        v = signal * batch["noise"] - noise * clean
        errors = (self.denoiser(noisy, batch["time"], context) - v).square()
        return masked_mean(errors.flatten(1), batch["wanted"].flatten(1), 1)[:, 0]

    def predict(self, batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
        """Turn (rows, channels, horizon, samples) normal draws into samples, by DDIM.

        The mean is the one-step prediction from pure noise: the mean of a few samples is so much
        noisier that it loses most of what training gained.
        """
        context, is_blank = summarize(batch, self.shape.period), self.denoiser.is_blank()
        mean = torch.zeros_like(context.base)
        if not is_blank:
            mean = -self.denoiser(noise[..., 0], noise.new_ones(len(noise)), context)

        rows, samples = len(noise), noise.shape[3]
        repeated = _repeat(context, samples)
        x = noise.movedim(3, 1).flatten(0, 1)
        # At time 1 the network is shown nothing of x, so the first v is the mean's.
        v = -mean.repeat_interleave(samples, 0)
        for now, then in pairwise(torch.linspace(1, 0, sampling_steps + 1).to(noise)):
            if now < 1 and not is_blank:
                v = self.denoiser(x, now.expand(len(x)), repeated)
            signal, sigma = noise_levels(now)
            clean, epsilon = signal * x - sigma * v, sigma * x + signal * v
            signal, sigma = noise_levels(then)
            x = signal * clean + sigma * epsilon
        values = (repeated.base + repeated.spread * x).unflatten(0, (rows, samples))
        return Prediction(context.base + context.spread * mean, values.movedim(1, 3))


def _repeat(context: Context, times: int) -> Context:
    tensors = {field.name: getattr(context, field.name) for field in fields(context)}
    return replace(context, **{k: v.repeat_interleave(times, 0) for k, v in tensors.items()})
