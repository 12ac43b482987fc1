"""The stages pass series along in parts, which must change nothing that is stored."""

import random
from datetime import datetime, timedelta
from hashlib import sha256
from pathlib import Path

import polars as pl
import pytest

from dplib.data.io import parse_cache, parts
from dplib.data.io.formats import delimited
from dplib.data.series import conflicts
from dplib.data.series import ingest as series
from dplib.data.series.config import SeriesDataset
from dplib.data.series.reader import READER, validated
from dplib.errors import InputError
from tests.support.readers import ingest, read_own_series, splits_of

# Computed by a reader that held everything in memory. If a digest changes,
# an upgrade trains again at the user's cost; if a hash does, the ledger forgets the data.
PINNED = [
    (
        False,
        {
            "train": "4f879a6c800428cc",
            "test": "bb9fca171ce04585",
            "public": "8e6e91931690d1cc",
            "groups": "0b81424426cfdf6b",
            "marks": "7701c9c971550daf",
            "public marks": "3db2aeaeb88d8a9c",
        },
    ),
    (
        True,
        {
            "train": "182726e5f232c88c",
            "test": "fc6695b30ea874fe",
            "public": "cb5f39ac25336c6f",
            "marks": "276a87b1e48225f1",
            "public marks": "9922e3a423dc4892",
        },
    ),
]


@pytest.fixture(autouse=True)
def small_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 25_000)
    monkeypatch.setattr(parse_cache, "_MAX_ENTRIES", 300)
    monkeypatch.setattr(series, "BATCH_CELLS", 3000)
    monkeypatch.setattr(parts, "PART_ROWS", 400)  # so that a unit's 504 hours span two
    monkeypatch.setattr(series, "PART_ROWS", 1000)
    monkeypatch.setattr(series, "_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(series, "_LABELS_BETWEEN_MERGES", 3)
    monkeypatch.setattr(conflicts, "_ODD_HOURS", 50)  # the pinned files have many averaged slips


def write_meters(path, units, seed):
    """Three weeks in the order of time, with gaps, repeats, faults and a change of tariff."""
    rng, lines = random.Random(seed), ["id,time,kwh,volts,tariff"]
    for step in range(21 * 48):
        for unit in units:
            time, tariff = (
                datetime(2024, 1, 1) + step * timedelta(minutes=30),
                unit[-1] * (1 + step // 900),
            )
            for _ in range(0 if rng.random() < 0.02 else 1 + (rng.random() < 0.02)):
                kwh = "Null" if rng.random() < 0.01 else f"{rng.random() - 0.01:.3f}"
                lines.append(f"{unit},{time},{kwh},{220 + 20 * rng.random():.1f},{tariff}")
    Path(path).write_text("\n".join(lines))


def dataset(single=False):
    units = ["a"] if single else ["Zo\u00eb", "b", "007", "7", "B", "\u00e9a", "10", "9"]
    write_meters("own.csv", units, seed=1)
    write_meters("public.csv", ["p", "q"][: len(units)], seed=2)
    keys = {} if single else {"unit": "id", "group": "tariff", "similar_ids": "different"}
    keys |= {"time": "time", "values": ["kwh", "volts"], "split": {"test_fraction": 0.4}}
    return SeriesDataset(
        kind="series", path="own.csv", public_path="public.csv", public=True, **keys
    )


def short_hash(marks):
    return sha256("".join(sorted(marks)).encode()).hexdigest()[:16]


@pytest.mark.parametrize(("single", "pinned"), PINNED)
def test_digests_and_hashes_are_those_of_earlier_versions(single, pinned, monkeypatch):
    settings, file = dataset(single), Path("records.parquet")
    ingested = READER.ingest(settings, file)
    found = {key: sha[:16] for key, sha in READER.split(settings, file, Path()).items()}
    found |= {
        "marks": short_hash(ingested.identity),
        "public marks": short_hash(ingested.public_hashes),
    }
    assert found == pinned

    # The stored files are those of the same data read in one piece.
    with monkeypatch.context() as patch:
        for module in (parts, series):
            patch.setattr(module, "PART_ROWS", 10**9)
        table, quality = ingest(settings)
        splits = splits_of(settings, table)
    assert quality == ingested.quality
    for name, expected in {"records": table, **splits}.items():
        stored = pl.read_parquet(f"{name}.parquet")
        assert (stored.schema, stored.rows()) == (expected.schema, expected.rows())


def test_a_refusal_at_the_end_leaves_no_file():
    settings = dataset(single=True).model_copy(update={"unit": "id"})
    READER.ingest(settings, Path("records.parquet"))
    with pytest.raises(InputError, match="only one unit"):
        READER.split(settings, Path("records.parquet"), Path())
    assert {file.name for file in Path().iterdir()} == {"own.csv", "public.csv", "records.parquet"}


def test_order_is_checked_from_one_part_to_the_next():
    settings = dataset(single=True)
    table, _ = read_own_series(settings)
    with pytest.raises(InputError, match="one_row_per_step"):
        [*validated([table[:5], table[6:]], settings.format)]
