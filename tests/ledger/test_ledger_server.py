"""What is particular to PostgreSQL. test_ledger.py puts both kinds of ledger to the same tests."""

import shutil
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from dplib.errors import InputError
from dplib.privacy import ledger_server
from dplib.ledger.budget import BudgetError, Cost, Limit
from dplib.privacy.ledger import Account, Ledger, Request
from dplib.privacy.statement import Gaussian
from dplib.workspace.ledgers import named_ledger, open_ledger, remember
from tests.postgres import new_database

STEPS = Gaussian(sample_rate=0.05, noise_multiplier=2.0, steps=100, clip_norm=1.0)
COST = Cost((STEPS,), 2.0000000123456789, 1.23456789012345e-7)
HOMES = Account(frozenset(["name:homes"]), frozenset(["name:homes"]), Limit(5, 1e-5))


def reserve(ledger, fingerprint, account=HOMES):
    return ledger.reserve(account, Request("main", fingerprint, COST), lambda _: True)


def pay(fingerprint, account=HOMES):
    """As the `train` stage does."""
    charge = reserve(ledger := open_ledger(), fingerprint, account)
    remember(ledger)
    return charge


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def url():
    with new_database() as url:
        yield url


def test_every_digit_of_a_cost_and_every_byte_of_a_checkpoint_come_back(url, monkeypatch):
    monkeypatch.setenv("DPLIB_LEDGER", url)
    monkeypatch.setattr(ledger_server, "_PART_BYTES", 7)
    many = replace(HOMES, marks=frozenset(f"week:{n}%s'?" for n in range(1200)))
    charge = reserve(open_ledger(), "a", many)
    for mark in many.marks - {f"week:{n}%s'?" for n in range(3, 1200)}:
        [known] = open_ledger().balance(replace(HOMES, marks=frozenset([mark]))).charges
        assert known.cost == COST

    store, content = open_ledger().store, bytes(range(256))
    for digest in ("first", "second"):
        store.write_checkpoint(charge.id, digest, content)
    store.remove_checkpoints(charge.id, "first")
    assert [store.read_checkpoint(charge.id, each) for each in ("first", "second")] == [
        None,
        content,
    ]
    store.remove_checkpoints(charge.id)
    assert store.read_checkpoint(charge.id, "second") is None


def test_a_moved_ledger_keeps_its_charges_and_the_file_takes_no_more(url, monkeypatch, dplib):
    file = open_ledger()
    unfinished, _ = reserve(file, "a"), reserve(file, "b")
    file.store.write_checkpoint(unfinished.id, "digest", b"state")
    file.save(unfinished, "digest")
    before = file.balance(HOMES)
    assert "DPLIB_LEDGER" in dplib("move-ledger", fails=True)

    monkeypatch.setenv("DPLIB_LEDGER", url)
    with pytest.raises(InputError, match="move-ledger"):
        open_ledger()
    assert ": 2." in dplib("move-ledger")
    server = open_ledger()
    assert server.balance(HOMES) == before
    assert reserve(server, "a").id == unfinished.id
    assert server.store.read_checkpoint(unfinished.id, "digest") == b"state"
    with pytest.raises(BudgetError):
        reserve(server, "c")
    with pytest.raises(InputError, match="was moved"):
        reserve(file, "c")
    dplib("move-ledger")
    assert server.balance(HOMES).spend == before.spend
    with new_database() as other:
        monkeypatch.setenv("DPLIB_LEDGER", other)
        Path(".dplib/last-ledger").unlink()
        with pytest.raises(InputError, match="the one that it was moved to"):
            open_ledger()


def test_a_move_never_replaces_a_servers_own_charges(url, monkeypatch, dplib):
    file = open_ledger()
    reserve(file, "a")
    monkeypatch.setenv("DPLIB_LEDGER", url)
    theirs = reserve(named_ledger(), "b")
    assert "has charges already" in dplib("move-ledger", fails=True)
    assert named_ledger().balance(HOMES).charges == [theirs]
    assert len(file.balance(HOMES).charges) == 1


