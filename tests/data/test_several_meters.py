"""A unit's several meters are each cleaned by themselves, and then added up."""

import json
import random
from collections import Counter
from datetime import datetime, timedelta
from itertools import accumulate

import polars as pl
import pytest
from pydantic import ValidationError

from dplib.data.erased import ErasedUnits, id_hashes, leaving_out
from dplib.data.series.config import SeriesDataset, SeriesFormat
from dplib.data.series.ingest import read_with_zones
from dplib.data.series.reader import READER
from dplib.errors import InputError
from dplib.workloads.common.applying import parse_keys, with_overrides
from dplib.workspace.proposal import propose

START, HOUR = datetime(2024, 1, 15), timedelta(hours=1)
KEYS = {"unit": "id", "meter": "serial", "time": "time", "values": "kwh"}


def rows_of(unit, meter, values, start=0, minutes=60):
    first, gap = START + start * HOUR, timedelta(minutes=minutes)
    return [(unit, meter, first + n * gap, value) for n, value in enumerate(values)]


def amounts(seed, count=72):
    draw = random.Random(seed)
    return [draw.randint(1, 900) / 1000 for _ in range(count)]


def customers(count=4):
    """Every second customer has two meters."""
    meters = [(f"C{n:03}", f"M77{n:02}{m}") for n in range(count) for m in range(1 + n % 2)]
    return [row for unit, meter in meters for row in rows_of(unit, meter, amounts(meter))]


@pytest.fixture
def write(tmp_path):
    def write(rows, header="id,serial,time,kwh"):
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        (file := tmp_path / "export.csv").write_text("\n".join(lines))
        return file

    return write


@pytest.fixture
def summed(read, write):
    return lambda rows, **keys: read(write(rows), meter="serial", **keys)[0]["value_0"].to_list()


def test_meters_of_any_interval_give_the_sum_of_each_hour_in_any_order(read, write):
    rows = customers() + rows_of("C001", "fast", amounts(1, 288), minutes=15)
    rows += rows_of("C000", "twin", [row[3] for row in rows[:72]])  # equal, and no duplicates
    expected = Counter()
    for unit, _, time, kwh in rows:
        expected[unit, time.replace(minute=0)] += kwh
    table, counts = read(write(rows), meter="serial")
    assert table.columns == ["unit", "time", "value_0"]
    assert {(unit, time): kwh for unit, time, kwh in table.rows()} == pytest.approx(expected)
    assert (counts["added_meters"], counts["duplicates"], counts["conflicts"]) == (7, 0, 0)
    shuffled = random.Random(0).sample(rows + rows[:99], len(rows) + 99)
    assert read(write(shuffled), meter="serial")[0].equals(table)
    alone = read(write([row for row in rows if row[0] == "C001"]), meter="serial")[0]
    assert alone.equals(table.filter(unit="C001"))
    frame = pl.DataFrame(rows, ["id", "serial", "time", "kwh"], orient="row")
    assert read_with_zones(frame, SeriesFormat(**KEYS))[0].equals(table)


def test_one_meter_for_each_unit_is_read_as_without_the_key(read, write):
    file = write([row for row in customers() if row[1].endswith("0")])
    assert read(file, meter="serial")[0].equals(read(file)[0])
    assert "meter" not in SeriesFormat(**KEYS | {"meter": None}).model_dump()


def test_a_release_with_the_key_reads_a_file_without_the_column_once_told(write):
    file = write([("a", *row[2:]) for row in rows_of("a", "", [1, 2])], "id,time,kwh")
    trained = SeriesFormat(**KEYS)
    with pytest.raises(InputError, match="--set meter=none"), with_overrides(trained, {}) as format:
        read_with_zones(file, format)
    with with_overrides(trained, parse_keys(["meter=none"])) as format:
        assert read_with_zones(file, format)[0]["value_0"].to_list() == [1, 2]


def test_a_gap_in_one_meter_is_missing_and_a_meter_out_of_service_adds_nothing(read, write):
    rows = rows_of("a", "1", [1, 2, 3, 4, 5]) + rows_of("a", "2", [10, "", 30], start=1)
    table, counts = read(write(rows + rows_of("a", "3", [7, 8], start=6)), meter="serial")
    assert table["value_0"].to_list() == [1, 12, None, 34, 5, None, 7, 8]
    assert (counts["meter_gaps"], counts["short_meters"]) == (1, 3)


