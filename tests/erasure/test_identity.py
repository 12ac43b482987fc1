"""The ledger loses the hashes of a unit's own records, and still knows the data by the others'."""

import io
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from dplib.ledger.budget import Cost
from dplib.params.loading import load_params
from dplib.privacy.statement import SCHEMA, Laplace
from dplib.stages.ingest import ingest
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import named_ledger
from tests.erasure.workspaces import (
    BILLS,
    EVERYONE,
    GONE,
    HOMES,
    IMAGES,
    NOTES,
    STAY,
    holders,
    labels,
)
from tests.support import stages
from tests.workspace.habits import shell

ERASE = ("erase", "main", "--unit", GONE, "--yes")
OF_ONE_UNIT = ("unit:", "row:", "record:", "text:", "week:")


def draws(unit, year, count):
    draw = random.Random(f"{unit} {year}")
    return [draw.random() for _ in range(count)]


def table(units, year):
    rows = [f"{u},{x:.6f},{y:.6f},yes\n" for u in units for x, y in [draws(u, year, 2)]]
    return {"data/a.csv": "".join(["customer,age,owed,paid\n", *rows])}


def texts(units, year):
    rows = [f"{unit},{' '.join(map(str, draws(unit, year, 5)))},yes\n" for unit in units]
    return {"data/a.csv": "".join(["customer,note,paid\n", *rows])}


def day(unit, year, start=""):
    hours = enumerate(draws(unit, year, 24))
    return "".join(f"{start}{year}-01-02 {hour:02}:00,{value:.3f}\n" for hour, value in hours)


def series(units, year):
    return {"data/a.csv": "meter,time,kwh\n" + "".join(day(u, year, f"{u},") for u in units)}


def meters(units, year):
    days = (day(f"{u}{n}", year, f"{u},m{ord(u[0])}{n},") for u in units for n in range(2))
    return {"data/a.csv": "customer,meter,time,kwh\n" + "".join(days)}


def own_files(units, year):
    return {f"data/all/{unit}.csv": f"time,kwh\n{day(unit, year)}" for unit in units}


def images(units, year):
    files = {"data/labels.csv": labels({f"{unit[0]}.png": unit for unit in units})}
    for unit in units:
        pixels = bytes(int(256 * each) for each in draws(unit, year, 64))
        Image.frombytes("L", (8, 8), pixels).save(content := io.BytesIO(), "PNG")
        files[f"data/all/{unit[0]}.png"] = content.getvalue()
    return files


TABLE = BILLS | {"numbers": {"age": [0, 99], "owed": [0, 1]}}
KINDS = {
    "table": (table, TABLE),
    "text": (texts, NOTES),
    "series": (series, HOMES | {"similar_ids": "same"}),
    "meters": (meters, HOMES | {"unit": "customer", "meter": "meter", "similar_ids": "same"}),
    "file per unit": (own_files, HOMES | {"path": "data/all", "layout": "file-per-unit"}),
    "images": (images, IMAGES | {"path": "data/all", "shape": [8, 8]}),
}


def ingested():
    stages.run(Path.cwd(), "plan", "ingest")
    return account_of(load_params(), "main")


def charge(key="schema:0"):
    cost = Cost((Laplace(epsilon=0.1, statistic=f"{SCHEMA}population"),), 0.1, 0.0)
    named_ledger().buy_schema(ingested(), key, cost, {})


def in_ledger(query="SELECT mark FROM marks"):
    with closing(sqlite3.connect(".dplib/ledger.db")) as database, database:
        return {mark for [mark] in database.execute(query) if mark.startswith(OF_ONE_UNIT)}


@pytest.mark.parametrize(("write", "keys"), KINDS.values(), ids=KINDS)
def test_the_ledger_is_left_as_if_the_unit_had_never_been_in_any_version(
    write, keys, workspace, dplib
):
    def lay_out(units, year):
        return workspace(write(units, year), keys, path=keys.get("path", "data/a.csv"))

    expected = set()
    for year in (2023, 2024):
        lay_out(STAY, year)
        expected |= {each for each in ingested().identifiers if each.startswith(OF_ONE_UNIT)}
    for year in (2023, 2024):
        folder = lay_out(EVERYONE, year)
        charge(f"schema:{year}")
        if year == 2023:
            Path(".dvc").mkdir()
            shell("git init -q && dvc add data", folder)
    assert (own := in_ledger() - expected)
    assert "ledger keeps" not in dplib(*ERASE)
    assert in_ledger() == expected
    assert holders(folder, min(own)) == []

    # An old export with its rows in another order, under another name and path.
    old = {
        name.replace("data/", "old/"): each for name, each in write(EVERYONE[::-1], 2023).items()
    }
    moved = {key: keys[key].replace("data/", "old/") for key in keys.keys() & {"path", "labels"}}
    workspace(old, keys, {"found": keys | {"path": "old/a.csv"} | moved}, path="nowhere")
    stages.run(folder, "plan")
    ingest("found")
    assert len(named_ledger().balance(account_of(load_params(), "found")).charges) == 2


def test_the_hashes_stay_if_no_other_units_would_identify_the_data(workspace, dplib):
    flat = "".join(f"{STAY[0]},2024-01-02 0{hour}:00,0.5\n" for hour in range(3))
    workspace({"data/a.csv": series([GONE], 2024)["data/a.csv"] + flat})
    charge()
    assert (before := in_ledger())
    assert "The ledger keeps some hashes" in dplib(*ERASE)
    assert in_ledger() == before


def test_the_hash_of_a_record_that_a_training_read_as_public_stays(workspace, dplib):
    workspace(table(EVERYONE, 2024), TABLE)
    charge()
    before = in_ledger()
    in_ledger("INSERT INTO sources SELECT 'a training', mark FROM marks")
    assert "The ledger keeps some hashes" in dplib(*ERASE)
    assert in_ledger() == before


def test_it_says_when_a_file_can_be_cut_but_not_read(workspace, dplib):
    workspace({"data/a.csv": f"customer,paid\n{GONE},yes\n{STAY[0]},no\n"}, TABLE)
    assert "cannot be read with the keys" in dplib(*ERASE)
    assert Path("data/a.csv").read_text() == f"customer,paid\n{STAY[0]},no\n"
