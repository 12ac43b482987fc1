"""Seeded properties of ingest, on meters with every fault at once."""

import bz2
import gzip
import lzma
import random
import zipfile
from collections import defaultdict
from datetime import datetime, timedelta
from math import nan
from statistics import fmean

import numpy as np
import polars as pl
import pytest

from dplib.data.io.formats import delimited
from dplib.errors import InputError

SEEDS = range(12)
MINUTES = {"007": 15, "8": 30, "NB": 60, "=b c": 30}
PACKERS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}
TIME_SPELLINGS = ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M"]


def faulty_meters(rng):
    rows = []
    for unit, minutes in MINUTES.items():
        start = datetime(2024, 3, 12, 8) + timedelta(minutes=minutes * rng.randrange(9))
        for step in range(80):
            time = start + timedelta(minutes=minutes * step)
            # Readings may differ in two hours, and any more would be refused.
            is_odd_hour = time.day == 12 and time.hour in (17, 21)
            reading = rng.choices([rng.expovariate(1), 0.1, -0.5], [16, 4, 1])[0]
            for _ in range(4 if is_odd_hour else rng.choices([0, 1, 2, 4], [1, 16, 2, 1])[0]):
                if is_odd_hour:
                    reading = rng.choices([rng.random(), 0.1, -0.5], [4, 2, 1])[0]
                rows.append((unit, time, rng.choices([reading, None], [20, 1])[0]))
    return rows


def as_text(rows, separator=",", spelling=TIME_SPELLINGS[0], decimal="."):
    lines = [("id", "time", "kwh")] + [
        (unit, time.strftime(spelling), "" if value is None else repr(value).replace(".", decimal))
        for unit, time, value in rows
    ]
    return "".join(separator.join(line) + "\n" for line in lines)


def hourly_by_loop(rows, aggregate):
    expected = {}
    for unit in sorted(MINUTES):
        own = [(time, value) for owner, time, value in rows if owner == unit]
        distinct = defaultdict(set)
        for time, value in own:
            if value is not None and (value >= 0 or aggregate == "mean"):
                distinct[time].add(value)
        hour = min(time for time, _ in own).replace(minute=0)
        while hour <= max(time for time, _ in own):
            parts = [
                fmean(seen) for time, seen in distinct.items() if time.replace(minute=0) == hour
            ]
            if aggregate == "mean":
                expected[unit, hour] = fmean(parts) if parts else nan
            else:
                expected[unit, hour] = sum(parts) if len(parts) * MINUTES[unit] == 60 else nan
            hour += timedelta(hours=1)
    return expected


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("aggregate", ["sum", "mean"])
def test_ingest_agrees_with_a_plain_loop(read, seed, aggregate):
    rows = faulty_meters(random.Random(seed))
    table, _ = read(as_text(rows), aggregate=aggregate)
    expected = hourly_by_loop(rows, aggregate)
    assert table.select("unit", "time").rows() == [*expected]
    np.testing.assert_allclose(table["value_0"].to_numpy(), [*expected.values()], rtol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_removing_a_unit_changes_no_other(read, seed):
    rng = random.Random(seed)
    rows, gone = faulty_meters(rng), rng.choice([*MINUTES])
    others, _ = read(as_text(row for row in rows if row[0] != gone))
    assert others.rows() == read(as_text(rows))[0].filter(pl.col("unit") != gone).rows()


@pytest.mark.parametrize("seed", SEEDS)
def test_order_spelling_packing_and_repetition_change_no_bit(read, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    rows = faulty_meters(rng)
    expected = read(as_text(rows))[0].rows()

    rows += rng.sample(rows, 100)
    rng.shuffle(rows)
    folder = tmp_path / "export [1]"
    (folder / "inner").mkdir(parents=True)
    for litter in (".DS_Store", "README.txt", "~$open.csv"):
        (folder / litter).write_text("not data")
    spelling, decimal = rng.choice(TIME_SPELLINGS), rng.choice(".,")
    texts = [as_text(rows[part::3], rng.choice(";\t|"), spelling, decimal) for part in range(3)]
    for name, text in (("a", texts[0]), ("inner/b", texts[1]), ("copy", texts[1])):
        ending = rng.choice([*PACKERS])
        (folder / f"{name}.csv{ending}").write_bytes(PACKERS[ending](text.encode()))
    with zipfile.ZipFile(folder / "c.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("c/c.csv", texts[2])
        archive.writestr("__MACOSX/c/._c.csv", "not data")

    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", rng.randrange(2000, 8000))
    table, quality = read(rng.choice([folder, tmp_path / "export*" / "*"]))
    assert table.rows() == expected
    assert quality["files"] == 4


def test_one_units_stray_quotes_cannot_swallow_the_rows_of_another(read):
    rows = ['a,2024-01-01 00:00,1,"', "b,2024-01-01 00:00,2,", 'a,2024-01-01 01:00,3,"']
    with pytest.raises(InputError, match="line 2: a quoted cell is not closed"):
        read("\n".join(["id,time,kwh,note", *rows]))
