"""Forecasts and filled gaps of series, by a diffusion model or by a model of the user's own."""

from dplib.registry import WorkloadSpec

_KINDS = {"series": ("config:SeriesExperiment", "workload:SeriesWorkload")}

SPEC = WorkloadSpec(
    name="diffusion",
    kinds=_KINDS,
    metrics="results:METRICS",
    report="report:ForecastReport",
    commands=("cli:forecast", "cli:impute"),
    own_models=_KINDS,
)
