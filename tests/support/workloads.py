"""Every workload, at a small size. Each check of the guarantee runs over WORKLOADS, so a new
workload is covered by adding a line there.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dplib.data.simulated.homes import simulate_load
from dplib.data.simulated.samples import simulate_notes
from tests.manual import blocks

# Planted in the data, and looked for in everything that is written.
MARKER_ID, MARKER_VALUE = "zebra-4471", "0.7318264"
EXAMPLES = Path(__file__).parents[2] / "examples"
OWN_MODEL = "own_forecaster:build"


def meter_rows(units, days=10, channels=1):
    load = simulate_load(units * channels, days, timedelta(hours=1), seed=3)
    times = [str(datetime(2024, 1, 1) + timedelta(hours=step)) for step in range(24 * days)]
    for unit, series in enumerate(load.reshape(units, channels, -1).swapaxes(1, 2).tolist()):
        for step, readings in enumerate(series):
            values = [MARKER_VALUE if step % 97 == 5 else f"{x:.3f}" for x in readings]
            yield [f"{MARKER_ID}-{unit}", times[step], *values]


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


def write_meters(path, units=40, extreme=False, days=10):
    write_csv(path, [*(extreme_meter() if extreme else ()), *meter_rows(units, days)])


def spoil_with(row):
    def spoil(path):
        with path.open("a") as file:
            file.write(f"{row}\n")

    return spoil


spoil_meters = spoil_with(f"{MARKER_ID}-0,2024-01-20 00:00:00,{MARKER_VALUE}kWh")
spoil_notes = spoil_with(f"{MARKER_ID}-0,{MARKER_VALUE},,low")


def note_rows(units):
    """One to three notes by each author."""
    for author, facts, note, urgency in simulate_notes(units, seed=3):
        yield [f"{MARKER_ID}-{author}", facts, f"{note[:20]} {MARKER_VALUE}", urgency]


def write_notes(path, units=40, extreme=False):
    """The extreme author has many notes, far longer than anyone else's and in other letters."""
    outlier = [["outlier-0", "\u4e2d" * (9 + n), "\u00df~" * (40 + n), "low"] for n in range(30)]
    write_csv(path, [*(outlier if extreme else ()), *note_rows(units)], "author,facts,note,urgency")


def write_rated_notes(path, units=40, extreme=False):
    """Each note's urgency is a number. The extreme author's are far outside the declared range."""
    write_notes(path, units, extreme)
    header, *lines = path.read_text(encoding="utf-8").splitlines()
    rows = (
        [line.rpartition(",")[0], "1e30" if line.startswith("outlier") else f"0.{len(line) % 9}"]
        for line in lines
    )
    write_csv(path, rows, header)


