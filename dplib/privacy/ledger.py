"""The durable record of what was spent on each data set.

A training is charged in full before its first step, and nothing is ever refunded. Its reservation
yields one model: only the latest process to claim it may save to it, and it closes once.
"""

import json
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import TypeAdapter

from dplib.errors import InputError
from dplib.privacy.budget import BudgetError, Cost, Limit, total
from dplib.privacy.ledger_file import LedgerFile
from dplib.privacy.ledger_store import Database, Store
from dplib.privacy.statement import Mechanism, Spend

_MECHANISMS: TypeAdapter[tuple[Mechanism, ...]] = TypeAdapter(tuple[Mechanism, ...])
_MARKS_AT_ONCE = 500  # in one query; an old SQLite takes 999 values
_ADDING = 0.0  # a charge's `rule` where costs are added; else it is the Renyi order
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
    """Another process has taken over the training of the experiment that it is given."""

    def __str__(self) -> str:
        return (
            f"another process has taken over the training of {self.args[0]}, so this one stops; "
            "let that one finish"
        )


@dataclass(frozen=True)
class Account:
    """A data set as the ledger knows it. Public data has no `limit`."""

    marks: frozenset[str]
    declared: frozenset[str]  # those of the marks that the user chose, and the data did not
    limit: Limit | None
    per_record: bool = False  # no column says whose a record is, so a record is the unit

    def check_unit(self, cost: Cost, spent_on_whole_units: bool) -> None:
        """Refuse to train on single records under a budget that is for whole units."""
        if self.per_record and cost.kind == "training" and spent_on_whole_units:
            raise BudgetError(
                "this data's budget is for whole units, as its earlier runs named them, and a run "
                "that protects single records would break it; name the column in `unit`"
            )


@dataclass(frozen=True)
class Request:
    """A training to be charged. Trainings with one `fingerprint` can continue one another."""

    experiment: str
    fingerprint: str
    cost: Cost
    metrics_epsilon: float | None = None  # charged later, but it has to fit now
    # What the cost leaves out: the id of a training that it starts from; public records' marks.
    sources: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Charge:
    """One training, or one publication of metrics."""

    id: str
    created: str
    experiment: str
    fingerprint: str
    cost: Cost
    declared: frozenset[str]
    per_record: bool | None  # None where the ledger did not yet note it
    lease: str | None
    checkpoint: str | None  # the SHA-256 of the one checkpoint that may be continued
    result: str | None  # the SHA-256 of the finished weights, or the noised metrics

    @property
    def is_for_whole_units(self) -> bool:
        """Whether it is known to have protected a named unit."""
        return bool(self.cost.mechanisms) and self.per_record is False


@dataclass(frozen=True)
class Balance:
    """An account's charges and the budgets declared for it, oldest first."""

    charges: list[Charge]
    budgets: list[tuple[str, Limit | None]]
    spend: Spend


