"""Layouts, workbooks, local clocks and registers, as meters' software exports them."""

import gzip
import io
import random
import zipfile
from datetime import UTC, datetime, time, timedelta
from itertools import accumulate
from zoneinfo import ZoneInfo

import polars as pl
import pytest
import xlsxwriter
from pydantic import ValidationError

from dplib.data.io import allowance
from dplib.data.io.formats import workbooks
from dplib.data.io.table import MAX_COLUMNS
from dplib.data.quality import quality_warnings
from dplib.data.series import ingest as series
from dplib.data.series.config import SeriesFormat
from dplib.data.series.ingest import read_with_zones
from dplib.errors import InputError

HOUR, BERLIN = timedelta(hours=1), "Europe/Berlin"
WIDE = {"layout": "column-per-unit"}
SPRING, AUTUMN = datetime(2024, 3, 31), datetime(2024, 10, 27)


def as_csv(rows, separator=","):
    cells = (["" if cell is None else str(cell) for cell in row] for row in rows)
    return "".join(separator.join(row) + "\n" for row in cells)


def workbook(*sheets, hidden=()):
    packed = io.BytesIO()
    with xlsxwriter.Workbook(packed, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for number, rows in enumerate(sheets):
            sheet = book.add_worksheet()
            for line, row in enumerate(rows):
                sheet.write_row(line, 0, row)
            if number in hidden:
                sheet.hide()
    return packed.getvalue()


def one_day(readings, day="2024-01-01"):
    """A file from text such as '00:00=1 00:30=2'."""
    return "id,time,kwh\n" + "".join(f"a,{day} {x.replace('=', ',')}\n" for x in readings.split())


def laid_out(layout, readings, spell):
    """The rows of an hourly {(unit, time): value}, and the keys that read them."""
    units, times = (sorted({key[part] for key in readings}) for part in (0, 1))
    if layout == "columns":
        rows = [[spell(t), *(readings[unit, t] for unit in units)] for t in times]
        return ["time", *units], rows, WIDE
    if layout in ("clocks", "periods"):
        names = [f"{h + 1:02}:00" if layout == "clocks" else f"hh_{h}" for h in range(24)]
        rows = [
            [unit, spell(day), *(readings[unit, day + hour * HOUR] for hour in range(24))]
            for unit in units
            for day in times[::24]
        ]
        return ["id", "time", *names], rows, {}
    if layout == "hours":
        rows = [[u, spell(t.replace(hour=0)), t.hour + 1, v] for (u, t), v in readings.items()]
        return ["id", "day", "hour", "kwh"], rows, {"time": ["day", "hour"], "time_marks": "end"}
    if layout == "register":
        rows = [
            [unit, spell(times[0] + hour * HOUR), dial]
            for unit in units
            for hour, dial in enumerate(accumulate((readings[unit, t] for t in times), initial=90))
        ]
        return ["id", "time", "kwh"], rows, {"cumulative": True}
    return ["id", "time", "kwh"], [[u, spell(t), v] for (u, t), v in readings.items()], {}


@pytest.mark.parametrize("layout", ["rows", "columns", "clocks", "periods", "hours", "register"])
@pytest.mark.parametrize("container", ["csv", "csv.gz", "xlsx", "parquet"])
def test_one_data_set_reads_the_same_in_every_layout_and_spelling(read, layout, container):
    rng = random.Random(f"{layout} {container}")
    readings = {
        (unit, datetime(2024, 3, 12) + hour * HOUR): rng.randrange(-8, 40) / 4
        for unit in ("007", "7", "=Zo\u00eb")
        for hour in range(48)
    }
    pattern = rng.choice(["%Y-%m-%dT%H:%M", "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M %p"])
    if layout == "hours":
        pattern = pattern.replace("T", " ").split()[0]
    is_text = container.startswith("csv")
    header, rows, keys = laid_out(layout, readings, lambda t: f"{t:{pattern}}" if is_text else t)
    rng.shuffle(rows)
    above = [["Meter export"], []] * rng.randrange(2)
    if container == "parquet":
        pl.DataFrame(rows, header, orient="row").write_parquet(packed := io.BytesIO())
        content = packed.getvalue()
    elif container == "xlsx":
        quoted = [[f" {x}" if x == "=Zo\u00eb" else x for x in row] for row in [header, *rows]]
        content = workbook([["About this export"]], [*above, *quoted])
    else:
        separator, encoding = rng.choice(",;\t"), rng.choice(["utf-8-sig", "utf-16", "cp1252"])
        text = as_csv([*above, header, *rows, []], rng.choice(["", " "]) + separator)
        text = text.replace(".", "," if separator == ";" else ".")
        content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
        content = gzip.compress(content) if container == "csv.gz" else content
        keys = keys | {"encoding": encoding if encoding == "cp1252" else None}
    table, _ = read(
        content, f"meters.{container}", negative="keep", similar_ids="different", **keys
    )
    assert table.rows() == sorted((*key, value) for key, value in readings.items())


def test_a_units_column_does_not_depend_on_rows_that_others_need(read):
    times = [f"2024-01-01 0{minutes // 60}:{minutes % 60:02}" for minutes in range(0, 240, 30)]
    hourly = [None, None, 1, None, 2, None, None, None]
    rows = [(t, own, 5, None, 9) for t, own in zip(times, hourly, strict=True)]
    table, quality = read(
        as_csv([("", "a", "b", "c", "Total"), *rows]), other_columns="total", **WIDE
    )
    alone, _ = read(as_csv([("time", "a"), *(row[:2] for row in rows if row[1])]), **WIDE)
    assert table.filter(unit="a").rows() == alone.rows()
    assert alone["value_0"].to_list() == [1, 2]
    assert (quality["readings"], quality["empty_cells"]) == (24, 14)
    assert (quality["empty_units"], quality["other_columns"]) == (1, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,secret,Total kWh\n2031-07-19,1,1\n", "column 3: is named like a total"),
        ("time,secret, secret\n2031-07-19,1,1\n", "column 3: has the id of column 2"),
        ("time,a,secret\n2031-07-19,1,x\n", "line 2, column 3 .*`other_columns`.*not a number"),
        ("time,a,secret\n1931-07-19,,1\n2031-07-19,1,1\n", "column 3 .*the date is over"),
        ("time,a,secret\n2031-07-19,1,2\ntime,secret,a\n2031-07-20,2,1\n", "line 3.*second header"),
        ("tim,secret\n2031-07-19,1\n", "no header has a column 'time'"),
        ("time,secret\n2031-07-19,\n", "no reading at all"),
    ],
)
def test_a_fault_among_unit_columns_is_named_without_an_id(read, tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(text, **WIDE)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_totals_units_and_notes_are_skipped_and_counted(read):
    rows = one_day("00:00=1 01:00=2").replace("kwh\n", "kwh\n,UTC,[kWh/30 min]\n")
    table, quality = read(rows + "Total,,3\n\nExported on 2 May 2024\n")
    assert (table["value_0"].to_list(), quality["note_rows"], quality["skipped_rows"]) == (
        [1, 2],
        3,
        1,
    )
    with pytest.raises(InputError, match="line 5"):
        read(rows + "a;2024-01-01 02:00;3\n")


def test_a_workbook_gives_its_visible_sheets_that_have_the_columns(read):
    header, day = ["id", "day", "clock", "kwh"], datetime(2024, 1, 1)
    first = [header, [7, day, time(22), 1.234], [7, day, time(23), "1.234,5"]]
    second = [header, [7, day, "24:00", "2,5"]]
    content = workbook(first, [["id", "tariff"], [7, "flat"]], second, second, hidden=[3])
    table, quality = read(content, "a.xlsx", time=["day", "clock"], decimal="comma")
    assert table.rows() == [
        ("7", day + (22 + i) * HOUR, v) for i, v in enumerate([1.234, 1234.5, 2.5])
    ]
    assert (quality["files"], quality["skipped_sheets"], quality["duplicates"]) == (2, 2, 0)
    with pytest.raises(InputError, match=r"a\.xlsx, sheet 1, line 4, column 'kwh': is not a"):
        read(workbook([[], *first[:2], [7, day, time(23), "x"]]), "a.xlsx", time=["day", "clock"])


def local_day(day):
    """The UTC instants of a day's hours in Berlin, and how the clock shows them."""
    start, end = (
        d.replace(tzinfo=ZoneInfo(BERLIN)).astimezone(UTC) for d in (day, day + 24 * HOUR)
    )
    instants = [start + hour * HOUR for hour in range((end - start) // HOUR + 1)]
    shown = [instant.astimezone(ZoneInfo(BERLIN)).replace(tzinfo=None) for instant in instants]
    return [instant.replace(tzinfo=None) for instant in instants[:-1]], shown


@pytest.mark.parametrize(("day", "hours"), [(SPRING, 23), (AUTUMN, 25)])
@pytest.mark.parametrize("form", ["starts", "ends", "hour ending", "register", "periods", "unix"])
def test_days_of_23_and_25_hours_lose_no_reading(read, day, hours, form):
    instants, shown = local_day(day)
    used = [float(hour % 7 + 1) for hour in range(hours)]
    stamps, values, keys = {
        "ends": (shown[1:], used, {"time_marks": "end"}),
        "hour ending": ([t + HOUR for t in shown[:-1]], used, {"time_marks": "end"}),
        "register": (shown, [*accumulate(used, initial=0)], {"cumulative": True}),
        "unix": ([int(t.replace(tzinfo=UTC).timestamp()) for t in instants], used, {}),
    }.get(form, (shown[:-1], used, {}))
    rows = [("id", "time", "kwh"), *[("a", *row) for row in zip(stamps, values, strict=True)][::-1]]
    if form == "periods":
        rows = [("id", "time", *(f"H{n}" for n in range(1, 26))), ("a", day, *used)]
    table, quality = read(as_csv(rows), timezone=BERLIN, **keys)

    if hours == 25 and form in ("starts", "ends", "hour ending"):
        first = 1 if form == "ends" else 2
        used[first : first + 2] = [sum(used[first : first + 2]) / 2] * 2
        assert quality["repeated_times"] == 1
    assert table.drop("unit").rows() == [*zip(instants, used, strict=True)]
    assert quality["conflicts"] == 0


def test_a_time_that_the_clock_skips_may_hold_nothing(read):
    table, quality = read(one_day("01:00=1 02:00=0 03:00=2", "2024-03-31"), timezone=BERLIN)
    assert (table["value_0"].to_list(), quality["skipped_times"], quality["readings"]) == (
        [1, 2],
        1,
        3,
    )
    with pytest.raises(InputError, match=r"line 3.*Correct `timezone`"):
        read(one_day("01:00=1 02:00=5 03:00=2", "2024-03-31"), timezone=BERLIN)
    with pytest.raises(InputError, match="day of 25 hours, set `timezone`"):
        read(as_csv([("id", "time", *range(1, 26)), ("a", AUTUMN, *[1] * 25)]))


def test_each_unit_has_the_zone_of_its_latest_row(tmp_path):
    rows = ["a,2024-10-27T03:00+01,1", "a,2024-10-27T01:00+0200,1", "b,2024-10-27 03:00,1"]
    (tmp_path / "a.csv").write_text("\n".join(["id,time,kwh", *rows, "c,2024-10-27T03:00Z,1"]))
    format = SeriesFormat(unit="id", time="time", values="kwh", interval="1h")
    assert read_with_zones(tmp_path, format)[2] == {"a": "+01:00", "c": "+00:00"}


@pytest.mark.parametrize(
    ("readings", "keys", "expected", "faults"),
    [
        ("00:00=5 00:30=6 01:00=8 01:30= 02:00=9 02:30=10", {}, [3, 1, None], 0),
        ("00:00=5 01:00=6 03:00=9 04:00=9", {}, [1, None, None, 0], 0),
        ("00:00=97 01:00=99 02:00=1 03:00=4", {}, [2, None, 3], 1),
        ("00:00=5 01:00=6 02:00=0 03:00=0 04:00=9 05:00=11", {}, [1, None, 0, None, 2], 2),
        ("00:00=5 01:00=6 02:00=999 03:00=8 04:00=9", {}, [1, None, None, 1], 2),
        ("00:00=5 01:00=3 02:00=7", {"negative": "keep"}, [-2, 4], 0),
    ],
)
def test_a_register_gives_its_gain_in_each_step(read, readings, keys, expected, faults):
    table, quality = read(one_day(readings), cumulative=True, **keys)
    assert (table["value_0"].to_list(), quality["register_faults"]) == (expected, faults)


def test_an_undeclared_register_or_end_of_day_is_pointed_out(read):
    text = one_day(" ".join(f"{hour}:00={hour}" for hour in range(1, 25)))
    register, ends = quality_warnings(read(text)[1] | {"units": 1})
    assert "`cumulative: true`" in register
    assert "`time_marks: end`" in ends
    assert not [*quality_warnings(read(one_day("00:00=2 01:00=1"))[1] | {"units": 1})]
    with pytest.raises(InputError, match=r"line 3.*Set `time_marks: end` or"):
        read("id,day,hour,kwh\na,2024-01-01,23,1\na,2024-01-01,24,1\n", time=["day", "hour"])


def test_input_beyond_a_limit_is_refused(read, monkeypatch):
    with pytest.raises(InputError, match="over 50,000 columns"):
        read("time" + ",a" * MAX_COLUMNS, **WIDE)
    monkeypatch.setattr(series, "FREE_ROWS", 1000)
    with pytest.raises(InputError, match="over 1,000 rows, nearly all of them empty"):
        read(one_day("00:00=1 01:00=1") + "a,2024-06-01,1\n")
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 10_000)
    with pytest.raises(InputError, match="the workbook unpacks to over"):
        read(workbook([["id"]]), "a.xlsx")

    monkeypatch.setitem(allowance.SMALL_LIMITS, "bytes", (10_000, 100))
    bomb = (one_day("00:00=1") + " " * 900_000).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", bomb)
    for name, content in (("a.csv.gz", gzip.compress(bomb)), ("a.zip", packed.getvalue())):
        with pytest.raises(InputError, match="too many for its size"):
            read(content, name)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (WIDE, "`unit: meter`"),
        ({"other_columns": "x"}, "goes with `layout"),
        ({"cumulative": True, "aggregate": "mean"}, "remove `aggregate`"),
        ({"timezone": "Europe/Berlinn"}, "like Europe/Berlin"),
        ({"encoding": "zip"}, "should name an encoding"),
    ],
)
def test_keys_that_describe_no_export_are_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        SeriesFormat(time="time", values="kwh", **keys)
