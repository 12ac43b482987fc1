"""Answer `dplib forecast` and `dplib impute`: their options, their tables and their warnings."""

import math
import sys
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import polars as pl
import torch
from pydantic import BeforeValidator, Field, StrictBool
from torch import Tensor

from dplib.data.series.panel import Integers, Panel
from dplib.data.series.timestamps import Clock
from dplib.errors import InputError
from dplib.params.fields import Count, Duration, Settings, Words, format_duration
from dplib.workloads.common.predictor import Request
from dplib.workloads.diffusion.cli import FEWEST_SAMPLES, MOST_SAMPLES, SAMPLES
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.inputs import Inputs, read_request, warn_of_unknown_future
from dplib.workloads.diffusion.pieces import (
    Pieces,
    forecast_pieces,
    gap_pieces,
    last_readings,
    predict_pieces,
)
from dplib.workloads.diffusion.sums import forecast_sums, history

QUANTILES = (0.05, 0.5, 0.95)
WHOLE_SUM, UNGROUPED = "sum", "(none)"  # what `unit` holds for these sums
_LEAST_TAIL = 0.001
_MOST_HORIZONS = 100
_MOST_ROWS = 100_000_000  # of paths, which are held in memory
_TOO_LITTLE = "too little history nearby (under a day's readings, or a week's of daily data)"


def _as_levels(given: Any) -> tuple[float, ...]:
    listed = given if isinstance(given, list | tuple | np.ndarray) else [given]
    parts = [part for each in listed for part in str(each).replace(",", " ").split()]
    try:
        levels = sorted({round(float(part), 6) for part in parts})
    except ValueError:
        levels = []
    if not levels or not all(_LEAST_TAIL <= level <= 1 - _LEAST_TAIL for level in levels):
        raise ValueError(f"should be levels from {_LEAST_TAIL} to {1 - _LEAST_TAIL}, like 0.1,0.9")
    return tuple(levels)


def _as_typed(given: Any) -> Any:
    return str(given) if isinstance(given, date | np.datetime64 | int) else given


class SeriesOptions(Settings):
    """Which of `dplib forecast` and `dplib impute` is meant, and their options."""

    task: Literal["forecast", "impute"] = "forecast"
    horizon: Duration | None = None
    samples: Count = Field(default=SAMPLES, ge=FEWEST_SAMPLES, le=MOST_SAMPLES)
    quantiles: Annotated[tuple[float, ...], BeforeValidator(_as_levels)] = QUANTILES
    origin: Annotated[str | None, BeforeValidator(_as_typed)] = None
    sum: StrictBool = False
    sum_by: Words | None = None
    group_path: Any = None  # a path or a frame
    paths: StrictBool = False  # whether the answer is the paths, in place of the figures


class Output(NamedTuple):
    """What a table holds for each step: its mean and quantiles, or else each path's value."""

    samples: int = SAMPLES
    levels: Sequence[float] = QUANTILES
    is_paths: bool = False

    @property
    def figures(self) -> list[str]:
        """The names of the columns of numbers, such as `mean`, `q05` and `q97.5`."""
        quantiles = (f"q{100 * level:02g}" for level in self.levels)
        return ["value"] if self.is_paths else ["mean", *quantiles]


def complete(forecaster: Forecaster, request: Request) -> pl.DataFrame:
    """The forecasts, the sums or the filled gaps of the request's series, on their own clock."""
    options: SeriesOptions = request.options
    _refuse_conflicts(request)
    steps = _steps_ahead(forecaster, request)
    inputs, output = (
        read_request(request),
        Output(options.samples, options.quantiles, options.paths),
    )
    panel, clock = inputs.panel, inputs.clock
    if options.task == "impute":
        rows = impute(forecaster, panel, output)
    elif options.sum or options.sum_by:
        rows, clock = _sums(forecaster, request, inputs, steps, output)
    else:
        origins = last_readings(panel) if inputs.origins is None else inputs.origins
        warn_of_unknown_future(panel, request, origins, steps)
        rows = forecast(forecaster, panel, steps, output, origins)
    is_empty = rows[output.figures[0]].is_null()
    if options.origin and is_empty.all():
        raise InputError(
            f"at {request.option('origin')}, every unit has {_TOO_LITTLE}; give a time that "
            "follows their readings closely"
        )
    if unanswered := rows["unit"].filter(is_empty).n_unique():
        what = "sums" if options.sum or options.sum_by else "units"
        _warn(
            f"{unanswered:,} of the {what} have {_TOO_LITTLE}; those rows are there, with empty "
            "figures"
        )
    return clock.retime(rows, as_text=request.for_csv)


