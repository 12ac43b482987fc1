"""Weather and holidays reach the panel at the right steps, and never from one unit to another."""

import json
import os
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from dplib.data.kinds import parse_dataset, reader_of
from dplib.data.series.panel import Panel
from dplib.data.series.reader import read_given
from dplib.errors import InputError
from dplib.workloads.common.frames import as_covariates
from dplib.workloads.diffusion.forecaster import Forecaster
from dplib.workloads.diffusion.records import reach

START, HOUR = datetime(2024, 3, 28), timedelta(hours=1)  # Europe's clocks go forward on the 31st
NAN = np.nan
WEATHER = {"path": "weather.csv", "time": "time", "columns": ["temp"]}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def at(hours):
    return START + hours * HOUR


def write(name, header, rows):
    lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
    Path(name).write_text("\n".join([*filter(None, [header]), *lines]) + "\n")


def write_homes(hours=range(48), units="abcdefgh"):
    rows = ((unit, at(h), (7 * h + ord(unit)) % 13) for unit in units for h in hours)
    write("homes.csv", "home,time,kwh", rows)


def write_weather(hours=range(-24, 72)):
    write("weather.csv", "time,temp", ((at(hour), hour / 2) for hour in hours))


def settings(**keys):
    usual = {"kind": "series", "path": "homes.csv", "unit": "home", "time": "time"}
    usual |= {"values": ["kwh"], "public": True, "split": {"test_fraction": 0.5}}
    return parse_dataset({k: v for k, v in (usual | keys).items() if v is not None}, "params.yaml")


def through_stages(dataset):
    """The training panel, the digests and what `ingest` found."""
    reader, folder = reader_of(dataset), Path("out")
    folder.mkdir(exist_ok=True)
    found = reader.ingest(dataset, folder / "records.parquet")
    digests = reader.split(dataset, folder / "records.parquet", folder)
    return (
        Panel.of(reader.open(folder / "train.parquet", folder), dataset.frequency),
        digests,
        found,
    )


def known(panel, first, length, unit=0, step=HOUR):
    """(covariates, length) from so many hours after START."""
    start = (at(first) - datetime(1970, 1, 1)) // step
    return panel.covariate_windows(np.array([unit]), np.array([start]), length)[0].numpy()


def applied(dataset, *files, data="homes.csv"):
    split = read_given(data, dataset.format, as_covariates([*files]), "--covariates")[0]
    return Panel.of(split, dataset.frequency)


@pytest.mark.parametrize(
    ("given", "names", "paths"),
    [
        ("temp", ["temp"], []),
        (["temp", "holiday"], ["temp", "holiday"], []),
        (WEATHER, ["temp"], ["weather.csv"]),
        ("data/days.csv", ["holiday"], ["data/days.csv"]),
        (
            ["inside", {"path": "w.csv", "columns": "t"}, "d.txt"],
            ["inside", "t", "holiday"],
            ["w.csv", "d.txt"],
        ),
        ({"weather": WEATHER, "school": "d.txt"}, ["temp", "school"], ["weather.csv", "d.txt"]),
    ],
)
def test_each_form_names_its_covariates_and_a_release_has_no_path(given, names, paths):
    dataset = settings(covariates=given)
    released = dataset.format.model_dump(mode="json")

    assert [*type(dataset.format).model_validate(released).covariate_names] == names
    assert [*dataset.paths] == ["homes.csv", *paths]
    assert not any(path in json.dumps([released, dataset.meaning()]) for path in paths)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"covariates": ["kwh"]}, "keep it in one of them"),
        ({"covariates": ["a.csv", "b.csv"]}, "its own `name`"),
        ({"covariates": {"columns": ["temp"]}}, "needs its `path`"),
        ({"covariates": {"path": "w.csv", "column": "temp"}}, "did you mean 'columns'"),
        ({"covariates": [3]}, "should be a column's name"),
        ({"aggregate": {"kw": "sum"}}, "did you mean 'kwh'"),
        ({"aggregate": {"kwh": "max"}}, "should be sum or mean"),
    ],
)
def test_wrong_keys_are_refused_with_the_remedy(keys, message):
    with pytest.raises(InputError, match=message):
        settings(**keys)


