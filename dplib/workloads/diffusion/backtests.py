"""Choose the windows on which a forecaster is scored."""

import math
from typing import NamedTuple

import numpy as np
import torch

from dplib.data.series.panel import Integers, Panel
from dplib.errors import InputError
from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion.windows import (
    PAPER_MASKS,
    WindowShape,
    covariate_inputs,
    hidden_positions,
    hide_masked,
    hide_steps,
    paper_mask,
)

LEAST_OBSERVED = 0.5  # of the history that a scored window needs, in every channel
SCORABLE_AMONG = 200  # windows, of which one must have enough readings before training starts
SUMMED_UNITS = 100  # that share an origin
_FEWEST_ORIGINS = 24  # so that they can fall on every hour
_GOLDEN = (math.sqrt(5) - 1) / 2  # whose multiples spread evenly from 0 to 1


class Backtest(NamedTuple):
    """Windows with hidden steps whose readings are known."""

    batch: Batch
    units: Integers  # (rows,) by their numbers in the panel
    clusters: Integers  # (rows,) the units or, in a single series, stretches as long as a window


def check_scorable(shape: WindowShape, train: Panel, test: Panel, since: int | None = None) -> None:
    """Refuse data that could be trained on but not evaluated, before any budget is spent."""
    for split, panel in (("training", train), ("held-out", test)):
        if not shape.window_starts(panel)[1].any():
            raise InputError(
                f"the {split} series are shorter than one window of "
                f"{shape.least_context + shape.horizon} steps; give longer series, change `split`, "
                "or shorten `windows.context` and `windows.horizon`"
            )
        spread_windows(panel, shape, "forecast", SCORABLE_AMONG, torch.Generator().manual_seed(0))
    if not shape.window_starts(test, since=since)[1].any():
        raise InputError(
            "no held-out series has a whole horizon after `split.train_end`, or after any "
            "`split.test_start`; move that date back, or shorten `windows.horizon`"
        )
    spread_windows(test, shape, "forecast", SCORABLE_AMONG, torch.Generator().manual_seed(0), since)


def spread_windows(
    panel: Panel,
    shape: WindowShape,
    task: str,
    count: int,
    generator: torch.Generator,
    since: int | None = None,
) -> Backtest:
    """At most `count` windows spread evenly over a panel. No step before `since` is wanted."""
    first, counts = shape.window_starts(panel, since=since)
    strata = min(count, counts.sum())
    jitter = torch.rand(strata, generator=generator, dtype=torch.float64).numpy()
    picks = np.unique(((np.arange(strata) + jitter) * counts.sum() / max(strata, 1)).astype(int))
    units = np.searchsorted(counts.cumsum(), picks, side="right")
    starts = first[units] + picks - (counts.cumsum() - counts)[units]
    if found := _backtest(panel, shape, task, units, starts, generator, since):
        return found
    # Of a few windows, all may hide only steps that are too early, or have too few readings.
    if count < SCORABLE_AMONG:
        return spread_windows(panel, shape, task, SCORABLE_AMONG, generator, since)
    if since is not None and task != "forecast":
        return spread_windows(panel, shape, task, count, generator)
    raise InputError(
        f"no window of {shape.least_context + shape.horizon} steps has half of its readings; use "
        "more complete data, a coarser `frequency`, or a shorter `windows.context`"
    )


def rolling_origins(
    panel: Panel, shape: WindowShape, count: int, generator: torch.Generator, since: int | None
) -> Backtest:
    """At most `count` forecasts, from origins that fall on every time of day.

    Up to `SUMMED_UNITS` units share each origin. Where there are more, they take turns.
    """
    first, counts = shape.window_starts(panel, since=since)
    has_any = np.flatnonzero(counts)
    earliest, ends = first[has_any].min(), first + counts
    present = np.zeros(ends[has_any].max() - earliest + 1, dtype=np.int64)
    np.add.at(present, first[has_any] - earliest, 1)
    np.add.at(present, ends[has_any] - earliest, -1)
    present = present.cumsum()  # the units that have a window at each start
    most = min(SUMMED_UNITS, present.max())
    # One unit's stray date must not draw the origins away from everyone else's.
    possible = earliest + np.flatnonzero(2 * present >= most)
    size = min(most, max(count // min(_FEWEST_ORIGINS, len(possible)), math.isqrt(count)))
    starts = _at_every_time_of_day(possible, count // size, shape.period, generator)

    queue = has_any[torch.randperm(len(has_any), generator=generator).numpy()]
    groups = []
    for start in starts:
        places = np.flatnonzero((first[queue] <= start) & (start < ends[queue]))[:size]
        groups.append(queue[places])
        queue = np.append(np.delete(queue, places), groups[-1])
    rows = np.concatenate(groups), starts.repeat([*map(len, groups)])
    found = _backtest(panel, shape, "forecast", *rows, generator, since)
    return found or spread_windows(panel, shape, "forecast", count, generator, since)


def _at_every_time_of_day(
    steps: Integers, count: int, period: int, generator: torch.Generator
) -> Integers:
    """At most `count` of the steps, spread evenly over the times of day and over the days."""
    if count >= len(steps):
        return steps
    phases, shift = np.unique(steps % period), float(torch.rand((), generator=generator))
    quotas = np.diff(np.floor(np.linspace(0, count, len(phases) + 1) + shift))
    chosen = []
    for number, at in enumerate(np.flatnonzero(quotas)):
        own, offset = steps[steps % period == phases[at]], (shift + number * _GOLDEN) % 1
        chosen.append(own[((np.arange(quotas[at]) + offset) * len(own) / quotas[at]).astype(int)])
    return np.unique(np.concatenate(chosen))


def _backtest(
    panel: Panel,
    shape: WindowShape,
    task: str,
    units: Integers,
    starts: Integers,
    generator: torch.Generator,
    since: int | None,
) -> Backtest | None:
    """Those of these windows that have enough readings, if there are any."""
    windows = panel.windows(units, starts, shape.length)
    if task in PAPER_MASKS:
        uniforms = torch.rand(len(windows), shape.length + 2, generator=generator)
        batch = hide_masked(windows, torch.from_numpy(starts), paper_mask(task, shape, uniforms))
        needed = shape.length - batch["wanted"].sum(2).amax(1)
    else:
        uniforms = torch.rand(len(windows), shape.length, generator=generator)
        positions = hidden_positions(task, shape, uniforms)
        batch = hide_steps(windows, torch.from_numpy(starts), positions)
        needed = torch.tensor(shape.least_context)
    batch |= covariate_inputs(panel, units, starts, shape.length)
    if since is not None:  # an earlier hidden step then counts as a missing reading
        batch["wanted"] &= (batch["start"][:, None] + batch["positions"] >= since)[:, None]
        batch["target"] = batch["target"].where(batch["wanted"], 0.0)

    usable = batch["observed"].sum(2).amin(1) >= LEAST_OBSERVED * needed
    usable &= batch["wanted"].flatten(1).any(1)
    if not usable.any():
        return None
    clusters, kept = units if len(panel.names) > 1 else starts // shape.length, usable.numpy()
    return Backtest({key: batch[key][usable] for key in batch}, units[kept], clusters[kept])
