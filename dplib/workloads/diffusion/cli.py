"""Commands that apply a released model of series to a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dplib.workloads.common.applying import (
    CovariateFiles,
    DateOrder,
    Decimal,
    Keys,
    Output,
    OwnWorkload,
    ReleaseFolder,
    open_for,
    parse_covariates,
    parse_keys,
)

SAMPLES, FEWEST_SAMPLES, MOST_SAMPLES = 60, 19, 10_000

Readings = Annotated[str, typer.Argument(metavar="FILE", help="Laid out like the training data.")]
Samples = Annotated[
    int, typer.Option(min=FEWEST_SAMPLES, max=MOST_SAMPLES, help="Draws behind each quantile.")
]


def forecast(
    release: ReleaseFolder,
    file: Readings,
    output: Output,
    horizon: Annotated[
        str | None, typer.Option(help="How far ahead, like 2d; by default, as trained.")
    ] = None,
    samples: Samples = SAMPLES,
    covariates: CovariateFiles = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    workload: OwnWorkload = None,
    keys: Keys = None,
) -> None:
    """Continue each unit after its last reading."""
    options: dict[str, Any] = {"samples": samples, "date_order": date_order, "decimal": decimal}
    options["covariates"] = parse_covariates(covariates)
    _write(release, file, output, workload, keys, horizon=horizon or None, **options)


def impute(
    release: ReleaseFolder,
    file: Readings,
    output: Output,
    samples: Samples = SAMPLES,
    covariates: CovariateFiles = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    workload: OwnWorkload = None,
    keys: Keys = None,
) -> None:
    """Fill each unit's gaps."""
    options: dict[str, Any] = {"samples": samples, "date_order": date_order, "decimal": decimal}
    options["covariates"] = parse_covariates(covariates)
    _write(release, file, output, workload, keys, task="impute", **options)


def _write(
    release: Path, file: str, output: Path, code: str | None, keys: list[str] | None, **options: Any
) -> None:
    from dplib.files import keep_freed_memory

    predictor = open_for(release, "forecast", "forecast or fill gaps", code)
    keep_freed_memory()
    table = predictor.write(file, output, parse_keys(keys), **options)
    print(f"Wrote {table.height:,} rows for {table['unit'].n_unique():,} units to {output}")
