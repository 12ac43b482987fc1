from datetime import datetime, timedelta

import polars as pl
import pytest

from dplib.data.quality import DESCRIPTIONS
from dplib.data.series.ingest import summarize
from dplib.errors import InputError


def day(readings, unit="a"):
    """Rows for 1 January from text such as '00:00=1 00:30=2'."""
    return "".join(f"{unit},2024-01-01 {pair.replace('=', ',')}\n" for pair in readings.split())


def regular(every, rows, unit="a", start=datetime(2024, 1, 1)):
    return "".join(f"{unit},{start + i * every},1\n" for i in range(rows))


HEADER = "id,time,kwh\n"
HALF_HOUR, HOUR = timedelta(minutes=30), timedelta(hours=1)


@pytest.mark.parametrize(
    ("readings", "keys", "expected", "counts"),
    [
        ("00:00=1 00:30=2 01:00=3 01:30=4", {}, [3, 7], {"readings": 4, "files": 1}),
        ("00:00=1 00:30=2 01:00=3", {}, [3, None], {"partial_steps": 1}),
        ("00:30=1 01:00=2 01:30=3", {}, [None, 5], {"partial_steps": 1}),
        ("00:00=1 00:30=2 01:00=4", {"aggregate": "mean"}, [1.5, 4], {"partial_steps": 0}),
        ("00:00=1 01:00=2 03:00=3", {}, [1, 2, None, 3], {"empty_steps": 1}),
        ("00:00= 01:00=2 02:00=", {}, [None, 2, None], {"empty_cells": 2}),
        ("00:00=1 00:30= 01:00=2 01:30=", {}, [None, None], {"partial_steps": 2}),
        ("00:00=1 00:00=1.0 00:30=2", {}, [3], {"duplicates": 1, "conflicts": 0}),
        ("00:00=1 00:00=1 00:00=4 00:30=2", {}, [4.5], {"duplicates": 1, "conflicts": 1}),
        ("00:00=1 00:00= 00:00=-5 00:30=2", {}, [3], {"conflicts": 0}),
        ("00:00=-1 01:00=0", {}, [None, 0], {"negatives": 1}),
        ("00:00=-1 01:00=0", {"negative": "keep"}, [-1, 0], {"negatives": 0}),
        ("00:00=-1 01:00=0", {"aggregate": "mean"}, [-1, 0], {}),
        ("00:00=-1 01:00=0", {"aggregate": "mean", "negative": "mask"}, [None, 0], {}),
        ("00:00=1 00:30=2 00:37:27=Null 01:00=3 01:30=4", {}, [3, 7], {"empty_cells": 1}),
        ("00:00:02=1 00:29:59=2 00:59:58=3 01:30:00=4", {}, [3, 7], {"rounded_times": 3}),
        ("00:15=1 00:45=2 01:15=3 01:45=4", {}, [3, 7], {}),
        ("00:00=1 01:00=2", {"interval": "30min"}, [None, None], {"partial_steps": 2}),
        ("00:00=1 00:15=1 00:30=1 00:45=1", {"interval": "30min"}, [4], {}),
        ("00:00=1 00:15=1 01:00=1 01:15=1 01:30=1", {"interval": "30min"}, [None, None], {}),
        ("00:00=1", {}, [None], {"unknown_intervals": 1}),
        ("00:00=1", {"interval": "1h"}, [1], {"unknown_intervals": 0}),
        ("00:00:00=1 00:00:10=2 00:00:20=3", {"frequency": "30s"}, [6], {"rounded_times": 0}),
    ],
)
def test_each_rule_gives_its_stated_result_and_is_counted(read, readings, keys, expected, counts):
    table, quality = read(HEADER + day(readings), **keys)
    assert table["value_0"].to_list() == expected
    assert {name: quality[name] for name in counts} == counts


@pytest.mark.parametrize(
    "cell", ["", " ", "inf", "-inf", "NaN", "Null", "NA", "n/a", "?", "#DIV/0!", "1e39"]
)
def test_a_missing_reading_is_never_taken_as_zero(read, cell):
    table, quality = read(f"{HEADER}a,2024-01-01 00:00,{cell}\n" + day("01:00=2"))
    assert table["value_0"].to_list() == [None, 2]
    assert (quality["empty_cells"], quality["negatives"]) == (1, 0)


