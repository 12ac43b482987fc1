"""The durable record of what was spent on each data set.

A training is charged in full before its first step, and nothing is ever refunded. Its reservation
yields one model: only the latest process to claim it may save to it, and it closes once.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Self
from uuid import uuid4

from dplib.errors import InputError
from dplib.ledger.accounts import Account, OpenAccount, accounts_with, budget_history, open_account
from dplib.ledger.budget import (
    Budget,
    BudgetError,
    Composition,
    Cost,
    Limit,
    ThresholdError,
    plain_total,
    publishable_total,
)
from dplib.ledger.charges import ID_RULES, MECHANISMS, Balance, Charge, Request, read_charges
from dplib.ledger.file import DryRunStore, LedgerFile
from dplib.ledger.sides import Side, histories
from dplib.ledger.store import RECORD, Database, Store, insert, now, select, select_in
from dplib.ledger.units import Units, describe
from dplib.privacy.statement import Spend

_PRIVATE_ACCOUNTS = """SELECT account FROM budgets WHERE epsilon IS NOT NULL
    AND number IN (SELECT max(number) FROM budgets GROUP BY account)"""
# Through any chain of starts. A charge with a `rule` was made under a budget, so building on it is
# post-processing, except to the same people, who would pay twice under one epsilon.
_PRIVATE_SOURCES = f"""WITH RECURSIVE behind (source) AS (
        SELECT source FROM sources WHERE charge = ?
        UNION SELECT sources.source FROM sources JOIN behind ON charge = behind.source)
    SELECT 1 FROM marks WHERE mark IN (SELECT source FROM behind)
        AND account IN ({_PRIVATE_ACCOUNTS})
    UNION SELECT 1 FROM charges WHERE id IN (SELECT source FROM behind)
        AND account IN ({_PRIVATE_ACCOUNTS})
        AND (rule IS NULL OR account = (SELECT account FROM charges WHERE id = ?))"""


class LeaseError(InputError):
    """Another process has taken over a training. The argument is the experiment's name."""

    def __str__(self) -> str:
        return (
            f"another process has taken over the training of {self.args[0]}, so this one stops; "
            "let that one finish"
        )


