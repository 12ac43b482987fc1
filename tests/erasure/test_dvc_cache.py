"""Earlier versions of the data in the real DVC's cache, and names of files in the ledger."""

import os
from hashlib import sha256
from pathlib import Path

from dplib.ledger.budget import Cost
from dplib.params.loading import load_params
from dplib.privacy.statement import SCHEMA, Laplace
from dplib.workspace import accounts
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.stamp import Stamp
from tests.erasure.workspaces import EVERYONE, GONE, HOMES, STAY, TIMES, holders, readings, workbook
from tests.support import stages
from tests.workspace.habits import shell

ERASE = ("erase", "main", "--unit", GONE, "--yes")
OWN = "".join(["time,kwh\n", *(f"{time},0.5\n" for time in TIMES)])


def test_earlier_versions_keep_the_other_units_and_can_be_checked_out(workspace, dplib):
    # All units' own files are alike, so that DVC stores them as one.
    old = {f"data/each/{unit}.csv": OWN for unit in EVERYONE}
    old |= {"data/all/a.csv": readings([*EVERYONE, "left-in-2023"])}
    old |= {"data/all/b.xlsx": workbook(readings(EVERYONE), formula=True)}
    others = {"long": HOMES | {"path": "data/all"}}
    folder = workspace(old, others=others, path="data/each", layout="file-per-unit")
    Path(".dvc").mkdir()
    Path(".dvc/config").write_text(
        "[cache]\ntype = symlink\n['remote \"vault\"']\nurl = ../../vault\n"
    )
    shell("git init -q && dvc add data && git add data.dvc && git commit -qm old", folder)
    first = Path("data.dvc").read_text()
    for name in ("data/all/a.csv", "data/all/b.xlsx"):
        Path(name).unlink()
    Path("data/all/a.csv").write_text(readings(EVERYONE))
    (trial := Path(".dvc/tmp/exps/standalone/tmpabc/data")).mkdir(parents=True)
    (trial / "a.csv").write_text(readings(EVERYONE))

    printed = dplib(*ERASE)
    assert "DELETE an earlier version of data/all/b.xlsx" in printed.partition("Done")[0]
    assert "the DVC remote vault" in printed
    assert holders(folder) == holders(Path(os.environ["DVC_SITE_CACHE_DIR"])) == []
    assert Path("data/all/a.csv").read_text() == readings(STAY)
    [(was, now)] = stages.read(folder, ".dplib/data-versions.json").items()
    assert was in first
    assert now in Path("data.dvc").read_text()
    shell("dvc checkout --force", folder)
    expected = {f"each/{unit}.csv": OWN.encode() for unit in STAY}
    expected["all/a.csv"] = readings([*STAY, "left-in-2023"]).encode()
    assert stages.contents(folder / "data") == expected


def test_the_ledger_forgets_a_file_named_after_the_unit_and_still_knows_the_data(workspace, dplib):
    folder = workspace({f"data/{unit}.csv": readings([unit]) for unit in EVERYONE}, path="data")
    stages.run(folder, "plan", "ingest")
    before = accounts.account_of(load_params(), "main")
    cost = Cost((Laplace(epsilon=0.1, statistic=f"{SCHEMA}population"),), 0.1, 0.0)
    named_ledger().buy_schema(before, "schema:0", cost, {})
    assert ".dplib/ledger.db" in holders(folder)
    assert GONE not in dplib(*ERASE)
    assert holders(folder) == []
    stages.run(folder, "plan", "ingest")
    assert len(named_ledger().balance(accounts.account_of(load_params(), "main")).charges) == 1


def test_the_samples_keep_their_own_budget(workspace, dplib, monkeypatch):
    def account():
        stages.run(folder, "plan", "ingest")
        return accounts.account_of(load_params(), "main")

    folder = workspace({"data/a.csv": readings(EVERYONE)})
    Stamp(samples=True).write()
    monkeypatch.setattr(
        accounts, "SAMPLE_HASHES", {sha256(readings(EVERYONE).encode()).hexdigest()}
    )
    before = account()
    dplib(*ERASE)
    dplib("erase", "main", "--unit", STAY[0], "--yes")
    assert account().declared == before.declared
