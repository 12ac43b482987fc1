"""Standard formats are read as plain rows, and any other is refused by its name."""

import gzip
import json
import pickle
import sqlite3
from collections import Counter
from datetime import datetime

import polars as pl
import pytest

from dplib.data.io.reader import open_tables
from dplib.data.io.table import ColumnSpec, Dialect
from dplib.data.text.reader import read_inputs
from dplib.errors import InputError
from dplib.workspace.proposal import propose
from tests.support.readers import read_text

METERS = {"unit": "meter", "time": "start_time", "values": "value"}
MIDNIGHT = 1705276800  # of 15 January 2024, in UTC


@pytest.fixture
def rows(tmp_path):
    def rows(content, name="export"):
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        tables = open_tables([path], ColumnSpec(whole=True), Dialect(), Counter())
        return [dict(zip(t.names, cells, strict=True)) for t in tables for _, cells in t.rows()]

    return rows


def entry(content, **links):
    tags = (f'<link rel="{rel}" href="{to}"/>' for rel in links for to in links[rel].split())
    return f"<entry>{''.join(tags)}<content>{content}</content></entry>"


def block(*values, start=MIDNIGHT, seconds=3600):
    readings = (
        f"<e:IntervalReading><e:cost>9</e:cost><e:timePeriod><e:duration>{seconds}</e:duration>"
        f"<e:start>{start + n * seconds}</e:start></e:timePeriod><e:value>{value}</e:value>"
        "</e:IntervalReading>"
        for n, value in enumerate(values)
    )
    return f"<e:IntervalBlock>{''.join(readings)}</e:IntervalBlock>"


def reading_type(name, flow=1, power=0, uom=72):
    about = f"<e:flowDirection>{flow}</e:flowDirection><e:uom>{uom}</e:uom>"
    about += f"<e:powerOfTenMultiplier>{power}</e:powerOfTenMultiplier>"
    return entry(f"<e:ReadingType>{about}</e:ReadingType>", self=f"ReadingType/{name}")


def series(meter, name, readings):
    point = f"https://example.org/espi/1_1/resource/UsagePoint/{meter}"
    path = f"{point}/MeterReading/{name}"
    return (
        entry(readings, self=f"{path}/IntervalBlock/1")
        + entry("<e:MeterReading/>", self=path, related=f"{path}/IntervalBlock ReadingType/{name}")
        + entry("<e:UsagePoint/>", self=point, related=f"{point}/MeterReading")
    )


def feed(*entries):
    spaces = 'xmlns="http://www.w3.org/2005/Atom" xmlns:e="http://naesb.org/espi"'
    return f'<?xml version="1.0"?>\n<feed {spaces}>{"".join(entries)}</feed>'


def test_green_button_follows_its_links_to_the_meter_the_direction_and_the_scale(rows):
    types = reading_type(1, power=-3), reading_type(2, 19, 3), reading_type(3, uom=169)
    blocks = series(7, 1, block(1500)), series(7, 2, block(2)), series(8, 3, block(5))
    found = rows(feed(*types, *blocks, series(8, 1, block(9000, seconds=86400))))
    assert [tuple(row.values()) for row in found] == [
        ("UsagePoint/7", "import", str(MIDNIGHT), 1.5, "Wh"),
        ("UsagePoint/7", "export", str(MIDNIGHT), 2000, "Wh"),
        ("UsagePoint/8", "import therm", str(MIDNIGHT), 5, "therm"),
        ("UsagePoint/8", "import daily", str(MIDNIGHT), 9, "Wh"),
    ]


def test_green_button_files_of_one_meter_make_one_series_in_utc(read, tmp_path):
    parts = (7, block(1, 2)), (7, block(3, start=MIDNIGHT + 7200)), (8, block(4, 5))
    for number, (meter, readings) in enumerate(parts):
        (tmp_path / f"{number}.xml").write_text(feed(reading_type(1), series(meter, 1, readings)))
    table, _ = read(tmp_path, **METERS)
    assert table["value_0"].to_list() == [1, 2, 3, 4, 5]
    assert table["unit"].unique_counts().to_list() == [3, 2]
    assert table["time"][0] == datetime(2024, 1, 15)