@dataclass(frozen=True)
class Ledger:
    """A ledger, which any number of processes may share."""

    store: Store

    def __str__(self) -> str:
        return str(self.store)

    @property
    def place(self) -> str:
        """The ledger's absolute path or its URL."""
        return str(self.store.path.resolve() if isinstance(self.store, LedgerFile) else self.store)

    def identity(self, create: bool = False) -> str:
        """Return the ledger's random id. Until the ledger is created, each call gives a new one."""
        with self.store.transaction(commit=create) as database:
            return str(database.execute("SELECT id FROM identity").fetchone()[0])

    def with_store(self, store: Store) -> Self:
        """This ledger, read and written through another store."""
        return replace(self, store=store)

    def dry_run(self) -> "Ledger":
        """Return a copy of this ledger in memory, whose changes are thrown away."""
        return Ledger(DryRunStore(self.store))

    def read_heartbeat(self, name: str) -> bytes | None:
        """The latest value of a heartbeat, or None if it has been cleared or was never written."""
        return self.store.read_checkpoint(name, "latest")

    def write_heartbeat(self, name: str, value: bytes | None) -> None:
        """Set a heartbeat, or clear it with None. `name` must not be the id of a charge."""
        if value is None:
            self.store.remove_checkpoints(name)
        else:
            self.store.write_checkpoint(name, "latest", value)

    def reserve(self, account: Account, request: Request) -> Charge:
        """Lease this training's reservation, or charge for a new one if it has none.

        A closed reservation can only give the same model again, from its last checkpoint.
        """
        with self.store.transaction() as database:
            opened = _open_to_spend(database, account)
            found = _latest(database, opened.number, request.keys, request.replaces)
            if (
                found
                and found.cost == request.cost
                and self._reuse(database, found, request, account)
            ):
                charge_id = found.id
            elif found and found.result and found.cost.mechanisms and opened.budget:
                raise InputError(
                    f"the model of {request.experiment} was paid for on {found.created[:10]}, but "
                    f"neither this workspace nor the ledger {self} has it. Bring it back with "
                    "`dvc pull`; or, to pay for a new one, run "
                    f"`dplib retrain {request.experiment}`"
                )
            else:
                charge_id = _charge(database, opened, account, request)
            _add_keys(database, charge_id, request.keys | request.labels)
            _add_names(database, charge_id, account)
            sources = ({"charge": charge_id, "source": each} for each in request.sources)
            insert(database, "sources", *sources)
            if request.cost.mechanisms:
                _check_sources(database, charge_id)
            database.execute("UPDATE charges SET lease = ? WHERE id = ?", (uuid4().hex, charge_id))
            return read_charges(database, "id = ?", charge_id)[0]

    def latest(
        self, account: Account, keys: Set[str], replaced: Set[str] = frozenset()
    ) -> Charge | None:
        """The account's last training with any of these keys, unless that is to be `replaced`."""
        with self.store.transaction(commit=False) as database:
            return _latest(database, open_account(database, account).number, keys, replaced)

    def trainings(self, account: Account, keys: Set[str]) -> list[Charge]:
        """The account's trainings with any of these keys, oldest first."""
        with self.store.transaction(commit=False) as database:
            return _with_keys(database, open_account(database, account).number, keys)

    def keys_of(self, charge: Charge) -> frozenset[str]:
        """Every key that finds a training."""
        with self.store.transaction(commit=False) as database:
            rows = select_in(database, "keys", "charge", {charge.id})
            return frozenset(row["key"] for row in rows)

    def knows_key(self, key: str) -> bool:
        """Whether a training of any account has this key."""
        return bool(self._read("id IN (SELECT charge FROM keys WHERE key = ?)", key))

    def has_no_keys(self, account: Account) -> bool:
        """Whether the account has no charge that any key could find."""
        with self.store.transaction(commit=False) as database:
            condition = "account = ? AND id IN (SELECT charge FROM keys)"
            return not read_charges(database, condition, open_account(database, account).number)

    def add_keys(self, charge: Charge, keys: Iterable[str], fingerprint: str | None = None) -> None:
        """Let a training be found by more keys, and be continued under another fingerprint."""
        with self.store.transaction() as database:
            _add_keys(database, charge.id, keys)
            if fingerprint:
                query = "UPDATE charges SET fingerprint = ? WHERE id = ?"
                database.execute(query, (fingerprint, charge.id))

    def take_over(self, account: Account, charge: Charge, keys: Iterable[str]) -> None:
        """Note that a paid model now serves under this data set's names, and these keys."""
        with self.store.transaction() as database:
            _add_keys(database, charge.id, keys)
            _add_names(database, charge.id, account)

    def without_keys(self, account: Account) -> list[Charge]:
        """The account's trainings that only a fingerprint of format 4 can find."""
        with self.store.transaction(commit=False) as database:
            condition = "account = ? AND id NOT IN (SELECT charge FROM keys)"
            charges = read_charges(database, condition, open_account(database, account).number)
        return [charge for charge in charges if charge.cost.kind in ("training", "non-private")]

    def save(self, leased: Charge, checkpoint: str, weights: str | None = None) -> None:
        """Make `checkpoint` the one to continue from. With `weights`, close the reservation."""
        with self.store.transaction() as database:
            changed = database.execute(
                "UPDATE charges SET checkpoint = ?, result = ? "
                "WHERE id = ? AND lease = ? AND (result IS NULL OR result = ?)",
                (checkpoint, weights, leased.id, leased.lease, weights),
            ).rowcount
        if not changed:
            raise LeaseError(leased.experiment)

    def publish(
        self, account: Account, training: Charge, epsilon: float, add_noise: Callable[[], object]
    ) -> Charge:
        """Charge for a model's noised metrics and keep them, or give those that it already has."""
        cost = Cost.of_metrics(epsilon)
        return self.draw_once(
            account, training.experiment, f"metrics:{training.id}", cost, add_noise
        )

    def draw_once(
        self,
        account: Account,
        experiment: str,
        fingerprint: str,
        cost: Cost,
        add_noise: Callable[[], object],
    ) -> Charge:
        """Charge for noised figures and keep them, or give those that have this fingerprint."""
        with self.store.transaction() as database:
            opened = _open_to_spend(database, account)
            if not read_charges(database, "fingerprint = ?", fingerprint):
                request = Request(experiment, frozenset(), fingerprint, cost)
                new = _charge(database, opened, account, request)
                _set_result(database, new, add_noise())
            return read_charges(database, "fingerprint = ?", fingerprint)[0]

    def checks(self, purpose: str, training: str) -> list[Charge]:
        """The checks of one kind that were made for a training, oldest first."""
        return self._read("fingerprint LIKE ?", f"{purpose}:{training}:%")

    def buy_schema(self, account: Account, fingerprint: str, cost: Cost, answer: object) -> Charge:
        """Charge for noised facts about a data set, and keep them. Call it before showing any."""
        with self.store.transaction() as database:
            opened = _open_to_spend(database, account)
            request = Request("init", frozenset(), fingerprint, cost)
            new = _charge(database, opened, account, request)
            _set_result(database, new, answer)
            return read_charges(database, "id = ?", new)[0]

    def schemas(self, fingerprint: str) -> list[Charge]:
        """Return the charges for settings that were bought under this fingerprint, oldest first."""
        return self._read("fingerprint = ?", fingerprint)

    def schema_for(self, account: Account, charge_id: str, id_rules: Mapping[str, str]) -> Charge:
        """The charge for a data set's settings, provided that it covers this data and this unit."""
        with self.store.transaction(commit=False) as database:
            number = open_account(database, account).number
            found = read_charges(database, "id = ? AND account = ?", charge_id, number)
            units = Units(database, number, found)
        remedy = (
            "Run `dplib init` again on this data and with this unit; or give public values in "
            "place of those that it found, and remove `paid_schema`"
        )
        if not found or found[0].cost.kind != "schema":
            raise InputError(
                f"the ledger {self} has no such charge on {account.name} as `paid_schema`. {remedy}"
            )
        paid_for = found[0].unit or RECORD
        if not (units.holds(paid_for, account.unit) and units.holds(account.unit, paid_for)):
            raise InputError(
                f"the settings of {account.name} come from a vote of each {describe(paid_for)}, "
                f"which does not protect each {describe(account.unit)}. {remedy}"
            )
        # A vote that was taken without a rule had no id to which that rule applies.
        for key, then in json.loads(found[0].result or "{}").get(ID_RULES, {}).items():
            is_tidied = key not in id_rules and then in ("same", "skip")  # now done in the file
            if id_rules.get(key) != then and not is_tidied:
                raise InputError(
                    f"the settings of {account.name} come from a vote under `{key}: {then}`, and "
                    f"another rule changes who is one unit. {remedy}"
                )
        return found[0]

    def declare(self, account: Account) -> None:
        """Record an account, and its budget unless that would raise one that binds."""
        with self.store.transaction() as database:
            _open_to_spend(database, account)

    def raise_budget(self, account: Account) -> None:
        """Record the declared budget, or that the data is public, whatever bound it before."""
        with self.store.transaction() as database:
            open_account(database, account, raising=True)

    def convert(self, account: Account) -> bool:
        """Switch an account from the rule "adding" to "either". Returns whether it was adding.

        The guarantee also covers the histories that adding would have admitted, which could have
        used all of delta. So it then holds at twice the budget's delta.
        """
        with self.store.transaction() as database:
            number = open_account(database, account).number
            query = "UPDATE rules SET kind = ?, converted = 1 WHERE account = ? AND kind = ?"
            return bool(database.execute(query, ("either", number, "adding")).rowcount)

    def relate_units(self, account: Account, same: bool) -> list[str]:
        """Record that the account's unit is, or holds, each earlier unit. Returns those units."""
        with self.store.transaction() as database:
            number = open_account(database, account).number
            charges = read_charges(database, "account = ?", number)
            return Units(database, number, charges).relate(account.unit, same)

    def balance(self, account: Account) -> Balance:
        """Where an account stands."""
        with self.store.transaction(commit=False) as database:
            opened = open_account(database, account)
            number, limit = opened.number, opened.limit
            charges = read_charges(database, "account = ?", number)
            finer = Units(database, number, charges).finer_runs(account.unit, charges)
            budgets = budget_history(database, number)
            converted = select(database, "SELECT converted FROM rules WHERE account = ?", number)
        is_converted = any(row["converted"] for row in converted)
        return Balance(charges, budgets, limit, is_converted, account, finer)

    def spent_before(
        self, charge: Charge, account: Account, declared: Budget | None, but: Set[str] = frozenset()
    ) -> Spend:
        """What a release may say of earlier runs: those tied to its own by names and paths.

        Whether two data sets share readings is itself private, so such a tie limits the budget
        but is not published. For the same reason, `declared` is the data set's own budget. The
        charges in `but` are left out, as part of the release's own epsilon.
        """
        with self.store.transaction(commit=False) as database:
            condition = "number < (SELECT number FROM charges WHERE id = ?)"
            earlier = [c for c in read_charges(database, condition, charge.id) if c.id not in but]
            units = Units(database, open_account(database, account).number, earlier)
        names, tied = charge.declared, list[Charge]()
        while more := [each for each in earlier if each.declared & names and each not in tied]:
            names, tied = names.union(*(each.declared for each in more)), tied + more
        totals = (publishable_total([c.cost for c in each], declared) for each in histories(tied))
        worst = max(totals, key=lambda each: each.epsilon).model_dump(include={"epsilon", "delta"})
        finer = {"per_record_runs": units.finer_runs(account.unit, tied)}
        return plain_total([each.cost for each in tied]).model_copy(update=worst | finer)

    def are_tied(self, first: Account, second: Account) -> bool:
        """Whether two data sets draw on one budget, by their own identifiers or by earlier ones."""
        with self.store.transaction(commit=False) as database:
            ours, theirs = (accounts_with(database, each.identifiers) for each in (first, second))
        return bool(ours & theirs or first.identifiers & second.identifiers)

    def knows_as_private(self, identifiers: Set[str]) -> bool:
        """Whether any of these identifies an account that was last declared with a budget."""
        with self.store.transaction(commit=False) as database:
            private = {number for [number] in database.execute(_PRIVATE_ACCOUNTS)}
            return bool(private & accounts_with(database, identifiers))

    def has_sources(self, training: Charge) -> bool:
        """Whether a training read anything that its cost leaves out."""
        with self.store.transaction(commit=False) as database:
            query = "SELECT 1 FROM sources WHERE charge = ?"
            return bool(database.execute(query, (training.id,)).fetchone())

    def check_sources(self, training: Charge) -> None:
        """Refuse a training whose sources have become private since it was reserved."""
        with self.store.transaction(commit=False) as database:
            _check_sources(database, training.id)

    def find(self, charge_id: str) -> Charge | None:
        """The charge with this id."""
        return next(iter(self._read("id = ?", charge_id)), None)

    def charge_for(self, weights: bytes) -> Charge | None:
        """The training that was closed with these weights."""
        found = self._read("result = ?", sha256(weights).hexdigest())
        return next((charge for charge in found if charge.cost.mechanisms), None)

    def charges(self) -> list[Charge]:
        """Return the charges of every account, oldest first."""
        return self._read("TRUE")

    def _read(self, condition: str, *values: str) -> list[Charge]:
        with self.store.transaction(commit=False) as database:
            return read_charges(database, condition, *values)

    def _reuse(self, database: Database, found: Charge, request: Request, account: Account) -> bool:
        """Whether this reservation can still yield its model."""
        saved = found.checkpoint and self.store.read_checkpoint(found.id, found.checkpoint)
        is_whole = saved and sha256(saved).hexdigest() == found.checkpoint
        if is_whole and found.fingerprint == request.fingerprint:
            return True
        if (
            found.side not in (None, account.side(False))
            and found.fingerprint != request.fingerprint
        ):
            return False  # it would read units that have not paid for it
        if found.result is None:  # nothing of it has left, so all its steps may be taken again
            query = "UPDATE charges SET checkpoint = NULL, fingerprint = ? WHERE id = ?"
            database.execute(query, (request.fingerprint, found.id))
        return found.result is None


