"""What a request reaches, what it leaves, and the list that it keeps."""

import io
import json
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
from dvc.fs import localfs
from dvc.rwlock import rwlock
from filelock import FileLock

from dplib.erasure import data_files, request
from tests.erasure.workspaces import (
    BILLS,
    EVERYONE,
    GONE,
    HOMES,
    NOTES,
    STAY,
    TIMES,
    WIDE,
    bills,
    holders,
    readings,
    wide,
)
from tests.support import stages

ERASE = ("erase", "main", "--unit", GONE, "--yes")
FILE = {"data/a.csv": readings(EVERYONE)}


@pytest.fixture
def units(dplib):
    return lambda name="main": json.loads(dplib("inspect", name, "--json"))["units"]


def test_without_consent_it_says_what_it_would_do_and_changes_nothing(workspace, dplib, units):
    folder = workspace(FILE)
    assert "remove 3 rows from data/a.csv" in dplib(*ERASE[:-1], fails=True)
    assert (folder / "data/a.csv").read_text() == readings(EVERYONE)
    assert units() == 3


def test_test_files_groups_and_older_exports_lose_it_and_public_records_do_not(workspace, dplib):
    def groups(units):
        return "".join(["customer,region\n", *(f"{unit},north\n" for unit in units)])

    files = dict.fromkeys(["data/a.csv", "data/test.csv", "data/old/2023.csv"], bills(EVERYONE))
    files["exports/raw.csv"] = bills(EVERYONE)
    (answers := Path("answers.csv")).write_text(f"label,unit\nyes,{GONE}\nno,{STAY[0]}\n")
    kept = {"data/public.csv": bills(EVERYONE), "notes.txt": f"{GONE.upper()} rang"}
    keys = {"test_path": "data/test.csv", "public_path": "data/public.csv"}
    keys |= {"group": "region", "group_path": "data/groups.csv"}
    folder = workspace(files | kept | {"data/groups.csv": groups(EVERYONE)}, BILLS, **keys)
    assert "still mentioned in notes.txt, data/public.csv" in dplib(*ERASE)
    assert {(folder / name).read_text() for name in files} == {bills(STAY)}
    assert (folder / "data/groups.csv").read_text() == groups(STAY)
    assert answers.read_text() == f"label,unit\nno,{STAY[0]}\n"
    assert holders(folder) == [*kept]


OPEN = {key: BILLS[key] for key in BILLS.keys() - {"budget"}} | {"public": True}


@pytest.mark.parametrize("public_path", [None, "data/open.csv"])
def test_a_public_data_set_keeps_a_stranger_with_the_same_id(public_path, workspace, dplib, units):
    public = bills([GONE, "plum-3003"])
    others = {"open": OPEN | {"path": "data/open.csv"}}
    files = {"data/a.csv": bills(EVERYONE), "data/downloads/open.csv": public}
    folder = workspace(files, BILLS, others, public_path=public_path)
    Path("data/open.csv").symlink_to("downloads/open.csv")
    assert "from main, dplib will" in dplib(*ERASE)
    assert (folder / "data/a.csv").read_text() == bills(STAY)
    assert ((folder / "data/open.csv").read_text(), units("open")) == (public, 2)

    printed = dplib("erase", "open", "--unit", GONE, "--yes")
    assert ("are also under a `public_path`" in printed) == bool(public_path)
    left = public if public_path else bills(["plum-3003"])
    assert ((folder / "data/open.csv").read_text(), units("open")) == (left, 1)


@pytest.mark.parametrize(
    ("keys", "own", "other"),
    [
        (BILLS, bills("678"), "customer,height,paid\n6,1,yes\n7,2,no\n"),
        (NOTES, "customer,note,paid\n6,a,no\n7,b,no\n", bills("678")),
        (WIDE, wide("678"), "time,6,7\n2024-01-01,1,2\n"),
    ],
    ids=["table", "text", "column per unit"],
)
def test_a_short_id_stays_in_a_table_without_the_inputs(keys, own, other, workspace, dplib):
    folder = workspace({"data/a.csv": own, "data/other_study.csv": other}, keys)
    dplib("erase", "main", "--unit", "7", "--yes")
    assert "7" not in (folder / "data/a.csv").read_text()
    assert (folder / "data/other_study.csv").read_text() == other


