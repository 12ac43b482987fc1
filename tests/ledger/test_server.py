"""What is particular to PostgreSQL. test_ledger.py puts both kinds of ledger to the same tests."""

import socket
from dataclasses import replace
from hashlib import sha256

import pytest

from dplib.errors import InputError
from dplib.ledger import server
from dplib.ledger.budget import Composition
from dplib.ledger.charges import MECHANISMS
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import _FORMAT_4
from dplib.workspace.ledgers import named_ledger
from tests.ledger.charges import COST, homes, reserve
from tests.support.postgres import new_database


@pytest.fixture
def url():
    with new_database() as url:
        yield url


def test_every_digit_of_a_cost_and_every_byte_of_a_checkpoint_come_back(url, monkeypatch):
    monkeypatch.setattr(server, "_PART_BYTES", 7)
    ledger = Ledger(server.LedgerServer(url))
    cost = replace(COST, epsilon=2.0000000123456789, delta=1.23456789012345e-7)
    charge = reserve(ledger, homes(*(f"week:{n}%s'?" for n in range(1200))), cost=cost)
    for number in (0, 600, 1199):
        [known] = ledger.balance(homes(f"week:{number}%s'?")).charges
        assert known.cost == cost

    store, content = ledger.store, bytes(range(256))
    for digest in ("first", "second"):
        store.write_checkpoint(charge.id, digest, content)
    store.remove_checkpoints(charge.id, "first")
    assert [store.read_checkpoint(charge.id, each) for each in ("first", "second")] == [
        None,
        content,
    ]
    for model in (content, content[:9]):
        store.write_model(charge.id, model)
    store.remove_checkpoints(charge.id)
    assert store.read_checkpoint(charge.id, "second") is None
    assert store.read_model(charge.id) == content[:9]


def test_a_database_of_format_4_keeps_its_charges_its_checkpoints_and_its_rule(url):
    store, digest = server.LedgerServer(url), sha256(b"state").hexdigest()
    with store._connection(commit=True) as database:
        database.execute(f"{server._OWN_TABLES} UPDATE format SET version = 4")
        for table in _FORMAT_4:
            database.execute(table.format(counter="BIGINT GENERATED ALWAYS AS IDENTITY"))
        database.execute("INSERT INTO marks VALUES ('name:homes', 'a')")
        database.execute("INSERT INTO budgets VALUES (DEFAULT, 'a', '2024', 10, 1e-5, NULL)")
        database.execute(
            "INSERT INTO charges VALUES (DEFAULT, 'old', 'a', '[]', '2024', 'main', 'f', ?, 2, "
            "1e-6, 0, NULL, ?, NULL, 1)",
            (MECHANISMS.dump_json(COST.mechanisms).decode(), digest),
        )
    store.write_checkpoint("old", digest, b"state")
    ledger = Ledger(store)
    ledger.add_keys(ledger.find("old"), ["key"])
    charge = reserve(ledger, homes(unit=""), "key")
    assert (charge.id, charge.cost, charge.checkpoint, charge.unit) == ("old", COST, digest, "")
    assert ledger.balance(homes()).limit.rules == (Composition("adding", 3.5),)
    assert ledger.identity() == ledger.identity()


def test_a_newer_format_is_refused(url):
    ledger = Ledger(server.LedgerServer(url))
    with ledger.store.transaction() as database:
        database.execute("UPDATE format SET version = 99")
    with pytest.raises(InputError, match="newer dplib"):
        reserve(ledger, homes())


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
            reserve(named_ledger(), homes())
    assert "sesame" not in str(refusal.value)
