import csv
import gzip
import io
import json
import zipfile

import polars as pl
import pytest

from dplib.data.text.reader import read_inputs
from dplib.errors import InputError
from tests.support.readers import read_text

HEADER = ["author", "facts", "note"]
RECORDS = [
    ["007", "oven; high", 'she said "no", twice'],
    ["7", '"Café" sign', "line one\nline two"],
    ["ann", "NA", "a\ttab | a bar"],
]
OBJECTS = [dict(zip(HEADER, record, strict=True)) for record in RECORDS]
LABELS = {"label": "note", "classes": [0, 1]}


def written(rows=(HEADER, *RECORDS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pl.DataFrame(rows).write_parquet(file)
    return file.getvalue()


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", written([HEADER, RECORDS[0]]))
        archive.writestr("b.json", json.dumps(OBJECTS[1:]))
        archive.writestr("README.txt", "not data")
    return file.getvalue()


def pairs(dataset):
    return read_text(dataset)[0].select("input_0", "target").rows()


SPELLINGS = {
    "plain.csv": written(),
    "semicolons.csv": written(delimiter=";"),
    "quoted.tsv": written(delimiter="\t"),
    "all_quoted.txt": written(delimiter="\t", quoting=csv.QUOTE_ALL),
    "windows.csv": "\ufeff" + written(lineterminator="\n").replace("\n", "\r\n"),
    "titled.csv": "Notes of May\n\n"
    + written([["Author ", "FACTS", "Note"], [], *RECORDS, [""] * 3]),
    "joined.csv": written([HEADER, RECORDS[0], HEADER, *RECORDS[1:]]),
    "packed.csv.gz": gzip.compress(written().encode()),
    "array.json": json.dumps(OBJECTS, indent=1).replace("\\n", "\\r\\n"),
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "table.parquet": parquet(OBJECTS),
    "two.zip": zipped(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_records(texts, name):
    table, quality = read_text(texts(SPELLINGS[name], name, unit="author", similar_ids="different"))
    assert table.rows() == [(None, *record) for record in RECORDS]
    assert quality["records"] == 3


def test_stray_quotes_in_an_unquoted_tsv_are_text(texts):
    rows = [('"opens', "a"), ('closes"', '"Whole"'), ('5" disk', "c")]
    content = "facts\tnote\n" + "".join(f"{facts}\t{note}\n" for facts, note in rows)
    assert pairs(texts(content, "glue.tsv")) == rows


@pytest.mark.parametrize(
    ("body", "as_quoted", "as_unquoted"),
    [
        ('"Whole"\ta\n', ["Whole"], ['"Whole"']),
        ('"a ""b"""\tx\n5" disk\ty\n', ['a "b"', '5" disk'], ['"a ""b"""', '5" disk']),
        ('"opens\tx\ncloses"\ty\n', ["opens\tx\ncloses"], ['"opens', 'closes"']),
    ],
)
def test_quotes_that_read_two_ways_need_the_key(texts, body, as_quoted, as_unquoted):
    content = f"facts\tnote\n{body}"
    with pytest.raises(InputError, match=r"line \d.*`quoted: true`"):
        read_text(texts(content, "a.tsv"))
    for quoted, expected in ((True, as_quoted), (False, as_unquoted)):
        assert [facts for facts, _ in pairs(texts(content, "a.tsv", quoted=quoted))] == expected


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_a_list_of_targets_gives_a_record_for_each(texts, name):
    rows = [{"facts": "x", "note": ["a", "b"]}, {"facts": "y", "note": ["c"]}]
    dataset = texts(json.dumps(rows) if name == "a.json" else parquet(rows), name)
    assert pairs(dataset) == [("x", "a"), ("x", "b"), ("y", "c")]
    assert read_inputs(dataset.path, dataset.format).rows() == [("x",), ("y",)]


def test_labels_follow_the_declared_order_however_they_are_typed(texts):
    numbers = "\n".join(json.dumps({"facts": "x", "note": label}) for label in (1, "0", 1.0, "0.0"))
    assert read_text(texts(numbers, "a.jsonl", **LABELS))[0]["label"].to_list() == [1, 0, 1, 0]
    words = texts("facts,note\nx, HIGH\ny,low\n", label="note", classes=["low", "mid", "high"])
    assert read_text(words)[0]["label"].to_list() == [2, 0]


def test_dart_reads_alike_from_json_and_xml(texts):
    entry = {
        "tripleset": [["A & B", "IN", "x | y"], ["C", "IS", "d"]],
        "annotations": [{"source": "s", "text": "one "}, {"source": "t", "text": "two"}],
    }
    xml = (
        "<benchmark><entries><entry><modifiedtripleset><mtriple>A &amp; B | IN | x | y</mtriple>"
        '<mtriple>C | IS | d</mtriple></modifiedtripleset><lex comment="s">one</lex>'
        '<lex comment="t">two</lex></entry></entries></benchmark>'
    )
    keys = {"input": "tripleset", "target": "text", "group": "source"}
    both = texts(json.dumps([entry]), "a.json", **keys), texts(xml, "a.xml", **keys)
    first, second = (read_text(dataset)[0] for dataset in both)
    assert first.equals(second)
    triples = "A & B : IN : x | y | C : IS : d"
    assert first.drop("side", "unit").rows() == [(triples, "one", "s"), (triples, "two", "t")]
    for dataset in both:
        assert read_inputs(dataset.path, dataset.format).rows() == [(triples,)]


def test_prefix_tuning_lines_need_no_header(texts):
    dataset = texts("name : A | area : B||A is in B . \n", "src1.txt", input="mr", target="ref")
    assert pairs(dataset) == [("name : A | area : B", "A is in B .")]


def test_inputs_need_no_other_column_and_none_is_dropped(texts):
    dataset = texts('FACTS\n"b, c"\na, d\n\nfacts\n', unit="author", empty="skip")
    assert read_inputs(dataset.path, dataset.format).rows() == [("b, c",), ("a, d",), ("facts",)]
    for content in ('facts\na\n""\n', "id,facts\n1,a\n2,\n"):
        with pytest.raises(InputError, match="line 3, column 'facts': the input is empty"):
            read_inputs(texts(content).path, dataset.format)


def test_empty_records_are_skipped_and_counted_on_request(texts):
    table, quality = read_text(texts("facts,note\na,\n ,b\nc,d\n", empty="skip"))
    assert (table.height, quality["records"], quality["empty_records"]) == (1, 3, 2)


BAD = [
    ("a.csv", 'facts,note\n"a\nb",c\nSECRET,\n', {}, "line 4, column 'note'.*`empty: skip`"),
    ("a.json", '[{"facts": "SECRET", "note": []}]', {}, "record 1, column 'note'.*`empty: skip`"),
    ("a.csv", "facts,note\na,SECRET\n", LABELS, "line 2, column 'note'.*`classes`"),
    ("a.csv", "id,facts,note\n,SECRET,b\n", {"unit": "id", "empty": "skip"}, "id is empty"),
    ("a.csv", "facts,notes\nSECRET,b\n", {}, "Did you mean 'notes'"),
    ("a.tsv", "fact\tnotes\nSECRET\tb\n", {}, "Did you mean 'fact'"),
    ("a.jsonl", '{"facts": "SECRET", "reply": "b"}', {}, "Choose from reply"),
    ("a.csv", "SECRET,b\nSECRET,d\n", {}, "add a header row"),
    ("a.csv", "facts,note\nSECRET,b,c\n", {}, "line 2: has 3 cells"),
    ("a.csv", 'facts,note\na,"SECRET\nb,c\n', {}, "line 2: a quoted cell is not closed"),
    ("a.csv", f"facts,note\na,{'SECRET' * 17_000}\n", {}, "line 2.*100,000"),
    ("a.csv", f"facts,note\na,{'SECRET' * 500_000}\n", {}, "line 2.*100,000"),
    ("a.csv", "facts,note\nSECRET,é\n".encode("cp1252"), {}, "UTF-8"),
    ("a.csv", "facts,note\n", {}, "no records"),
    ("a.csv", "facts,note\nSECRET,\n", {"empty": "skip"}, "every record"),
    ("a.csv.gz", "SECRET", {}, "corrupt"),
    ("a.parquet", "SECRET", {}, "corrupt"),
    ("a.jsonl", '{"facts": "a"}\n{"facts": "SECRET', {}, "line 2: is not valid JSON"),
    ("a.json", '["SECRET"]', {}, "record 1: is not an object"),
    ("a.json", '{"SECRET": [{"facts": "a", "note": "b"}]}', {}, "one object around"),
    ("a.json", json.dumps({"SECRET": OBJECTS}, indent=1), {}, "one object around"),
    ("a.tsv", 'facts\tnote\n"SECRET\ta\n\nb"\tc\n', {}, "line 2.*ambiguous"),
    ("a.json", '[{"facts": ["SECRET"], "note": "b"}]', {}, "holds a list"),
    ("a.json", '[{"facts": "SECRET\\ud83d", "note": "b"}]', {}, "half of"),
    ("a.json", '[{"tripleset": ["SECRET"]}]', {"input": "tripleset", "target": "text"}, "DART"),
    ("a.xml", '<!DOCTYPE a [<!ENTITY b "SECRET">]><a>&b;</a>', {}, "DTD"),
    ("a.xml", "<a>\n<SECRET></a>", {}, "line 2: is not well-formed"),
]


@pytest.mark.parametrize(("name", "content", "keys", "cause"), BAD, ids=[bad[3] for bad in BAD])
def test_a_bad_file_is_refused_by_name_without_being_quoted(texts, name, content, keys, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}") as refusal:
        read_text(texts(content, name, **keys))
    assert "SECRET" not in f"{refusal.value} {refusal.value.__context__}"


def test_a_numeric_label_is_read_as_spreadsheets_and_numpy_write_it(texts):
    content = "facts;y\na;1.0\nb;0,00\nc;1.000000000000000000e+00\nd;0E+00\ne;10\n"
    table, _ = read_text(texts(content, label="y", classes=[0, 1, 10]))
    assert table["label"].to_list() == [1, 0, 1, 0, 2]
