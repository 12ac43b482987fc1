"""The paper's diffusion: globally scaled values, a linear schedule, and noise prediction."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.config import PaperModel
from dplib.workloads.diffusion.features import masked_mean
from dplib.workloads.diffusion.forecaster import Prediction
from dplib.workloads.diffusion.paper.denoiser import StepDenoiser
from dplib.workloads.diffusion.paper.scaling import Scaler
from dplib.workloads.diffusion.windows import WindowShape

_LEVELS = 1000
# In deviations. Near pure noise, an error in the noise is 157 times as large in the clean value.
_LARGEST_VALUE = 5.0


class StepDiffusion(nn.Module):
    """x_t = sqrt(abar_t) x_0 + sqrt(1 - abar_t) e, over the hidden steps of a window."""

    abar: Tensor

    def __init__(self, shape: WindowShape, settings: PaperModel) -> None:
        super().__init__()
        self.scaler = Scaler(shape.channels, settings.scaling)
        self.denoiser = StepDenoiser(shape.channels, settings)
        abar = (1 - torch.linspace(1e-4, 0.02, _LEVELS, dtype=torch.float64)).cumprod(0)
        self.register_buffer("abar", abar.float(), persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        """(rows,) mean squared error of the noise, over each row's own hidden readings."""
        t = (batch["time"] * _LEVELS).long().clamp(max=_LEVELS - 1)
        abar = self.abar[t][:, None, None]
        noisy = abar.sqrt() * self.scaler(batch["target"]) + (1 - abar).sqrt() * batch["noise"]
        errors = (self._noise_in(noisy, t, batch) - batch["noise"]).square()
        return masked_mean(errors.flatten(1), batch["wanted"].flatten(1), 1)[:, 0]

    def predict(self, batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
        """DDIM samples from (rows, channels, hidden, samples) normal draws, and their mean."""
        rows, samples = len(noise), noise.shape[3]
        repeated = {key: tensor.repeat_interleave(samples, 0) for key, tensor in batch.items()}
        x = noise.movedim(3, 1).flatten(0, 1)
        levels = torch.linspace(_LEVELS - 1, -1, min(sampling_steps, _LEVELS) + 1)  # -1 is clean
        for now, then in pairwise(levels.round().long().to(x.device)):
            abar, later = self.abar[now], self.abar[then].where(then >= 0, 1.0)
            e = self._noise_in(x, now.expand(len(x)), repeated)
            clean = ((x - (1 - abar).sqrt() * e) / abar.sqrt()).clamp(
                -_LARGEST_VALUE, _LARGEST_VALUE
            )
            e = (x - abar.sqrt() * clean) / (1 - abar).sqrt()
            x = later.sqrt() * clean + (1 - later).sqrt() * e
        values = self.scaler.undo(x).unflatten(0, (rows, samples)).movedim(1, 3)
        return Prediction(values.mean(3), values)

    def _noise_in(self, noisy: Tensor, t: Tensor, batch: Batch) -> Tensor:
        index = batch["positions"][:, None].expand_as(noisy)
        known = self.scaler(batch["values"]) * batch["observed"]
        placed = torch.zeros_like(known).scatter_add(2, index, noisy * batch["wanted"])
        return self.denoiser(known, batch["observed"], placed, t).gather(2, index)