def test_a_new_register_starts_from_its_own_level(summed):
    rows = rows_of("a", "old", [50, 51, 53]) + rows_of("a", "new", [900, 903, 907], start=2)
    rows += rows_of("a", "garage", [0, 10, 20, 30, 40])
    assert summed(rows, cumulative=True) == [11, 12, 13, 14]


def test_power_adds_up_but_is_not_doubled_where_a_meter_is_replaced(summed):
    old, garage = rows_of("a", "old", [1, 3, 2], minutes=30), rows_of("a", "garage", [5, 5, 5])
    new = rows_of("a", "new", [2, 4, 6], start=1.5, minutes=30)
    assert summed(old + new + garage, aggregate="mean") == [7, None, 10]
    beside = rows_of("a", "new", [2, 2, 4, 6], start=1, minutes=30)
    assert summed(old + beside, aggregate="mean") == [2, 4, 5]


def test_each_meter_has_its_own_repeated_hour(summed):
    clocks = [f"2024-10-27 0{hour}:00" for hour in (1, 2, 2, 3)]
    meters = {"1": [1, 2, 4, 5], "2": [10, 20, 40, 50]}
    rows = [("a", name, *row) for name in meters for row in zip(clocks, meters[name], strict=True)]
    assert summed(rows, timezone="Europe/Berlin") == [11, 33, 33, 55]


def test_two_spellings_of_a_meter_are_not_added_to_each_other(summed):
    rows = rows_of("a", "007", [1, 2, 3]) + rows_of("a", "7.0", [2, 3, 4], start=1)
    assert summed(rows) == [1, 2, 3, 4]
    assert summed(rows, similar_ids="different") == [1, 4, 6, 4]


@pytest.mark.parametrize("name", ["", "NA", "Total", "8.7168E+17"])
def test_rows_that_name_no_meter_are_refused_only_beside_one(summed, name):
    named, unnamed = rows_of("a", "M77", [1, 2]), rows_of("a", name, [3, 4])
    with pytest.raises(InputError, match=r"line 2.*count a reading twice") as error:
        summed(named + unnamed)
    assert "M77" not in str(error.value)
    assert summed(named + rows_of("b", name, [3, 4])) == [1, 2, 3, 4]
    if name == "Total":
        assert summed(named + unnamed, total_ids="skip") == [1, 2]


@pytest.mark.parametrize("count", [4, 20])
def test_errors_name_the_remedy_and_no_id(read, write, count):
    with pytest.raises(InputError, match="set `meter: serial`") as error:
        read(write(customers(count)))
    kinds = [(*row[:3], row[3] * n, "ab"[n]) for row in customers(count) for n in range(2)]
    with pytest.raises(InputError, match="'kind' tells them apart") as within:
        read(write(kinds, "id,serial,time,kwh,kind"), meter="serial")
    assert not any(id in f"{error.value}{within.value}" for id in ("M77", "C00"))


def test_a_stray_date_under_another_meter_is_refused(summed):
    with pytest.raises(InputError, match=r"line 5.*over 5 years"):
        summed([*rows_of("a", "1", [1, 2, 3]), ("a", "2", datetime(1970, 1, 1), 1)])


def test_erasing_a_unit_removes_all_its_meters_and_nobody_elses(summed):
    meters = [(unit, meter) for unit in "12" for meter in "12"]
    rows = [row for n, ids in enumerate(meters) for row in rows_of(*ids, [10**n] * 2)]
    with leaving_out(ErasedUnits({"key": id_hashes("key", ["1"])})):
        assert summed(rows) == [1100, 1100]


def test_the_file_is_known_again_under_the_coarser_unit(write, tmp_path):
    keys = KEYS | {"kind": "series", "path": str(write(customers())), "public": True}
    first, second = (
        {*READER.ingest(SeriesDataset(**keys | own), tmp_path / "table.parquet").identity}
        for own in ({}, {"unit": "serial", "meter": None})
    )
    assert any(each.startswith("content:") for each in first & second)


