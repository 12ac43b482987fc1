"""How a forecaster in service fares on London's homes: its staleness checks, and warm starts.

    python -m benchmarks.service lcl_2013q1_day_rows.csv.xz [--seeds 3]

Each seed holds out other homes, and trains on the first four weeks with the default settings.
The weekly losses are computed once, and each history then draws its own noise. All is charged to
a ledger in a temporary folder.
"""

import argparse
import json
import lzma
import os
import shutil
from collections.abc import Callable
from contextlib import chdir
from datetime import datetime, timedelta
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl
import torch

from dplib import clock
from dplib.data.series.panel import SeriesSplit
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.privacy.checks import HeldOutSums
from dplib.stages import evaluate, fingerprint, ingest, plan, release, train
from dplib.stages.held_out import noise_of
from dplib.stages.staleness import Level, mean_loss
from dplib.stages.trained import ExperimentContext

_FIRST_DAY, _TRAINED, _SHIFTED, _WEEKS = datetime(2013, 1, 1), 4, 6, 12
_HISTORIES, _POPULATION = 1000, 1000
_VALUE, _TIME = pl.col("value_0"), pl.col("time")
_LATER = _VALUE.shift(12).over("unit")
_SHIFTS = {
    "none": _VALUE,
    "1 kW more until 04:00": _VALUE + (_TIME.dt.hour() < 4),
    "3 kW more until 04:00": _VALUE + 3 * (_TIME.dt.hour() < 4),
    "12 hours later on every other day": pl.when(_TIME.dt.ordinal_day() % 2 == 1)
    .then(_LATER)
    .otherwise(_VALUE),
    "12 hours later": _LATER,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure staleness checks and warm starts.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    days = pl.read_csv(lzma.decompress(arguments.file.read_bytes()), infer_schema=False)
    figures: dict[str, list[float]] = {}
    for seed in range(arguments.seeds):
        with (
            TemporaryDirectory() as folder,
            chdir(folder),
            patch.dict(os.environ, DPLIB_HOME=folder, DPLIB_LEDGER=f"{folder}/ledger.db"),
        ):
            found = _study(days, seed)
        for name, value in found.items():
            figures.setdefault(name, []).append(value)
        print(json.dumps(found), flush=True)
    for name, values in figures.items():
        print(f"{name}: {fmean(values):.4f} ± {stdev(values) if values[1:] else 0:.4f}")


def _study(days: pl.DataFrame, seed: int) -> dict[str, float]:
    Path("data").mkdir()
    Path("data.dvc").write_text("outs:\n- {path: data}\n")
    _run(days, seed, _TRAINED, later=0, retrain="stale")
    _run(days, seed, _WEEKS, later=1, retrain="stale")  # which makes one check of each kind
    ledger = Ledger(LedgerFile(Path("ledger.db")))
    first, later = (noise_of(each.cost) for each in ledger.charges() if each.cost.kind == "check")
    figures = _alarms(first, later)
    for start, weeks in (("warm", 13), ("cold", 26)):
        figures |= {f"{k}, {start}": v for k, v in _second(days, seed, start, weeks).items()}
    return figures


def _run(days: pl.DataFrame, seed: int, weeks: int, later: int, **keys: Any) -> None:
    """Run the pipeline on so many `weeks` of readings, so many weeks `later` than the first run."""
    end = _FIRST_DAY + timedelta(weeks=weeks)
    days.filter(pl.col("Date") < str(end.date())).write_csv("data/homes.csv")
    homes = {"kind": "series", "path": "data/homes.csv", "unit": "LCLid", "time": "Date"}
    private = {"population": _POPULATION, "budget": {"epsilon": 10, "delta": 1e-5}}
    privacy = {"epsilon": 3, "delta": 1e-6}
    params = {
        "datasets": {"homes": homes | private | {"values": "kwh", "split": {"seed": seed}}},
        "experiments": {
            "main": {"dataset": "homes", "workload": "diffusion", "privacy": privacy} | keys
        },
    }
    Path("params.yaml").write_text(json.dumps(params))
    shutil.rmtree("out/fingerprint", ignore_errors=True)
    now: Callable[[], datetime] = clock.now
    with patch.object(clock, "now", lambda: now() + timedelta(weeks=later)):
        plan.plan()
        ingest.ingest("homes")
        ingest.validate("homes")
        fingerprint.fingerprint()
        train.train("main")
        release.release("main")


def _alarms(first_noise: float, noise: float) -> dict[str, float]:
    """The share of histories with an alarm: in any week if nothing shifts, or else within two."""
    context = ExperimentContext(plan.planned(), "main")
    workload, test = context.workload(), pl.read_parquet("out/validate/homes/test.parquet")
    model, units = workload.from_weights(context.weights()), context.dataset.held_out_units

    def losses(shift: pl.Expr, week: int) -> Any:
        is_after = _FIRST_DAY + timedelta(weeks=_SHIFTED) <= _TIME
        table = test.with_columns(value_0=pl.when(is_after).then(shift).otherwise(_VALUE))
        split = SeriesSplit.from_table(table.filter(_FIRST_DAY + timedelta(weeks=week) > _TIME))
        return workload.service_losses(model, split, torch.device("cpu"))

    start, figures = losses(_VALUE, _TRAINED), {}
    for name, shift in _SHIFTS.items():
        first, last = (_TRAINED, _WEEKS) if name == "none" else (_SHIFTED, _SHIFTED + 2)
        weeks, alarms = [losses(shift, week + 1) for week in range(first, last)], 0
        for _ in range(_HISTORIES):
            level = Level(mean_loss(HeldOutSums(first_noise), start)["loss"], first_noise)
            alarms += any(level.rise(HeldOutSums(noise), each, units).is_alarm for each in weeks)
        figures[f"alarms, {name}"] = alarms / _HISTORIES
        figures[f"rise, {name}"] = float(np.nanmean(weeks) - np.nanmean(start))
    return figures


def _second(days: pl.DataFrame, seed: int, start: str, later: int) -> dict[str, float]:
    """The errors of a second training, on all the weeks."""
    _run(days, seed, _WEEKS, later, warm_start=start == "warm")
    evaluate.evaluate("main")
    metrics = json.loads(Path("out/evaluate/main/metrics.json").read_text())
    return {key: metrics[key] for key in ("epsilon", "rmse_vs_mean_profile", "crps_vs_untrained")}


if __name__ == "__main__":
    main()
