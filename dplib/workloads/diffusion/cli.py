"""Commands that apply a released model of series to a file."""

from typing import Annotated, Any

import typer

from dplib.errors import InputError
from dplib.workloads.common.applying import Keys, Output, ReleaseFolder, parse_keys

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
    forecaster, panel, clock = completion.open_inputs(release, file, output, workload, spelling)
    steps, frequency = forecaster.shape.horizon, forecaster.format.frequency
    if horizon:
        steps, rest = divmod(parse_duration(horizon), frequency)
        if rest or steps > _MOST_HORIZONS * forecaster.shape.horizon:
            longest = format_duration(_MOST_HORIZONS * forecaster.shape.horizon * frequency)
            raise InputError(
                f"--horizon should be a multiple of {format_duration(frequency)}, up to {longest}"
            )
    completion.write(completion.forecast(forecaster, panel, steps, samples), clock, output)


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
    forecaster, panel, clock = completion.open_inputs(release, file, output, workload, spelling)
    completion.write(completion.impute(forecaster, panel, samples), clock, output)


def _spelling(keys: list[str] | None, **options: str | None) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value} | parse_keys(keys)