@pytest.mark.parametrize("rule", [None, "same"])
def test_the_meters_give_the_hashes_that_they_would_as_units(write, tmp_path, rule):
    rows = [(unit, meter.lower(), *rest) for unit, meter, *rest in customers(50)]
    keys = KEYS | {"kind": "series", "path": str(write(rows)), "public": True, "similar_ids": rule}
    by_customer, by_meter = (
        {*READER.ingest(SeriesDataset(**keys | own), tmp_path / "table.parquet").identity}
        for own in ({}, {"unit": "serial", "meter": None})
    )
    assert sum(each.startswith("week:") for each in by_meter) >= 64
    assert by_meter < by_customer


@pytest.mark.parametrize(
    "keys",
    [
        {"unit": None},
        {"layout": "column-per-unit"},
        {"meter": "ID"},
        {"where": {"Serial": "M77"}},
        {"group": "serial"},
    ],
)
def test_settings_that_would_show_a_meters_id_or_have_no_unit_are_refused(keys):
    with pytest.raises(ValidationError, match="`meter`"):
        SeriesDataset(kind="series", path="a.csv", public=True, **KEYS | keys)


def proposed(file, **given):
    return propose(str(file), {"unit": "customer", "split": {"seed": 0}} | given)


@pytest.mark.parametrize(("name", "count"), [("meter_id", 4), ("laite", 4), ("laite", 20)])
def test_init_sets_the_meter_and_doubts_it_unless_the_header_gives_it(write, name, count):
    rows = customers(count)
    draft = proposed(write(rows, f"customer,{name},time,kwh"))
    assert (draft.get("meter"), "meter" in draft.facts) == (name, name == "laite")
    figures = draft.trial()
    assert (figures["units"], figures["missing"]) == (count, 0)
    assert figures["total"] == pytest.approx(sum(row[3] for row in rows))


def test_init_finds_that_each_meter_is_a_register(write):
    dials = {n: accumulate(amounts(n), initial=1000 * n) for n in range(4)}
    rows = [row for n in dials for row in rows_of(f"C{n // 2}", 4100 + n, dials[n])]
    draft = proposed(write(sorted(rows, key=lambda row: row[2]), "customer,meter,time,value"))
    assert (draft.get("values"), draft.get("cumulative")) == (["value"], True)
    assert draft.trial()["total"] == pytest.approx(sum(sum(amounts(n)) for n in dials))


def test_init_adds_neither_fuels_nor_temperatures_nor_revisions(write):
    rows = [(*row, "Gas" if row[1].endswith("1") else "Electricity") for row in customers()]
    with pytest.raises(InputError, match=r"'fuel' tells apart(.|\n)*where=.*Electricity"):
        proposed(write(rows, "customer,meter_id,time,kwh,fuel"))
    with pytest.raises(InputError, match="several differing readings"):
        proposed(write(customers(), "customer,meter_id,time,temperature"))
    revised = [(unit, f"B{meter[-1]}", *rest) for unit, meter, *rest in customers()]
    with pytest.raises(InputError, match="several differing readings"):
        proposed(write(revised, "customer,batch_id,time,kwh"))


def test_init_doubts_a_meter_that_one_units_cells_decided(write, tmp_path):
    rows = [row for row in customers() if row[1].endswith("0")]
    draft = proposed(write(rows + rows_of("C9", "feed-7", amounts(9)), "customer,serial,time,kwh"))
    assert (draft.settings().meter, "meter" in draft.facts) == (None, True)
    records = [
        {"customer": unit, "time": str(time), "kwh": kwh} | ({"serial": id} if n < 72 else {})
        for n, (unit, id, time, kwh) in enumerate(rows)
    ]
    (file := tmp_path / "export.jsonl").write_text("\n".join(map(json.dumps, records)))
    draft = proposed(file)
    assert (draft.get("meter"), "meter" in draft.facts) == ("serial", True)


def test_init_refuses_fuels_in_the_meters_ids_without_showing_them(write):
    rows = [(u, f"{'GAS' if m.endswith('1') else 'ELEC'}-{m}", *r) for u, m, *r in customers(20)]
    with pytest.raises(InputError, match="'meter_id' name several fuels") as error:
        proposed(write(rows, "customer,meter_id,time,kwh"))
    assert not any(id in str(error.value) for id in ("M77", "GAS", "ELEC"))