def _open_to_spend(database: Database, account: Account) -> OpenAccount:
    opened = open_account(database, account)
    if opened.budget and not account.budget:
        raise BudgetError(
            f"{account.name} is declared public, but the ledger has charged the same data to a "
            f"budget of epsilon {opened.budget.epsilon:g} and delta {opened.budget.delta:g}. Give "
            "it that `budget`; or, if anyone may now see it, run "
            f"`dplib raise-budget {account.name}`"
        )
    return opened


def _with_keys(database: Database, number: str, keys: Set[str]) -> list[Charge]:
    ids = {row["charge"] for row in select_in(database, "keys", "key", keys)}
    return [each for each in read_charges(database, "account = ?", number) if each.id in ids]


def _latest(database: Database, number: str, keys: Set[str], replaced: Set[str]) -> Charge | None:
    found = _with_keys(database, number, keys)
    return found[-1] if found and found[-1].id not in replaced else None


def _set_result(database: Database, charge_id: str, noised: object) -> None:
    database.execute("UPDATE charges SET result = ? WHERE id = ?", (json.dumps(noised), charge_id))


def _add_keys(database: Database, charge_id: str, keys: Iterable[str]) -> None:
    insert(database, "keys", *({"key": key, "charge": charge_id} for key in keys))


def _add_names(database: Database, charge_id: str, account: Account) -> None:
    """Tie a charge to the account's names. The tie is public, since the releases share an id."""
    [charge] = read_charges(database, "id = ?", charge_id)
    declared = json.dumps(sorted(charge.declared | account.declared))
    database.execute("UPDATE charges SET declared = ? WHERE id = ?", (declared, charge_id))


