"""Draw the synthetic households that a release is asked for, as a table."""

from datetime import date, datetime, time, timedelta
from typing import Annotated, Any

import polars as pl
from pydantic import BeforeValidator, Field
from rich.console import Console
from rich.progress import track

from dplib.data.io.frames import FRAME
from dplib.data.series.config import steps_per_period
from dplib.errors import InputError
from dplib.params.fields import Count, Seed, Settings, parse
from dplib.workloads.common.predictor import Request
from dplib.workloads.synthesis.cli import FIRST_DAY, MOST_WEEKS
from dplib.workloads.synthesis.network import CROWD, Generator, households

_MOST_ROWS = 50_000_000


def _as_day(given: Any) -> Any:
    return f"{given:%Y-%m-%d}" if isinstance(given, date) else given


class SynthesisOptions(Settings):
    """The options of `dplib synthesize`."""

    units: Count = 1
    weeks: Count = Field(default=1, le=MOST_WEEKS)
    start: Annotated[str, BeforeValidator(_as_day)] = FIRST_DAY
    seed: Seed = 0


def draw(generator: Generator, request: Request) -> pl.DataFrame:
    """The `unit`, `time`, `channel` and `value` of each step of each household."""
    options, format, name = _options(request), request.format, request.option
    monday, units, seed = _monday(options.start, name("start")), options.units, options.seed
    steps = options.weeks * 7 * steps_per_period(format.frequency)
    if (rows := units * steps) > _MOST_ROWS:
        raise InputError(
            f"that is {rows:,} rows, and one file may have {_MOST_ROWS:,}; ask for fewer "
            f"{name('units')} or {name('weeks')}, and make further files with another "
            f"{name('seed')}"
        )
    crowds, firsts = households(generator, units, options.weeks, seed), range(1, units + 1, CROWD)
    is_quiet = len(firsts) < 2 or not request.is_command
    shown = track(firsts, "Drawing", console=Console(stderr=True), disable=is_quiet)
    row = pl.int_range(pl.len())
    return pl.concat(
        pl.DataFrame({"value": homes.flatten().numpy()}).select(
            unit=f"synthetic-{seed}-" + (first + row // steps).cast(pl.String),
            time=pl.lit(monday) + pl.lit(format.frequency) * (row % steps),
            channel=pl.lit(format.values[0]),
            value="value",
        )
        for first, homes in zip(shown, crowds, strict=True)
    )


def _options(request: Request) -> SynthesisOptions:
    """A frame of one row may give the options, since a server's request always holds a table."""
    frame, names = request.data, SynthesisOptions.model_fields.keys()
    if frame is None:
        return request.options
    if not (isinstance(frame, pl.DataFrame) and frame.height == 1 and {*frame.columns} <= names):
        raise InputError(
            "this release makes households, and reads none; give `units=100`, or a frame of one "
            f"row whose columns are among {', '.join(names)}"
        )
    cells = {name: cell for name, cell in frame.row(0, named=True).items() if cell is not None}
    return parse(SynthesisOptions, dict(request.options) | cells, FRAME)


def _monday(text: str, option: str) -> datetime:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option} is {text!r}; write it like {FIRST_DAY}") from None
    if day.weekday():
        monday = day - timedelta(days=day.weekday())
        raise InputError(f"{option} is a {day:%A}, and weeks begin on a Monday; try {monday}")
    return datetime.combine(day, time())
