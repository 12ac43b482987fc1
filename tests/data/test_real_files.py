"""The public files, against their known counts and against a reading with the csv module."""

import csv
import gzip
import lzma
from collections import defaultdict
from datetime import date, datetime
from statistics import fmean

import polars as pl
import pytest

from dplib.data.public.sources import fetch
from dplib.data.series.ingest import summarize


def rows_of(path, **dialect):
    with (gzip if path.suffix == ".gz" else lzma).open(path, "rt", newline="") as text:
        reader = csv.reader(text, **dialect)
        next(reader)
        yield from reader


def test_london_day_rows(read, real_data, tmp_path):
    fetch("london", tmp_path, real_data)
    table, quality = read(tmp_path / "london", unit="LCLid", time="Date")
    assert (quality["readings"], quality["empty_cells"]) == (89_849 * 48, 4_101)
    complete = table.group_by("unit").agg(pl.col("value_0").count() == 90 * 24)
    assert (complete.height, complete["value_0"].sum()) == (1_011, 629)
    days = table.group_by("unit", pl.col("time").dt.date()).agg(
        is_zero=(pl.col("value_0") == 0).sum() == 24
    )
    assert days["is_zero"].sum() == 391
    assert (days["time"].min(), days["time"].max()) == (date(2013, 1, 1), date(2013, 3, 31))

    (file,) = (tmp_path / "london").iterdir()
    hours = [
        float(first) + float(second)
        for row in rows_of(file)
        for first, second in zip(row[2::2], row[3::2], strict=True)
        if first and second
    ]
    assert table["value_0"].drop_nulls().sort().to_list() == sorted(hours)


@pytest.mark.parametrize(
    ("name", "time", "values", "counts"),
    [
        ("MAC000002_long", "DateTime", "KWH/hh (per half hour)", (24_158, 17, 1)),
        ("lcl_2013_10homes_long", "tstp", "energy(kWh/hh)", (172_157, 0, 0)),
    ],
)
def test_london_one_reading_per_row(read, real_data, name, time, values, counts):
    path = real_data / "london_smart_meters" / f"{name}.csv.xz"
    table, quality = read(path, unit="LCLid", time=time, values=values)
    assert (quality["readings"], quality["duplicates"], quality["empty_cells"]) == counts

    hours = defaultdict(dict)
    for unit, stamp, value in rows_of(path):
        if value != "Null":
            hours[unit, datetime.fromisoformat(stamp[:13])][stamp] = float(value)
    whole = [(*key, sum(parts.values())) for key, parts in hours.items() if len(parts) == 2]
    assert table.drop_nulls().rows() == sorted(whole)


@pytest.mark.parametrize(
    ("name", "frequency", "rows", "last"),
    [("ETTh1", "1h", 17_420, "19:00:00"), ("ETTm1", "15min", 69_680, "19:45:00")],
)
def test_ett(read, real_data, tmp_path, name, frequency, rows, last):
    fetch("ett", tmp_path, real_data)
    (file,) = tmp_path.glob(f"{name}.csv*")
    keys = {"unit": None, "time": "date", "values": ["OT", "HUFL"], "aggregate": "mean"}
    table, _ = read(file, frequency=frequency, **keys)
    summary = summarize([table])
    assert (summary["rows"], summary["missing"], summary["end"]) == (rows, 0, f"2018-06-26T{last}")
    expected = [(float(row[7]), float(row[1])) for row in rows_of(file)]
    assert table.select("value_0", "value_1").rows() == expected


def test_uci_household_power(read, real_data):
    path = real_data / "uci_household_power" / "household_power_consumption_head.txt.gz"
    table, quality = read(
        path, unit=None, time=["Date", "Time"], values="Voltage", aggregate="mean"
    )
    assert (quality["readings"], quality["empty_cells"]) == (15_922, 2)
    assert table["time"][[0, -1]].to_list() == [
        datetime(2006, 12, 16, 17),
        datetime(2006, 12, 27, 18),
    ]
    hours = defaultdict(list)
    for row in rows_of(path, delimiter=";"):
        if row[4] != "?":
            hours[row[0], row[1][:2]].append(float(row[4]))
    assert table["value_0"].to_list() == pytest.approx([*map(fmean, hours.values())])
