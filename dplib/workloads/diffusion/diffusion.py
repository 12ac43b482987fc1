"""Diffusion over a window's hidden steps: the v-prediction loss, and DDIM sampling."""

from dataclasses import fields, replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.workloads.common.series.layers import noise_levels
from dplib.workloads.diffusion.config import DiffusionModel
from dplib.workloads.diffusion.denoiser import Denoiser
from dplib.workloads.diffusion.features import Context, masked_mean, summarize
from dplib.workloads.diffusion.forecaster import Prediction
from dplib.workloads.diffusion.windows import WindowShape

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
