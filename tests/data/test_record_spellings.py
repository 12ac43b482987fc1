"""One data set of each kind of record, saved in many ways, reads the same."""

import csv
import gzip
import random

import polars as pl
import pytest

from dplib.data.io import files
from dplib.data.io.formats import delimited
from dplib.data.kinds import parse_dataset
from dplib.errors import InputError
from tests.support.readers import ingest
from tests.workspace.exports import bills, notes, write

TEXT = {"kind": "text", "unit": "author", "input": "note", "label": "urgency"}
TEXT |= {"classes": ["low", "high"], "public": True}
TABLE = {"kind": "table", "unit": "customer", "label": "paid", "classes": ["no", "yes"]}
TABLE |= {
    "numbers": {"age": [0, 99], "kwh": [0, 9000]},
    "categories": {"tariff": ["flat", "timed"]},
}
TABLE |= {"public": True}


def read(keys, path, **more):
    dataset = parse_dataset(keys | {"path": str(path)} | more, "the test")
    table = ingest(dataset)[0]
    return sorted(table.drop("side").rows())


def save(rng, path, names, rows):
    """Write the rows in a random format and spelling. Returns the path, and its `encoding`."""
    order = rng.sample(range(len(names)), len(names))
    header = [rng.choice([str.upper, str.title, " {} ".format])(names[at]) for at in order]
    rows = [[row[at] for at in order] for row in rng.sample(rows, len(rows))]
    writers = {".xlsx": "write_excel", ".parquet": "write_parquet", ".jsonl": "write_ndjson"}
    path = path.with_suffix(rng.choice([".csv", ".csv", ".tsv", ".gz", *writers]))
    if path.suffix in writers:
        getattr(pl.DataFrame(rows, header, orient="row"), writers[path.suffix])(path)
        return path, None
    mark = rng.choice(".,")
    rows = [[str(c).replace(".", mark) if type(c) is float else c for c in row] for row in rows]
    rows.insert(rng.randrange(len(rows)), [""] * len(names))
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    separator = "\t" if path.suffix == ".tsv" else rng.choice(",;|")
    above, end = rng.choice(["", "Export\n\n"]), rng.choice(["\n", "\r\n", "\r"])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    write(path, header, rows, separator, above, encoding, end, quoting=quoting)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path, encoding if encoding == "cp1252" else None


@pytest.mark.parametrize("seed", range(25))
def test_texts_tables_and_groups_read_the_same_however_they_are_saved(tmp_path, seed):
    rng, texts, table = random.Random(seed), notes(12), bills(12)
    path, encoding = save(rng, tmp_path / "notes", ["author", "note", "urgency"], texts)
    expected = [(id, note, int(urgency == "high")) for id, note, urgency in texts]
    assert read(TEXT, path, encoding=encoding) == sorted(expected)

    path, encoding = save(rng, tmp_path / "b", ["customer", "age", "kwh", "tariff", "paid"], table)
    expected = [(*row[:3], int(row[3] == "timed"), int(row[4] == "yes")) for row in table]
    assert read(TABLE, path, encoding=encoding) == sorted(expected)

    regions = {id: ["Süd", "North, East"][int(id) % 2] for id, *_ in texts} | {"7": "elsewhere"}
    groups, encoding = save(rng, tmp_path / "groups", ["author", "region"], [*regions.items()])
    path = write(
        tmp_path / "n.csv", ["author", "note", "urgency"], texts, ",", "", encoding or "utf8"
    )
    found = read(TEXT, path, group="region", group_path=str(groups), encoding=encoding)
    assert {(row[0], row[-1]) for row in found} == {(id, regions[id]) for id, *_ in texts}


def test_texts_without_a_header_are_read_by_their_columns(tmp_path):
    path = write(tmp_path / "notes.csv", None, notes(4))
    assert len(read(TEXT, path, columns=["author", "note", "urgency"])) == 4
    with pytest.raises(InputError, match="`columns` lacks 'urgency'"):
        read(TEXT, path, columns=["author", "note"])


def test_the_limits_of_a_file_are_refused_by_name(tmp_path, monkeypatch):
    path = tmp_path / "notes.csv"
    path.write_text("author,note,urgency" + ",x" * 50_000 + "\n")
    with pytest.raises(InputError, match="over 50,000 columns"):
        read(TEXT, path)
    monkeypatch.setattr(delimited, "MAX_LINE_CHARACTERS", 1000)
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 800)
    monkeypatch.setattr(files, "MAX_CHARACTERS", 3000)
    with pytest.raises(InputError, match="over 3,000 characters"):
        read(TEXT, write(path, ["author", "note", "urgency"], notes()))
    with pytest.raises(InputError, match="a line has over 1,000 characters"):
        read(TEXT, write(path, ["author", "note", "urgency"], [("a", "x" * 2000, "low")]))