def test_each_column_is_aggregated_in_its_own_way():
    rows = (
        (u, at(n / 2), 1, -n, n, 2, "Yes" if n < 2 else "no") for u in "abcdef" for n in range(20)
    )
    write("homes.csv", "home,time,kwh,kw,temp,rain,holiday", rows)
    keys = {"values": ["kwh", "kw"], "covariates": ["temp", "rain", "holiday"]}
    mixed = settings(aggregate={"kw": "mean", "Rain": "sum"}, **keys)
    panel = through_stages(mixed)[0]

    assert_array_equal(panel.values[:2], [[2, -0.5], [2, -2.5]])  # a level may be negative
    assert_array_equal(known(panel, 0, 2), [[0.5, 2.5], [4, 4], [1, 0]])
    forecaster = Forecaster(None, None, mixed.format, 0, None)
    assert forecaster.floored(torch.full((1, 2, 1), -1.0)).flatten().tolist() == [0, -1]
    one_word = through_stages(settings(aggregate="sum", covariates=["temp"]))[0]
    assert_array_equal(known(one_word, 0, 2), [[0.5, 2.5]])


@pytest.mark.parametrize("keys", [{}, {"cumulative": True}])
def test_rows_without_a_reading_are_the_future_of_their_unit_alone(keys):
    rows = (
        (u, at(h), h if h < 30 else None, 100 * n + h)
        for n, u in enumerate("abcdef")
        for h in range(34)
    )
    write("homes.csv", "home,time,kwh,temp", rows)
    dataset = settings(covariates=["temp"], **keys)

    for panel in (through_stages(dataset)[0], applied(dataset)):
        own = 100 * "abcdef".index(panel.names[1])
        assert {*panel.lengths} == {30 - len(keys)}
        expected = [NAN, *range(own, own + 34), NAN]
        assert_array_equal(known(panel, -1, 36, unit=1), [expected])
        first = int(panel.first_steps[0])
        cut = panel.during(range(first + 5, first + 9), most=100)
        assert_array_equal(known(cut, -1, 36, unit=1), [expected])


def test_other_layouts_carry_covariates():
    hours = ",".join(f"{hour:02}:00" for hour in range(24))
    write(
        "days.csv",
        f"home,time,temp,{hours}",
        [("a", at(24 * d).date(), d, *[1] * 24) for d in (0, 1)],
    )
    by_day = applied(settings(covariates=["temp"]), data="days.csv")
    assert_array_equal(known(by_day, 23, 2), [[0, 1]])

    write(
        "wide.csv",
        "time,a,temp,b",
        [(at(h), 1 if h < 9 else None, h, 1 if h < 9 else None) for h in range(12)],
    )
    wide = applied(settings(covariates=["temp"], layout="column-per-unit"), data="wide.csv")
    assert wide.names == ["a", "b"]
    assert_array_equal(known(wide, 8, 5), [[8, 9, 10, 11, NAN]])

    write(
        "meters.csv",
        "home,meter,time,kwh,temp",
        [("a", m, at(h), 1, m) for m in (2, 4) for h in range(9)],
    )
    added = applied(settings(covariates=["temp"], meter="meter"), data="meters.csv")
    assert (added.values[0, 0], known(added, 0, 1).item()) == (2, 3)


def test_a_side_file_is_read_as_it_comes_and_reaches_past_the_readings():
    write_homes()
    hours = [h for h in range(-5, 72) if h not in (10, 11, *range(30, 40))]
    order = np.random.default_rng(0).permutation(hours).tolist()
    rows = (("rain", -999 if h == 20 else h / 2, f'"{at(h)}"', '"Foggy, cold"') for h in order)
    write("weather.csv", "type,Temp,when,summary", rows)
    dataset = settings(covariates={"path": "weather.csv", "columns": "temp"})
    panel = through_stages(dataset)[0]

    expected = [NAN if 30 <= h < 40 or h > 71 else h / 2 for h in range(-5, 74)]
    assert_array_equal(known(panel, -5, 79), [expected])
    shown = reader_of(dataset).inspect(dataset, None)["covariates"]
    assert shown == {"temp": {"from": "weather.csv", "known": 0.7917, "min": 0, "max": 23.5}}


@pytest.mark.parametrize(
    ("hours", "keys", "expected"),
    [
        (np.arange(0, 48, 0.25), {}, [[0.375, 1.375], [4, 4]]),
        (range(0, 48, 3), {}, [[0, 0], [1 / 3, 1 / 3]]),
        (range(0, 48, 24), {}, [[0, 0], [1 / 24, 1 / 24]]),
        (range(48), {"time_marks": "end"}, [[1, 2], [1, 1]]),
    ],
)
def test_finer_and_coarser_files_keep_their_means_and_totals(hours, keys, expected):
    write_homes()
    write("weather.csv", "time,temp,rain", ((at(float(hour)), hour, 1) for hour in hours))
    weather = WEATHER | {"columns": ["temp", "rain"]} | keys
    panel = through_stages(settings(covariates=weather, aggregate={"rain": "sum"}))[0]

    assert_allclose(known(panel, 0, 2), expected)


