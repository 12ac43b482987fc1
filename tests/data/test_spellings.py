from datetime import date, datetime, time

import polars as pl
import pytest

from dplib.errors import InputError

PLAIN = "id,time,kwh\n01,2024-03-14 00:00,0.5\n01,2024-03-14 01:00,1.25\n"
ROWS = [("01", datetime(2024, 3, 14, 0), 0.5), ("01", datetime(2024, 3, 14, 1), 1.25)]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.rstrip(),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", "|"),
        PLAIN.replace(",", " , "),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace("0.5", '"0,5"').replace("1.25", '"1,25"'),
        PLAIN.replace("id,time,kwh", ' ID ,"Time",kWh '),
        PLAIN.replace("\n", ",\n"),
        PLAIN.replace("5\n", "5,,,\n"),
        "Meter export, March\n\n,,\n" + PLAIN.replace("0.5\n", "0.5\n\n,,\n") + "\n\n",
        PLAIN + "\ufeff" + PLAIN,
        PLAIN.replace("kwh", "kwh,note").replace("0.5", '0.5,"two\nlines, ""quoted"""'),
        PLAIN.replace("kwh", "kwh,note").replace("0.5", '0.5,a 3" pipe'),
        PLAIN.replace("01,", "01\0\u00a0,", 1),
    ],
)
def test_files_as_people_save_them_read_the_same(read, text):
    assert read(text)[0].rows() == ROWS


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-03-14T15:00:00",
        "2024-03-14 15:00:00.0000000",
        "2024-03-14 14:59:59.999",
        "2024/3/14 15:00",
        "14/03/2024 15:00",
        "14.03.24 15.00",
        "3/14/2024 3:00:00 PM",
        "3/14/24 15:00",
        "14-Mar-2024 15:00",
        "Thursday, March 14, 2024 3:00 pm",
        "14th March 2024 15:00",
        "2024-03-14T15:00:00Z",
        "2024-03-14 15:00 UTC",
        "2024-03-14T20:30:00+05:30",
        "2024-03-14 10:00:00 -0500",
        "2024-03-13 24:00-15",
        "20240314T150000Z",
        "202403141500",
        "1710428400",
        "1710428400000",
        "1710428400000000000",
    ],
)
def test_times_are_read_however_they_are_spelt(read, spelling):
    table, _ = read(f'id,time,kwh\na,"{spelling}",1\n', interval="30min", frequency="30min")
    assert table["time"].to_list() == [datetime(2024, 3, 14, 15)]


def test_a_clock_change_with_offsets_loses_no_hour(read):
    times = ["01:00+02:00", "02:00+02:00", "02:00+01:00", "03:00+01:00"]
    rows = "".join(f"a,2024-10-27T{clock},{i}\n" for i, clock in enumerate(times))
    table, quality = read("id,time,kwh\n" + rows)
    assert table["value_0"].to_list() == [0, 1, 2, 3]
    assert (table["time"][0], quality["offset_times"]) == (datetime(2024, 10, 26, 23), 4)


@pytest.mark.parametrize(
    ("dates", "order", "expected"),
    [
        (["01/02/2024"], "day-first", date(2024, 2, 1)),
        (["01/02/2024"], "month-first", date(2024, 1, 2)),
        (["01/02/2024", "13/02/2024"], None, date(2024, 2, 1)),
        (["01/02/2024", "01/13/2024"], None, date(2024, 1, 2)),
        (["01.02.2024"], None, date(2024, 2, 1)),
        (["02/02/2024"], None, date(2024, 2, 2)),
        (["13-02-24"], "day-first", date(2024, 2, 13)),
        (["01/02/2024"], None, None),
        (["13-02-24"], None, None),
        (["13/02/2024", "02/13/2024"], None, None),
        (["13/02/2024"], "month-first", None),
    ],
)
def test_the_date_order_is_shown_or_declared_and_never_guessed(read, dates, order, expected):
    text = "id,time,kwh\n" + "".join(f"{unit},{day},1\n" for unit, day in enumerate(dates))
    if expected:
        assert read(text, date_order=order)[0]["time"][0].date() == expected
    else:
        with pytest.raises(InputError, match=r"line \d.*`date_order"):
            read(text, date_order=order)


@pytest.mark.parametrize(
    ("cells", "separator", "decimal", "expected"),
    [
        (["1.234"], ",", None, [1.234]),
        (["1.234", "0.5"], ";", None, [1.234, 0.5]),
        (["1,234", "0,5"], ";", None, [1.234, 0.5]),
        (["1,234", "0.5"], ",", None, [1234, 0.5]),
        (["1,234", "1,234,567"], ",", None, [1234, 1234567]),
        (["1.234,5", "1,234.5", "1 234,5", "1'234.5"], ";", None, [1234.5] * 4),
        (["\u22120,5", "+1e3", ",5"], ";", None, [-0.5, 1000, 0.5]),
        (["1.234", "1,234"], ";", "comma", [1234, 1.234]),
        (["1.234", "1,234"], ";", "point", [1.234, 1234]),
        (["1,234", "7"], ",", None, None),
        (["1.234", "7"], ";", None, None),
        (["1.234", "0,5"], ",", None, None),
        (["1.234", "1.234.567"], ",", None, None),
        (["0.5"], ";", "comma", None),
    ],
)
def test_the_decimal_mark_is_shown_or_declared(read, cells, separator, decimal, expected):
    rows = "".join(f'a|2024-01-01 0{hour}:00|"{cell}"\n' for hour, cell in enumerate(cells))
    text = f"id|time|kwh\n{rows}".replace("|", separator)
    if expected:
        assert read(text, decimal=decimal, aggregate="mean")[0]["value_0"].to_list() == expected
    else:
        with pytest.raises(InputError, match=r"line 2.*`decimal"):
            read(text, decimal=decimal)


def test_a_date_and_a_clock_may_have_a_column_each(read):
    text = PLAIN.replace("time", "Date,Time").replace(" ", ",")
    assert read(text, time=["Date", "Time"])[0].rows() == ROWS
    for half in ("Date", "Time"):
        with pytest.raises(InputError, match=r"`time: \[Date, Time\]`"):
            read(text, time=half, frequency="1d")


def test_an_accent_typed_in_two_ways_is_one_unit(read):
    text = PLAIN.replace("01,", "Zo\u00eb,", 1).replace("01,", "Zoe\u0308,")
    assert read(text)[0]["unit"].to_list() == ["Zo\u00eb"] * 2


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        (pl.col("kwh").cast(pl.Float32), {}),
        (pl.col("kwh").cast(pl.Decimal(9, 3)), {}),
        (pl.all().cast(pl.String), {}),
        (pl.col("id").cast(pl.Categorical), {}),
        (pl.col("time").dt.cast_time_unit("ns"), {}),
        (pl.col("time").dt.epoch("s"), {}),
        (pl.col("time").dt.convert_time_zone("Asia/Tokyo"), {}),
        (pl.col("time").dt.date(), {"time": ["time", "clock"]}),
    ],
)
def test_parquet_reads_the_same_whatever_its_types(read, tmp_path, change, keys):
    frame = pl.DataFrame(ROWS, schema=["id", "time", "kwh"], orient="row")
    frame = frame.with_columns(change).with_columns(clock=pl.Series([time(0), time(1)]))
    frame.write_parquet(tmp_path / "meters.parquet")
    assert read(tmp_path / "meters.parquet", **keys)[0].rows() == ROWS
