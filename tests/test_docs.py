"""The manual against the code, both ways: nothing is left out, and nothing is made up."""

import inspect
import re
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

import dplib
from dplib.cli import app
from dplib.data.kinds import KINDS, settings_class
from dplib.params.claims import Claim
from dplib.params.loading import Params
from dplib.registry import all_workloads
from tests.manual import PAGES, ROOT, anchors, listed, prose, quoted, read, rows
from tests.planted_faults import FAULTS
from tests.support.workloads import METERS

DATA_PAGES = [ROOT / "docs/reference/datasets.md", *ROOT.glob("docs/reference/*-data.md")]
SPECS = [each for s in all_workloads() for each in (s, replace(s, kinds=s.own_models))]
EXPERIMENTS = reduce(or_, (s.experiment_class(kind) for s in SPECS for kind in s.kinds))
COMMANDS = typer.main.get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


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
    [
        (EXPERIMENTS, ["docs/reference/params.md"]),
        (reduce(or_, map(settings_class, KINDS)), DATA_PAGES),
        (Claim, ["docs/reference/claims.md"]),
    ],
    ids=["experiments", "datasets", "claims"],
)
def test_every_key_is_listed_and_no_other(settings, pages):
    documented = {key for page in pages for key in listed(page, "Key")}
    known = dict(fields(settings))
    blocks = {key.rpartition(".")[0] for key in known} | {"require"}
    assert known.keys() - blocks - documented == set()
    assert documented - known.keys() == set()


def forecasters_defaults():
    """Those that it takes once its data set is known, in place of the fields' own."""
    main = {"dataset": "homes", "workload": "diffusion", "privacy": "none", "pretraining": {}}
    params = Params.model_validate({"datasets": {"homes": METERS}, "experiments": {"main": main}})
    blocks = params.experiments["main"].model, params.experiments["main"].pretraining
    return {type(block).model_fields[name]: value for block in blocks for name, value in block}


def test_a_default_that_is_listed_as_a_number_is_one_of_the_code():
    defaults, checked, taken = defaultdict(list), 0, forecasters_defaults()
    for key, field in fields(EXPERIMENTS):
        defaults[key].append(taken.get(field, field.default))
    for keys, given, _ in rows("docs/reference/params.md", "Key"):
        numbers = given.partition(";")[0].split(", ")
        if all(re.fullmatch(r"[\d.]+", number) for number in numbers):
            for key, number in zip(quoted(keys), numbers * len(quoted(keys)), strict=False):
                assert float(number) in defaults[key], key
                checked += 1
    assert checked > 60


def flags_of(command):
    """For each option, its spellings."""
    return [{*each.opts} for each in command.params if each.param_type_name == "option"]


def test_every_command_and_flag_is_listed_and_no_other():
    documented = defaultdict(set)
    for usage, *_ in rows("docs/reference/commands.md", "Command"):
        for name in re.findall(r"`dplib ([a-z-]+)", usage):
            documented[name] |= {*re.findall(r"(?<![\w-])--?[a-z][a-z-]*", usage)}
    assert documented.keys() == COMMANDS.keys()
    for name, command in COMMANDS.items():
        flags = flags_of(command)
        assert [each for each in flags if not each & documented[name]] == [], name
        assert documented[name] - set().union(*flags) == set(), name


@each_page
def test_each_command_and_recipe_that_a_page_shows_exists(page):
    for name, rest in re.findall(
        r"(?:^|`)dplib ([a-z][a-z-]*)((?: [^`#\n]*)?)", read(page), re.MULTILINE
    ):
        if name not in COMMANDS and f"\ndplib {name}" in prose(page):
            continue  # a sentence that begins with the name
        known = set().union(*flags_of(COMMANDS[name]))
        assert {*re.findall(r"(?<![\w-])--[a-z][a-z-]*", rest)} <= known, name
    for recipe in re.findall(r"--recipe ([a-z][\w-]*)", read(page)):
        assert (ROOT / f"recipes/{recipe}.yaml").is_file()
    assert "pip install dplib" not in read(page)  # on PyPI that name is a stranger's


def test_the_python_api_and_the_statement_are_listed_as_they_are():
    assert listed("docs/reference/python.md", "Name") == {f"dplib.{name}" for name in dplib.__all__}
    assert listed("docs/reference/python.md", "Argument of `fit`") == {
        *inspect.signature(dplib.fit).parameters
    }
    assert listed("docs/reference/statement.md", "Key of `statement.json`") == {
        *dplib.Statement.model_fields
    }


@each_page
def test_each_link_anchor_and_path_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for path in re.findall(r"`((?:dplib|tasks|flows|tests|benchmarks)/[\w/.]*)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in re.findall(r"\]\((docs/[\w/-]+\.md)", read("README.md"))}
    assert linked == {*PAGES[1:]}


def test_the_manual_is_short_outside_the_reference_and_the_results():
    looked_up = {ROOT / "docs/results.md", *ROOT.glob("docs/reference/**/*.md")}
    assert sum(len(read(page).split()) for page in {*PAGES} - looked_up) <= 12_000


def test_the_reading_order_covers_the_privacy_code_at_about_its_size():
    seen = set()
    for names, lines, _ in rows("docs/privacy.md", "Files"):
        assert all(any(ROOT.glob(f"dplib/{name}")) for name in quoted(names)), names
        files = {file for name in quoted(names) for file in ROOT.glob(f"dplib/{name}")} - seen
        counted = sum(len(read(file).splitlines()) for file in files)
        assert int(lines.replace(",", "")) == pytest.approx(counted, rel=0.2), names
        seen |= files
    assert {*ROOT.glob("dplib/privacy/**/*.py")} - seen == {ROOT / "dplib/privacy/__init__.py"}
    assert {ROOT / "dplib" / fault.file for fault in FAULTS.values()} - seen == set()
