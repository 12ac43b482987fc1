import csv
import json
import lzma
import re
from pathlib import Path

import polars as pl
import pytest
from ruamel.yaml import YAML

from dplib.data.records import digest_records
from dplib.data.table.config import TableDataset, TableFormat
from dplib.data.table.reader import read_inputs
from dplib.errors import InputError
from tests.support.readers import ingest, splits_of

KEYS = {
    "numbers": {"load": [0, 2000], "age": [18, 90]},
    "categories": {"tariff": ["Flat", "Timed"]},
    "label": "paid",
    "classes": ["no", "yes"],
}
COLUMNS = ["id", "age", "load", "tariff", "paid"]
HEADER = ",".join(COLUMNS) + "\n"
BODY = "007,30,1500.5,Flat,yes\n7,95,,Timed,no\n8,17,0.25,,yes\n"
EXPECTED = [(30, 1500.5, 0, 1), (90, None, 1, 0), (18, 0.25, None, 1)]
CONTENT = ["number:age", "number:load", "category:tariff", "label"]


@pytest.fixture
def table(tmp_path):
    def table(content, name="bills.csv", **keys):
        if content is not None:
            (tmp_path / name).write_text(content)
        return TableDataset(kind="table", path=str(tmp_path / name), public=True, **KEYS | keys)

    return table


def many(count):
    return [f"u{i // 2},{20 + i},{3 * i},Flat,{'yes' if i % 3 else 'no'}\n" for i in range(count)]


def test_cells_become_declared_numbers_and_indices(table):
    rows, counts = ingest(table(HEADER + BODY, unit="id", group="tariff", similar_ids="different"))
    assert rows.columns == ["side", "unit", *CONTENT, "group:tariff"]
    assert rows.select(CONTENT).rows() == EXPECTED
    assert rows.select("unit", "group:tariff").rows() == [
        ("007", "Flat"),
        ("7", "Timed"),
        ("8", ""),
    ]
    assert (counts["rows"], counts["clamped_numbers"], counts["missing_cells"]) == (3, 2, 2)


@pytest.mark.parametrize("header", [HEADER, ""])
@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeffBills, 2024\n\n" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Bills;;;;\n" + text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", " \t ").upper(),
        lambda text: text.replace(",,T", ",?,T").replace(",,y", ",Null,y").replace("\n", ",\n"),
        lambda text: text.replace(",,", ",NA,").replace("1500.5", '"1,500.5"'),
        lambda text: text.replace("yes\n", "yes.\n").replace("Flat", "Flat.").replace(",", ", "),
    ],
)
def test_other_spellings_read_like_the_clean_file(table, header, respell):
    rows, _ = ingest(table(respell(header + BODY), columns=COLUMNS))
    assert rows.select(CONTENT).rows() == EXPECTED


def test_a_doubtful_comma_follows_the_other_numbers_or_is_refused(table):
    doubtful = HEADER + '1,30,"1,500",Flat,yes\n'
    assert ingest(table(doubtful + "2,30,0.5,Flat,no"))[0]["number:load"][0] == 1500
    assert ingest(table(doubtful, decimal="comma"))[0]["number:load"][0] == 1.5
    with pytest.raises(InputError, match=r"line 2, column 'load'.*ambiguous"):
        ingest(table(doubtful))


def test_typed_files_keep_their_numbers_whatever_the_decimal_mark(table, tmp_path):
    records = [
        {"age": 30, "load": 1.234, "tariff": 2.0, "paid": True},
        {"age": None, "load": float("inf"), "tariff": float("nan"), "paid": False},
    ]
    pl.DataFrame(records).write_parquet(tmp_path / "bills.parquet")
    keys = {"categories": {"tariff": [1, 2]}, "classes": [False, True], "decimal": "comma"}
    for content, name in ((json.dumps(records), "bills.json"), (None, "bills.parquet")):
        rows, _ = ingest(table(content, name, **keys))
        assert rows.select(CONTENT).rows() == [(30, 1.234, 1, 1), (None, None, None, 0)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("x,30,1,secret,yes", "line 5, column 'tariff'.*`undeclared: missing`"),
        ("x,30,1,Flat,secret", "line 5, column 'paid'.*`classes`"),
        ("x,30,1,Flat,?", "line 5, column 'paid'.*`empty: skip`"),
        ("x,secret,1,Flat,yes", "line 5, column 'age': is not a number"),
        (",30,1,Flat,yes", "line 5, column 'id'.*id is empty"),
        ("x,30,1,5,Flat,secret", "line 5: has 6 cells"),
    ],
)
def test_a_bad_cell_is_located_and_not_quoted(table, row, message):
    dataset = table(HEADER + BODY + row, unit="id")
    with pytest.raises(InputError, match=f"bills.csv, {message}") as caught:
        ingest(dataset)
    assert "secret" not in str(caught.value).replace(dataset.path, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("30,1,Flat,yes\n" + BODY, "line 1: has 4 cells, but should have 5"),
        ("30,1,Flat,yes\n", "neither a header nor rows of 5 cells"),
        (HEADER.replace("load", "lode") + BODY, "Did you mean 'lode'"),
        (HEADER, "has no records"),
    ],
)
def test_a_file_that_does_not_fit_its_columns_is_refused(table, content, message):
    with pytest.raises(InputError, match=message):
        ingest(table(content, columns=COLUMNS))


