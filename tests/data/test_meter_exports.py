"""Exports as utilities write them give the right total, directly or after one question."""

import shlex
import zipfile
from datetime import datetime, timedelta

import numpy as np
import pytest

from dplib.data.series.config import SeriesDataset, SeriesFormat
from dplib.data.series.ingest import read_with_zones
from dplib.errors import InputError
from dplib.workloads.common.applying import parse_keys, with_overrides
from dplib.workspace.proposal import propose

START, HOUR = datetime(2024, 1, 15), timedelta(hours=1)
BY_FILE = {"unit": "home", "layout": "file-per-unit"}


def used(home=0, minutes=60, days=2):
    """The start of each interval, and the kWh in it."""
    amounts = np.random.default_rng(home).integers(1, 900, days * 1440 // minutes) / 1000
    return [(START + timedelta(minutes=minutes * n), kwh) for n, kwh in enumerate(amounts)]


def total(homes=1, **keys):
    return pytest.approx(sum(kwh for home in range(homes) for _, kwh in used(home, **keys)))


def write(path, header, rows, title=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(title + "\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


@pytest.fixture
def file(tmp_path):
    return tmp_path / "export.csv"


def inspected(path, **given):
    # A given split spares the search for a seed that leaves units on both sides.
    split = {"split": {"seed": 0}} if given.pop("several", True) else {}
    return propose(str(path), split | given).trial()


def offers(path, **given):
    """The keys of each line of flags with which `init` stops."""
    with pytest.raises(InputError, match="Run dplib init again") as error:
        inspected(path, **given)
    lines = str(error.value).partition("with:\n")[2].splitlines()
    return [parse_keys(shlex.split(line)[1::2]) for line in lines]


def test_imports_by_day_and_by_night_are_offered_together_and_apart_from_exports(file, read):
    rows = [
        (f"m{home}", time, f"{way} {'Day' if time.hour > 6 else 'Night'}", kwh * (way == "Draw"))
        for home in range(2)
        for time, kwh in used(home)
        for way in ("Draw", "Push")
    ]
    first, second = offers(write(file, "meter_id,time,Register,kwh", rows))
    assert first == {"where": {"Register": ["Draw Day", "Draw Night"]}}
    assert second == {"where": {"Register": ["Push Day", "Push Night"]}}
    figures = inspected(file, **first)
    assert (figures["total"], figures["missing"]) == (total(2), 0)
    with pytest.raises(InputError, match=r"line 2.*'Register' tells them apart") as error:
        read(file, unit="meter_id")
    assert "Draw" not in str(error.value)
    assert not error.value.remedies
    format = SeriesFormat(unit="meter_id", time="time", values="kwh", **first)
    with with_overrides(format, second) as changed:
        assert read_with_zones(file, changed)[0]["value_0"].sum() == 0


def test_one_row_with_the_total_of_the_period_is_never_averaged_in(file, read):
    rows = [(time, time + HOUR, kwh, "series") for time, kwh in used(days=10)]
    rows.append((START, START + 240 * HOUR, round(sum(row[2] for row in rows), 3), "period"))
    chosen, _ = offers(write(file, "from,until,kwh,Type", rows), several=False)
    assert inspected(file, several=False, **chosen)["total"] == total(days=10)
    with pytest.raises(InputError, match="differ in the column 'until'"):
        read(write(file, "time,until,kwh", [row[:3] for row in rows]), **BY_FILE)


def test_only_the_repeated_hour_and_a_slip_are_averaged(file, read):
    autumn = [("a", f"2024-10-27 0{hour}:00", 1, "summer") for hour in range(5)]
    header, winter = "id,time,kwh,clock", ("a", "2024-10-27 02:00", 3, "winter")
    assert read(write(file, header, [*autumn, winter]))[0]["value_0"].to_list() == [1, 1, 2, 1, 1]
    rows = [("a", *each) for each in used()]
    slips = [("a", time, 0.95) for time, _ in used()[:3]]
    assert read(write(file, "id,time,kwh", rows + slips[:1]))[1]["conflicts"] == 1
    with pytest.raises(InputError, match="no column tells them apart"):
        read(write(file, "id,time,kwh", rows + slips))
    kinds = [(*row, "real") for row in rows] + [(*slips[0], "guess")]
    with pytest.raises(InputError, match="'state' tells them apart"):
        read(write(file, "id,time,kwh,state", kinds))


def test_the_ids_of_two_meters_in_one_home_are_not_offered(file):
    rows = [(f"c{n // 2}", f"7700{n}1", *each) for n in range(4) for each in used(n)]
    write(file, "customer,serial,time,kwh", rows)
    assert inspected(file, unit="customer")["total"] == total(4)
    with pytest.raises(InputError, match="'serial' tells them apart") as error:
        inspected(file, unit="customer", meter="none")
    assert "7700" not in str(error.value)


@pytest.mark.parametrize("kinds", [("Export", "Import"), ("Wh", "kWh")])
def test_unlike_rows_that_share_no_time_are_a_question(file, kinds):
    rows = [(f"m{n}", *each, kinds[each[0].hour != 12]) for n in range(2) for each in used(n)]
    found = offers(write(file, "meter_id,time,value,type", rows))
    assert [each["where"]["type"] for each in found] == [*kinds, [*kinds]]


@pytest.mark.parametrize(
    ("header", "note"),
    [
        ("Read Date and End Time,Read Value,Read Type", "Active Import Interval (kW)"),
        ("Interval ending,Consumption (kW),Status", "ok"),
        ("Bis,Verbrauch,Einheit", "kW"),
        ("Period end,Value,UOM", "\uff4b\uff37"),
        ("Time,Usage,Type", "kilowatts at interval end"),
    ],
)
def test_power_at_the_ends_of_intervals_is_read_from_names_and_constants(file, header, note):
    rows = [(f"m{n}", t + HOUR / 2, 2 * kwh, note) for n in range(2) for t, kwh in used(n, 30)]
    figures = inspected(write(file, f"meter_id,{header}", rows[::-1]))
    assert (figures["start"], figures["missing"]) == (START.isoformat(), 0)
    assert figures["total"] == total(2, minutes=30)
    assert 4 * figures["typical_day"] == total(2, minutes=30)


def test_a_first_time_of_a_quarter_past_is_a_question(file):
    times = [time + HOUR / 4 for time, _ in used(0, 15)]
    rows = zip(times, *([4 * kwh for _, kwh in used(n, 15)] for n in range(6)), strict=True)
    answer, *others = offers(write(file, "," + ",".join(f"MT_{n}" for n in range(6)), rows))
    assert (answer, len(others)) == ({"time_marks": "end", "aggregate": "mean"}, 3)
    figures = inspected(file, **answer)
    assert (figures["total"], figures["rows"]) == (total(6, minutes=15), 6 * 48)


def test_a_single_series_of_three_days_has_a_window_on_each_side(file):
    draft = propose(str(write(file, "time,kwh", used(days=3))), {})
    windows = draft.experiment["windows"].value
    assert windows == {"context": "1d", "horizon": "6h"}
    assert START + 31 * HOUR <= draft.settings().split.train_end <= START + 42 * HOUR


@pytest.mark.parametrize(("population", "is_proposed"), [(10_000, True), (1_000_000, False)])
def test_forecasts_on_every_run_are_proposed_unless_they_would_take_long(
    file, population, is_proposed
):
    rows = ([f"home-{n}", *row] for n in range(6) for row in used(n))
    given = {"population": population, "frequency": "1h"}
    draft = propose(str(write(file, "meter_id,time,kwh", rows)), given)
    assert draft.experiment["predict"].value is is_proposed


def logged(days, seed=0):
    """A register that gains 0.5 an hour, and is read every 5 to 50 minutes."""
    seconds = np.random.default_rng(seed).integers(300, 3000, days * 60).cumsum()
    seconds = [0, *seconds[seconds < days * 86400].tolist(), days * 86400]
    return [(START + timedelta(seconds=each), 100 + each / 7200) for each in seconds]


def test_a_register_at_irregular_times_is_interpolated(file):
    rows = [("sensor.energy", level, time) for time, level in logged(10)]
    rows[4:-1:6] = [(sensor, "unavailable", time) for sensor, _, time in rows[4:-1:6]]
    draft = propose(str(write(file, "entity_id,state,last_changed", rows)), {})
    assert (draft.trial()["total"], draft.trial()["missing"]) == (pytest.approx(120), 0)
    assert "interpolate" in draft.facts


def test_interpolation_spans_neither_an_outage_nor_a_reset_nor_two_units(file, read):
    rows = [("a", time, level - 100 * (time.day >= 17)) for time, level in logged(3)]
    rows = [row for row in rows if not (row[1].day == 15 and 6 <= row[1].hour < 18)]
    alone, quality = read(write(file, "id,time,kwh", rows), cumulative=True)
    gains = alone["value_0"].to_numpy()
    assert np.isnan(gains[[*range(6, 18), 47, 48]]).all()
    assert gains[~np.isnan(gains)] == pytest.approx([0.5] * 56)
    assert quality["register_faults"] == 2
    rows += [("b", START + hour * HOUR, hour) for hour in range(30) if hour != 9]
    both = read(write(file, "id,time,kwh", rows), cumulative=True)[0]
    assert both.filter(unit="a").equals(alone)
    assert both.filter(unit="b")["value_0"].null_count() == 2  # a regular meter keeps its gap


def test_a_single_register_must_declare_that_it_is_interpolated(file, read):
    with pytest.raises(InputError, match="`interpolate: 6h`"):
        read(write(file, "time,kwh", logged(1)), unit=None, cumulative=True, interval="1h")


@pytest.mark.parametrize("unit", ["none", "sensor"])
def test_each_file_may_be_a_home(tmp_path, unit):
    for home in range(3):
        title = f"Account Number,400{home}\n\n"
        rows = [("grid", *each) for each in used(home)]
        write(tmp_path / f"okafor{home}.csv", "sensor,time,kwh", rows, title)
    by_file, by_folder = offers(tmp_path, unit=unit)
    assert (by_file, by_folder) == ({"layout": "file-per-unit"}, {"layout": "folder-per-unit"})
    figures = inspected(tmp_path, unit=unit, **by_file)
    assert (figures["units"], figures["total"]) == (3, total(3))


@pytest.mark.parametrize(
    ("name", "days", "title", "remedy"),
    [
        ("okafor (1)", slice(48, 96), "", "similar_ids: same"),
        ("okafor_2024-01-17_to_2024-01-18", slice(48, 96), "", "similar_ids: same"),
        ("okafor2", slice(48, 96), "Account Number,4001\n", "same account"),
        ("okafor2", slice(20, 96), "", "Remove the copy"),
    ],
)
def test_a_second_file_of_one_home_is_no_second_unit(tmp_path, read, name, days, title, remedy):
    write(tmp_path / "a" / "okafor.csv", "time,kwh", used(days=4)[:48], "Account Number,4001\n")
    write(tmp_path / "a" / f"{name}.csv", "time,kwh", used(days=4)[days], title)
    with pytest.raises(InputError, match=remedy) as error:
        read(tmp_path, **BY_FILE)
    assert "okafor" not in str(error.value)
    joining = {"similar_ids": "same"} if "similar" in remedy else {"layout": "folder-per-unit"}
    table = read(tmp_path, **BY_FILE | joining)[0]
    assert (table["unit"].n_unique(), table["value_0"].sum()) == (1, total(days=4))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("okafor.csv", "time,kwh\n2024-01-15 00:00,x"),
        ("okafor.csv", ""),
        ("okafor.csv.gz", "not packed"),
        ("okafor.7z", ""),
    ],
)
def test_no_error_shows_the_name_of_a_file_that_is_a_unit(tmp_path, read, name, text):
    with zipfile.ZipFile(tmp_path / "okafors.zip", "w") as archive:
        archive.writestr(name, text)
    (tmp_path / name).write_text(text)
    for path in (tmp_path / name, tmp_path / "okafors.zip"):
        with pytest.raises(InputError, match="file 1 ") as error:
            read(path, **BY_FILE)
        assert "okafor" not in f"{error.value} {error.value.__context__}"


def half_hours(file, header, cells):
    """Two homes, with `cells` for the start, the end and the kWh of each half-hour."""
    rows = [
        (f"m{home}", *cells(start, start + HOUR / 2, kwh))
        for home in range(2)
        for start, kwh in used(home, minutes=30)
    ]
    return write(file, f"meter_id,{header}", rows)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("created_at,reading_time,kwh", lambda a, b, kwh: (b + float(kwh) * HOUR, a, kwh)),
        (
            "USAGE_DATE,REVISION_DATE,START_TIME,KWH",
            lambda a, b, kwh: (a.date(), b + float(kwh) * HOUR, a.time(), kwh),
        ),
        ("Date,End Time,Start Time,kWh", lambda a, b, kwh: (a.date(), b.time(), a.time(), kwh)),
        ("Date,End Time,kWh", lambda a, b, kwh: (b.date(), b.time(), kwh)),
        ("time,Usage (kW),Usage (kWh)", lambda a, b, kwh: (a, 2 * kwh, kwh)),
        ("time,Cumulative kWh,kWh", lambda a, b, kwh: (a, 100 * a.day + a.hour, kwh)),
    ],
)
def test_the_time_and_the_energy_are_found_among_their_likes(file, header, cells):
    draft = propose(str(half_hours(file, header, cells)), {"split": {"seed": 0}})
    figures = draft.trial()
    assert (figures["total"], figures["start"]) == (total(2, minutes=30), START.isoformat())
    assert (len(draft.get("values")), draft.get("aggregate")) == (1, "sum")