def test_init_asks_before_it_mixes_gas_with_electricity(tmp_path):
    meters = (series(meter, meter % 2, block(*[3, 1, 2] * 30)) for meter in range(4))
    (path := tmp_path / "a.xml").write_text(
        feed(reading_type(0), reading_type(1, uom=169), *meters)
    )
    with pytest.raises(InputError, match=r"--set where=.*therm"):
        propose(str(path), {})


def test_green_button_needs_no_links_for_one_series(read):
    table, _ = read(feed(reading_type(1, power=1), entry(block(1, 2))), "a.xml", **METERS)
    assert table["value_0"].to_list() == [10, 20]


def stream(nmi="SECRET0001", suffix="E1", unit="kWh", minutes=30):
    return f"200,{nmi},E1B1,1,{suffix},N1,9,{unit},{minutes},\n"


def day(value, count=48, flag="A", date=20240115):
    return f"300,{date},{f'{value},' * count}{flag},,,20240120000000,\n"


def nem12(*records):
    return f"100,NEM12,202401200000,FROM,TO\n{''.join(records)}900\n"


def test_nem12_gives_kwh_whatever_the_interval_and_leaves_null_readings_missing(read):
    content = nem12(
        *(stream("A"), day(0.5, flag="V"), "400,1,2,N,,\n400,3,48,F14,,\n500,S,1,2,\n"),
        *(stream("A", "B1"), day(7), stream("B", unit="WH", minutes=15), day(250, 96)),
        *(stream("C"), day(0.5), stream("C", minutes=5), day(0.25, 288, date=20240116)),
        day(0.25, 288, date=20240117),
    )
    table, _ = read(content, **METERS, where={"register": "E1"})
    assert table["value_0"].to_list() == [None] + [1] * (23 + 24 + 24) + [3] * 48
    assert (table["time"][0], table["unit"].n_unique()) == (datetime(2024, 1, 15), 3)


def test_with_a_declared_interval_no_nem12_day_changes_how_another_is_read(read):
    first = (stream(minutes=5), day(0.25, 288))
    for second in ((), (stream(minutes=15), day(1, 96, date=20240116))):
        table, _ = read(nem12(*first, *second), **METERS, interval="30min")
        assert table["value_0"].to_list()[:24] == [3] * 24


def test_nem12_of_one_kind_of_row_needs_no_question_and_no_header_record(tmp_path):
    days = "".join(day(f"0.{n}", date=20240110 + n) for n in range(1, 5))
    (path := tmp_path / "a.csv").write_text("".join(stream(f"NMI000000{n}") + days for n in "123"))
    draft = propose(str(path), {})
    assert (draft.get("unit"), draft.get("aggregate")) == ("meter", "sum")
    assert draft.trial()["total"] == pytest.approx(3 * 48)


ARFF = """% A comment
@RELATION 'two words'
@attribute 'loan id'\tINTEGER
@ATTRIBUTE\tuse {car,'home, repair'}
@attribute "on a date" date "yyyy-MM-dd"
@attribute amount real

@data
% Another
12345678901234567891, 'home, repair', "2024-01-15", ?
{0 7, 3 0.5}
"""


def test_arff_keeps_long_ids_and_fills_sparse_rows(rows):
    dense, sparse = rows(ARFF)
    assert [*dense] == ["loan id", "use", "on a date", "amount"]
    assert [*dense.values()] == ["12345678901234567891", "home, repair", "2024-01-15", None]
    assert [*sparse.values()] == ["7", "car", "0", "0.5"]


def turns(*pairs):
    return {"messages": [{"role": role, "content": content} for role, content in pairs]}