def _refuse_conflicts(request: Request) -> None:
    options, spelt = request.options, request.option
    for name in ("horizon", "origin", "sum", "sum_by") if options.task == "impute" else ():
        if getattr(options, name):
            raise InputError(f"filling gaps takes no {spelt(name)}; leave it out")
    if options.sum and options.sum_by:
        raise InputError(f"give either {spelt('sum')} or {spelt('sum_by')}, and not both")
    if options.group_path is not None and not options.sum_by:
        raise InputError(f"name the column of {spelt('group_path')} in {spelt('sum_by')}")


def _steps_ahead(forecaster: Forecaster, request: Request) -> int:
    trained, frequency = forecaster.shape.horizon, forecaster.format.frequency
    if (horizon := request.options.horizon) is None:
        return trained
    steps, rest = divmod(horizon, frequency)
    if rest or not 0 < steps <= _MOST_HORIZONS * trained:
        raise InputError(
            f"{request.option('horizon')} should be a multiple of {format_duration(frequency)}, "
            f"up to {format_duration(_MOST_HORIZONS * trained * frequency)}"
        )
    return steps


def forecast(
    forecaster: Forecaster,
    panel: Panel,
    steps: int,
    output: Output,
    origins: Integers | None = None,
) -> pl.DataFrame:
    """The `steps` steps from each unit's origin on, which by default follows its last reading."""
    origins = last_readings(panel) if origins is None else origins
    pieces = forecast_pieces(forecaster.shape, np.arange(len(origins)), origins, steps)
    return _table(forecaster, panel, pieces, output)


def impute(forecaster: Forecaster, panel: Panel, output: Output) -> pl.DataFrame:
    """Each missing reading between a unit's first row and its last."""
    return _table(forecaster, panel, gap_pieces(forecaster.shape, panel), output)


def _table(forecaster: Forecaster, panel: Panel, pieces: Pieces, output: Output) -> pl.DataFrame:
    samples, levels = output.samples, () if output.is_paths else output.levels
    _refuse_too_many(int((np.diff(pieces.steps) > 0).sum()) + len(pieces.steps), forecaster, output)
    if levels and not forecaster.marginals:  # the outermost of n draws lies at 1 / (n + 1)
        samples = max(samples, math.ceil(round(1 / min(levels[0], 1 - levels[-1]), 6)) - 1)
    keys, numbers = [], []
    for lot, answers in predict_pieces(forecaster, panel, pieces, levels, samples, output.is_paths):
        row, channel, step = at = tuple(answers.asked.nonzero().T)
        keys.append(
            np.stack(
                [lot.units[row.numpy()], lot.steps[row.numpy(), step.numpy()], channel.numpy()], 1
            )
        )
        figures = answers.paths if output.is_paths else _beside(answers.mean, answers.quantiles)
        numbers.append(figures[at].numpy())
    return _rows(forecaster, panel.names, keys, numbers, output)