@pytest.mark.parametrize(
    ("name", "clock", "remedy"),
    [
        ("End Time", lambda a, b: b.time(), "24:00"),
        ("Zeitraum", lambda a, b: f"{a:%H:%M} - {b:%H:%M}", "start of each interval"),
        ("Settlement Period", lambda a, b: 2 * a.hour + a.minute // 30 + 1, "start of each"),
    ],
)
def test_a_time_of_day_that_would_be_misread_is_named(file, name, clock, remedy):
    half_hours(file, f"Date,{name},kWh", lambda a, b, kwh: (a.date(), clock(a, b), kwh))
    with pytest.raises(InputError, match=f"column '{name}'.*{remedy}"):
        inspected(file)


def test_an_archive_in_a_units_folder_is_that_units_and_a_folder_in_it_is_refused(tmp_path, read):
    by_folder = BY_FILE | {"layout": "folder-per-unit"}
    write(tmp_path / "okafor" / "a.csv", "time,kwh", used(days=4)[:48])
    later = write(tmp_path / "okafor" / "older" / "b.csv", "time,kwh", used(days=4)[48:])
    with pytest.raises(InputError, match="folder lies within another's"):
        read(tmp_path, **by_folder)
    with zipfile.ZipFile(tmp_path / "okafor" / "download.zip", "w") as archive:
        archive.write(later, "b.csv")
    later.unlink()
    table = read(tmp_path, **by_folder)[0]
    assert (table["unit"].n_unique(), table["value_0"].sum()) == (1, total(days=4))
    write(tmp_path / "adeyemi" / "a.csv", "time,kwh", used(1))
    with zipfile.ZipFile(tmp_path / "okafor" / "download.zip", "w") as archive:
        archive.writestr("export_9f3a/b.csv", "time,kwh\n2024-02-01 00:00,1\n")
    (tmp_path / "okafor" / "a.csv").unlink()
    with pytest.raises(InputError, match="an archive with folders in it"):
        read(tmp_path, **by_folder)


def test_the_ledger_tells_a_file_from_a_folder_under_one_word():
    keys = {"kind": "series", "path": "x", "time": "t", "values": "v", "unit": "home"}
    layouts = (None, "file-per-unit", "folder-per-unit")
    units = {SeriesDataset(**keys, public=True, layout=each).charged_unit for each in layouts}
    assert len(units) == 3