@dataclass(frozen=True)
class Ledger:
    """A ledger, which any number of processes may share."""

    path: Path | Store  # a SQLite file, or a server

    @property
    def store(self) -> Store:
        """Where its tables and checkpoints are."""
        return LedgerFile(self.path) if isinstance(self.path, Path) else self.path

    def reserve(
        self, account: Account, request: Request, can_continue: Callable[[Charge], bool]
    ) -> Charge:
        """Lease a reservation for this training: the one it already has, if that `can_continue`,
        and else a new one, which is charged.
        """
        with self.store.transaction() as database:
            return _reserve(database, account, request, can_continue)

    def rehearse(
        self, account: Account, requests: Sequence[Request], can_continue: Callable[[Charge], bool]
    ) -> None:
        """Refuse as reserving each of these in turn would, and change nothing."""
        with self.store.transaction(commit=False) as database:
            for reserved, request in enumerate(requests):
                try:
                    _reserve(database, account, request, can_continue)
                except BudgetError as error:
                    if not reserved:
                        raise
                    raise BudgetError(
                        f"each repeat is charged, and the budget has room for {reserved} of "
                        f"{len(requests)}; lower `repeats`. After those, {error}"
                    ) from None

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
        fingerprint = f"metrics:{training.id}"
        with self.store.transaction() as database:
            number = _open(database, account)
            if not _charges(database, "fingerprint = ?", fingerprint):
                request = Request(training.experiment, fingerprint, Cost.of_metrics(epsilon))
                new = _charge(database, number, account, request)
                figures = json.dumps(add_noise())
                database.execute("UPDATE charges SET result = ? WHERE id = ?", (figures, new))
            return _charges(database, "fingerprint = ?", fingerprint)[0]

    def declare(self, account: Account) -> None:
        """Record an account's marks, and its budget if that has changed."""
        with self.store.transaction() as database:
            _open(database, account)

    def balance(self, account: Account) -> Balance:
        """Where an account stands."""
        with self.store.transaction(commit=False) as database:
            number = _open(database, account)
            charges = _charges(database, "account = ?", number)
            budgets = _budgets(database, number)
        return Balance(charges, budgets, _spend(charges, account))

    def spent_before(self, charge: Charge, account: Account) -> Spend:
        """What a release may say of earlier runs: those tied to its own by names and paths.

        Whether two data sets share readings is itself private, so such a tie limits the budget
        but is not published.
        """
        with self.store.transaction(commit=False) as database:
            condition = "number < (SELECT number FROM charges WHERE id = ?)"
            earlier = _charges(database, condition, charge.id)
        marks = charge.declared
        tied: list[Charge] = []
        while more := [each for each in earlier if each.declared & marks and each not in tied]:
            marks, tied = marks.union(*(each.declared for each in more)), tied + more
        return _spend(tied, account)

    def knows_as_private(self, marks: Set[str]) -> bool:
        """Whether any of these marks is of an account that was last declared with a budget."""
        query = f"SELECT mark FROM marks WHERE account IN ({_PRIVATE_ACCOUNTS})"
        with self.store.transaction(commit=False) as database:
            return any(mark in marks for [mark] in database.execute(query))

    def has_sources(self, training: Charge) -> bool:
        """Whether it read anything that its cost leaves out."""
        with self.store.transaction(commit=False) as database:
            query = "SELECT 1 FROM sources WHERE charge = ?"
            return bool(database.execute(query, (training.id,)).fetchone())

    def check_sources(self, training: Charge) -> None:
        """Refuse as reserving it now would: its sources may have become private since."""
        with self.store.transaction(commit=False) as database:
            _check_sources(database, training.id)

    def find(self, charge_id: str) -> Charge | None:
        """The charge with this id."""
        with self.store.transaction(commit=False) as database:
            return next(iter(_charges(database, "id = ?", charge_id)), None)

    def charges(self) -> list[Charge]:
        """Those of every account, oldest first."""
        with self.store.transaction(commit=False) as database:
            return _charges(database, "TRUE")


def _reserve(
    database: Database, account: Account, request: Request, can_continue: Callable[[Charge], bool]
) -> Charge:
    number = _open(database, account)
    earlier = _charges(database, "account = ? AND fingerprint = ?", number, request.fingerprint)
    if earlier and can_continue(earlier[-1]):
        charge_id = earlier[-1].id
    else:
        charge_id = _charge(database, number, account, request)
    sources = ((charge_id, source) for source in request.sources)
    database.executemany("INSERT INTO sources VALUES (?, ?) ON CONFLICT DO NOTHING", sources)
    if request.cost.mechanisms:
        _check_sources(database, charge_id)
    database.execute("UPDATE charges SET lease = ? WHERE id = ?", (uuid4().hex, charge_id))
    return _charges(database, "id = ?", charge_id)[0]


def _check_sources(database: Database, charge_id: str) -> None:
    if database.execute(_PRIVATE_SOURCES, (charge_id, charge_id)).fetchone():
        raise InputError(
            "this training builds on a release, or on public records, whose data now has a "
            "budget, and that cost would be missing from its epsilon; in `init_from`, "
            "`model.pretrained` and `public_path`, name only what comes from other, public data"
        )


