"""The manual against the code, both ways: nothing is left out, and nothing is made up."""

import inspect
import re
from collections import defaultdict
from typing import get_args

import pytest
from pydantic import BaseModel

import dplib
from dplib.params.loading import AnyExperiment
from tests.manual import listed, quoted, rows


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for part in get_args(annotation) for model in models_in(part)]


def fields(annotation, prefix=""):
    """Each key of the settings, however deep, with its field."""
    for model in models_in(annotation):
        for name, field in model.model_fields.items():
            yield prefix + name, field
            inner = ".METRIC." if name == "require" else "."
            yield from fields(field.annotation, prefix + name + inner)


@pytest.mark.parametrize(
    ("settings", "pages"),
    [(AnyExperiment, ["docs/params.md"])],
    ids=["experiments"],
)
def test_every_key_is_listed_and_no_other(settings, pages):
    documented = {key for page in pages for key in listed(page, "Key")}
    known = dict(fields(settings))
    blocks = {key.rpartition(".")[0] for key in known} | {"require"}
    assert known.keys() - blocks - documented == set()
    assert documented - known.keys() == set()


def test_a_default_that_is_listed_as_a_number_is_one_of_the_code():
    defaults, checked = defaultdict(list), 0
    for key, field in fields(AnyExperiment):
        defaults[key].append(field.default)
    for keys, given, _ in rows("docs/params.md", "Key"):
        numbers = given.partition(";")[0].split(", ")
        if all(re.fullmatch(r"[\d.]+", number) for number in numbers):
            for key, number in zip(quoted(keys), numbers * len(quoted(keys)), strict=False):
                assert float(number) in defaults[key], key
                checked += 1
    assert checked > 60


def test_the_python_api_and_the_statement_are_listed_as_they_are():
    assert listed("docs/python.md", "Name") == {f"dplib.{name}" for name in dplib.__all__}
    assert listed("docs/python.md", "Argument of `fit`") == {
        *inspect.signature(dplib.fit).parameters
    }
    assert listed("docs/privacy.md", "Key of `statement.json`") == {*dplib.Statement.model_fields}
