from datetime import datetime, timedelta

import numpy as np
import pytest

from dplib.data.series.config import SeriesFormat
from dplib.data.series.reader import validate_series
from dplib.data.simulated import samples
from dplib.data.simulated.homes import simulate_load
from tests.support.readers import read_series

HOUR = timedelta(hours=1)
SAMPLES = ["digits.npz", "homes.csv.gz", "notes.csv.gz", "public-notes.csv.gz"]


@pytest.mark.parametrize("minutes", [1, 15, 45, 60, 1440])
def test_every_frequency_shows_the_same_daily_energy(minutes):
    load = simulate_load(5, 3, timedelta(minutes=minutes), seed=1)
    assert load.shape == (5, 3 * 1440 // minutes)
    assert (load > 0).all()
    daily = simulate_load(5, 3, timedelta(days=1), seed=1)
    np.testing.assert_allclose(load.reshape(5, 3, -1).sum(-1), daily)


def test_a_household_depends_only_on_the_seed_and_its_number():
    few = simulate_load(3, 7, HOUR, seed=1)
    np.testing.assert_array_equal(few, simulate_load(9, 7, HOUR, seed=1)[:3])
    assert not np.allclose(few, simulate_load(3, 7, HOUR, seed=2))


def test_the_load_has_the_shapes_of_homes():
    load = simulate_load(200, 28, HOUR, seed=0)
    week = load.reshape(200, 4, 7, 24).mean((0, 1))
    assert 6 < week.sum(1).mean() < 16
    assert 18 <= week.mean(0).argmax() <= 20
    assert 2 <= week.mean(0).argmin() <= 5
    assert week[5:, 10:15].mean() > 1.15 * week[:5, 10:15].mean()
    assert np.quantile(load.mean(1), 0.9) > 2.5 * np.quantile(load.mean(1), 0.1)
    assert np.median(load.max(1) / load.mean(1)) > 4


def test_the_samples_ingest_with_every_kind_of_fault(tmp_path):
    samples.write_samples(tmp_path / "data")
    format = SeriesFormat(unit="meter_id", time="timestamp", values="kwh")
    table, quality = read_series(tmp_path / "data" / "homes.csv.gz", format, ("group",))
    validate_series(table, format)
    assert table["unit"].n_unique() == 500
    assert (table["time"].min(), table["time"].max()) == (
        datetime(2024, 1, 1),
        datetime(2024, 2, 11, 23),
    )
    assert (
        min(
            quality["duplicates"],
            quality["negatives"],
            quality["empty_cells"],
            quality["empty_steps"],
        )
        > 9
    )
    assert table["value_0"].null_count() < 0.02 * table.height
    small, middle, large = sorted(table["group:group"].value_counts()["count"])
    assert 1.5 * small < middle < large / 1.5


@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_are_the_same_bytes_each_time_and_overwrite_nothing(
    tmp_path, monkeypatch, name
):
    monkeypatch.setattr(samples, "HOUSEHOLDS", 5)
    monkeypatch.setattr(samples, "AUTHORS", 50)
    first, second = (tmp_path / folder / name for folder in "ab")
    samples.write_samples(first.parent)
    monkeypatch.setattr("time.time", lambda: 1e9)
    samples.write_samples(second.parent)
    assert first.read_bytes() == second.read_bytes()

    for file in first.parent.iterdir():
        file.unlink()
    first.write_text("the user's own")
    samples.write_samples(first.parent)
    assert first.read_text() == "the user's own"
    assert sorted(file.name for file in first.parent.iterdir()) == SAMPLES
