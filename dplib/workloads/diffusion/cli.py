"""Commands that apply a released model of series to a file."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dplib.errors import InputError
from dplib.workloads.common.applying import (
    Keys,
    Output,
    ReleaseFolder,
    check_output,
    parse_keys,
    warn_of_changes,
    with_overrides,
)

if TYPE_CHECKING:
    import polars as pl

    from dplib.data.series.panel import Panel
    from dplib.data.series.timestamps import Clock
    from dplib.workloads.diffusion.forecaster import Forecaster

Readings = Annotated[str, typer.Argument(metavar="FILE", help="Laid out like the training data.")]
Samples = Annotated[int, typer.Option(min=19, max=10_000, help="Draws behind each quantile.")]
OwnWorkload = Annotated[
    str | None, typer.Option(help="For a model of your own: its package.module:factory.")
]
DateOrder = Annotated[str | None, typer.Option(help="day-first or month-first, if FILE needs it.")]
Decimal = Annotated[str | None, typer.Option(help="point or comma, if FILE needs it.")]

_MOST_HORIZONS = 100


def forecast(
    release: ReleaseFolder,
    file: Readings,
    output: Output,
    horizon: Annotated[
        str | None, typer.Option(help="How far ahead, like 2d; by default, as trained.")
    ] = None,
    samples: Samples = 60,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    workload: OwnWorkload = None,
    keys: Keys = None,
) -> None:
    """Continue each unit after its last reading."""
    from dplib.params.fields import format_duration, parse_duration
    from dplib.workloads.diffusion import completion

    spelling = _spelling(keys, date_order=date_order, decimal=decimal)
    forecaster, panel, clock = _open(release, file, output, workload, spelling)
    steps, frequency = forecaster.shape.horizon, forecaster.format.frequency
    if horizon:
        steps, rest = divmod(parse_duration(horizon), frequency)
        if rest or steps > _MOST_HORIZONS * forecaster.shape.horizon:
            longest = format_duration(_MOST_HORIZONS * forecaster.shape.horizon * frequency)
            raise InputError(
                f"--horizon should be a multiple of {format_duration(frequency)}, up to {longest}"
            )
    _write(completion.forecast(forecaster, panel, steps, samples), clock, output)


def impute(
    release: ReleaseFolder,
    file: Readings,
    output: Output,
    samples: Samples = 60,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    workload: OwnWorkload = None,
    keys: Keys = None,
) -> None:
    """Fill each unit's gaps."""
    from dplib.workloads.diffusion import completion

    spelling = _spelling(keys, date_order=date_order, decimal=decimal)
    forecaster, panel, clock = _open(release, file, output, workload, spelling)
    _write(completion.impute(forecaster, panel, samples), clock, output)


def _spelling(keys: list[str] | None, **options: str | None) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value} | parse_keys(keys)


def _open(
    release: Path, file: str, output: Path, own: str | None, spelling: dict[str, Any]
) -> tuple["Forecaster", "Panel", "Clock"]:
    from dplib.data.series.ingest import read_with_zones
    from dplib.data.series.panel import Panel
    from dplib.data.series.reader import validate_series
    from dplib.data.series.timestamps import Clock
    from dplib.files import keep_freed_memory
    from dplib.params.fields import parse
    from dplib.release.loading import open_release
    from dplib.training.devices import resolve_device
    from dplib.workloads.diffusion.config import SAMPLING_STEPS
    from dplib.workloads.diffusion.own_model import check_release_code
    from dplib.workloads.diffusion.workload import SeriesWorkload

    check_output(release, file, output)
    settings = open_release(release)[1]
    if "shape" not in settings:
        raise InputError(
            f"{release} does not forecast or fill gaps; its README.md says how to use it"
        )
    workload = parse(SeriesWorkload, settings, "config.json")
    if workload.model is None:
        if own is None:
            raise InputError(
                f"this release needs its maker's code, {workload.workload}, and a release never "
                f"runs code by itself; if you trust that code, add --workload {workload.workload}"
            )
        check_release_code(workload.workload, workload.code, own)
        workload = workload.model_copy(update={"workload": own})
    model = workload.from_release(release)
    with with_overrides(workload.data, spelling) as format:
        table, quality, zones = read_with_zones(file, format)
    validate_series(table, format)
    warn_of_changes(quality)
    keep_freed_memory()
    forecaster = workload.forecaster(model, SAMPLING_STEPS, resolve_device("auto"))
    return forecaster, Panel.from_table(table, format.frequency), Clock(format, zones)


def _write(table: "pl.DataFrame", clock: "Clock", output: Path) -> None:
    from dplib.data.io.export import write_table

    write_table(clock.retime(table, output), output)
    print(f"Wrote {table.height:,} rows for {table['unit'].n_unique():,} units to {output}")
    if unanswered := table.filter(table["mean"].is_null())["unit"].n_unique():
        print(
            f"warning: {unanswered:,} of the units have too little history nearby (under a day's "
            "readings, or a week's of daily data); those rows are there, with empty figures",
            file=sys.stderr,
        )
