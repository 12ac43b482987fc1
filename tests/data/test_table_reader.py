"""Series, records and the preview of `init` read every format through one reader."""

import gzip
import json
from collections import Counter

import polars as pl
import pytest

from dplib.data.io import reader
from dplib.data.io.table import ColumnSpec, Dialect, Table
from dplib.data.proposal.preview import peek
from dplib.errors import InputError
from tests.support.readers import read_text

NAMES = ["id", "time", "kwh"]
ROWS = [[7, "2024-03-11 00:00", 1.234], [7, "2024-03-11 01:00", 2.0], [7, "2024-03-11 02:00", 0.5]]
OBJECTS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
READINGS = [("7", 1.234), ("7", 2.0), ("7", 0.5)]


class ListTable(Table):
    def _rows(self, positions):
        return ((number, [row[at] for at in positions]) for number, row in enumerate(ROWS, 1))


def open_marked(source, spec, dialect, counts):
    if source.stream.peek(4).startswith(b"MARK"):
        yield ListTable(source.name, NAMES, spec, dialect)


@pytest.mark.parametrize("content", ["MARK", pl.DataFrame(OBJECTS).write_csv()], ids=["own", "csv"])
def test_a_listed_format_serves_every_reader_and_may_share_an_ending(
    read, texts, tmp_path, monkeypatch, content
):
    monkeypatch.setattr(reader, "FORMATS", [*reader.FORMATS, ((".csv",), open_marked)])
    assert read(content)[0].select("unit", "value_0").rows() == READINGS
    records, _ = read_text(texts(content, input="time", target="id"))
    assert records["target"].to_list() == ["7"] * 3
    first = peek(str(tmp_path / "meters.csv"), None)
    assert (first.names, first.cells[0]) == (NAMES, ["7"] * 3)


@pytest.mark.parametrize("decimal", [None, "comma", "point"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz"])
def test_series_are_read_from_json_whose_numbers_have_no_decimal_mark(read, name, decimal):
    lines = gzip.compress("\n".join(map(json.dumps, OBJECTS)).encode())
    table, _ = read(json.dumps(OBJECTS) if name == "a.json" else lines, name, decimal=decimal)
    assert table.select("unit", "value_0").rows() == READINGS


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"KWH": 1}, "differ only in case"),
        ({"00:00": 1, "12:00": 2}, "times of day"),
        ({"id": ["secret"]}, "record 4, column 'id': holds a list"),
        ({"id": 8.7168e17}, "record 4, column 'id'.*rounded"),
        ({"kwh": "secret"}, "record 4, column 'kwh': is not a number"),
    ],
)
def test_one_json_record_can_stop_a_series_and_never_changes_the_others(read, change, cause):
    odd = {"id": 9, "time": "2024-03-11 00:00", "kwh": 1} | change
    with pytest.raises(InputError, match=cause) as refusal:
        read(json.dumps([*OBJECTS, odd]), "a.json")
    assert "secret" not in f"{refusal.value} {refusal.value.__context__}"


@pytest.mark.parametrize("write", ["write_csv", "write_ndjson", "write_parquet"])
def test_batches_are_bounded_and_give_each_row_once(tmp_path, monkeypatch, write):
    monkeypatch.setattr("dplib.data.io.table._BATCH_CELLS", 200)
    monkeypatch.setattr("dplib.data.io.formats.delimited.BLOCK_CHARACTERS", 1000)
    path, ids = tmp_path / write.replace("_", "."), [f"H{number:03}" for number in range(900)]
    getattr(pl.DataFrame({"other": "x", "id": ids}), write)(path)
    tables = reader.open_tables([path], ColumnSpec().plus("unit", ["id"]), Dialect(), Counter())
    batches = [batch.cells["1"] for table in tables for batch in table.batches([1], str)]
    assert max(map(len, batches)) <= 200
    assert pl.concat(batches).to_list() == ids