@pytest.mark.parametrize(
    ("rule", "written", "left"),
    [
        (None, ["0042", "43"], ["43"]),
        ("same", ["42.0", "'042", " 42 ", "420"], ["420"]),
        ("different", ["42", "042"], ["042"]),
    ],
)
def test_ids_are_matched_as_ingest_matches_them(rule, written, left, workspace, dplib, units):
    folder = workspace({"data/a.csv": readings(written)}, similar_ids=rule)
    dplib("erase", "main", "--unit", "42", "--yes")
    assert (folder / "data/a.csv").read_text() == readings(left)
    workspace({"data/a.csv": readings(written)}, similar_ids=rule)
    assert units() == 1


@pytest.mark.parametrize(
    ("id", "flags", "reaches"), [(GONE, [], True), (GONE, ["--only"], False), ("7", [], False)]
)
def test_another_data_set_counts_unless_its_ids_may_be_strangers(
    id, flags, reaches, workspace, dplib
):
    others = {
        "twin": HOMES | {"path": "data/a.csv", "frequency": "1d"},
        "bills": BILLS | {"path": "data/b.csv", "unit": "Meter"},
        "wards": BILLS | {"path": "data/c.csv"},
    }
    table = bills([id, *STAY])
    files = {"data/a.csv": readings([id, *STAY]), "data/b.csv": table.replace("customer", "Meter")}
    folder = workspace(files | {"data/c.csv": table}, others=others)
    printed = dplib("erase", "main", "--unit", id, "--yes", *flags)
    assert "from main, twin" in printed
    assert (f"{id}," not in (folder / "data/b.csv").read_text()) == reaches
    assert ("also run `dplib erase bills" in printed) != reaches
    assert (folder / "data/c.csv").read_text() == table


def test_a_later_export_is_read_as_if_it_lacked_the_unit_and_can_be_cleaned(
    workspace, dplib, capsys
):
    def ingested():
        stages.run(folder, "plan", "ingest")
        return stages.contents(folder / "out/ingest/main")["records.parquet"]

    folder = workspace({"data/a.csv": readings(STAY)})
    assert "in none of the files" in dplib(*ERASE)
    expected = ingested()
    assert "dplib erase" not in capsys.readouterr().err
    workspace({"data/a.csv": readings([*STAY, GONE.upper()])})
    assert ingested() == expected
    assert "run `dplib erase main`" in capsys.readouterr().err
    assert GONE not in dplib("erase", "main", "--yes").lower()
    assert holders(folder) == []


def test_forecasts_lose_even_a_short_id_and_keep_the_others(workspace, dplib):
    def forecasts(units):
        return "".join(["unit,time,mean\n", *(f"{unit},2024-01-02,7\n" for unit in units)])

    folder = workspace({"data/a.csv": readings("678"), "out/predict/main/a.csv": forecasts("678")})
    dplib("erase", "main", "--unit", "7", "--yes")
    assert (folder / "out/predict/main/a.csv").read_text() == forecasts("68")


def test_no_file_but_the_ledger_lets_anyone_test_an_id(workspace, dplib, user_home):
    folder = workspace(FILE)
    dplib(*ERASE)
    stages.run(folder, "plan")
    hashes = stages.contents(folder)["out/plan/ingest/main.json"], Path("dplib.json").read_bytes()
    assert holders(user_home) == holders(user_home, sha256(GONE.encode()).hexdigest()[:16]) == []
    # The same request under another key leaves nothing alike.
    shutil.rmtree(user_home)
    Path("dplib.json").unlink()
    dplib(*ERASE)
    stages.run(folder, "plan")
    assert stages.contents(folder)["out/plan/ingest/main.json"] not in hashes


