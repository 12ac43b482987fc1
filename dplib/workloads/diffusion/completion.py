"""Continue whole series, or fill their gaps, a horizon's worth of steps at a time.

Each sample is a path of its own: later steps are drawn given that path's earlier ones, so a long
gap or forecast is a draw of the whole stretch and not a row of separate guesses.
"""

import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from dplib.data.series.panel import Panel
from dplib.errors import InputError
from dplib.params.fields import Count, Duration, Settings, format_duration
from dplib.workloads.common.predictor import Request
from dplib.workloads.diffusion.cli import FEWEST_SAMPLES, MOST_SAMPLES, SAMPLES
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.inputs import read_request, warn_of_unknown_future
from dplib.workloads.diffusion.metrics import quantile
from dplib.workloads.diffusion.windows import WindowShape, hide_steps

FIGURES = ("mean", "q05", "q50", "q95")
_MOST_HORIZONS = 100


class SeriesOptions(Settings):
    """Which of `dplib forecast` and `dplib impute` is meant, and their options."""

    task: Literal["forecast", "impute"] = "forecast"
    horizon: Duration | None = None
    samples: Count = Field(default=SAMPLES, ge=FEWEST_SAMPLES, le=MOST_SAMPLES)


class Piece(NamedTuple):
    """Steps of a series to fill together, and the start of the window in which they are."""

    start: int
    steps: Tensor


def complete(forecaster: Forecaster, request: Request) -> pl.DataFrame:
    """The forecasts or the filled gaps of the request's series, on their own clock."""
    options = request.options
    steps = _steps_ahead(forecaster, request)
    panel, clock = read_request(request)
    if options.task == "impute":
        rows = impute(forecaster, panel, options.samples)
    else:
        warn_of_unknown_future(panel, request, panel.first_steps + panel.lengths, steps)
        rows = forecast(forecaster, panel, steps, options.samples)
    if unanswered := rows.filter(rows["mean"].is_null())["unit"].n_unique():
        print(
            f"warning: {unanswered:,} of the units have too little history nearby (under a day's "
            "readings, or a week's of daily data); those rows are there, with empty figures",
            file=sys.stderr,
        )
    return clock.retime(rows, as_text=request.for_csv)


def _steps_ahead(forecaster: Forecaster, request: Request) -> int:
    trained, frequency = forecaster.shape.horizon, forecaster.format.frequency
    if (horizon := request.options.horizon) is None:
        return trained
    if request.options.task == "impute":
        raise InputError("filling gaps takes no `horizon`; leave it out")
    steps, rest = divmod(horizon, frequency)
    if rest or not 0 < steps <= _MOST_HORIZONS * trained:
        raise InputError(
            f"{request.option('horizon')} should be a multiple of {format_duration(frequency)}, "
            f"up to {format_duration(_MOST_HORIZONS * trained * frequency)}"
        )
    return steps


def forecast(forecaster: Forecaster, panel: Panel, steps: int, samples: int) -> pl.DataFrame:
    """The `steps` steps after each unit's last reading."""
    shape, frames = forecaster.shape, []
    for name, first_step, series in _each_series(panel):
        read = series.isfinite().any(0).nonzero()
        end = int(read[-1]) + 1 if len(read) else series.shape[1]
        begin = max(end - shape.context, 0)
        series = F.pad(series[:, begin:end], (0, steps), value=torch.nan)
        future = torch.arange(end - begin, end - begin + steps)
        pieces = [Piece(int(s[0]) - shape.context, s) for s in future.split(shape.horizon)]
        frames.append(_complete(forecaster, name, first_step + begin, series, pieces, samples))
    return pl.concat(frames)


def impute(forecaster: Forecaster, panel: Panel, samples: int) -> pl.DataFrame:
    """Each missing reading between a unit's first row and its last."""
    return pl.concat(
        _complete(forecaster, name, first, series, gap_pieces(series, forecaster.shape), samples)
        for name, first, series in _each_series(panel)
    )