def test_neither_a_forgotten_variable_nor_a_new_one_gives_a_fresh_budget(url, monkeypatch, dplib):
    monkeypatch.setenv("DPLIB_LEDGER", "named.db")
    charge = reserve(open_ledger(), "a")
    monkeypatch.setenv("DPLIB_LEDGER", url)
    with pytest.raises(InputError, match=r"lacks charges of .*named\.db"):
        open_ledger()
    dplib("move-ledger")
    assert open_ledger().charges() == [charge]
    monkeypatch.delenv("DPLIB_LEDGER")
    with pytest.raises(InputError, match="name that in DPLIB_LEDGER"):
        open_ledger()


@pytest.mark.parametrize(("first", "then"), [("a.db", ""), ("a.db", "b.db"), ("", "b.db")])
def test_another_file_is_no_fresh_budget_either(monkeypatch, first, then):
    monkeypatch.setenv("DPLIB_LEDGER", first)
    charge, old = reserve(open_ledger(), "a"), named_ledger().path
    monkeypatch.setenv("DPLIB_LEDGER", then)
    with pytest.raises(InputError, match="lacks charges of"):
        open_ledger()
    shutil.copy(old, named_ledger().path)
    assert open_ledger().charges() == [charge]


def test_a_ledger_file_that_is_gone_is_no_fresh_budget_and_may_be_moved(monkeypatch):
    monkeypatch.setenv("DPLIB_LEDGER", "disk/ledger.db")
    charge = pay("a")
    Path("disk").rename("moved")
    for name in ("disk/ledger.db", "", " "):
        monkeypatch.setenv("DPLIB_LEDGER", name)
        with pytest.raises(InputError, match=r"lacks a charge that this workspace saw in .*disk"):
            open_ledger()
    monkeypatch.setenv("DPLIB_LEDGER", "moved/ledger.db")
    assert open_ledger().charges() == [charge]
    Path(".dplib/last-ledger").write_text("{")
    with pytest.raises(InputError, match="last-ledger is damaged"):
        open_ledger()


def test_a_ledger_with_charges_is_never_to_be_copied_over(monkeypatch):
    public = Account(frozenset(["name:open"]), frozenset(["name:open"]), None)
    reserve(own := open_ledger(), "free", public)
    monkeypatch.setenv("DPLIB_LEDGER", "shared.db")
    with pytest.raises(InputError, match="copy it here"):
        open_ledger()
    theirs = reserve(Ledger(Path("shared.db")), "b")
    assert open_ledger().charges() == [theirs]  # runs on public data hold nothing back
    Path(".dplib/last-ledger").unlink()
    reserve(own, "a")
    with pytest.raises(InputError, match="cannot be merged") as refusal:
        open_ledger()
    assert "or copy" not in str(refusal.value)
    own.path.write_text("not a database" * 100)
    with pytest.raises(InputError, match=r"cannot be read.*move it aside"):
        open_ledger()
    own.path.unlink()
    assert open_ledger().charges() == [theirs]


def test_the_advice_never_takes_away_another_workspaces_ledger(monkeypatch):
    public = Account(frozenset(["name:open"]), frozenset(["name:open"]), None)
    own = pay("free", public)
    reserve(Ledger(Path("theirs.db")), "b")
    monkeypatch.setenv("DPLIB_LEDGER", "theirs.db")
    open_ledger()
    monkeypatch.delenv("DPLIB_LEDGER")
    with pytest.raises(InputError, match=r"and then delete \S*last-ledger"):
        open_ledger()
    Path(".dplib/last-ledger").unlink()
    assert open_ledger().charges() == [own]