def test_the_list_follows_clones_renames_and_moves_and_is_never_lost_silently(
    workspace, dplib, units, user_home, tmp_path, monkeypatch
):
    folder = workspace(FILE)
    dplib("erase", "main", "--unit", GONE, "--only", "--yes")
    workspace(FILE, others={"renamed": HOMES | {"path": "data/a.csv"}})
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "clone"))
    assert units("renamed") == 2

    monkeypatch.setenv("DPLIB_LEDGER", str(tmp_path / "other.db"))
    user_home.rename(away := tmp_path / "away")
    assert "lacks this workspace's list" in dplib("inspect", "main", fails=True)
    away.rename(user_home)
    dplib("move-ledger")
    shutil.rmtree(user_home)
    assert units() == 2

    stamp = stages.read(Path(), "dplib.json")
    del stamp["erasure"]  # as on an older branch
    Path("dplib.json").write_text(json.dumps(stamp))
    assert units() == 2


def test_an_interruption_loses_nothing_and_a_second_run_finishes(workspace, dplib, monkeypatch):
    def killed_at_the_second(change, written, kept):
        if change.file.name.name == "b.csv":
            shutil.copy(written, written.with_name(".erase.0123abcd.partial"))
            raise KeyboardInterrupt
        data_files.put_in_place(change, written, kept)

    folder = workspace(FILE | {"data/b.csv": readings(EVERYONE)}, path="data")
    with monkeypatch.context() as patch:
        patch.setattr(request, "put_in_place", killed_at_the_second)
        dplib(*ERASE, fails=True)
    assert (folder / "data/b.csv").read_text() == readings(EVERYONE)
    dplib("erase", "main", "--yes")
    assert stages.contents(folder / "data") == dict.fromkeys(
        ["a.csv", "b.csv"], readings(STAY).encode()
    )


def test_files_outside_are_named_and_changed_only_on_request(workspace, dplib, units, tmp_path):
    folder = workspace({"../exports/a.csv": readings(EVERYONE)}, path="data/linked")
    (folder / "data").mkdir()
    (folder / "data/linked").symlink_to(tmp_path / "exports")
    assert "data/linked/a.csv holds the unit, and lies outside" in dplib(*ERASE)
    assert (holders(tmp_path / "exports"), units()) == (["a.csv"], 2)
    dplib("erase", "main", "--outside", "--yes")
    assert (tmp_path / "exports/a.csv").read_text() == readings(STAY)


def test_several_ids_may_come_from_a_pipe(workspace, dplib, monkeypatch):
    folder = workspace(FILE)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{GONE}\r\n\nnobody-1\n"))
    printed = dplib("erase", "main", "--unit", STAY[0], "--unit", "-", "--yes")
    assert (folder / "data/a.csv").read_text() == readings(STAY[1:])
    assert printed.count("in none of the files") == 1
    assert "Id number 3 is in none" in printed


def test_what_cannot_be_done_is_refused_before_any_change(workspace, dplib):
    rows = {key: BILLS[key] for key in BILLS.keys() - {"unit"}} | {"path": "data/b.csv"}
    folder = workspace(FILE, others={"rows": rows})
    assert "has no `unit`" in dplib("erase", "rows", "--unit", GONE, "--yes", fails=True)
    assert "name one with --unit" in dplib("erase", "main", "--yes", fails=True)
    assert "an id is empty" in dplib("erase", "main", "--unit", " ", "--yes", fails=True)
    with FileLock(folder / "out/flow.lock"):
        assert "is running" in dplib(*ERASE, fails=True)
    (folder / ".dvc/tmp").mkdir(parents=True)
    with rwlock(".dvc/tmp", localfs, "dvc repro", ["data"], ["out/ingest/main"], False):
        assert "is running" in dplib(*ERASE, fails=True)
    assert holders(folder) == ["data/a.csv"]


