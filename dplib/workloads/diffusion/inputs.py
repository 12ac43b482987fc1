"""The readings and the covariates that a released forecaster is applied to."""

import sys
from dataclasses import replace
from functools import cache
from os import PathLike, fspath
from typing import NamedTuple

import numpy as np
import polars as pl

from dplib.data.groups import Grouping, group_column
from dplib.data.io.frames import from_pandas, is_pandas
from dplib.data.series.config import SeriesFormat
from dplib.data.series.origin import Origin
from dplib.data.series.panel import Integers, Panel
from dplib.data.series.reader import read_given
from dplib.data.series.timestamps import Clock
from dplib.errors import InputError
from dplib.workloads.common.applying import warn_of_changes
from dplib.workloads.common.predictor import Request

_UNITS_AT_ONCE = 1000


class Inputs(NamedTuple):
    """A request's series with their covariates, and the clock on which to answer."""

    panel: Panel
    clock: Clock
    origins: Integers | None  # the step of `origin` on each unit's clock
    groups: pl.Series | None  # each unit's value in `sum_by`, which is empty where it has none


def read_request(request: Request) -> Inputs:
    """Read a request's files. A unit that begins at or after its `origin` is left out."""
    format, typed, grouping = request.format, request.options.origin, _grouping(request)
    origin = None if typed is None else Origin.parse(typed, format, request.option("origin"))
    split, quality, zones = read_given(
        request.data, format, request.covariates, request.option("covariates"), origin, grouping
    )
    warn_of_changes(quality)
    origins = None
    if origin:
        step = cache(origin.step)
        steps = np.array([step(zones.get(unit)) for unit in split.units["unit"]])
        has_begun = Panel.of(split, format.frequency).first_steps < steps
        split, origins = replace(split, units=split.units.filter(has_begun)), steps[has_begun]
        if not len(origins):
            raise origin.nothing_before()
    groups = split.units[group_column(grouping.column)].fill_null("") if grouping else None
    return Inputs(Panel.of(split, format.frequency), Clock(format, zones), origins, groups)


def _grouping(request: Request) -> Grouping | None:
    column, table = request.options.sum_by, request.options.group_path
    if is_pandas(table):
        table = from_pandas(table, (), only_times=False, decimal=None)
    elif isinstance(table, PathLike):
        table = fspath(table)
    option = request.option("group_path")
    if not isinstance(table, str | pl.DataFrame | None):
        raise InputError(f"{option} should be a file's path or a frame, with a row for each unit")
    return Grouping(column, table, request.option("sum_by"), option) if column else None


def warn_of_unknown_future(panel: Panel, request: Request, origins: Integers, steps: int) -> None:
    """Say which covariates are missing in the `steps` that begin at each unit's origin."""
    format: SeriesFormat = request.format
    names, units = format.covariate_names, np.arange(len(panel.names))
    unknown = np.zeros((len(units), len(names)), np.int64)
    for some in np.array_split(units, len(units) // _UNITS_AT_ONCE + 1) if names else ():
        unknown[some] = panel.covariate_windows(some, origins[some], steps).isnan().sum(2).numpy()
    for name, missing in zip(names, unknown.T, strict=True):
        if missing.any():
            print(
                f"warning: {name!r} is unknown for {missing.max():,} of the {steps:,} steps ahead, "
                f"for {np.count_nonzero(missing):,} of {len(units):,} units, so those steps are "
                "forecast without it. Give its future in rows that have no reading, or in a file "
                f"with {request.option('covariates')}",
                file=sys.stderr,
            )