def test_a_copied_workspace_moves_its_own_ledger(url, monkeypatch, dplib, tmp_path):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    charge = pay("a")
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "second"))
    monkeypatch.setenv("DPLIB_LEDGER", url)
    dplib("move-ledger")
    assert open_ledger().charges() == [charge]
    assert Ledger(tmp_path / "first/.dplib/ledger.db").charges() == [charge]
    with pytest.raises(InputError, match="was moved"):
        Ledger(tmp_path / "second/.dplib/ledger.db").charges()


def test_a_second_move_cannot_bring_back_the_closed_file(url, monkeypatch, dplib):
    pay("a")
    shutil.copy(".dplib/ledger.db", "backup.db")
    monkeypatch.setenv("DPLIB_LEDGER", url)
    dplib("move-ledger")
    reserve(named_ledger(), "b")  # from another host
    monkeypatch.setenv("DPLIB_LEDGER", "backup.db")
    with pytest.raises(InputError, match="name that in DPLIB_LEDGER"):
        open_ledger()
    with new_database() as other:
        monkeypatch.setenv("DPLIB_LEDGER", other)
        assert "pg_dump" in dplib("move-ledger", fails=True)
        with pytest.raises(InputError, match="name that in DPLIB_LEDGER"):
            open_ledger()
        Path(".dplib/last-ledger").unlink()  # as in another workspace that shared the file
        assert url.rpartition("/")[2] in dplib("move-ledger", fails=True)
        assert named_ledger().charges() == []


def test_a_file_in_the_home_folder_is_not_lost_under_another_home(monkeypatch, tmp_path):
    monkeypatch.setenv("DPLIB_LEDGER", "~/ledger.db")
    monkeypatch.setenv("HOME", str(tmp_path / "mine"))
    reserve(open_ledger(), "a")  # as another workspace would, so this one has noted no charge
    monkeypatch.setenv("HOME", str(tmp_path / "service"))
    with pytest.raises(InputError, match=r"lacks charges of .*mine"):
        open_ledger()


def test_a_move_that_was_cut_short_is_finished_by_the_next(url, monkeypatch, dplib):
    file = open_ledger()
    charge = reserve(file, "a")
    file.store.write_checkpoint(charge.id, "digest", b"state")
    file.save(charge, "digest")
    monkeypatch.setenv("DPLIB_LEDGER", url)
    with monkeypatch.context() as patch:
        patch.setattr(ledger_server, "_PART_BYTES", 0)  # which fails the first checkpoint
        dplib("move-ledger", fails=True)
    dplib("move-ledger")
    assert open_ledger().store.read_checkpoint(charge.id, "digest") == b"state"


def test_a_newer_format_is_refused(url):
    ledger = Ledger(ledger_server.LedgerServer(url))
    with ledger.store.transaction() as database:
        database.execute("UPDATE format SET version = 99")
    with pytest.raises(InputError, match="newer dplib"):
        reserve(ledger, "a")


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:sesame@127.0.0.1:{port}/budget",
        "postgres://127.0.0.1:{port}/budget?password=sesame",
        "postgresql://me:open%zzsesame@127.0.0.1:{port}/budget",
        "postgresql://me:open@sesame@127.0.0.1:{port}/budget",
        "postgresql://me:sesame/open@127.0.0.1:{port}/budget",
        "postgresql://me:open@in:sesame@127.0.0.1:{port}/budget",
        "host=127.0.0.1 port={port} password=sesame",
        "postgresql:/me:sesame@127.0.0.1:{port}/budget",
        "me:sesame@127.0.0.1:{port}/budget",
        "mysql://me:sesame@127.0.0.1:{port}/budget",
    ],
)
def test_a_server_that_is_down_is_no_fresh_budget_and_no_password_is_shown(form, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DPLIB_LEDGER", form.format(port=closed.getsockname()[1]))
        with pytest.raises((ConnectionError, InputError)) as refusal:
            reserve(open_ledger(), "a")
    assert "sesame" not in str(refusal.value)