@pytest.mark.parametrize("meter", ["meter", None])
def test_an_id_neither_moves_to_another_column_nor_returns_unasked(meter, workspace, dplib, units):
    rows = (f"{ids},{time},1\n" for ids in ("1,7", "7,20", "2,21") for time in TIMES)
    export = {"data/a.csv": "customer,meter,time,kwh\n" + "".join(rows)}
    workspace(export)
    dplib("erase", "main", "--unit", "7", "--yes")
    renamed = {"new": HOMES | {"path": "data/a.csv", "unit": "customer", "meter": meter}}
    folder = workspace(export, others=renamed, unit="customer", meter=meter)
    commands = [("erase", "main", "--yes"), ("inspect", "main"), ("inspect", "new")]
    for command in commands + [("relate-units", "main", "--same")] * bool(meter):
        printed = dplib(*command, fails=True)
        assert "--waive meter" in printed
        assert ("--same" in printed) == (not meter)
    assert "no longer leaves out" in dplib("erase", "main", "--waive", "Meter")
    assert units() == 3
    dplib("erase", "main", "--unit", "1", "--yes")
    assert "7,20" in (folder / "data/a.csv").read_text()

    # A later rename takes along the customers' ids, and not the meters'.
    workspace({"data/a.csv": export["data/a.csv"].replace("customer", "client")}, unit="client")
    assert "--waive meter" in dplib("relate-units", "main", "--same", fails=True)
    dplib("erase", "main", "--waive", "meter")
    assert units() == 2


def test_the_list_follows_a_renamed_column_once_told(workspace, dplib, units):
    workspace({"data/a.csv": readings("678")})
    dplib("erase", "main", "--unit", "7", "--yes")
    folder = workspace({"data/a.csv": readings("678").replace("meter", "Dial no")}, unit="Dial no")
    assert "relate-units main --same" in dplib("inspect", "main", fails=True)
    dplib("relate-units", "main", "--same")
    assert units() == 2
    dplib("erase", "main", "--yes")
    assert (folder / "data/a.csv").read_text() == readings("68").replace("meter", "Dial no")


def test_a_long_id_follows_a_renamed_column_to_other_data_sets(workspace, dplib, units):
    workspace(FILE)
    dplib(*ERASE)
    renamed = readings(EVERYONE).replace("meter", "Dial no")
    workspace({"data/a.csv": renamed}, unit="Dial no")
    dplib("relate-units", "main", "--same")
    later = {"later": HOMES | {"path": "data/b.csv", "unit": "Dial no"}}
    workspace({"data/a.csv": renamed, "data/b.csv": renamed}, others=later, unit="Dial no")
    assert units("later") == 2


def test_a_data_set_added_after_a_request_cannot_lose_the_list_to_a_rename(workspace, dplib):
    workspace(FILE)
    dplib(*ERASE)
    later, files = HOMES | {"path": "data/b.csv"}, FILE | {"data/b.csv": readings(EVERYONE)}
    folder = workspace(files, others={"later": later})
    stages.run(folder, "plan")
    stages.run(folder, "ingest", name="later")
    files["data/b.csv"] = readings(EVERYONE).replace("meter", "Dial no")
    workspace(files, others={"later": later | {"unit": "Dial no"}})
    assert "relate-units later --same" in dplib("inspect", "later", fails=True)


def test_a_meter_is_refused_under_the_new_name_of_an_erased_column(workspace, dplib):
    workspace(FILE)
    dplib(*ERASE)
    files = {"data/a.csv": readings(EVERYONE).replace("meter", "dial")}
    workspace(files, unit="dial")
    dplib("relate-units", "main", "--same")
    rows = (f"{n},{dial},{time},1\n" for n, dial in enumerate(EVERYONE) for time in TIMES)
    files["data/b.csv"] = "customer,dial,time,kwh\n" + "".join(rows)
    later = HOMES | {"path": "data/b.csv", "unit": "customer", "meter": "dial"}
    workspace(files, others={"later": later}, unit="dial")
    assert "--waive dial" in dplib("inspect", "later", fails=True)
