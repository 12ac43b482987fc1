"""Write the samples: simulated meters, with the faults of a real export, notes and digits."""

import gzip
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np

from dplib.data.io.files import write_whole
from dplib.data.simulated.homes import simulate_load

HOUSEHOLDS, DAYS = 500, 42
AUTHORS, PUBLIC_AUTHORS = 3000, 75
_INTERVAL = timedelta(minutes=30)
_START = datetime(2024, 1, 1)  # a Monday
_SEED = 2024
# Each group's share of the homes, and how much more or less it uses.
_GROUPS = {"urban": (0.6, 0.85), "suburban": (0.3, 1.15), "rural": (0.1, 1.4)}
_APPLIANCES = ("oven", "heater", "fridge", "boiler", "dryer", "kettle", "pump", "washer")
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# Each level's wordings, and the urgency that it calls for.
_LEVELS = {
    "high": (("high", "very high"), "high"),
    "faulty": (("faulty", "broken"), "high"),
    "normal": (("normal", "as usual"), "low"),
    "low": (("low", "very low"), "low"),
}
_TEMPLATES = (
    "the {appliance} was {level} on {day}.",
    "the {appliance} read {level} on {day}.",
    "{appliance} use was {level} last {day}.",
    "on {day} the {appliance} was {level}.",
)
_TEMPLATE_SHARES = (0.55, 0.2, 0.15, 0.1)
_USUAL_WORDING, _MISLABELLED = 0.8, 0.03


def write_samples(folder: Path) -> None:
    """Write each sample that a folder lacks, the same bytes every time."""
    header = "author,facts,note,urgency"
    writers: dict[str, Callable[[Path], None]] = {
        "homes.csv.gz": partial(_write_csv, "meter_id,timestamp,kwh,group", _homes()),
        "notes.csv.gz": partial(_write_csv, header, _lines(simulate_notes(AUTHORS, _SEED))),
        "public-notes.csv.gz": partial(
            _write_csv, header, _lines(simulate_notes(PUBLIC_AUTHORS, _SEED + 1, prefix="P"))
        ),
        "digits.npz": _write_digits,
    }
    for name, write in writers.items():
        if not (folder / name).exists():
            write_whole(folder / name, write)


def _write_csv(header: str, blocks: Iterable[str], target: Path) -> None:
    with (
        target.open("wb") as file,
        gzip.GzipFile(filename="", fileobj=file, mode="wb", compresslevel=4, mtime=0) as packed,
    ):
        packed.write(f"{header}\n".encode())
        for rows in blocks:
            packed.write(rows.encode())


def _write_digits(target: Path) -> None:
    from sklearn.datasets import load_digits  # slow to load, and needed once

    digits = load_digits()
    images = np.rint(digits.images * 255 / 16).astype(np.uint8)  # from counts of 0 to 16
    np.savez(target, images=images, labels=digits.target.astype(np.uint8))


def _lines(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    return (f"{','.join(row)}\n" for row in rows)


def _homes() -> Iterator[str]:
    load = simulate_load(HOUSEHOLDS, DAYS, _INTERVAL, _SEED)
    times = [str(_START + step * _INTERVAL) for step in range(load.shape[1])]
    rng = np.random.default_rng([_SEED, 2])
    groups = rng.choice([*_GROUPS], HOUSEHOLDS, p=[share for share, _ in _GROUPS.values()])
    for number, (clean, group) in enumerate(zip(load, groups.tolist(), strict=True), start=1):
        steps, readings = _spoil(clean * _GROUPS[group][1], rng)
        rows = (
            f"H{number:04},{times[step]},{reading:.3f},{group}\n"
            for step, reading in zip(steps.tolist(), readings.tolist(), strict=True)
        )
        yield "".join(rows).replace(",nan,", ",,")


def _spoil(clean: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that the meter reported, some of them twice, and what it said."""
    size = len(clean)
    readings = clean.copy()
    readings[rng.random(size) < 1e-4] *= rng.uniform(5, 15)
    readings[rng.random(size) < 5e-5] *= -1
    readings[rng.random(size) < 1e-3] = np.nan

    copies = 1 + (rng.random(size) < 3e-4)
    for start in rng.integers(size, size=rng.poisson(0.8)):
        copies[start : start + rng.geometric(1 / 16)] = 0  # an outage, of eight hours on average
    if rng.random() < 0.04:
        copies[: rng.integers(size // 3)] = 0  # a meter that was fitted late
    steps = np.repeat(np.arange(size), copies)
    return steps, readings[steps]


def simulate_notes(
    authors: int, seed: int, prefix: str = "A"
) -> Iterator[tuple[str, str, str, str]]:
    """Yield (author, facts, note, urgency), one to three for each author. No cell has a comma."""
    rng = np.random.default_rng([seed, 3])
    for author in range(1, authors + 1):
        template = rng.choice(_TEMPLATES, p=_TEMPLATE_SHARES)  # an author keeps to one habit
        for _ in range(rng.integers(1, 4)):
            appliance, level, day = (rng.choice(each) for each in (_APPLIANCES, [*_LEVELS], _DAYS))
            (usual, other), urgency = _LEVELS[level]
            wording = usual if rng.random() < _USUAL_WORDING else other
            if rng.random() < _MISLABELLED:
                urgency = "low" if urgency == "high" else "high"
            note = template.format(appliance=appliance, level=wording, day=day)
            yield f"{prefix}{author:04}", f"{appliance}; {level}; {day}", note, urgency