def test_each_unit_has_its_own_span_and_interval(read):
    late = regular(HOUR, 2, "7", start=datetime(2024, 1, 1, 5))
    table, _ = read(HEADER + late + regular(HALF_HOUR, 2, "007"), similar_ids="different")
    assert table.schema == {"unit": pl.String, "time": pl.Datetime("us"), "value_0": pl.Float64}
    assert table.rows() == [
        ("007", datetime(2024, 1, 1, 0), 2),
        ("7", datetime(2024, 1, 1, 5), 1),
        ("7", datetime(2024, 1, 1, 6), 1),
    ]


@pytest.mark.parametrize("year", [1960, 2024])
def test_the_grid_is_anchored_to_the_calendar(read, year):
    table, _ = read(HEADER + regular(HOUR, 11, start=datetime(year, 1, 1, 1)), frequency="6h")
    assert table.drop("unit").rows() == [(datetime(year, 1, 1), None), (datetime(year, 1, 1, 6), 6)]


def test_channels_are_cleaned_apart_and_kept_in_the_order_asked_for(read):
    text = "time,a,b\n2024-01-01 00:00,1,\n2024-01-01 01:00,2,5\n"
    table, _ = read(text, unit=None, values=["b", "a"])
    assert table.drop("time").rows() == [("", None, 1), ("", 5, 2)]
    assert summarize([table]) == {
        "units": 1,
        "rows": 2,
        "missing": 1,
        "start": "2024-01-01T00:00:00",
        "end": "2024-01-01T01:00:00",
        "total": 5,
    }


def test_a_unit_takes_the_group_of_its_latest_labelled_row(read):
    rows = day("01:00=1,new 00:00=1,old 02:00=1,") + day("00:00=1, 01:00=1,", "b")
    table, quality = read("id,time,kwh,tariff\n" + rows, groups=("tariff",))
    assert table["group:tariff"].to_list() == ["new"] * 3 + [""] * 2
    assert quality["mixed_groups"] == 1


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("aggregate", ["sum", "mean"])
def test_data_coarser_than_the_frequency_is_refused(read, rows, aggregate):
    with pytest.raises(InputError, match=r"further apart than `frequency` \(1h\)"):
        read(HEADER + regular(timedelta(days=1), rows), aggregate=aggregate)


def test_one_sparse_unit_does_not_stop_the_rest(read):
    table, quality = read(HEADER + regular(HOUR, 2) + regular(3 * HOUR, 2, "b"))
    assert table["value_0"].to_list() == [1, 1, None, None, None, None]
    assert quality["unknown_intervals"] == 1


def test_readings_that_straddle_steps_are_not_summed(read):
    with pytest.raises(InputError, match="does not divide `frequency`"):
        read(HEADER + regular(timedelta(minutes=45), 30))


def test_many_households_are_not_averaged_into_a_single_series(read):
    rows = regular(HOUR, 48) + regular(HOUR, 48, "b").replace(",1\n", ",2\n")
    with pytest.raises(InputError, match=r"not a single series.*`unit`"):
        read(HEADER + rows, unit=None)


@pytest.mark.parametrize(("year", "frequency"), [(1970, "1h"), (2204, "1s"), (2023, "1s")])
def test_a_stray_date_is_refused_by_its_line(read, year, frequency):
    rows = regular(timedelta(seconds=1), 5) + f"a,{year}-01-01 00:00,1\n" + regular(HOUR, 3, "b")
    with pytest.raises(InputError, match="line 7, column 'time': the date"):
        read(HEADER + rows, frequency=frequency)


@pytest.mark.parametrize(
    "clocks",
    ["00:00:00,12:00:00", "0:00,12:00", "12:00 AM,12:00 PM", "12:00,24:00", "12:00,00:00"],
)
def test_day_rows_are_recognised_by_their_clocks(read, clocks):
    text = f"id,time,{clocks},kwh\na,2024-01-01,1,2,3\na,2024-01-03,,4,4\n"
    table, _ = read(text, frequency="12h")
    assert table["value_0"].to_list() == [1, 2, None, None, None, 4]
    assert table["time"][0] == datetime(2024, 1, 1)


def test_day_rows_may_have_their_columns_in_any_order(read):
    table, _ = read("id,time,16:00,08:00,00:00\na,2024-01-01,3,2,1\n", frequency="8h")
    assert table["value_0"].to_list() == [1, 2, 3]
    assert table["time"][0] == datetime(2024, 1, 1)


def test_every_count_has_a_description(read):
    assert read(HEADER + day("00:00=1"))[1].keys() <= DESCRIPTIONS.keys()
