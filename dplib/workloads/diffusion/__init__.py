"""Forecasts and filled gaps of series, by a diffusion model or by a model of the user's own."""

from dplib.registry import WorkloadSpec

SPEC = WorkloadSpec(
    name="diffusion",
    kinds={"series": ("config:SeriesExperiment", "workload:SeriesWorkload")},
    metrics="results:METRICS",
    report="report:ForecastReport",
    commands=("cli:forecast", "cli:impute"),
    takes_factories=True,
)
