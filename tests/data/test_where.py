"""`where` chooses rows in the same way for every kind of table."""

import io

import polars as pl
import pytest

from dplib.data.kinds import parse_dataset, reader_of
from dplib.errors import InputError
from dplib.workloads.common.applying import read_table, read_texts, with_overrides
from tests.support.readers import ingest

ROWS = """id,time,kwh,note,Kind of row,site
a,2024-01-01 00:00,1,one,Import,1
a,2024-01-01 00:00,oops,,export,1
a,2024-01-01 01:00,2,two, IMPORT night,1
b,2024-01-01 00:00,4,one,import,2
"""
KINDS = {
    "series": {"time": "time", "values": "kwh", "interval": "1h"},
    "table": {"numbers": {"kwh": [0, 9]}, "label": "note", "classes": ["one", "two"]},
    "text": {"input": "note", "target": "kwh"},
}
IMPORTS = {"kind_of_row": ["import", "Import Night"]}


def declare(kind, path, **keys):
    keys = {"kind": kind, "path": str(path), "unit": "id", "public": True, **KINDS[kind], **keys}
    return parse_dataset(keys, source="the test")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text(ROWS)
    return tmp_path / "a.csv"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["csv", "parquet", "ndjson"])
def test_the_chosen_rows_are_read_as_if_the_others_were_not_there(kind, way, tmp_path):
    rows = pl.read_csv(io.StringIO(ROWS))
    getattr(rows, f"write_{way}")(mixed := tmp_path / f"mixed.{way}")
    rows[[0, 2]].write_csv(plain := tmp_path / "plain.csv")
    table, quality = ingest(declare(kind, mixed, where=IMPORTS | {"site": 1}))
    assert table.equals(ingest(declare(kind, plain))[0])
    assert quality["other_rows"] == 2


@pytest.mark.parametrize("kind", KINDS)
def test_one_file_may_have_no_chosen_row_but_not_all_of_them(kind, file):
    file.with_stem("b").write_text("\n".join(ROWS.splitlines()[0:3:2]))
    dataset = declare(kind, file.parent, where=IMPORTS)
    assert reader_of(dataset).inspect(dataset, None)["rows"] == 3
    with pytest.raises(InputError, match="`where` matches no row") as error:
        ingest(declare(kind, file.parent, where={"kind of row": "imports"}))
    assert "export" not in str(error.value)
    with pytest.raises(InputError, match=r"no column 'register' \(`where`\)"):
        ingest(declare(kind, file, where={"register": "import"}))


@pytest.mark.parametrize(("kind", "read"), [("table", read_table), ("text", read_texts)])
def test_a_release_chooses_the_same_rows_unless_told_otherwise(kind, read, file):
    format = declare(kind, file, where=IMPORTS).format
    format = type(format)(**format.model_dump(mode="json"))
    inputs, [units] = read(str(file), format, [])
    assert (inputs.height, units.to_list()) == (3, ["a", "a", "b"])
    with with_overrides(format, {"where": {"site": 2}}) as format:
        inputs, [units] = read(str(file), format, [])
    assert (inputs.height, units.to_list()) == (1, ["b"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_release_shows_neither_an_unset_key_nor_ids(kind, file):
    assert "where" not in declare(kind, file).format.model_dump()
    with pytest.raises(InputError, match="cannot name the column of `unit`"):
        declare(kind, file, where={"ID": "a"})
