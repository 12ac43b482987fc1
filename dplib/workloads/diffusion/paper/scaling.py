"""One mean and one deviation for each channel: declared to be public, or noised and paid for."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from dplib.data.series.panel import Panel
from dplib.training.objective import Statistic
from dplib.workloads.diffusion.config import Scaling
from dplib.workloads.diffusion.records import WindowRecords

STATISTIC = "the mean and the deviation of each channel"

_LEAST_DEVIATION = 0.02  # of half the declared range; noise can make a variance negative


class Scaler(nn.Module):
    """(values - mean) / deviation, for (rows, channels, steps) values."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int, settings: Scaling) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("mean", _column(settings.mean or (0.0,) * channels).float())
        self.register_buffer("deviation", _column(settings.deviation or (1.0,) * channels).float())

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation

    def undo(self, scaled: Tensor) -> Tensor:
        """Back in the data's units."""
        return self.mean + self.deviation * scaled

    def fit_public(self, panel: Panel) -> None:
        """Take the exact figures of public or simulated series."""
        self.mean.copy_(_column(np.nan_to_num(np.nanmean(panel.values, 0))))
        self.deviation.copy_(_column(np.nan_to_num(np.nanstd(panel.values, 0))).clamp(min=1e-6))

    def statistics(self, records: WindowRecords) -> dict[str, Statistic]:
        """What must be paid for, if anything. Each unit counts alike, however long its series."""
        if not (self.settings.low and self.settings.high):
            return {}
        low, high = _column(self.settings.low), _column(self.settings.high)
        centre, radius = (low + high) / 2, (high - low) / 2

        def by_unit() -> Tensor:
            moments = []
            for readings in records.each_units_readings():
                share = ((readings - centre) / radius).clamp(-1, 1)
                moments.append(torch.cat([share * 0 + 1, share, share.square()]).nanmean(1))
            return torch.stack(moments).nan_to_num() / math.sqrt(3 * len(centre))

        def take(total: Tensor) -> None:
            count, first, second = total.view(3, -1, 1) * math.sqrt(3 * len(centre))
            mean = (first / count.clamp(min=1)).clamp(-1, 1)
            variance = (second / count.clamp(min=1) - mean**2).clamp(_LEAST_DEVIATION**2, 1)
            self.mean.copy_(centre + radius * mean)
            self.deviation.copy_(radius * variance.sqrt())

        return {STATISTIC: Statistic(by_unit, take)}


def _column(values: tuple[float, ...] | np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)[:, None]