def test_a_chat_is_one_record_whose_target_is_the_last_reply(texts):
    said = [("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d"), ("human", "e")]
    chats = [
        turns(("user", "Why?"), ("assistant", [{"type": "text", "text": "So."}])),
        turns(("system", "Be brief."), ("user", "Why?"), ("assistant", "So.")),
        {"system": "s", "conversations": [{"from": who, "value": text} for who, text in said]},
    ]
    dataset = texts("\n".join(map(json.dumps, chats)), "a.jsonl", input="dialogue", target="reply")
    assert read_text(dataset)[0].select("input_0", "target").rows() == [
        ("Why?", "So."),
        ("system: Be brief.\nuser: Why?", "So."),
        ("system: s\nuser: a\nassistant: b\nuser: c", "d"),
    ]
    asked = read_inputs(dataset.path, dataset.format)["input_0"]
    assert asked[2] == "system: s\nuser: a\nassistant: b\nuser: c\nassistant: d\nuser: e"


def test_init_proposes_a_chat_with_no_question(tmp_path):
    chats = (
        turns(("user", f"Why is bill {n} so high?"), ("assistant", f"The pump ran for {n} hours."))
        for n in range(60)
    )
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, chats)))
    draft = propose(str(path), {})
    assert (draft.get("input"), draft.get("target")) == (["dialogue"], "reply")
    assert draft.trial()["units"] == 60


@pytest.mark.parametrize("name", ["a.xml", "a.xls", "a.dta", "a.arff", "a.tsf"])
def test_delimited_text_is_read_under_any_name(read, name):
    table, _ = read("<a>,id,time,kwh\n,7,2024-01-15 00:00,1\n,7,2024-01-15 01:00,2\n", name)
    assert table["value_0"].to_list() == [1, 2]


def database():
    with sqlite3.connect(":memory:") as connection:
        connection.execute("create table SECRET (a)")
        return connection.serialize()


TSF = "# x\n@relation a\n@attribute name string\n@frequency hourly\n@data\nSECRET:1,2\n"
REFUSED = [
    ("a.tsf", TSF, "is a Monash .tsf file"),
    ("a.txt.gz", gzip.compress(TSF.encode()), "Monash"),
    ("a.db", database(), "is an SQLite file"),
    ("a.csv", pl.DataFrame({"SECRET": [1]}).write_ipc(None).getvalue(), "Feather"),
    ("a", pickle.dumps("SECRET"), "pickle"),
    ("a.dta", b"\x72\x02\x01\0SECRET", "Stata"),
    ("a.sav", b"$FL2@(#) SECRET", "SPSS"),
    ("a.sas7bdat", b"\0" * 40, "SAS"),
    ("a.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
    ("a.pdf", "%PDF-1.7\nSECRET", "PDF"),
    ("a.xls", "<html><table>SECRET</table></html>", "HTML"),
    ("a.csv", "100,NEM13,202401200000,A,B\n250,SECRET\n", "NEM13"),
    ("a.csv", "<rows>\n<row>SECRET</row></rows>", "is XML"),
    ("a.xml", feed(entry(block("SECRET"))), "reading 1: its value"),
    ("a.xml", feed(reading_type(1), reading_type(2), entry(block(1))), "which ReadingType"),
    ("a.csv", nem12(stream(), day(1, 47)), "line 3: this 300 record"),
    ("a.csv", nem12(stream(), day(1, 96)), "line 3: this 300 record"),
    ("a.csv", nem12(stream(), day("SECRET")), "line 3: this 300 record"),
    ("a.csv", nem12(stream(minutes=7), day(1)), "line 2: this 200 record"),
    ("a.csv", nem12(stream(), day(1), "400,1,49,A\n"), "line 4: this 400 record"),
    ("a.arff", ARFF + "1,SECRET,?,1\n", "line 12: should have 4 cells"),
    ("a.arff", ARFF + "1,car,SECRET\n", "line 12: should have 4 cells"),
    ("a.arff", "@relation a\n@attribute SECRET relational\n", "line 2: the ARFF header"),
    ("a.jsonl", json.dumps(turns(("user", [{"image": "SECRET"}]))), "line 1: a turn"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[each[2] for each in REFUSED])
def test_a_refusal_names_the_format_and_quotes_nothing(rows, name, content, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        rows(content, name)
    assert "SECRET" not in str(refusal.value)
    assert refusal.value.__context__ is None