def _check_sources(database: Database, charge_id: str) -> None:
    if database.execute(_PRIVATE_SOURCES, (charge_id, charge_id)).fetchone():
        raise InputError(
            "this training builds on a release, or on public records, whose data now has a "
            "budget, and that cost would be missing from its epsilon; in `init_from`, "
            "`model.pretrained` and `public_path`, name only what comes from other, public data"
        )


def _charge(database: Database, opened: OpenAccount, account: Account, request: Request) -> str:
    cost, is_limited = request.cost, bool(opened.budget and request.cost.mechanisms)
    side = account.side(cost.kind == "check") if cost.kind in ("training", "check") else None
    # A training without a side counts in full for the held-out units too.
    scores = cost.scores if side else None
    if is_limited:
        _admit(database, opened, account, request, side, scores)
    charge_id = _insert_charge(database, opened, account, request, side)
    if scores:
        check = Request(request.experiment, frozenset(), f"search:{charge_id}:scores", scores)
        paid = _insert_charge(database, opened, account, check, account.side(is_held_out=True))
        _set_result(database, paid, {})  # the scores are kept with the training
    return charge_id


def _insert_charge(
    database: Database, opened: OpenAccount, account: Account, request: Request, side: Side | None
) -> str:
    cost, is_limited = request.cost, bool(opened.budget and request.cost.mechanisms)
    row = {
        "id": uuid4().hex,
        "account": opened.number,
        "declared": json.dumps(sorted(account.declared)),
        "unit": account.unit,
        "created": now(),
        "experiment": request.experiment,
        "fingerprint": request.fingerprint,
        "mechanisms": MECHANISMS.dump_json(cost.mechanisms).decode(),
        "epsilon": cost.epsilon,
        "delta": cost.delta,
        "rule": 0.0 if is_limited else None,
        "side": side and str(side),
    }
    insert(database, "charges", row)
    return str(row["id"])


