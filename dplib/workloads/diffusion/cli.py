"""Commands that apply a released model of series to a file."""

from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

import typer

from dplib.errors import InputError
from dplib.workloads.common.applying import (
    CovariateFiles,
    DateOrder,
    Decimal,
    Keys,
    Output,
    OwnWorkload,
    ReleaseFolder,
    check_output,
    open_for,
    parse_covariates,
    parse_keys,
)

SAMPLES, FEWEST_SAMPLES, MOST_SAMPLES = 60, 19, 10_000

Readings = Annotated[str, typer.Argument(metavar="FILE", help="Laid out like the training data.")]
Samples = Annotated[
    int, typer.Option(min=FEWEST_SAMPLES, max=MOST_SAMPLES, help="How many paths are drawn.")
]
Quantiles = Annotated[
    str | None, typer.Option(metavar="LEVELS", help="Like 0.1,0.9; by default, 0.05,0.5,0.95.")
]
Paths = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the paths too, to a .csv or .parquet.")
]


def forecast(
    release: ReleaseFolder,
    file: Readings,
    output: Output,
    horizon: Annotated[
        str | None, typer.Option(help="How far ahead, like 2d; by default, as trained.")
    ] = None,
    origin: Annotated[
        str | None, typer.Option(metavar="TIME", help="Forecast from this time, on FILE's clock.")
    ] = None,
    total: Annotated[bool, typer.Option("--sum", help="Forecast the sum of all units.")] = False,
    sum_by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Forecast a sum for each of its values.")
    ] = None,
    group_path: Annotated[
        str | None, typer.Option(metavar="TABLE", help="Has that column, if FILE lacks it.")
    ] = None,
    quantiles: Quantiles = None,
    paths: Paths = None,
    samples: Samples = SAMPLES,
    covariates: CovariateFiles = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    workload: OwnWorkload = None,
    keys: Keys = None,
) -> None:
    """Continue each unit after its last reading, or forecast their sums."""
    options: dict[str, Any] = {"samples": samples, "date_order": date_order, "decimal": decimal}
    options["covariates"] = parse_covariates(covariates)
    options |= {"horizon": horizon or None, "origin": origin, "quantiles": quantiles}
    options |= {"sum": total, "sum_by": sum_by, "group_path": group_path}
    _write(release, file, output, paths, workload, keys, **options)


def impute(
    release: ReleaseFolder,
    file: Readings,
    output: Output,
    quantiles: Quantiles = None,
    paths: Paths = None,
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
    _write(
        release, file, output, paths, workload, keys, task="impute", quantiles=quantiles, **options
    )


def _write(
    release: Path,
    file: str,
    output: Path,
    paths: Path | None,
    code: str | None,
    keys: list[str] | None,
    **options: Any,
) -> None:
    from dplib.files import keep_freed_memory

    predictor = open_for(release, "forecast", "forecast or fill gaps", code)
    keep_freed_memory()
    if paths:
        check_output(release, file, paths)
        if paths.resolve() == output.resolve():
            raise InputError("--paths and --output name the same file; give each its own")
    for written in filter(None, (output, paths)) if options.get("group_path") else ():
        check_output(release, options["group_path"], written)
    table = predictor.write(file, output, parse_keys(keys), **options)
    count, is_summed = table["unit"].n_unique(), options.get("sum") or options.get("sum_by")
    what = ("sum" if is_summed else "unit") + "s" * (count != 1)
    print(f"Wrote {table.height:,} rows for {count:,} {what} to {output}")
    if paths:
        with redirect_stderr(StringIO()):  # its warnings have just been given
            predictor.write(file, paths, parse_keys(keys), paths=True, **options)
        print(f"Wrote {options['samples']:,} paths for each to {paths}")
