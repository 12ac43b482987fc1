"""One budget for one set of people, whichever ledgers a user names, and what `init` pays into."""

import shutil
from contextlib import chdir
from uuid import uuid4

import pytest
import yaml

from dplib.errors import InputError
from dplib.params.loading import load_params
from dplib.workspace.ledgers import bind, named_ledger, open_to_charge
from dplib.workspace.proposal import add_own_data
from dplib.workspace.stamp import Stamp, read_stamp
from tests.support import stages
from tests.support.postgres import new_database
from tests.workspace.exports import bills, write
from tests.workspace.habits import BILLS, configure, paid, write_bills

COLUMNS = ["customer", "age", "kwh", "tariff", "paid"]


@pytest.fixture
def use(user_home, tmp_path, monkeypatch):
    """Name a ledger in a folder of its own, or none."""

    def use(name=None):
        monkeypatch.setenv("DPLIB_LEDGER", str(tmp_path / name / f"{name}.db") if name else "")

    return use


@pytest.fixture
def new(tmp_path):
    """A new workspace under the ledger that is named. The `seed` says whose data it has."""

    def new(seed=0):
        folder, stamp = tmp_path / uuid4().hex, Stamp(workspace=uuid4().hex)
        write_bills(folder / "data/bills.csv", seed=seed)
        (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
        with chdir(folder):
            bind(named_ledger(), stamp)
        return stages.prepare(folder, configure(folder))

    return new


@pytest.fixture
def export(tmp_path):
    return write(tmp_path / "export.csv", COLUMNS, bills(1600))


def train(folder):
    stages.run(folder, "train")
    return folder


def init(folder, file, **given):
    """Gives the params, and their one data set."""
    add_own_data(folder, path=str(file), given=given, ask=None, confirmed=False)
    params = yaml.safe_load((folder / "params.yaml").read_text())
    params["experiments"]["main"]["training"] = {"steps": 2, "batch_size": 10_000}
    (folder / "data.dvc").write_text("outs:\n- {path: data, md5: abc.dir}\n")
    return params, *params["datasets"].values()


@pytest.mark.parametrize("place", ["file", "server"])
def test_a_user_who_never_had_a_ledger_cannot_forget_the_named_one(
    place, use, new, tmp_path, monkeypatch
):
    with new_database() if place == "server" else chdir(tmp_path) as url:
        monkeypatch.setenv("DPLIB_LEDGER", url or str(tmp_path / "team.db"))
        train(new())
    use()
    with pytest.raises(InputError, match="name that in DPLIB_LEDGER"):
        train(new())


def test_a_home_that_cannot_be_written_only_warns(use, new, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()  # under which not even root can make a folder
    monkeypatch.setenv("DPLIB_HOME", str(tmp_path / "file/home"))
    use("team")
    assert len(paid(train(new()))) == 1
    assert "Keep DPLIB_LEDGER set" in capsys.readouterr().err


def test_data_that_was_moved_has_no_fresh_budget_in_a_third_ledger(use, new, dplib):
    folder = train(new())
    use("first")
    dplib("move-ledger", cwd=folder)
    use("second")
    with pytest.raises(InputError, match=r"first\.db; name that"):
        train(other := new())
    assert not paid(other)


def test_a_budget_moves_twice_and_more_data_follows_it(use, new, dplib, tmp_path):
    folder, _ = train(new()), train(new(seed=1))
    for name in ("first", "second"):
        use(name)
        dplib("move-ledger", cwd=folder)
    shutil.rmtree(tmp_path / "first")
    write_bills(folder / "data/more.csv", seed=1)
    params = configure(folder)
    params["datasets"]["more"] = BILLS | {"path": "data/more.csv"}
    with pytest.raises(InputError, match="dplib move-ledger"):
        train(stages.prepare(folder, params))
    dplib("move-ledger", cwd=folder)
    assert len(paid(train(folder))) == 2
    use()
    with pytest.raises(InputError, match=r"second\.db; name that"):
        train(new())


def test_a_move_leaves_other_data_in_its_ledger_and_colleagues_follow(
    use, new, dplib, tmp_path, monkeypatch
):
    use("first")
    folder, staying = train(new()), train(new(seed=1))
    with monkeypatch.context() as patch:
        patch.setenv("DPLIB_HOME", str(tmp_path / "colleague"))
        patch.setenv("DPLIB_LEDGER", str(tmp_path / "second/second.db"))
        dplib("move-ledger", cwd=folder)
    train(staying)
    use("second")
    assert len(paid(train(folder))) == 1
    with pytest.raises(InputError, match=r"first\.db; name that"):
        train(new(seed=1))


def test_a_ledger_that_was_never_charged_may_be_deleted(use, new, tmp_path):
    train(new(seed=1))
    use("scratch")
    with chdir(new()):
        open_to_charge(load_params())
    shutil.rmtree(tmp_path / "scratch")
    use()
    assert len(paid(train(new()))) == 2


@pytest.mark.parametrize("then", [None, "second"])
def test_a_ledger_is_given_up_only_when_it_is_lost_and_one_says_so(then, use, new, dplib, tmp_path):
    use("first")
    train(new())
    use(then)
    folder, command = new(), ("raise-budget", "bills", "--ledger-lost")
    assert "is not lost" in dplib(*command, cwd=folder, fails=True)
    shutil.rmtree(tmp_path / "first")
    assert "--ledger-lost" in dplib(*command[:2], cwd=folder, fails=True)
    assert "not counted" in dplib(*command, cwd=folder)
    assert len(paid(train(folder))) == 1


def test_a_ledger_that_was_named_from_a_deleted_workspace_is_not_lost(use, new, dplib, monkeypatch):
    monkeypatch.setenv("DPLIB_LEDGER", "../team/team.db")
    shutil.rmtree(train(new()))
    use()
    assert "is not lost" in dplib("raise-budget", "bills", "--ledger-lost", cwd=new(), fails=True)


def test_a_refused_ledger_lost_leaves_the_note(use, new, dplib, tmp_path):
    use("first")
    folder = train(new())
    shutil.rmtree(tmp_path / "first")
    use()
    assert "bound to" in dplib("raise-budget", "bills", "--ledger-lost", cwd=folder, fails=True)
    with pytest.raises(InputError, match="was moved to the ledger"):
        train(new())


def test_a_workspace_comes_back_from_a_lost_ledger_with_its_earlier_charges(
    use, new, dplib, tmp_path
):
    folder = train(new())
    before = paid(folder)
    use("first")
    dplib("move-ledger", cwd=folder)
    shutil.rmtree(tmp_path / "first")
    use()
    read_stamp(folder).model_copy(update={"ledger": None}).write(folder)
    (folder / ".dplib/last-ledger").unlink()
    dplib("raise-budget", "bills", "--ledger-lost", cwd=folder)
    assert paid(train(folder)) == before


@pytest.mark.parametrize(("first", "second"), [("team", None), (None, "team"), ("team", "other")])
def test_init_pays_in_one_ledger_only(first, second, use, export, tmp_path, monkeypatch):
    use(first)
    init(tmp_path / "a", export)
    use(second)
    monkeypatch.setattr("dplib.privacy.votes.noisy_count", lambda *_: pytest.fail("drew noise"))
    with pytest.raises(InputError, match="move-ledger" if first is None else r"team\.db; name"):
        init(tmp_path / "b", export)


def test_a_schema_serves_only_the_rules_for_ids_that_it_was_voted_under(use, tmp_path):
    one_person = [("0" * n + "9999", 40, 100.5, "royal", "yes") for n in range(150)]
    file = write(tmp_path / "export.csv", COLUMNS, bills(1600) + one_person)
    params, apart = init(tmp_path / "a", file, similar_ids="different")
    _, joined = init(tmp_path / "b", file, similar_ids="same")
    assert joined["paid_schema"] != apart["paid_schema"]
    assert "royal" not in joined["categories"]["tariff"]
    assert init(tmp_path / "c", file, similar_ids="same")[1] == joined

    apart["missing_ids"] = "skip"  # which no id needed at the vote
    train(stages.prepare(tmp_path / "a", params))
    apart["similar_ids"] = "same"
    with pytest.raises(InputError, match="vote under `similar_ids: different`"):
        train(stages.prepare(tmp_path / "a", params))


def test_a_renyi_filter_alone_says_why_it_buys_no_classes(use, export, tmp_path):
    budget = {"epsilon": 10, "delta": 1e-5, "renyi_order": 4}
    with pytest.raises(InputError, match=r"all its delta.*--set.*leave out `renyi_order`"):
        init(tmp_path / "a", export, budget=budget)
    assert not paid(tmp_path)
    public = {"classes": ["no", "yes"], "numbers": {"age": [0, 100]}}
    assert init(tmp_path / "b", export, budget=budget, **public)[1]["paid_schema"]


def test_an_init_that_fails_keeps_a_charge_in_its_folder(use, export, dplib, tmp_path, monkeypatch):
    def fail():
        raise InputError("the disk is full")

    monkeypatch.setenv("DPLIB_LEDGER", ".dplib/ledger.db")
    folder = tmp_path / "study"
    with monkeypatch.context() as patch:
        patch.setattr("dplib.workspace.layout._track", fail)
        dplib("init", folder, "--data", export, "--confirm", fails=True)
        assert not folder.exists()
        dplib("init", folder, "--data", export, fails=True)
    assert [*stages.contents(folder)] == [".dplib/ledger.db"]
    [charge] = paid(folder)
    dplib("init", folder, "--data", export)
    assert paid(folder) == [charge]
    assert "not an empty folder" in dplib("init", folder, "--data", export, fails=True)
