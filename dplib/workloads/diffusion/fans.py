"""A few forecasts for the report to draw. None is of a private series."""

import numpy as np
import torch

from dplib.data.series.panel import Panel
from dplib.workloads.common.series.simulated import simulated_panel
from dplib.workloads.diffusion.backtests import spread_windows
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.metrics import quantile
from dplib.workloads.diffusion.results import Fan, Fans

_FANS, _SAMPLES = 4, 200
_LEVELS = {"q05": 0.05, "q25": 0.25, "q75": 0.75, "q95": 0.95}


def fans(forecaster: Forecaster, public: Panel | None, since: int | None = None) -> Fans:
    """Forecasts of `public` held-out series or, where the data is private, of simulated homes."""
    shape, generator = forecaster.shape, torch.Generator().manual_seed(0)
    frequency = forecaster.format.frequency
    days = (shape.length * frequency).days + 7
    panel = public or simulated_panel(_FANS, days, shape.channels, frequency, seed=1)
    batch = spread_windows(
        panel, shape, "forecast", 10 * _FANS, generator, since if public else None
    ).batch
    rows = torch.linspace(0, len(batch["start"]) - 1, _FANS).long().unique()
    batch = {key: tensor[rows] for key, tensor in batch.items()}
    mean, samples = forecaster.sample(batch, _SAMPLES, generator)
    history = batch["values"].where(batch["observed"], torch.nan)[..., : shape.context]
    curves = {
        "history": history[..., -3 * max(shape.period, shape.horizon) :],
        "truth": batch["target"].where(batch["wanted"], torch.nan),
        "mean": mean,
    } | {name: quantile(samples, level) for name, level in _LEVELS.items()}

    drawn = []
    for row in range(len(rows)):
        channel = row * shape.channels // len(rows)
        label = forecaster.format.values[channel] if public else "simulated kWh"
        drawn.append(Fan(label=label, **{k: _listed(v[row, channel]) for k, v in curves.items()}))
    return Fans(simulated=public is None, step_hours=frequency.total_seconds() / 3600, fans=drawn)


def _listed(values: torch.Tensor) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]
