"""The time of a first `dvc repro` on a small table, beside that of another version of dplib.

git archive 95913c4 --prefix earlier/ | tar -x -C /tmp
python -m benchmarks.repro /tmp/earlier [--rows 5000] [--repeats 3]

The versions take turns, with the same libraries. Each run has a new workspace from `dplib init`
and a new ledger, so it also creates MLflow's database. Nearly all of its time is start-up.
"""

import compileall
import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import polars as pl
import typer

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER, on Linux
_INIT = [sys.executable, "-c", "from dplib.cli import main; main()", "init"]


class Timing(NamedTuple):
    wall: float
    cpu: float  # of DVC and all its stages
    stages: defaultdict[str, float]  # the wall time from each stage's start to that of the next


def main(earlier: Path, rows: int = 5000, repeats: int = 3) -> None:
    # The stages' fork server outlives its parent. Adopted, it counts among this process's children.
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)
    versions = {"earlier": earlier.resolve(), "this": Path(__file__).resolve().parents[1]}
    for code in versions.values():
        for package in ("dplib", "tasks"):
            compileall.compile_dir(code / package, quiet=2)
    timings: dict[str, list[Timing]] = {name: [] for name in versions}
    for _ in range(repeats):
        for name, code in versions.items():
            with TemporaryDirectory() as folder:
                timing = first_repro(code, Path(folder), rows)
            timings[name].append(timing)
            print(f"{name:8} {timing.wall:6.1f} s {timing.cpu:6.1f} CPU-s", flush=True)
    print("\n| Median wall time, in seconds | Earlier | This |\n|---|---|---|")
    for stage in timings["this"][0].stages | timings["earlier"][0].stages:
        medians = (statistics.median(t.stages[stage] for t in each) for each in timings.values())
        print(f"| `{stage}` | {' | '.join(f'{seconds:.1f}' for seconds in medians)} |")
    for clock in ("wall", "cpu"):
        pairs = zip(timings["this"], timings["earlier"], strict=True)
        ratios = [getattr(this, clock) / getattr(other, clock) for this, other in pairs]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{clock} time, over the earlier: {statistics.median(ratios):.2f} ({spread})")


def first_repro(code: Path, folder: Path, rows: int) -> Timing:
    """Lay out a workspace in `folder` with the dplib in `code`, and time its pipeline."""
    elsewhere = ("DPLIB_", "MLFLOW_", "PYTHONDONTWRITEBYTECODE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(elsewhere)} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(code),
        "PYTHONUNBUFFERED": "1",
        "DPLIB_HOME": str(folder / "home"),
        "DVC_NO_ANALYTICS": "1",
        "DVC_SITE_CACHE_DIR": str(folder / "dvc"),
    }
    patients(rows).write_csv(folder / "patients.csv")
    init = [*_INIT, "workspace", "--data", "patients.csv", "--confirm"]
    subprocess.run(init, cwd=folder, env=environment, check=True, capture_output=True)

    stage, stages, lines = "dvc", defaultdict[str, float](float), []
    cpu_before = _cpu_of_children()
    began = last = time.perf_counter()
    process = subprocess.Popen(
        ["dvc", "repro"],
        cwd=folder / "workspace",
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    for line in process.stdout or ():
        lines.append(line)
        stages[stage] += (now := time.perf_counter()) - last
        last = now
        if started := re.match(r"> python -m tasks (\w+)", line):
            stage = started[1]
    status, wall = process.wait(), time.perf_counter() - began
    with suppress(ChildProcessError):
        while os.wait():
            pass
    if status or not (folder / "workspace/mlflow.db").exists():
        sys.exit("".join(lines))
    return Timing(wall, _cpu_of_children() - cpu_before, stages)


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def patients(rows: int) -> pl.DataFrame:
    """Two numbers and two categories, and a label that depends on the numbers."""
    rng = np.random.default_rng(0)
    age, bmi = rng.integers(18, 90, rows), rng.normal(27, 4, rows).round(1)
    is_ill = rng.logistic(size=rows) < (age - 55) / 15 + (bmi - 27) / 4
    columns = {
        "age": age,
        "bmi": bmi,
        "sex": rng.choice(["f", "m"], rows),
        "region": rng.choice(["north", "south", "east"], rows),
        "label": np.where(is_ill, "yes", "no"),
    }
    return pl.DataFrame(columns)


if __name__ == "__main__":
    typer.run(main)
