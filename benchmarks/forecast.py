"""Time and memory of `dplib forecast` for many homes, start-up, reading and writing included.

python -m benchmarks.forecast RELEASE [--homes 10000] [--days 28] [--folder DIR]

RELEASE is a forecaster of one channel, without covariates. The input is a generated CSV file with
a row for each reading, in which every 50 homes share a feeder.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import typer

from benchmarks.ingest import run_measured
from dplib.data.series.config import SeriesFormat
from dplib.data.simulated.homes import simulate_load
from dplib.release.folder import read_settings

RUNS = {"homes": [], "sum": ["--sum"], "feeders": ["--sum-by", "feeder"]}
_SIMULATED, _ON_A_FEEDER = 500, 50


def main(release: Path, homes: int = 10_000, days: int = 28, folder: Path | None = None) -> None:
    format = SeriesFormat(**read_settings(release)["data"])
    command = ["-m", "dplib", "forecast", str(release.resolve()), "homes.csv", "-o", "out.csv"]
    command += ["--set", "unit=meter", "--set", "time=time"]
    with TemporaryDirectory(dir=folder) as name:
        # Apart, since a process starts with its parent's peak memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            file = Path(name, "homes.csv")
            rows = writer.submit(write_homes, file, homes, days, format).result()
        print(f"{homes:,} homes, {rows:,} readings, {os.cpu_count()} cores")
        for run, options in RUNS.items():
            run_measured(run, [*command, *options], Path(name))


def write_homes(path: Path, homes: int, days: int, format: SeriesFormat) -> int:
    """Write so many days of each home, and return the number of rows."""
    load = simulate_load(min(homes, _SIMULATED), days, format.frequency, seed=0)
    start = datetime(2024, 1, 1)
    times = pl.datetime_range(
        start, start + timedelta(days), format.frequency, closed="left", eager=True
    )
    home, step = np.divmod(np.arange(homes * len(times)), len(times))
    # No two homes are alike, since a blend forecasts equal series only once.
    jitter = np.random.default_rng(0).uniform(0.8, 1.2, len(home))
    columns = {
        "meter": home,
        "feeder": home // _ON_A_FEEDER,
        "time": times.dt.strftime("%F %T")[step],
        format.values[0]: load[home % len(load), step] * jitter,
    }
    pl.DataFrame(columns).write_csv(path, float_precision=3)
    return len(home)


if __name__ == "__main__":
    typer.run(main)
