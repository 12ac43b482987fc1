"""`public_path` through the real stages: what it retrains, and what it may not hold."""

import gzip
import random
import shutil
from contextlib import chdir
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from dplib.data.simulated import samples
from dplib.data.simulated.samples import simulate_notes
from dplib.errors import InputError
from dplib.stages.plan import planned
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from tests.support import stages
from tests.support.workloads import METERS, NOTES, write_csv

PRIVACY = {"epsilon": 1, "delta": 1e-6}
PUBLIC = {"public_path": "data/public.csv"}


def readings(prefix, seed, units=12):
    draw, start = np.random.default_rng(seed), datetime(2024, 1, 1)
    return [
        [f"SECRET-{prefix}{unit}", str(start + timedelta(hours=hour)), f"{draw.random():.3f}"]
        for unit in range(units)
        for hour in range(120)
    ]


def notes(prefix, seed, units=150):
    return [[*record] for record in simulate_notes(units, seed, f"SECRET-{prefix}")]


class Workspace:
    """Private records, and a public file of other people's, of one kind."""

    def __init__(self, folder, dataset, workload, header, simulate):
        self.folder, self.dataset, self.workload = folder, dataset, workload
        self.header, self.simulate, self.rows = header, simulate, simulate("a", 0)
        self.write("records.csv", self.rows)
        self.write("public.csv", simulate("p", 1))

    def write(self, name, rows):
        write_csv(self.folder / "data" / name, rows, self.header)

    def prepare(self, experiments=None, **datasets):
        base = {"dataset": next(iter(datasets)), "workload": self.workload, "privacy": PRIVACY}
        params = {
            "datasets": {name: self.dataset | keys for name, keys in datasets.items()},
            "experiments": {k: base | v for k, v in (experiments or {"main": {}}).items()},
        }
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        stages.prepare(self.folder, params)
        return stages.contents(self.folder / "out")

    def refuses(self, cause, **datasets):
        with pytest.raises(InputError, match=f"{cause}.*dp_clac") as refusal:
            self.prepare(**datasets)
        assert "SECRET" not in str(refusal.value)
        assert not (self.folder / "out/fingerprint").exists()

    def account(self, name):
        with chdir(self.folder):
            return account_of(planned(), name)

    def declare(self, name):
        with chdir(self.folder):
            open_ledger(planned()).declare(self.account(name))


@pytest.fixture
def series(tmp_path):
    return Workspace(tmp_path, METERS, "diffusion", "meter,time,kwh", readings)


@pytest.fixture
def text(tmp_path):
    return Workspace(tmp_path, NOTES, "generation", "author,facts,note,urgency", notes)


@pytest.fixture(params=["series", "text"])
def space(request):
    return request.getfixturevalue(request.param)


def changed(before, after, *folders):
    names = (name for name in before.keys() | after.keys() if name.startswith(folders))
    return {name for name in names if before.get(name) != after.get(name)}


def test_a_new_public_file_retrains_only_those_that_read_it(space):
    arms = {
        "lac": {"training": {"clip_norm": "auto"}},
        "clac": {"training": {"clip_norm": "auto", "threshold": "dp_clac"}},
        "fixed": {},
    }
    without, first = space.prepare(arms, a={}), space.prepare(arms, a=PUBLIC)
    space.write("public.csv", space.simulate("p", 2))
    second = space.prepare(arms, a=PUBLIC)
    expected = {"fingerprint/lac/train.json", *(f"fingerprint/{arm}/public.json" for arm in arms)}
    watched = ("fingerprint/", "plan/train/", "ingest/a/marks.json")
    assert changed(without, first, *watched) == changed(first, second, *watched) == expected
    assert changed(without, first, "plan/fingerprint.json")


def test_the_number_of_public_records_reruns_no_ingest(text):
    first, second = (
        text.prepare(a={"public": True, "budget": None, "public_records": n}) for n in (20, 40)
    )
    assert changed(first, second, "plan/ingest", "plan/validate") == {"plan/validate/a.json"}
    assert changed(first, second, "fingerprint/main/train.json")


def test_public_readings_are_a_side_of_their_own_and_need_no_group(series):
    rows = [[*row, "urban"] for row in series.rows]
    write_csv(series.folder / "data/records.csv", rows, "meter,time,kwh,area")
    series.prepare(a=PUBLIC | {"group": "area"})
    train, public = (
        pl.read_parquet(series.folder / f"out/validate/a/{side}.parquet")
        for side in ("train", "public")
    )
    assert public.schema == train.schema
    written = [(id, datetime.fromisoformat(at), float(x), "") for id, at, x in readings("p", 1)]
    assert public.rows() == sorted(written)