def _sums(
    forecaster: Forecaster, request: Request, inputs: Inputs, steps: int, output: Output
) -> tuple[pl.DataFrame, Clock]:
    """The rows of each sum, all from one origin, and the clock of the unit that was read last."""
    panel, zones, ends = inputs.panel, inputs.clock.zones, last_readings(inputs.panel)
    if 0 < sum(name in zones for name in panel.names) < len(panel.names):
        raise InputError(
            "some units' times have a zone and others have none, so they cannot be added up; "
            "give the zone of the others in `timezone`",
            {"timezone": ["ZONE"]},
        )
    latest = int(ends.argmax())
    origin = int(ends[latest] if inputs.origins is None else inputs.origins[latest])
    warn_of_unknown_future(panel, request, np.full(len(ends), origin), steps)
    labels = pl.Series([WHOLE_SUM] * len(ends)) if inputs.groups is None else inputs.groups
    if ungrouped := (labels == "").sum():
        _warn(f"{ungrouped:,} of the units have no group, and are summed under {UNGROUPED!r}")
    members = pl.DataFrame({"name": labels.replace("", UNGROUPED)}).with_row_index("unit")
    names, groups = members.group_by("name").agg(pl.col("unit").cast(pl.Int64)).sort("name")
    _refuse_too_many(len(names) * steps, forecaster, output)

    units = [each.to_numpy(writable=True) for each in groups]
    sums = [*forecast_sums(forecaster, panel, units, origin, steps, output.samples)]
    late, guessed, left_out = (sum(each) for each in zip(*(s.counts for s in sums), strict=True))
    if late:
        _warn(
            f"{late:,} of the units end before the sum begins, and are forecast from their earlier "
            f"readings; to begin at another time, give {request.option('origin')}"
        )
    if guessed:
        _warn(
            f"{guessed:,} of the units have {_TOO_LITTLE}; each counts in its sum by the size of "
            "its readings beside the other units'"
        )
    if left_out:
        period = format_duration(history(forecaster) * forecaster.format.frequency)
        _warn(f"{left_out:,} of the units have no reading in the last {period}, and are left out")
    numbers = (
        each.paths(output.samples, name, origin)
        if output.is_paths
        else _beside(each.mean, each.at(output.levels))
        for name, each in zip(names, sums, strict=True)
    )
    group, channel, step = np.indices((len(names), forecaster.shape.channels, steps)).reshape(3, -1)
    keys = np.stack([group, origin + step, channel], 1)
    rows = _rows(forecaster, names, [keys], [n.flatten(0, 1).numpy() for n in numbers], output)
    zone = zones.get(panel.names[latest])
    return rows, inputs.clock._replace(zones=dict.fromkeys(names, zone) if zone else {})


def _refuse_too_many(steps: int, forecaster: Forecaster, output: Output) -> None:
    if (
        output.is_paths
        and (rows := steps * forecaster.shape.channels * output.samples) > _MOST_ROWS
    ):
        raise InputError(
            f"the paths would have {rows:,} rows, and {_MOST_ROWS:,} is the most; ask for fewer "
            "samples or a shorter horizon, or give the units in several files"
        )


def _beside(mean: Tensor, quantiles: Tensor) -> Tensor:
    return torch.cat([mean[..., None], quantiles], -1)


def _rows(
    forecaster: Forecaster,
    names: Iterable[str],
    keys: list[Integers],
    numbers: list[np.ndarray],
    output: Output,
) -> pl.DataFrame:
    """A sorted table, from parts of (rows, 3) units, steps and channels, and of their numbers."""
    width = output.samples if output.is_paths else len(output.figures)
    unit, step, channel = np.concatenate([np.empty((0, 3), np.int64), *keys]).T
    order = np.lexsort((channel, step, unit))
    values = np.concatenate([np.empty((0, width), np.float32), *numbers])[order]
    values[~np.isfinite(values)] = np.nan
    paths = {}
    if output.is_paths:
        paths["path"] = np.tile(np.arange(1, width + 1, dtype=np.int32), len(order))
        order, values = order.repeat(width), values.reshape(-1, 1)
    seconds = step[order] * int(forecaster.format.frequency.total_seconds())
    columns = {
        "unit": pl.Series([*names], dtype=pl.String).gather(unit[order]),
        "time": (seconds * 10**6).astype("datetime64[us]"),
        "channel": pl.Series(forecaster.format.values, dtype=pl.String).gather(channel[order]),
    }
    figures = dict(zip(output.figures, values.T, strict=True))
    return pl.DataFrame(columns | paths | figures).fill_nan(None)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
