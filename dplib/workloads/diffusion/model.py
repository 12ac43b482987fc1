"""The diffusion transformer: its v-prediction loss, DDIM sampling, and its AdaLN-Zero limits."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping import Batch
from dplib.workloads.common.series.config import QUANTITIES, TIGHTNESS, Bounds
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
from dplib.workloads.diffusion.results import BoundActivity
from dplib.workloads.diffusion.windows import WindowShape

_TIME_FREQUENCIES = 4


class Denoiser(nn.Module):
    """Predicts v for the hidden steps of a window. Untrained, it predicts 0."""

    def __init__(
        self,
        shape: WindowShape,
        settings: DiffusionModel,
        features: int,
        statistics: int,
        pools: bool = False,
    ) -> None:
        """With `pools`, each step also sees the steps around it, which needs no transformer."""
        super().__init__()
        width, step_width = settings.width, settings.step_width
        condition_width = settings.condition_width
        bounds = settings.active_bounds
        self.period, self.bins = shape.period, min(shape.period, MOST_BINS)
        hour = max(shape.period // 24, 1)
        self.reaches = (1, 2 * hour, 5 * hour, 16 * hour) if pools else ()

        self.time_condition = mlp(2 * _TIME_FREQUENCIES, condition_width, condition_width)
        self.data_condition = mlp(statistics, condition_width, condition_width)
        if settings.depth:
            self.to_tokens = nn.Linear(3 * self.bins, width)
            self.channel_code = nn.Embedding(shape.channels, width)
            nn.init.normal_(self.channel_code.weight, std=0.1)
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, condition_width, bounds) for _ in range(settings.depth)
        )
        if settings.depth:
            self.from_tokens = zeroed(nn.Linear(width, self.bins))

        self.to_steps = nn.Linear(features + 4 + len(self.reaches), step_width)
        self.step_adaln = AdaLNZero(step_width, condition_width, bounds)
        self.step_mlp = mlp(step_width, step_width, step_width)
        self.from_steps = zeroed(nn.Linear(step_width, 1))
        self.skip = zeroed(nn.Linear(features, 1))

    def forward(self, noisy: Tensor, time: Tensor, context: Context) -> Tensor:
        """(B, C, H) v, from (B, C, H) noisy residuals at (B,) times in [0, 1]."""
        signal, noise = (level[:, None, None] for level in noise_levels(time))
        # Weighted by its share of signal, so that pure noise gives one answer: the mean.
        evidence = signal * noisy * context.wanted
        condition = self.time_condition(sinusoids(math.pi * time, _TIME_FREQUENCIES, 2.0))
        condition = condition + self.data_condition(context.statistics.flatten(1))

        hint = self._transform(evidence, condition, context) if self.blocks else 0 * evidence
        extras = torch.broadcast_tensors(
            evidence, hint, signal, noise, *self._pooled(evidence, context)
        )
        steps = torch.cat([context.features, torch.stack(extras, 3)], 3).flatten(1, 2)
        steps = self.step_adaln(self.to_steps(steps), condition, self.step_mlp)  # (B, C * H, w)
        # If the residual is N(mu, 1), the best v is -noise * mu: the skip estimates mu.
        mu = self.skip(context.features.flatten(1, 2)).view_as(noisy)
        return self.from_steps(F.silu(steps)).view_as(noisy) - noise * mu

    def is_blank(self) -> bool:
        """Whether its last layers are still 0, so that it predicts 0 whatever it is shown."""
        last = (*self.from_steps.parameters(), *self.skip.parameters())
        return not any(weight.any() for weight in last)

    def _pooled(self, evidence: Tensor, context: Context) -> list[Tensor]:
        """For each reach, the evidence of the other hidden steps within it."""
        if not self.reaches:
            return []
        at, most = context.positions, self.reaches[-1]
        length = context.binned_residuals.shape[2] // self.bins * self.period
        spread_out = evidence.new_zeros(*at.shape[:2], length + 2 * most + 1)
        running = spread_out.scatter_add(2, at + most + 1, evidence).cumsum(2)
        sums = (
            running.gather(2, at + most + 1 + reach) - running.gather(2, at + most - reach)
            for reach in self.reaches
        )
        return [
            (each - evidence) / reach**0.75 for each, reach in zip(sums, self.reaches, strict=True)
        ]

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
        day = torch.arange(days.shape[1] // channels, device=evidence.device).to(evidence.dtype)
        tokens = self.to_tokens(days).view(rows, channels, len(day), -1)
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
        self.denoiser = Denoiser(shape, settings, STEP_FEATURES, shape.channels * STATISTICS)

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
        repeated = repeat_rows(context, samples)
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


def repeat_rows(context: Context, times: int) -> Context:
    """The context for so many samples of each row."""
    tensors = {field.name: getattr(context, field.name) for field in fields(context)}
    return replace(context, **{k: v.repeat_interleave(times, 0) for k, v in tensors.items()})


_LEAST_LIMIT = 1e-3  # for a modulation that a short run left at zero


@torch.no_grad()
def magnitudes(module: nn.Module, run: Callable[[], Any]) -> dict[str, Tensor]:
    """|c| and each |gamma|, |beta| and |alpha| before its bound, over all blocks during `run`."""
    seen: dict[str, list[Tensor]] = {name: [] for name in QUANTITIES}

    def watch(block: Any, inputs: tuple[Any, ...]) -> None:
        sizes = [inputs[1].norm(dim=1), *block.raw_modulations(inputs[1])]
        for name, each in zip(QUANTITIES, sizes, strict=False):  # a last layer has no gate
            seen[name].append(each.abs().flatten().cpu())

    with ExitStack() as hooks:
        for block in blocks(module):
            hooks.enter_context(block.register_forward_pre_hook(watch))
        run()
    return {name: torch.cat(each) for name, each in seen.items()}


def calibrate(module: nn.Module, unbounded: dict[str, Tensor]) -> None:
    """Set each `auto` limit from the `magnitudes` of a model that was trained without bounds."""
    for number, name in enumerate(QUANTITIES):
        if (reference := _p99(unbounded[name])) is None:
            raise InputError(
                "the run that calibrates the bounds diverged; lower `training.learning_rate`, or "
                "give each limit of `model.bounds` as a number"
            )
        for block in blocks(module):
            if getattr(block.bounds, name) == "auto":
                limit = TIGHTNESS[block.bounds.tightness] * reference
                block.limits[number] = max(limit, _LEAST_LIMIT)


def activity(module: nn.Module, run: Callable[[], Any]) -> dict[str, BoundActivity]:
    """For each quantity, its p99 and, if it is bounded, the limit and the share beyond it."""
    found, block = magnitudes(module, run), blocks(module)[0]
    figures = {}
    for name, limit in zip(QUANTITIES, block.limits.tolist(), strict=True):
        is_bounded = getattr(block.bounds, name)
        figures[name] = BoundActivity(
            p99=_p99(found[name]),
            limit=limit if is_bounded else None,
            acts=float((found[name] > limit).double().mean()) if is_bounded else None,
        )
    return figures


def blocks(module: nn.Module) -> list[AdaLNZero]:
    """Every AdaLN-Zero block within."""
    return [each for each in module.modules() if isinstance(each, AdaLNZero)]


def _p99(values: Tensor) -> float | None:
    """Of the finite values, of which a model that diverged has none."""
    finite = values[values.isfinite()].numpy()
    return float(np.quantile(finite, 0.99)) if len(finite) else None
