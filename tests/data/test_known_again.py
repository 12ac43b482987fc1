"""Tables and images are known again, by the ledger and in a `public_path`. Strangers are not."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

from dplib.errors import InputError
from dplib.params.loading import Params
from dplib.stages import ingest
from dplib.stages.public import check_public
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.paths import out

PRIVATE = {"classes": ["no", "yes"], "population": 400, "budget": {"epsilon": 1, "delta": 1e-5}}
NUMBERS = {"age": [18, 90], "days": [0, 400]}
CATEGORIES = {"ward": [*"abcde"], "diet": [*"vwxyz"], "sex": ["f", "m"]}
MIXED = PRIVATE | {"kind": "table", "label": "ill", "numbers": NUMBERS, "categories": CATEGORIES}
COARSE = MIXED | {"numbers": {}, "categories": {"ward": [*"abcde"], "diet": [*"vwxyz"]}}
FINE = MIXED | {"numbers": {"dose": [0, 1], "cost": [0, 1]}}
NUMBERED = COARSE | {"row_numbers": "id"}
TABLES = {"mixed": MIXED, "coarse": NUMBERED, "coarse-ids": COARSE | {"unit": "id"}}
IMAGES = PRIVATE | {"kind": "images", "shape": [8, 8, 3]}
every_table = pytest.mark.parametrize("keys", TABLES.values(), ids=TABLES)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ingested(monkeypatch):
    def ingested(**datasets):
        run = {"dataset": next(iter(datasets)), "workload": "classification", "privacy": "none"}
        params = Params.model_validate({"datasets": datasets, "experiments": {"main": run}})
        monkeypatch.setattr(ingest, "planned", lambda: params)
        for name in datasets:
            ingest.ingest(name)
        return params

    return ingested


@pytest.fixture
def are_tied(ingested):
    """Whether the ledger, having seen only the first, takes the second for the same data."""

    def are_tied(first, second):
        ledger = named_ledger()
        ledger.declare(account_of(ingested(first=first), "first"))
        return ledger.knows_as_private(account_of(ingested(second=second), "second").identifiers)

    return are_tied


def patients(seed, count=400, first_id=1):
    draw = np.random.default_rng(seed)
    columns = {"id": np.arange(count) + first_id}
    columns |= {name: draw.integers(*ends, count) for name, ends in NUMBERS.items()}
    columns |= {name: draw.choice(values, count) for name, values in CATEGORIES.items()}
    columns |= {name: draw.random(count).round(7) for name in ("dose", "cost")}
    return pl.DataFrame(columns | {"ill": draw.choice(["no", "yes"], count, p=[0.9, 0.1])})


def saved(rows, name, **options):
    rows.write_csv(name, **options)
    return {"path": name}


def shuffled(rows):
    return rows.sample(fraction=1, shuffle=True, seed=0)


def without(keys, column):
    kept = {name: each for name, each in keys["categories"].items() if name != column}
    return keys | {"categories": kept}


@every_table
@pytest.mark.parametrize("change", ["spelling", "column", "declaration"])
def test_a_table_that_is_exported_again_keeps_its_budget(are_tied, keys, change):
    rows, again = shuffled(patients(0)).drop("cost"), keys
    if change == "column":
        rows, again = rows.drop("diet"), without(keys, "diet")
    elif change == "declaration":
        lists = {name.upper(): each[::-1] for name, each in keys["categories"].items()}
        again = keys | {"categories": lists, "classes": ["yes", "no"]}
    export = saved(rows.select(rows.columns[::-1]), "b.tsv", separator="\t")
    assert are_tied(keys | saved(patients(0), "a.csv"), again | export)


@pytest.mark.parametrize("keys", [MIXED, TABLES["coarse-ids"]], ids=["mixed", "coarse-ids"])
def test_a_table_keeps_its_budget_with_more_rows_and_a_column_less(are_tied, keys):
    rows = shuffled(pl.concat([patients(0)[20:], patients(1, 60, 401)])).drop("diet")
    assert are_tied(
        keys | saved(patients(0), "a.csv"), without(keys, "diet") | saved(rows, "b.csv")
    )


@every_table
def test_strangers_with_common_rows_and_ids_have_their_own_budget(are_tied, keys):
    assert not are_tied(keys | saved(patients(0), "a.csv"), keys | saved(patients(1), "b.csv"))


@pytest.mark.parametrize(
    ("keys", "leak", "cause"),
    [
        (MIXED | {"unit": "id"}, patients(2, 1), "has ids"),
        (FINE, patients(0)[7].with_columns(id=pl.lit(0, pl.Int64)), "shares records"),
    ],
    ids=["id", "row"],
)
def test_one_private_row_or_id_among_public_rows_is_refused(ingested, keys, leak, cause):
    keys = keys | saved(patients(0), "a.csv") | {"public_path": "public"}
    Path("public").mkdir()
    saved(patients(1, 100).drop("id"), "public/unnamed.csv")
    saved(patients(3, 100, 1000), "public/named.csv")
    check_public(ingested(a=keys), "a")
    saved(pl.concat([patients(3, 100, 1000), leak]), "public/named.csv")
    with pytest.raises(InputError, match=cause):
        check_public(ingested(a=keys), "a")


def test_rows_of_a_private_table_with_other_columns_are_refused(ingested):
    saved(shuffled(patients(0))[:60], "public.csv")
    own = without(MIXED, "diet") | saved(patients(1), "b.csv") | {"public_path": "public.csv"}
    with pytest.raises(InputError, match="shares records with the private data set a"):
        check_public(ingested(a=MIXED | saved(patients(0), "a.csv"), b=own), "b")


def test_strangers_rows_of_categories_may_be_public(ingested):
    saved(patients(1), "public.csv")
    keys = NUMBERED | saved(patients(0), "a.csv") | {"public_path": "public.csv"}
    check_public(ingested(a=keys), "a")


def pictures(folder, seed, side=8):
    draw = np.random.default_rng(seed)
    Path(folder, "no").mkdir(parents=True, exist_ok=True)
    for number in range(6):
        pixels = draw.integers(256, size=(side, side, 3), dtype=np.uint8) * bool(number)
        Image.fromarray(pixels).save(f"{folder}/no/{number}.png")
    return {"path": folder}


@pytest.mark.parametrize("path", ["./data/x/", "data/x/*/[1-3].png", "link"])
def test_a_folder_keeps_its_budget_when_its_images_are_resized(ingested, path):
    before = account_of(ingested(a=IMAGES | pictures("data/x", 0)), "a")
    Path("link").symlink_to("data/x")
    pictures("data/x", 1, side=4)
    after = account_of(ingested(b=IMAGES | {"path": path, "shape": [4, 4]}), "b")
    assert before.declared & after.declared


def test_a_part_of_the_images_is_known_in_grey_and_other_images_are_not(are_tied):
    first = IMAGES | pictures("x", 0)
    assert not are_tied(first, IMAGES | pictures("y", 1))  # though both have a blank one
    Path("z/yes").mkdir(parents=True)
    shutil.copy("x/no/3.png", "z/yes/a.png")
    named_ledger().store.path.unlink()
    assert are_tied(first, IMAGES | {"path": "z", "shape": [8, 8]})


def test_the_parts_of_one_archive_have_their_own_budgets(are_tied):
    pictures("all/a", 0), pictures("all/b", 1)
    shutil.make_archive("all", "zip", "all")
    assert not are_tied(IMAGES | {"path": "all.zip/a"}, IMAGES | {"path": "all.zip/b"})


@pytest.mark.parametrize("path", ["./x/", "x/no/1.*", "test", "copy"])
def test_private_images_are_refused_as_public_however_small(ingested, path):
    keys = IMAGES | pictures("x", 0, 2) | {"shape": [2, 2], "test_path": "test"}
    pictures("test", 1, 2), shutil.copytree("x", "copy")
    with pytest.raises(InputError, match="has a file of the private data set a"):
        check_public(ingested(a=keys | {"public_path": path}), "a")


@pytest.mark.parametrize("path", ["./x/", "x/*", "x/**/*", "y/../x"])
def test_a_path_is_marked_as_written_and_in_one_spelling(ingested, path):
    Path("y").mkdir()
    pictures("x", 0)
    params = ingested(a=IMAGES | {"path": path})
    (out("ingest", "a") / "marks.json").write_text(json.dumps([]))
    assert {mark.partition("@")[0] for mark in account_of(params, "a").declared} == {
        "name:a",
        f"path:{path}",
        "path:x",
    }
