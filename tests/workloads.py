"""Every workload, at a small size. Each check of the guarantee runs over WORKLOADS, so a new
workload is covered by adding a line there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from dplib.data.notes import simulate_notes
from dplib.data.simulator import simulate_load

# Planted in the data, and looked for in everything that is written.
MARKER_ID, MARKER_VALUE = "zebra-4471", "0.7318264"
EXAMPLES = Path(__file__).parents[1] / "examples"
OWN_MODEL = "own_forecaster:build"


def meter_rows(units, days=10, channels=1):
    load = simulate_load(units * channels, days, timedelta(hours=1), seed=3)
    load = load.reshape(units, channels, -1)
    for unit in range(units):
        for step in range(load.shape[2]):
            values = [MARKER_VALUE if step % 97 == 5 else f"{x:.3f}" for x in load[unit, :, step]]
            time = datetime(2024, 1, 1) + timedelta(hours=step)
            yield [f"{MARKER_ID}-{unit}", str(time), *values]


def extreme_meter(name="outlier-0"):
    """A valid unit with huge values, gaps, and earlier dates than anyone else."""
    draw = np.random.default_rng(0)
    for step in range(24 * 40):
        if draw.random() > 0.2:
            time = datetime(2023, 12, 1, 7) + timedelta(hours=step)
            yield [name, str(time), f"{draw.choice([0, 1, 1e6, 1e12]):g}"]


def write_csv(path, rows, header="meter,time,kwh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *map(",".join, rows)]) + "\n", encoding="utf-8")


def write_meters(path, units=40, extreme=False):
    write_csv(path, [*(extreme_meter() if extreme else ()), *meter_rows(units)])


def spoil_meters(path):
    with path.open("a") as file:
        file.write(f"{MARKER_ID}-0,2024-01-20 00:00:00,{MARKER_VALUE}kWh\n")


def note_rows(units):
    """One to three notes by each author."""
    for author, facts, note, urgency in simulate_notes(units, seed=3):
        yield [f"{MARKER_ID}-{author}", facts, f"{note[:20]} {MARKER_VALUE}", urgency]


def write_notes(path, units=40, extreme=False):
    """The extreme author has many notes, far longer than anyone else's and in other letters."""
    outlier = [["outlier-0", "\u4e2d" * (9 + n), "\u00df~" * (40 + n), "low"] for n in range(30)]
    write_csv(path, [*(outlier if extreme else ()), *note_rows(units)], "author,facts,note,urgency")


def spoil_notes(path):
    with path.open("a") as file:
        file.write(f"{MARKER_ID}-0,{MARKER_VALUE},,low\n")


NOTES = {
    "kind": "text",
    "path": "data/records.csv",
    "unit": "author",
    "input": "facts",
    "target": "note",
    "population": 40,
    "budget": {"epsilon": 100, "delta": 1e-4},
}
LABELLED_NOTES = {key: NOTES[key] for key in NOTES if key != "target"} | {
    "input": "note",
    "label": "urgency",
    "classes": ["low", "high"],
}
METERS = {
    "kind": "series",
    "path": "data/records.csv",
    "unit": "meter",
    "time": "time",
    "values": ["kwh"],
    "population": 40,
    "budget": {"epsilon": 100, "delta": 1e-4},
}
QUICK = {
    "dataset": "records",
    "privacy": {"noise_multiplier": 2.0, "delta": 1e-6},
    "training": {"steps": 6, "batch_size": 24},
    "evaluation": {
        "readings": 600,
        "sampled_readings": 100,
        "sampling_steps": 2,
        "robustness": {"records": 8, "steps": 2},
    },
}


@dataclass(frozen=True)
class Case:
    experiment: dict
    dataset: dict = field(default_factory=lambda: METERS)
    write: Callable[..., None] = write_meters  # (path, units, extreme)
    spoil: Callable[[Path], None] = spoil_meters  # adds a record that ingest refuses

    code: tuple[Path, ...] = ()  # copied into the workspace

    def params(self, **keys):
        experiment = QUICK | self.experiment | keys
        return {"datasets": {"records": dict(self.dataset)}, "experiments": {"main": experiment}}


WORKLOADS = {
    "diffusion": Case({"workload": "diffusion"}),
    "own-model": Case(
        {"workload": OWN_MODEL, "options": {"days": 3}}, code=(EXAMPLES / "own_forecaster.py",)
    ),
    "generation": Case(
        {
            "workload": "generation",
            "model": {
                "pretrained": "none",
                "fresh": {"width": 8, "depth": 1},
                "max_input_tokens": 32,
                "max_target_tokens": 32,
            },
            "evaluation": {"records": 20, "inputs": 4},
        },
        NOTES,
        write_notes,
        spoil_notes,
    ),
    "classification": Case(
        {
            "workload": "classification",
            "model": {
                "pretrained": "none",
                "fresh": {"width": 8, "depth": 1},
                "max_input_tokens": 32,
            },
            "evaluation": {"records": 20, "attack_records": 20},
        },
        LABELLED_NOTES,
        write_notes,
        spoil_notes,
    ),
}
every_workload = pytest.mark.parametrize("case", WORKLOADS.values(), ids=WORKLOADS)