@pytest.mark.parametrize(
    ("header", "rows", "keys"),
    [
        (None, [["2024-03-29"], ["2024-12-25"]], {}),
        ("date", [["29/03/2024"]], {}),
        ("Holidays of England\n\ndate", [["2024-03-29"], ["2024-12-25"]], {}),
        ("date,", [["2024-03-29", None], ["2024-12-25", None]], {}),
        ("Bank holidays,Type", [["2024-12-25", "Christmas"], ["2024-03-29", "Good Friday"]], {}),
        ("date,holiday", [["2024-03-29", "Good Friday"], ["2024-12-25", "Christmas"]], {}),
        ("date,holiday", [["2024-03-29", 1], ["2024-12-25", 1]], {"columns": "holiday"}),
        ("date,holiday", [[at(24 * d).date(), d == 1] for d in range(3)], {"columns": "holiday"}),
    ],
)
def test_holidays_hold_for_their_day(header, rows, keys):
    write_homes(units="a")
    write("days.csv", header, rows)
    dataset = settings(covariates={"path": "days.csv"} | keys)

    assert_array_equal(known(applied(dataset, "days.csv"), 0, 72), [np.repeat([0, 1, 0], 24)])


def test_zones_are_joined_by_the_instant_and_a_holiday_by_its_local_day():
    local = [hour for hour in range(120) if hour != 74]  # which Berlin skips
    write_homes(local)
    write("weather.csv", "time,temp", ((f"{at(hour)}Z", hour) for hour in range(120)))
    write("days.csv", "date", [["2024-03-31"]])
    dataset = settings(covariates=[WEATHER, "days.csv"], timezone="Europe/Berlin")
    temp, holiday = known(through_stages(dataset)[0], 0, 120)

    assert_array_equal(temp, range(120))
    assert np.flatnonzero(holiday).tolist() == [*range(71, 94)]  # 23 hours, from 23:00 UTC
    with pytest.raises(InputError, match="those of the readings have none"):
        through_stages(settings(covariates=WEATHER))
    write_weather(range(120))
    with pytest.raises(InputError, match="clocks of Europe/Berlin skip"):
        through_stages(dataset)
    write("homes.csv", "home,time,kwh", ((u, f"{at(h)}+01:00", 1) for u in "ab" for h in range(9)))
    with pytest.raises(InputError, match="its times name no zone"):
        through_stages(settings(covariates=WEATHER))