def _admit(
    database: Database,
    opened: OpenAccount,
    account: Account,
    request: Request,
    side: Side | None,
    scores: Cost | None,
) -> None:
    budget, number = opened.budget, opened.number
    assert budget
    charges = read_charges(database, "account = ?", number)
    if request.cost.kind != "schema":
        Units(database, number, charges).check(account)
    # A rule picked after seeing the runs would be the kindest to them, and would not hold.
    rules = opened.rules or (Composition.for_first(budget, request.cost),)
    try:
        limit = Limit(budget.epsilon, budget.delta, rules)
        for history in histories(charges, side):
            limit.admit([each.cost for each in history], request.cost, request.metrics_epsilon)
        if request.metrics_epsilon:  # which the held-out units pay too
            for history in histories(charges):
                limit.admit([c.cost for c in history], Cost.of_metrics(request.metrics_epsilon))
        if scores:
            for history in histories(charges, account.side(is_held_out=True)):
                _admit_scores(limit, [c.cost for c in history], scores, request.metrics_epsilon)
    except ThresholdError:
        raise  # which no higher budget would help
    except BudgetError as error:
        raise BudgetError(f"{error} {_way_to_more(opened, account)}") from None
    if not opened.rules:
        row = {"account": number, "kind": rules[0].kind, "renyi_order": rules[0].order}
        insert(database, "rules", row | {"converted": 0})


def _admit_scores(limit: Limit, earlier: list[Cost], scores: Cost, metrics: float | None) -> None:
    try:
        limit.admit(earlier, scores, metrics)
    except BudgetError as error:
        raise BudgetError(
            f"the held-out units score a search, so remove `search`. For those units, {error}"
        ) from None


def _way_to_more(opened: OpenAccount, account: Account) -> str:
    place, command = "params.yaml", f"`dplib raise-budget {account.name}`"
    if not account.in_workspace:
        place, command = "the `Account`", "its `raise_budget()`"
    if not opened.rules:
        return f"No run has drawn on this `budget` yet, so you can still change it in {place}."
    if opened.budget != account.budget:
        return f"The `budget` in {place} is higher, but the recorded one binds until {command}."
    return f"To spend more, raise `budget` in {place}, and then run {command}."
