"""The readings and the covariates that a released forecaster is applied to."""

import sys

import numpy as np

from dplib.data.series.config import SeriesFormat
from dplib.data.series.panel import Integers, Panel
from dplib.data.series.reader import read_given
from dplib.data.series.timestamps import Clock
from dplib.workloads.common.applying import warn_of_changes
from dplib.workloads.common.predictor import Request

_UNITS_AT_ONCE = 1000


def read_request(request: Request) -> tuple[Panel, Clock]:
    """The series of a request with their covariates, and the clock on which to answer."""
    format = request.format
    split, quality, zones = read_given(
        request.data, format, request.covariates, request.option("covariates")
    )
    warn_of_changes(quality)
    return Panel.of(split, format.frequency), Clock(format, zones)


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
