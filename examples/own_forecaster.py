"""Your own model in the pipeline. Copy this file into a workspace, and add to params.yaml:

mine:
  dataset: homes
  workload: own_forecaster:build
  options: {days: 3}
  privacy: {epsilon: 3, delta: 1.0e-6}
"""

import torch
from torch import Tensor, nn

import dplib


class SameTimeOnOtherDays(nn.Module):
    """Predicts each hidden step from the readings at that time on the days around it."""

    lags: Tensor

    def __init__(self, period: int, days: int) -> None:
        super().__init__()
        days_away = [day for day in range(-days, days + 1) if day]
        self.register_buffer("lags", torch.tensor(days_away) * period)
        self.weigh = nn.Linear(len(days_away), 1)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        values, observed = batch["values"], batch["observed"]  # (rows, channels, length)
        # Each window is scaled by itself: a scaler fitted on the data would leak.
        mean = values.sum(2, keepdim=True) / observed.sum(2, keepdim=True).clamp(min=1)
        centred = (values - mean) * observed
        scale = centred.abs().mean(2, keepdim=True) + 1e-6

        steps = batch["positions"][:, None, :, None] - self.lags  # (rows, 1, horizon, lags)
        inside = (steps >= 0) & (steps < values.shape[2])
        others = (centred / scale)[:, :, None].take_along_dim(steps * inside, dim=3) * inside
        return mean + scale * self.weigh(others)[..., 0]  # (rows, channels, horizon)


def build(shape: dplib.WindowShape, days: int = 7) -> nn.Module:
    return SameTimeOnOtherDays(shape.period, days)
