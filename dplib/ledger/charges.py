"""A charge as it is requested and as it is kept, and an account's balance."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import TypeAdapter

from dplib.ledger.accounts import Account
from dplib.ledger.budget import Budget, Cost, Limit, plain_total
from dplib.ledger.sides import Side, histories
from dplib.ledger.store import Database, Row, select
from dplib.privacy.statement import Mechanism, Spend
from dplib.results.run import BudgetFigures, BudgetSummary, ChargeSummary, RecordedBudget, Remainder

MECHANISMS: TypeAdapter[tuple[Mechanism, ...]] = TypeAdapter(tuple[Mechanism, ...])
ID_RULES = "id rules"  # among a schema's answers: the keys that said who is one voter


@dataclass(frozen=True)
class Request:
    """A training to be charged, unless one that shares any of its `keys` is paid for already."""

    experiment: str
    keys: frozenset[str]
    fingerprint: str  # only a training with the same one can continue from a checkpoint
    cost: Cost
    metrics_epsilon: float | None = None  # charged later, but it has to fit now
    # What the cost leaves out: the training that it starts from, and its public records.
    sources: frozenset[str] = frozenset()
    replaces: frozenset[str] = frozenset()  # the ids of paid models that are no longer wanted
    labels: frozenset[str] = frozenset()  # further keys, which other trainings have too


@dataclass(frozen=True)
class Charge:
    """One training, one publication of metrics, a data set's settings, or one check."""

    id: str
    created: str
    experiment: str
    fingerprint: str
    cost: Cost
    declared: frozenset[str]
    unit: str | None  # None for a named one whose name was not kept
    lease: str | None
    checkpoint: str | None  # the SHA-256 of the one checkpoint that may be continued
    result: str | None  # the SHA-256 of the finished weights, or the noised figures
    side: Side | None = None  # the units that it read, unless it may have read any


def read_charges(database: Database, condition: str, *values: str) -> list[Charge]:
    """Return the charges that meet a condition in SQL, oldest first."""
    query = f"SELECT * FROM charges WHERE {condition} ORDER BY number"
    return [_charge(row) for row in select(database, query, *values)]


def _charge(row: Row) -> Charge:
    texts = ("id", "created", "experiment", "fingerprint", "unit", "lease", "checkpoint", "result")
    return Charge(
        cost=Cost(MECHANISMS.validate_json(row["mechanisms"]), row["epsilon"], row["delta"]),
        declared=frozenset(json.loads(row["declared"])),
        side=Side.parse(row["side"]) if row["side"] else None,
        **{key: row[key] for key in texts},
    )


@dataclass(frozen=True)
class Balance:
    """An account's charges and the budgets recorded for it, oldest first."""

    charges: list[Charge]
    budgets: list[tuple[str, Budget | None]]
    limit: Limit | None
    is_converted: bool  # from adding, so that its guarantee has twice the budget's delta
    account: Account
    per_record_runs: int

    def paid_by(self, is_held_out: bool = False) -> list[list[Cost]]:
        """Each history that a training unit, or else a held-out one, can have."""
        found = histories(self.charges, self.account.side(is_held_out))
        return [[charge.cost for charge in each] for each in found]

    @cached_property
    def spend(self) -> Spend:
        """What the training units have paid, at most, and the count of all runs."""
        worst = self._worst(is_held_out=False)
        figures = worst.model_dump(include={"epsilon", "delta"})
        counts = plain_total([charge.cost for charge in self.charges])
        return counts.model_copy(update=figures | {"per_record_runs": self.per_record_runs})

    def _worst(self, is_held_out: bool) -> Spend:
        total = self.limit.total if self.limit else plain_total
        return max(map(total, self.paid_by(is_held_out)), key=lambda spend: spend.epsilon)

    def left(self, run: Sequence[Cost]) -> Remainder | None:
        """The epsilon and delta that remain, and how many more runs of these costs fit."""
        if not self.limit:
            return None
        epsilon, delta = self.limit.left(self.spend)
        runs = min(self.limit.runs_that_fit(each, run) for each in self.paid_by()) if run else None
        return Remainder(epsilon=epsilon, delta=delta, runs=runs)

    def summary(self, account: Account) -> BudgetSummary:
        """Return the balance for showing. What is left is counted in runs like the last."""
        trainings = [charge for charge in self.charges if charge.cost.kind == "training"]
        metrics = {f"metrics:{charge.id}" for charge in trainings[-1:]}
        last = [*trainings[-1:], *(each for each in self.charges if each.fingerprint in metrics)]
        checks = [charge for charge in self.charges if charge.cost.kind == "check"]
        return BudgetSummary(
            budget=_figures(self.budgets[-1][1]),
            declared=_figures(account.budget),
            rules=[rule.kind for rule in self.limit.rules] if self.limit else [],
            converted=self.is_converted,
            spent=self.spend,
            left=self.left([charge.cost for charge in last]),
            held_out=self._worst(is_held_out=True) if checks else None,
            charges=[_summary(each) for each in self.charges if each.cost.kind != "check"],
            checks=[*map(_summary, checks)],
            budgets=[RecordedBudget(declared=when, budget=_figures(b)) for when, b in self.budgets],
        )


def _figures(budget: Budget | None) -> BudgetFigures | None:
    return BudgetFigures(**budget._asdict()) if budget else None


def _summary(charge: Charge) -> ChargeSummary:
    is_private = bool(charge.cost.mechanisms)
    return ChargeSummary(
        id=charge.id,
        created=charge.created,
        experiment=charge.experiment,
        kind=charge.cost.kind,
        epsilon=charge.cost.epsilon if is_private else None,
        delta=charge.cost.delta if is_private else None,
        finished=charge.result is not None,
    )