@pytest.mark.parametrize(
    ("header", "rows", "given", "message"),
    [
        (
            "time,temp",
            [[at(0), 1], [at(1), "warm"]],
            WEATHER,
            "line 3, column 'temp': is not a number",
        ),
        ("time,tempp", [[at(0), 1]], WEATHER, "Did you mean 'tempp'"),
        ("time,temp", [[at(0), None]], WEATHER, "column 'temp': is empty"),
        ("time,temp", [[at(9000), 1]], WEATHER, "no 'temp' at the time of any reading"),
        ("time,temp", [[at(h // 2), h] for h in range(20)], WEATHER, "several stations"),
        ("time,temp", [["01/02/2024", 1]], WEATHER, "date_order: day-first}"),
        ("home,time,temp", [["a", at(0), 1]], WEATHER, "the same for every unit"),
        ("time,temp", [[at(h), 1] for h in range(9)], "weather.csv", "Name the columns to read"),
        ("time,temp", [[at(24 * d), d] for d in range(9)], "weather.csv", "Name the columns"),
        ("date", [["2024-03-29"]] * 20 + [["2024-02-31"]], "weather.csv", "line 22"),
        ("time,temp", [], WEATHER | {"path": "homes.csv"}, "in both `path` and `covariates`"),
        ("time,temp", [], "weather.csv", "a header but no rows"),
        ("time,temp", [], ["temp"], "no column 'temp'"),
    ],
)
def test_a_bad_side_file_is_refused_with_its_cause(header, rows, given, message):
    write_homes()
    write("weather.csv", header, rows)
    with pytest.raises(InputError, match=message):
        through_stages(settings(covariates=given))


def test_covariates_change_neither_the_identity_nor_the_digests_of_the_readings():
    write_homes()
    write_weather()
    _, plain, before = through_stages(settings())
    _, digests, after = through_stages(settings(covariates=WEATHER))

    assert after.identity == before.identity
    assert plain.keys() == {"train", "test"}
    assert plain.items() < digests.items()
    write_weather(range(-500, 500))
    assert through_stages(settings(covariates=WEATHER))[1] == digests
    write("weather.csv", "time,temp", ((at(h), h / 2 + (h == 47)) for h in range(-24, 72)))
    assert through_stages(settings(covariates=WEATHER))[1] != digests


def test_one_unit_never_changes_the_covariates_of_another():
    write_weather()
    rows = [(u, at(h), 1, None if h % 5 else h) for u in "bdfhjl" for h in range(20)]
    others = [(u, at(h), 9, 1e6) for u in "acegik" for h in range(-99, 99)]
    found = []
    for each in (rows, rows + others):
        write("homes.csv", "home,time,kwh,inside", each)
        panel = through_stages(settings(covariates=["inside", WEATHER]))[0]
        found.append({name: known(panel, -99, 200, n) for n, name in enumerate(panel.names)})

    assert 1 < len(found[0]) < len(found[1])
    for name, windows in found[0].items():
        assert_array_equal(windows, found[1][name])


@pytest.mark.parametrize("first", [0, 0.5, 130])
def test_a_span_of_a_single_series_reaches_no_further_with_covariates(first):
    write_weather(range(-24, 400))
    period = {"train_start": str(START), "train_end": str(at(300))}
    keys = {"unit": None, "split": period, "interval": "30min", "covariates": ["inside", WEATHER]}
    dataset, found = settings(**keys), []
    hours = [n / 2 for n in range(700) if not 48 <= n < 200]  # so the first day decides the start
    for kept in (hours, [hour for hour in hours if not first <= hour < first + 24]):
        write("homes.csv", "time,kwh,inside", ((at(hour), 1, hour) for hour in kept))
        found.append(np.nan_to_num(known(through_stages(dataset)[0], -24, 400), nan=-1))

    changed = np.flatnonzero((found[0] != found[1]).any(0))
    assert 0 < np.ptp(changed) < reach(dataset.span, dataset)


def test_a_release_takes_covariates_from_columns_files_and_frames():
    dataset = settings(covariates=[WEATHER, "days.csv"])
    write("own.csv", "home,time,kwh,temp,holiday", (("a", at(h), 1, h, 0) for h in range(9)))
    assert_array_equal(known(applied(dataset, data="own.csv"), 8, 2), [[8, NAN], [0, NAN]])

    write("ahead.csv", "Temp,valid_at", ((-hour, at(hour)) for hour in (9, 10)))
    ahead = pl.read_csv("ahead.csv", try_parse_dates=True)
    indexed = pd.DataFrame({"temp": [-9, -10]}, index=pd.to_datetime([at(9), at(10)]))
    for given in ("ahead.csv", ahead, indexed, {"path": "ahead.csv", "time": "valid_at"}):
        assert_array_equal(known(applied(dataset, given, data="own.csv"), 8, 2)[0], [8, -9])

    write_homes()
    write_weather()
    with pytest.raises(InputError, match=r"needs 'temp' and 'holiday'.* with --covariates"):
        applied(dataset)
    with pytest.raises(InputError, match="needs 'holiday',"):
        applied(dataset, "weather.csv")
    write("wrong.csv", "time,wind", ((at(hour), 0.5) for hour in range(9)))
    with pytest.raises(InputError, match="has no column 'temp' or 'holiday'"):
        applied(dataset, "wrong.csv")
    with pytest.raises(InputError, match="trained without covariates"):
        applied(settings(), "weather.csv")


@pytest.mark.skipif("DPLIB_DATA" not in os.environ, reason="needs the real data in DPLIB_DATA")
def test_londons_weather_is_that_of_its_file():
    file = Path(os.environ["DPLIB_DATA"], "london_smart_meters/weather_hourly_2013.csv.xz")
    if not file.is_file():
        pytest.skip("DPLIB_DATA has no weather")
    first = (datetime(2013, 1, 1) - START) // HOUR
    write_homes(range(first, first + 48))
    panel = through_stages(settings(covariates={"path": str(file), "columns": "temperature"}))[0]

    hourly = pd.read_csv(file, parse_dates=["time"]).set_index("time")["temperature"].sort_index()
    assert_allclose(known(panel, first, 8760)[0], hourly.asfreq("h").interpolate(), atol=1e-5)