def test_keys_allow_undeclared_categories_and_empty_labels(table):
    content = HEADER + "1,30,1,other,yes\n2,30,1,None,no\n3,30,1,Flat,\n"
    keys = {"categories": {"tariff": ["Flat", "None"]}, "undeclared": "missing", "empty": "skip"}
    rows, counts = ingest(table(content, **keys))
    assert rows["category:tariff"].to_list() == [None, 1]
    assert counts["undeclared_categories"] == counts["unlabelled_records"] == 1


@pytest.mark.parametrize("header", ["id,age,load,tariff\n", ""])
def test_inputs_need_no_label_and_keep_every_row_in_order(table, header):
    dataset = table(header + "1,,,\nb,40,2,Timed\nb,40,2,Timed\n", columns=COLUMNS)
    inputs = read_inputs(dataset.path, dataset.format)
    assert inputs.rows() == [(None, None, None), (40, 2, 1), (40, 2, 1)]


@pytest.mark.parametrize("unit", ["id", None])
def test_only_the_records_themselves_decide_sides_and_digests(table, unit):
    def splits(lines, **keys):
        dataset = table(HEADER + "".join(lines), unit=unit, **keys)
        return splits_of(dataset)

    first, fewer = splits(many(40)), splits(many(38))
    reordered = {"numbers": dict(reversed(KEYS["numbers"].items())), "group": ["tariff", "paid"]}
    for name, side in splits(many(40)[::-1], **reordered).items():
        assert digest_records(side, "table") == digest_records(first[name], "table")
        assert set(fewer[name].rows()) <= set(first[name].rows())


def split_tariffs(table, content, name="bills.csv"):
    dataset = table(content, name, numbers={})
    return splits_of(dataset)


def test_rows_of_categories_are_split_by_all_their_cells(table, tmp_path, capsys):
    rows = pl.read_csv((HEADER + "".join(many(200))).encode())
    whole = split_tariffs(table, rows.write_csv())
    assert 25 < whole["test"].height < 55
    assert whole["test"]["label"].n_unique() == whole["train"]["label"].n_unique() == 2
    assert "warning" not in capsys.readouterr().err
    # Neither a row index without a name, nor a key that only another record has, moves a row.
    fewer = rows[5:].reverse().with_row_index("").write_csv(separator=";")
    more = rows.write_ndjson() + json.dumps({"tariff": "Flat", "paid": "no", "notes": [1]})
    rows.select(rows.columns[::-1]).write_parquet(tmp_path / "bills.parquet")
    for name, side in whole.items():
        assert set(split_tariffs(table, fewer)[name].rows()) <= set(side.rows())
        assert set(split_tariffs(table, more, "bills.jsonl")[name].rows()) >= set(side.rows())
        assert split_tariffs(table, None, "bills.parquet")[name].equals(side)


def test_the_split_of_a_table_of_categories_never_changes_again(table):
    """Another digest would train every such table again, at its owner's cost."""
    rows = (f"v{i},{['Flat', 'Timed'][i % 2]},{['no', 'yes'][i % 3 > 0]}\n" for i in range(40))
    trained = split_tariffs(table, "visit,tariff,paid\n" + "".join(rows))["train"]
    assert digest_records(trained, "table").startswith("8f6d89f9e414e9110b7c171148f27462")


def test_few_distinct_rows_are_warned_of(table, capsys):
    split_tariffs(table, HEADER + "".join(many(30) * 10))
    assert re.search("warning: .*`unit`.*`test_path`", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("number:age", 91.0, "number:age fails declared"),
        ("number:age", float("nan"), "number:age fails declared"),
        ("category:tariff", 2, "category:tariff fails declared"),
        ("number:load", None, "'load' has no usable value"),
    ],
)
def test_validation_refuses_what_was_not_declared(table, column, value, message):
    dataset = table(HEADER + BODY)
    rows, _ = ingest(dataset)
    with pytest.raises(InputError, match=message):
        splits_of(dataset, rows.with_columns(pl.lit(value, rows[column].dtype).alias(column)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"numbers": {"age": [90, 18]}}, "least value first"),
        ({"numbers": {"age": None}}, "never read from the data"),
        ({"categories": {"tariff": ["flat", "Flat"]}}, "each once"),
        ({"numbers": {}, "categories": {}}, "columns to learn from"),
        ({"label": "tariff"}, "different columns"),
        ({"label": "age"}, "either list the label's values in `classes` or"),
        ({"columns": ["age", "load", "paid"]}, "lacks 'tariff'"),
    ],
)
def test_a_bad_declaration_is_explained(keys, message):
    with pytest.raises(ValueError, match=message):
        TableFormat(**KEYS | keys)


def test_adult_agrees_with_the_standard_library(real_data):
    recipe = YAML(typ="safe").load(Path(__file__).parents[2] / "recipes/adult.yaml")
    files = {"path": "adult.data.xz", "test_path": "adult.test.xz"}
    paths = {key: str(real_data / "adult" / name) for key, name in files.items()}
    dataset = TableDataset(**recipe["datasets"]["adult"] | paths)
    splits = splits_of(dataset)
    for side, published in (("train", (32_561, 7_841, 2_399)), ("test", (16_281, 3_846, 1_221))):
        rows = splits[side]
        assert (
            rows.height,
            rows["label"].sum(),
            rows.height - rows.drop_nulls().height,
        ) == published
    with lzma.open(paths["path"], "rt") as file:
        plain = [*csv.DictReader(file, dataset.columns, skipinitialspace=True)]
    ours = splits["train"].select("number:age", "category:race", "group:sex").rows()
    races = dataset.categories["race"]
    assert sorted(ours) == sorted((int(r["age"]), races.index(r["race"]), r["sex"]) for r in plain)
