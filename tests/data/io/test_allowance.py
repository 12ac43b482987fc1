"""A small file that would expand to a great deal is refused."""

import gzip
import io
import json

import polars as pl
import pytest
import xlsxwriter

from dplib.errors import InputError
from dplib.workspace.proposal import propose
from tests.support.readers import read_text

READINGS = b"id,time,kwh\nA,2024-01-01 00:00,1\nA,2024-01-01 01:00,1\n"


def packed(head, row, millions=2):
    return gzip.compress(head) + gzip.compress(row * (10**6 // len(row))) * millions


def with_stray_cell(row, column):
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(READINGS.decode().splitlines()):
            sheet.write_row(number, 0, line.split(","))
        sheet.write(row, column, " ")
    return content.getvalue()


def repeated(rows, **cells):
    frame = pl.select(**{name: pl.repeat(cell, rows) for name, cell in cells.items()})
    frame.write_parquet(content := io.BytesIO())
    return content.getvalue()


SERIES = {
    "blank.csv.gz": lambda: packed(READINGS, b"\n"),
    "wide.csv": lambda: b"id,time,kwh" + b",x" * 5000 + b"\n" * 10_000,
    "far.xlsx": lambda: with_stray_cell(1_000_000, 89),
    "low.xlsx": lambda: with_stray_cell(210_000, 2),
    "wide.xlsx": lambda: with_stray_cell(400, 16_000),
    "same.parquet": lambda: repeated(3_000_000, id=1, time=1, kwh=1),
    "tags.xml.gz": lambda: packed(b"<a>", b"<b/>"),
}
TEXTS = {
    "rows.csv.gz": lambda: packed(b"facts,note\n", b"a,b\n"),
    "rows.json.gz": lambda: packed(b"[", b"{},"),
    "long.parquet": lambda: repeated(1000, facts="a" * 50_000, note="b"),
}


@pytest.mark.parametrize("name", SERIES)
def test_series(read, name):
    with pytest.raises(InputError, match="stray cell"):
        read(SERIES[name](), name)


@pytest.mark.parametrize("name", TEXTS)
def test_texts(texts, name):
    with pytest.raises(InputError, match="too many for its size"):
        read_text(texts(TEXTS[name](), name))


def test_objects_that_each_bring_a_key_make_no_huge_table(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{f"k{n}": 1} for n in range(5000)]))
    with pytest.raises(InputError, match="too many for its size"):
        propose(str(path), {})


def test_endless_notes_among_readings_are_refused(read, monkeypatch):
    monkeypatch.setattr("dplib.data.series.timestamps._MOST_NOTES", 5)
    with pytest.raises(InputError, match="line 9, column 'time': follows 5 rows without a time"):
        read(READINGS + b"some note\n" * 6)


def test_a_stray_cell_near_the_table_does_no_harm(read):
    assert read(with_stray_cell(500, 20), "a.xlsx")[0]["value_0"].to_list() == [1, 1]
