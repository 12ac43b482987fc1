"""Windows of a series: their shape, which steps are hidden, and the batch that a model reads."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dplib.data.series.config import SeriesFormat, steps_per_period
from dplib.data.series.panel import Integers, Panel
from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.config import Windows

GAPS = 4  # the `gaps` task hides this many, each a quarter of the horizon
# How often training draws each task. One model serves them all.
TASK_SHARES = {"forecast": 0.5, "gaps": 0.2, "scattered": 0.2, "long_gap": 0.1}
PAPER_MASKS = ("block", "stride", "random")  # drawn equally often

Preset = Literal["small", "paper"]
# Paid models are found by their config, so a key that they lack must stay out of it.
Later = Annotated[int, Field(exclude_if=lambda count: not count)]


@dataclass(frozen=True, kw_only=True)
class WindowShape:
    """The dimensions of a window, which the pipeline gives to a forecaster of your own.

    They come from params.yaml, and never from the readings. Lengths are in steps of the frequency.

    Attributes:
        channels: The number of value columns.
        period: The length of one season, such as a day.
        context, horizon: How many steps the model sees, and how many it predicts.
        overhang: How many steps of the context may lie before a series begins.
        covariates: The number of known inputs, such as the temperature.

    Example:
        >>> WindowShape(channels=1, period=24, context=168, horizon=24).length
        192
    """

    channels: int
    period: int
    context: int
    horizon: int
    stride: int = 1
    masks: Preset = "small"  # the paper's hide any number of steps, and ours a horizon's worth
    overhang: Later = 0
    covariates: Later = 0

    @classmethod
    def of(cls, format: SeriesFormat, windows: Windows, masks: Preset = "small") -> Self:
        """The shape that the `windows` settings give to data of this format."""
        context, horizon, stride = windows.steps(format.frequency, masks == "small")
        return cls(
            channels=len(format.values),
            period=steps_per_period(format.frequency),
            context=context,
            horizon=horizon,
            stride=stride,
            masks=masks,
            covariates=len(format.covariate_names),
        )

    @property
    def length(self) -> int:
        """All the steps of a window."""
        return self.context + self.horizon

    @property
    def least_context(self) -> int:
        """The steps of history that a series needs."""
        return self.context - self.overhang

    @property
    def shortest(self) -> Self:
        """The same with only the history that a series needs."""
        return replace(self, context=self.least_context, overhang=0)

    def window_starts(
        self, panel: Panel, stride: int = 1, since: int | Integers | None = None
    ) -> tuple[Integers, Integers]:
        """For each unit, where its first window starts, and how many windows it has.

        With `since`, only those windows count whose horizon begins at that step or later.
        """
        first, counts = panel.window_starts(self.length - self.overhang, stride)
        first = first - self.overhang
        if since is None:
            return first, counts
        skipped = np.maximum(-((first + self.context - since) // stride), 0)
        return first + skipped * stride, np.maximum(counts - skipped, 0)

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


def paper_mask(name: str, shape: WindowShape, uniforms: Tensor) -> Tensor:
    """(rows, length) whether each step is hidden, from (rows, length + 2) uniform draws."""
    size, parity, ranks = uniforms[:, :1], uniforms[:, 1:2] < 0.5, uniforms[:, 2:]
    steps = torch.arange(shape.length)
    if name == "block":  # the last 24 to 96 steps at a horizon of 24, and at most half
        longest = min(4 * shape.horizon, shape.length // 2)
        return steps >= shape.length - shape.horizon - (size * (longest - shape.horizon + 1)).long()
    if name == "random":  # a tenth to a half of the steps
        return ranks.argsort(1) < ((0.1 + 0.4 * size) * shape.length).round().clamp(min=1)
    return steps * (4 + (5 * size).long()) // shape.length % 2 == parity  # of 4 to 8 equal parts


def hide_masked(windows: Tensor, starts: Tensor, hidden: Tensor) -> Batch:
    """Like `hide_steps`, with every step as a position, of which only the `hidden` are wanted."""
    positions = torch.arange(windows.shape[2]).repeat(len(windows), 1)
    return _batch(windows, starts, positions, hidden)


def hide_steps(windows: Tensor, starts: Tensor, positions: Tensor) -> Batch:
    """Hide `positions` of (rows, channels, length) windows, in which NaN is a missing reading.

    The batch holds no NaN: `values` and `target` are 0 where `observed` and `wanted` are false.
    """
    hidden = torch.zeros_like(windows[:, 0], dtype=torch.bool).scatter(1, positions, True)
    return _batch(windows, starts, positions, hidden)


def _batch(windows: Tensor, starts: Tensor, positions: Tensor, hidden: Tensor) -> Batch:
    index = positions[:, None].expand(-1, windows.shape[1], -1)
    observed = windows.isfinite() & ~hidden[:, None]
    wanted = (windows.isfinite() & hidden[:, None]).gather(2, index) & observed.any(2, keepdim=True)
    return {
        "values": windows.where(observed, 0.0),  # (rows, channels, length)
        "observed": observed,
        "start": starts,  # (rows,) steps since 1970-01-01
        "positions": positions,  # (rows, horizon)
        "target": windows.gather(2, index).where(wanted, 0.0),  # (rows, channels, horizon)
        "wanted": wanted,
    }


def covariate_inputs(panel: Panel, units: Integers, starts: Integers, length: int) -> Batch:
    """The keys that a batch of these windows has for its covariates, if there are any."""
    windows = panel.covariate_windows(units, np.asarray(starts), length)
    if not windows.shape[1]:
        return {}
    known = windows.isfinite()  # (rows, covariates, length), at hidden steps too
    return {"covariates": windows.where(known, 0.0), "known": known}


def without_target(batch: Batch) -> Batch:
    """The part of a batch that a model may see when it predicts: all but the truth."""
    shown = ("values", "observed", "start", "positions", "wanted", "covariates", "known")
    return {key: batch[key] for key in shown if key in batch}