def write_pictures(path, units=40, extreme=False):
    """Two small pictures by each patient, beside their table. The extreme one has many."""
    folder, draw = path.parent / "pictures", np.random.default_rng(3)
    folder.mkdir(parents=True, exist_ok=True)
    owners = [f"{MARKER_ID}-{n // 2}" for n in range(2 * units)] + ["outlier-0"] * (30 * extreme)
    for number in range(len(owners)):
        pixels = draw.integers(250 * (number >= 2 * units), 256, (4, 4), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    rows = ([f"{n}.png", owner, ["low", "high"][n % 3 % 2]] for n, owner in enumerate(owners))
    write_csv(path, rows, "file,patient,label")


def write_visits(path, units=40, extreme=False):
    """Two rows for each patient. The extreme one has many, far outside the declared range."""
    rows = [
        [
            f"{MARKER_ID}-{n // 2}",
            MARKER_VALUE if n % 7 else f"0.{n}",
            "ab"[n % 2],
            ["low", "high"][n % 3 % 2],
        ]
        for n in range(2 * units)
    ]
    outlier = [["outlier-0", f"{n}e30", "?", "high"] for n in range(30 * extreme)]
    write_csv(path, outlier + rows, "patient,dose,ward,label")


PATIENTS = {
    "unit": "patient",
    "classes": ["low", "high"],
    "population": 40,
    "budget": {"epsilon": 100, "delta": 1e-4},
}
PICTURES = PATIENTS | {
    "kind": "images",
    "path": "data/pictures",
    "labels": "data/records.csv",
    "shape": [4, 4],
}
VISITS = PATIENTS | {"kind": "table", "path": "data/records.csv", "label": "label", "group": "ward"}
VISITS |= {"numbers": {"dose": [0, 1]}, "categories": {"ward": ["a", "b"]}}
DOSES = VISITS | {"label": "dose", "classes": None}
DOSES["categories"] = VISITS["categories"] | {"label": ["low", "high"]}
ATTACK = {"robustness": {"records": 4, "steps": 2}}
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
RATED_NOTES = LABELLED_NOTES | {"classes": None, "numbers": {"urgency": [0, 1]}}
METERS = {
    "kind": "series",
    "path": "data/records.csv",
    "unit": "meter",
    "time": "time",
    "values": ["kwh"],
    "population": 40,
    "budget": {"epsilon": 100, "delta": 1e-4},
}
# With a given noise multiplier, a case has to ask for the statistics that are otherwise defaults.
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
    "synthesis": Case(
        {
            "workload": "synthesis",
            "model": {"width": 4, "condition_width": 4},
            "pretraining": "none",
            "weeks_per_unit": 1,
            "evaluation": {"households": 10, "weeks": 2},
        },
        write=partial(write_meters, days=14),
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
            "class_counts": True,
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
    "images": Case(
        {
            "workload": "classification",
            "class_counts": True,
            "model": {"width": 2},
            "augmentation": 2,
            "evaluation": ATTACK,
        },
        PICTURES,
        write_pictures,
        spoil_with(f"0.png,{MARKER_ID}-0,{MARKER_VALUE}"),
    ),
    "table": Case(
        {
            "workload": "classification",
            "class_counts": True,
            "model": {"name": "mlp", "width": 4, "standardize": True},
            "evaluation": ATTACK,
        },
        VISITS,
        write_visits,
        spoil_with(f"{MARKER_ID}-0,{MARKER_VALUE}mg,a,low"),
    ),
    "regression": Case(
        {"workload": "regression", "model": {"standardize": True}, "evaluation": ATTACK},
        DOSES,
        write_visits,
        spoil_with(f"{MARKER_ID}-0,{MARKER_VALUE}mg,a,low"),
    ),
}


def with_example(case, module, **keys):
    """The case's data, for the factory of that module in the manual."""

    def write(path, **data):
        case.write(path, **data)
        examples = blocks("docs/reference/own-model.md", "python")
        [code] = [each for each in examples if each.startswith(f"# {module}.py")]
        (path.parents[1] / f"{module}.py").write_text(code)

    experiment = {"workload": f"{module}:build", "options": {"width": 4}, "evaluation": ATTACK}
    experiment |= {"class_counts": True} if case.dataset["classes"] else {}
    return replace(case, experiment=experiment | keys, write=write)


_WORDS = {"tokenizer": {"vocab_size": 32, "max_length": 8}, "evaluation": {}}
RATED = Case({}, RATED_NOTES, write_rated_notes)
OWN_MODELS = {
    "table": with_example(WORKLOADS["table"], "table_model"),
    "table-amounts": with_example(WORKLOADS["regression"], "table_model"),
    "images": with_example(WORKLOADS["images"], "image_model"),
    "text": with_example(WORKLOADS["classification"], "text_model", **_WORDS),
    "text-amounts": with_example(RATED, "text_model", **_WORDS),
}
# The AdaLN-Zero paper's model, whose scaling is paid for. It shares all else with `diffusion`.
PAPER_MODEL = {"preset": "paper", "width": 4, "depth": 1, "heads": 1}
PAPER_MODEL |= {"scaling": {"low": [0], "high": [2], "share": 0.2}}
PAPER = {
    "workload": "diffusion",
    "model": PAPER_MODEL,
    "windows": {"context": "1d", "horizon": "4h", "per_unit": 1},
    "training": {"steps": 3, "batch_size": 12, "learning_rate": 0.01},
    "evaluation": {"readings": 100, "sampling_steps": 2, "fairness": {"gradient_units": 0}},
}
every_workload = pytest.mark.parametrize("case", WORKLOADS.values(), ids=WORKLOADS)