def gap_pieces(series: Tensor, shape: WindowShape) -> list[Piece]:
    """The missing steps of a (channels, steps) series, in the order in which to fill them."""
    missing, length = series.isnan().any(0), series.shape[1]
    begun = int(series.isfinite().int().argmax(1).max())  # every channel has had a reading by here
    steps = missing.nonzero()[:, 0]
    pieces, later = [], steps[steps >= begun]
    while len(later):
        taken = later[: shape.horizon]
        taken = taken[taken < taken[0] + shape.length // 2]
        later, last = later[len(taken) :], int(taken[-1])
        # The gap goes on: then all that is known lies before. It ends: then look both ways.
        goes_on = len(later) and later[0] == last + 1
        end = last + 1 if goes_on else (int(taken[0]) + last + shape.length + 1) // 2
        pieces.append(Piece(min(max(end, shape.length), length) - shape.length, taken))
    earlier = steps[steps < begun].flip(0)  # filled backwards, since nothing comes before them
    while len(earlier):
        taken = earlier[: shape.horizon]
        taken = taken[taken > taken[0] - shape.length // 2]
        earlier = earlier[len(taken) :]
        pieces.append(Piece(int(taken[-1]), taken.flip(0)))
    return pieces


def _each_series(panel: Panel) -> Iterator[tuple[str, int, Tensor]]:
    for unit, name in enumerate(panel.names):
        values = panel.values[panel.offsets[unit] :][: panel.lengths[unit]]
        yield name, int(panel.first_steps[unit]), torch.tensor(values.T)


def _complete(
    forecaster: Forecaster,
    name: str,
    first_step: int,
    series: Tensor,
    pieces: list[Piece],
    samples: int,
) -> pl.DataFrame:
    """A row for each missing reading of `pieces`, with empty figures where history is too short."""
    shape = forecaster.shape
    generator = torch.Generator().manual_seed(0)  # the same file gives the same answer
    margin = shape.length  # lets a window overhang either end
    paths = F.pad(series, (margin, margin), value=torch.nan).repeat(samples, 1, 1)
    figures = torch.full((len(FIGURES), *series.shape), torch.nan)
    asked = torch.zeros_like(series, dtype=torch.bool)
    for start, steps in pieces:
        windows = paths[:, :, margin + start : margin + start + shape.length]
        # The model takes a fixed number of positions; the repeats of the last are not wanted.
        positions = F.pad(steps, (0, shape.horizon - len(steps)), value=int(steps[-1])) - start
        missing = series[:, steps].isnan()
        enough = windows[0].isfinite().sum(1, keepdim=True) >= min(shape.period, shape.context)
        wanted = F.pad(missing & enough, (0, shape.horizon - len(steps)))
        asked[:, steps] = missing
        if not wanted.any():
            continue
        starts = torch.full((samples,), first_step + start)
        batch = hide_steps(windows, starts, positions.expand(samples, -1))
        batch |= {  # channels that were read at these steps stay observed
            "values": windows.nan_to_num(),
            "observed": windows.isfinite(),
            "wanted": wanted.expand(samples, -1, -1),
        }
        means, draws = (each[:, :, : len(steps)] for each in forecaster.sample(batch, 1, generator))
        filled, draws = missing & enough, draws[..., 0]
        paths[:, :, margin + steps] = draws.where(filled, series[:, steps])
        spread = [quantile(draws.movedim(0, 2), level) for level in (0.05, 0.5, 0.95)]
        figures[:, :, steps] = torch.stack([means.mean(0), *spread]).where(filled, torch.nan)

    step, channel = asked.T.nonzero().T
    seconds = (first_step + step.numpy()) * int(forecaster.format.frequency.total_seconds())
    columns = {
        "unit": pl.Series([name] * len(step), dtype=pl.String),
        "time": pl.Series((seconds * 10**6).astype("datetime64[us]")),
        "channel": pl.Series(np.array(forecaster.format.values)[channel.numpy()], dtype=pl.String),
    }
    for figure, values in zip(FIGURES, figures[:, channel, step], strict=True):
        columns[figure] = pl.Series(values.where(values.isfinite(), torch.nan).numpy())
    return pl.DataFrame(columns).fill_nan(None)