def _open(database: Database, account: Account) -> str:
    """The account's number. Accounts that its marks connect become one, with all their charges."""
    known, marks = set(), [*account.marks]
    for start in range(0, len(marks), _MARKS_AT_ONCE):
        some = marks[start : start + _MARKS_AT_ONCE]
        query = f"SELECT account FROM marks WHERE mark IN ({_places(some)})"
        known |= {number for [number] in database.execute(query, some)}
    number = min(known, default=uuid4().hex)
    for other in known - {number}:
        for table in ("marks", "budgets", "charges"):
            database.execute(f"UPDATE {table} SET account = ? WHERE account = ?", (number, other))
    rows = ((mark, number) for mark in marks)
    database.executemany("INSERT INTO marks VALUES (?, ?) ON CONFLICT DO NOTHING", rows)

    if account.limit:
        _keep_the_rule(database, number, account.limit)
    if [limit for _, limit in _budgets(database, number)[-1:]] != [account.limit]:
        database.execute(
            "INSERT INTO budgets (account, created, epsilon, delta, renyi_order) "
            "VALUES (?, ?, ?, ?, ?)",
            (number, _now(), *(astuple(account.limit) if account.limit else [None] * 3)),
        )
    return number


def _keep_the_rule(database: Database, number: str, limit: Limit) -> None:
    """A rule picked after seeing the runs would be the kindest to them, and would not hold."""
    query = "SELECT DISTINCT rule FROM charges WHERE account = ? AND rule IS NOT NULL"
    rules = [rule for [rule] in database.execute(query, (number,))]
    fixed = rules[0] if len(rules) == 1 else _ADDING  # accounts joined under different rules add
    if rules and fixed != (limit.renyi_order or _ADDING):
        remedy = "remove `renyi_order`" if fixed == _ADDING else f"set `renyi_order: {fixed:g}`"
        raise InputError(f"the way a budget adds up is fixed by its first charge; {remedy}")


def _charge(database: Database, number: str, account: Account, request: Request) -> str:
    cost, limit = request.cost, account.limit
    if limit:
        charges = _charges(database, "account = ?", number)
        account.check_unit(cost, any(charge.is_for_whole_units for charge in charges))
        limit.admit([charge.cost for charge in charges], cost, request.metrics_epsilon)
    row = {
        "id": uuid4().hex,
        "account": number,
        "declared": json.dumps(sorted(account.declared)),
        "per_record": int(account.per_record),
        "created": _now(),
        "experiment": request.experiment,
        "fingerprint": request.fingerprint,
        "mechanisms": _MECHANISMS.dump_json(cost.mechanisms).decode(),
        "epsilon": cost.epsilon,
        "delta": cost.delta,
        "rule": (limit.renyi_order or _ADDING) if limit and cost.mechanisms else None,
    }
    query = f"INSERT INTO charges ({', '.join(row)}) VALUES ({_places(row)})"
    database.execute(query, [*row.values()])
    return str(row["id"])


def _spend(charges: list[Charge], account: Account) -> Spend:
    """The total, which for an account of whole units understates the runs on single records."""
    spend = total([each.cost for each in charges], account.limit)
    finer = [c for c in charges if c.per_record and c.cost.kind == "training"]
    return spend.model_copy(update={"per_record_runs": 0 if account.per_record else len(finer)})


def _charges(database: Database, condition: str, *values: str) -> list[Charge]:
    def read(row: dict[str, Any]) -> Charge:
        texts = ("id", "created", "experiment", "fingerprint", "lease", "checkpoint", "result")
        cost = Cost(_MECHANISMS.validate_json(row["mechanisms"]), row["epsilon"], row["delta"])
        declared = frozenset(json.loads(row["declared"]))
        per_record = None if row["per_record"] is None else bool(row["per_record"])
        return Charge(
            cost=cost, declared=declared, per_record=per_record, **{key: row[key] for key in texts}
        )

    rows = database.execute(f"SELECT * FROM charges WHERE {condition} ORDER BY number", values)
    columns = [column[0] for column in rows.description]
    return [read(dict(zip(columns, row, strict=True))) for row in rows]


def _budgets(database: Database, number: str) -> list[tuple[str, Limit | None]]:
    query = "SELECT created, epsilon, delta, renyi_order FROM budgets WHERE account = ?"
    rows = database.execute(f"{query} ORDER BY number", (number,))
    return [(created, Limit(*limit) if limit[0] else None) for created, *limit in rows]


def _places(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
