"""What training on series costs as the data grows.

    python -m benchmarks.size steps [--folder DIR]
    python -m benchmarks.size stages [--millions 100] [--folder DIR]

`steps` times a private step on 1,000 and on 100,000 households, in turns, at one batch size.
`stages` gives the peak memory of each stage after `validate`, on the file of `benchmarks.ingest`.
"""

import resource
import statistics
import sys
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
import typer

from benchmarks.ingest import run_measured, write_readings
from benchmarks.processes import FORECASTER, HOMES, PRIVACY, step_milliseconds
from dplib.data.io.parts import parquet_writer
from dplib.data.series.panel import SeriesSplit, open_series
from dplib.data.simulated.homes import simulate_load
from dplib.files import keep_freed_memory
from dplib.registry import workload_of
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer
from dplib.workloads.synthesis.config import SynthesisExperiment

PARAMS = """
datasets:
  homes:
    {kind: series, path: data/homes.csv, unit: meter, time: time, values: [kwh], frequency: 30min,
     population: 6000, budget: {epsilon: 100, delta: 1.0e-5}}
experiments:
  forecasts:
    {dataset: homes, workload: diffusion, pretraining: none, training: {steps: 20},
     privacy: {epsilon: 3, delta: 1.0e-6}, release: {metrics_epsilon: 1}}
  synthesis: {extends: forecasts, workload: synthesis}
"""
_SIZES, _DAYS, _WARM_UP = (1000, 100_000), 21, 2

app = typer.Typer(add_completion=False)


@app.command()
def steps(count: int = 20, folder: Path | None = None) -> None:
    keep_freed_memory()
    synthesis = {"dataset": "homes", "workload": "synthesis", "privacy": PRIVACY}
    with TemporaryDirectory(dir=folder) as name:
        stores = [_store(homes, Path(name)) for homes in _SIZES]
        print("| Workload | 1,000 homes, ms | 100,000 homes, ms | Ratio | Peak so far, GB |")
        print("|---|---|---|---|---|")
        for experiment in (FORECASTER, SynthesisExperiment.model_validate(synthesis)):
            trainers = [_trainer(experiment, each) for each in stores]
            times = [[*map(step_milliseconds, trainers)] for _ in range(_WARM_UP + count)]
            few, many = map(statistics.fmean, zip(*times[_WARM_UP:], strict=True))
            usage = resource.getrusage(resource.RUSAGE_SELF)
            peak = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
            figures = f"{few:.0f} | {many:.0f} | {many / few:.2f} | {peak:.2f}"
            print(f"| {experiment.workload} | {figures} |", flush=True)


@app.command()
def stages(millions: float = 100, folder: Path | None = None) -> None:
    with TemporaryDirectory(dir=folder) as name:
        workspace = Path(name)
        (workspace / "data").mkdir()
        (workspace / "params.yaml").write_text(PARAMS)
        (workspace / "data.dvc").write_text("outs: [{path: data}]\n")
        rows = write_readings(workspace / "data" / "homes.csv", round(millions * 1e6), "unit")
        print(f"{rows:,} readings")
        commands = ["plan", "ingest homes", "validate homes", "fingerprint"]
        for experiment in ("forecasts", "synthesis"):
            commands += [f"{stage} {experiment}" for stage in ("train", "evaluate", "release")]
        for command in commands:
            run_measured(command, ["-m", "tasks", *command.split()], workspace)


def _store(homes: int, folder: Path) -> SeriesSplit:
    """The same simulated homes again and again, under new ids."""
    load = simulate_load(min(_SIZES), _DAYS, HOMES.frequency, seed=0)
    times = np.datetime64(datetime(2024, 1, 1), "us") + np.arange(load.shape[1]) * np.timedelta64(
        HOMES.frequency
    )
    block = pl.DataFrame({"time": np.tile(times, len(load)), "value_0": load.ravel()})
    table, owners = folder / f"{homes}.parquet", np.arange(len(load)).repeat(len(times))
    with parquet_writer(table) as write:
        for first in range(0, homes, len(load)):
            names = pl.Series("unit", [f"{first + n:06}" for n in range(len(load))])
            write(block.select(names[owners], pl.all()))
    return open_series(table, folder)


def _trainer(experiment: Any, units: SeriesSplit) -> Trainer:
    workload = workload_of(HOMES, experiment)
    training = experiment.training.model_copy(update={"steps": 10**4})
    # Statistics are taken once, and not in each step.
    plan = plan_training(PRIVACY, training, len(units.units))
    return Trainer(workload.objective(workload.build(), units), plan, experiment.runtime)


if __name__ == "__main__":
    app()
