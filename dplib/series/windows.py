"""Windows of a series: their shape, which steps are hidden, and the batch that a model reads."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dplib.params.datasets import SeriesFormat
from dplib.params.series import Windows, steps_per_period
from dplib.privacy.clipping import Batch

GAPS = 4  # the `gaps` task hides this many, each a quarter of the horizon
# How often training poses each task. One model serves them all.
TASK_SHARES = {"forecast": 0.5, "gaps": 0.2, "scattered": 0.2, "long_gap": 0.1}


@dataclass(frozen=True, kw_only=True)
class WindowShape:
    """The dimensions of a window. Lengths are in steps of the data's frequency."""

    channels: int
    period: int
    context: int
    horizon: int
    stride: int = 1

    @classmethod
    def of(cls, format: SeriesFormat, windows: Windows) -> Self:
        """The shape that the `windows` settings give to data of this format."""
        context, horizon, stride = windows.steps(format.frequency)
        return cls(
            channels=len(format.values),
            period=steps_per_period(format.frequency),
            context=context,
            horizon=horizon,
            stride=stride,
        )

    @property
    def length(self) -> int:
        """All the steps of a window."""
        return self.context + self.horizon

    @property
    def gap(self) -> int:
        """The steps in one gap of the `gaps` task."""
        return math.ceil(self.horizon / GAPS)

    @property
    def windows_per_reading(self) -> int:
        """In how many windows of a single series one reading lies."""
        return math.ceil(self.length / self.stride)


def hidden_positions(task: str, shape: WindowShape, uniforms: Tensor) -> Tensor:
    """(rows, horizon) distinct steps to hide for a task, from (rows, length) uniform draws."""
    steps = torch.arange(shape.horizon).expand(len(uniforms), -1)
    if task == "forecast":
        return shape.context + steps
    if task == "long_gap":
        return (uniforms[:, :1] * shape.context).long() + steps
    if task == "scattered":
        return uniforms.topk(shape.horizon).indices.sort().values
    # One gap in each quarter, clear of its edges, so that gaps never merge.
    quarter, gap = shape.length // GAPS, steps // shape.gap
    room = max(quarter - shape.gap - 1, 0)
    return gap * quarter + 1 + (uniforms.gather(1, gap) * room).long() + steps % shape.gap


def pose(windows: Tensor, starts: Tensor, positions: Tensor) -> Batch:
    """Hide `positions` of (rows, channels, length) windows, in which NaN is a missing reading.

    The batch holds no NaN: `values` and `target` are 0 where `observed` and `wanted` are false.
    """
    index = positions[:, None].expand(-1, windows.shape[1], -1)
    target = windows.gather(2, index)
    observed = windows.isfinite().scatter(2, index, False)
    wanted = target.isfinite() & observed.any(2, keepdim=True)
    return {
        "values": windows.where(observed, 0.0),  # (rows, channels, length)
        "observed": observed,
        "start": starts,  # (rows,) steps since 1970-01-01
        "positions": positions,  # (rows, horizon)
        "target": target.where(wanted, 0.0),  # (rows, channels, horizon)
        "wanted": wanted,
    }


def question(batch: Batch) -> Batch:
    """The part of a batch that a model may see when it predicts: all but the truth."""
    return {key: batch[key] for key in ("values", "observed", "start", "positions", "wanted")}