@pytest.mark.parametrize("rows", [[], [["p", "2024-01-01 00:00", ""]], None])
def test_an_unusable_file_of_public_readings_is_named(series, rows):
    file = series.folder / "data/public.csv"
    file.unlink() if rows is None else series.write(file.name, rows)
    with pytest.raises(InputError, match=r"public_path|public\.csv"):
        series.prepare(a=PUBLIC)


def test_a_shared_public_file_ties_no_budgets(space):
    space.write("other.csv", space.simulate("b", 3))
    datasets = {"a": PUBLIC, "b": PUBLIC | {"path": "data/other.csv"}}
    space.prepare(**datasets)
    assert not space.account("a").identifiers & space.account("b").identifiers
    space.declare("a")
    space.prepare(**datasets)


@pytest.mark.parametrize("path", ["data/records.csv", "data/*.csv", "link.csv", "copy.csv"])
def test_a_private_file_is_refused(space, path):
    # Outside data/, where a link to a file is refused whatever it leads to.
    (space.folder / "link.csv").symlink_to("data/records.csv")
    shutil.copy(space.folder / "data/records.csv", space.folder / "copy.csv")
    space.refuses("has a file of the private data set a", a={"public_path": path})


def test_a_public_file_inside_the_private_folder_is_refused(space):
    space.refuses("has a file", a=PUBLIC | {"path": "data"})


def test_the_test_file_is_private_too(text):
    text.refuses("has a file", a=PUBLIC | {"test_path": "data/public.csv"})


def test_a_copy_that_was_saved_again_is_refused(space):
    content = (space.folder / "data/records.csv").read_text().replace(",", "\t").upper()
    (space.folder / "data/public.tsv.gz").write_bytes(gzip.compress(content.encode()))
    space.refuses("shares records", a={"public_path": "data/public.tsv.gz"})


@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_shuffled_part_under_other_ids_is_refused(space, owner):
    other = space.simulate("b", 3)
    space.write("other.csv", other)
    part = [[f"x{id}", *rest] for id, *rest in (space.rows if owner == "a" else other)[30:90]]
    space.write("public.csv", random.Random(0).sample(part, len(part)))
    space.refuses(f"shares records with .* {owner}", a=PUBLIC, b={"path": "data/other.csv"})


def test_later_records_of_a_private_unit_are_refused(space):
    space.write("public.csv", [*space.simulate("p", 1), *space.simulate("a", 4, units=1)])
    space.refuses("has ids", a=PUBLIC)


def test_data_that_only_the_ledger_knows_is_refused_while_it_has_a_budget(space):
    space.prepare(old={})
    space.declare("old")
    space.write("public.csv", space.rows[:240])
    space.write("other.csv", space.simulate("b", 3))
    new = PUBLIC | {"path": "data/other.csv"}
    space.refuses("in the ledger", new=new)

    space.prepare(old={"public": True, "budget": None})
    space.declare("old")
    space.prepare(new=new)


def test_one_long_private_text_is_refused_and_a_few_short_ones_are_not(text):
    def rows(word):
        common = [[f"{word}{n}", "hello", f"thanks {n}", "low"] for n in range(8)]
        own = [[f"{word}{n}", "hello", f"{word} {n}", "low"] for n in range(40)]
        return [*own, *common]

    letter = [
        "SECRET",
        "hello",
        "a long letter that nobody else would write in quite this way.",
        "",
    ]
    text.write("records.csv", [*rows("gas"), letter])
    text.write("public.csv", rows("water"))
    text.prepare(a=PUBLIC)
    rows = [row[1:3] for row in [*rows("water"), letter]]
    write_csv(text.folder / "data/public.csv", rows, "facts,note")
    text.refuses("shares records", a=PUBLIC)


def test_the_public_sample_passes_and_both_uses_of_the_notes_share_a_budget(text):
    (text.folder / "data/homes.csv.gz").touch()
    samples.write_samples(text.folder / "data")
    writing = {"path": "data/notes.csv.gz"}
    labels = {"input": "note", "target": None, "label": "urgency", "classes": ["low", "high"]}
    datasets = {"a": writing, "b": writing | labels | {"public_path": "data/public-notes.csv.gz"}}
    text.prepare(**datasets)
    assert text.account("a").identifiers == text.account("b").identifiers
    text.declare("a")
    text.prepare(**datasets)
