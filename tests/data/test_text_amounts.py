"""Texts whose label is a number."""

import json

import pytest

from dplib.data.kinds import parse_dataset
from dplib.data.text.reader import READER
from dplib.errors import InputError

KEYS = {"kind": "text", "input": "review", "label": "price", "public": True}
RANGE = {"numbers": {"price": [0, 2000]}}


def read(file, text, **keys):
    file.write_text(text)
    dataset = parse_dataset(KEYS | RANGE | {"path": str(file)} | keys, "params.yaml")
    table, counts = READER.read(dataset)
    READER.validate(dataset, table)
    return table, counts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'review,price\ngood,4.5\nbad,"1,234.0"\ndear,3e3\n'),
        ("a.csv", "review;price\ngood;4,5\nbad;1.234,0\ndear;3000\n"),
        ("a.csv", 'review,price\ngood,4.5\nbad,"1,234"\ndear,3000\n'),
        (
            "a.jsonl",
            "\n".join(
                json.dumps({"review": review, "price": price})
                for review, price in (("good", 4.5), ("bad", "1234"), ("dear", 3000))
            ),
        ),
    ],
)
def test_each_notation_gives_the_true_amounts_and_counts_once(tmp_path, name, text):
    table, counts = read(tmp_path / name, text)
    assert table.select("input_0", "label").rows() == [("good", 4.5), ("bad", 1234), ("dear", 3000)]
    assert (counts["records"], counts["files"], counts["clamped_numbers"]) == (3, 1, 1)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [("7318 euros", "is not a number"), ("NA", "empty: skip"), ('"7,318"', "decimal: point")],
)
def test_an_error_has_the_place_and_the_remedy_and_not_the_cell(tmp_path, cell, problem):
    with pytest.raises(InputError, match=rf"a\.csv, line 3, column 'price': .*{problem}") as error:
        read(tmp_path / "a.csv", f"review,price\ngood,4\nbad,{cell}\n")
    assert "318" not in str(error.value).replace(str(tmp_path), "")


def test_missing_amounts_may_be_skipped_and_zero_is_not_one(tmp_path):
    table, counts = read(tmp_path / "a.csv", "review,price\na,0\nb,NA\nc,\nd,inf\n", empty="skip")
    assert (table["label"].to_list(), counts["empty_records"]) == ([0], 3)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({}, "or else a range"),
        (RANGE | {"classes": [1, 2]}, "not both"),
        ({"numbers": {"price": [0, 1], "age": [0, 9]}}, "remove the others"),
    ],
)
def test_the_label_has_either_classes_or_its_range(keys, remedy):
    with pytest.raises(InputError, match=remedy):
        parse_dataset(KEYS | {"path": "a.csv"} | keys, "params.yaml")


def test_a_format_without_an_amount_is_stored_without_its_keys():
    dataset = parse_dataset(KEYS | {"path": "a.csv", "classes": [1, 2]}, "params.yaml")
    assert not dataset.format.model_dump().keys() & {"numbers", "decimal"}
