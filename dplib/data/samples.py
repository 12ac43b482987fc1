"""Write the sample data: simulated meters, with the faults of a real export, and notes."""

import gzip
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from dplib.data.notes import simulate_notes
from dplib.data.simulator import simulate_load

HOUSEHOLDS, DAYS = 500, 42
AUTHORS, PUBLIC_AUTHORS = 3000, 75
_INTERVAL = timedelta(minutes=30)
_START = datetime(2024, 1, 1)  # a Monday
_SEED = 2024
# Each group's share of the homes, and how much more or less it uses.
_GROUPS = {"urban": (0.6, 0.85), "suburban": (0.3, 1.15), "rural": (0.1, 1.4)}


def write_samples(folder: Path) -> None:
    """Write each sample that a folder lacks, the same bytes every time."""
    _write(folder / "homes.csv.gz", "meter_id,timestamp,kwh,group", _homes())
    for name, notes in (
        ("notes.csv.gz", simulate_notes(AUTHORS, _SEED)),
        ("public-notes.csv.gz", simulate_notes(PUBLIC_AUTHORS, _SEED + 1, prefix="P")),
    ):
        _write(folder / name, "author,facts,note,urgency", (f"{','.join(n)}\n" for n in notes))


def _write(target: Path, header: str, blocks: Iterable[str]) -> None:
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted run must not leave half a file that the next one would keep.
    partial = target.with_name(f".{target.name}.part")
    with (
        partial.open("wb") as file,
        gzip.GzipFile(filename="", fileobj=file, mode="wb", compresslevel=4, mtime=0) as packed,
    ):
        packed.write(f"{header}\n".encode())
        for rows in blocks:
            packed.write(rows.encode())
    partial.replace(target)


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
