"""Time and memory of the stages ingest and validate, beside a bare polars scan to Parquet.

python -m benchmarks.ingest [--millions 100] [--order unit|time] [--folder DIR]

Each runs as its own process, start-up included, on a generated CSV file of half-hourly readings:
a year for each meter, to three decimals, one in a thousand empty. It takes 37 MB a million.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import polars as pl
import typer

Order = Literal["unit", "time"]
PARAMS = """
datasets:
  homes:
    {kind: series, path: data/homes.csv, unit: meter, time: time, values: [kwh], public: true}
experiments:
  main: {dataset: homes, workload: diffusion, privacy: none}
"""
_SCAN = "import polars as pl; pl.scan_csv('data/homes.csv'){}.sink_parquet('bare.parquet')"
BARE = {
    "bare scan": _SCAN.format(""),  # which leaves the times as text
    "with times": _SCAN.format(".with_columns(pl.col('time').str.to_datetime('%F %T'))"),
}
_BLOCK = 2_000_000


def main(millions: float = 100, order: Order = "unit", folder: Path | None = None) -> None:
    with TemporaryDirectory(dir=folder) as name:
        workspace = Path(name)
        (workspace / "data").mkdir()
        (workspace / "params.yaml").write_text(PARAMS)
        # Apart, since a process starts with its parent's peak memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:
            file = workspace / "data" / "homes.csv"
            rows = writer.submit(write_readings, file, round(millions * 1e6), order).result()
        print(f"{rows:,} readings in the order of {order}, {os.cpu_count()} cores")
        run_measured("plan", ["-m", "tasks", "plan"], workspace)
        stages = ("ingest", "validate")
        ours = sum(
            run_measured(stage, ["-m", "tasks", stage, "homes"], workspace) for stage in stages
        )
        for peer, program in BARE.items():
            ratio = ours / run_measured(peer, ["-c", program], workspace)
            print(f"  ingest and validate take {ratio:.2f} times as long")


def write_readings(path: Path, readings: int, order: Order) -> int:
    """Write whole meters, until there are at least so many readings, and return how many."""
    year = pl.datetime_range(
        datetime(2013, 1, 1), datetime(2013, 12, 31, 23, 30), "30m", eager=True
    )
    times = year.dt.strftime("%F %T")
    meters = pl.Series([f"MAC{number:06}" for number in range(-(-readings // len(times)))])
    values = pl.Series([f"{number / 1000:.3f}" for number in range(10_000)] + [None])
    rng, rows = np.random.default_rng(0), len(meters) * len(times)
    with path.open("wb") as file:
        for start in range(0, rows, _BLOCK):
            row = np.arange(start, min(start + _BLOCK, rows))
            meter, step = (
                divmod(row, len(times)) if order == "unit" else divmod(row, len(meters))[::-1]
            )
            value = rng.exponential(250, len(row)).astype(int).clip(max=len(values) - 2)
            value[rng.random(len(row)) < 0.001] = len(values) - 1
            block = {"meter": meters[meter], "time": times[step], "kwh": values[value]}
            pl.DataFrame(block).write_csv(file, include_header=not start)
    return rows


def run_measured(name: str, arguments: list[str], workspace: Path) -> float:
    began = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    process = subprocess.Popen([sys.executable, *arguments], cwd=workspace, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"{name} failed")
    gigabytes = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{name:10} {seconds:6.1f} s {cpu:6.1f} CPU-s {gigabytes:5.2f} GB", flush=True)
    return seconds


if __name__ == "__main__":
    typer.run(main)
