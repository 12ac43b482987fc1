"""Where an account stands, for `dplib budget`, `dplib plan` and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dplib.ledger.accounts import Account
from dplib.ledger.budget import Budget, Cost, Limit
from dplib.ledger.charges import Charge
from dplib.privacy.statement import Spend


@dataclass(frozen=True)
class Balance:
    """An account's charges and the budgets recorded for it, oldest first."""

    charges: list[Charge]
    budgets: list[tuple[str, Budget | None]]
    limit: Limit | None
    spend: Spend
    is_converted: bool  # from adding, so that its guarantee has twice the budget's delta

    def left(self, run: Sequence[Cost]) -> dict[str, Any] | None:
        """The epsilon and delta that remain, and how many more runs of these costs fit."""
        if not self.limit:
            return None
        epsilon, delta = self.limit.left(self.spend)
        earlier = [charge.cost for charge in self.charges]
        runs = self.limit.runs_that_fit(earlier, run) if run else None
        return {"epsilon": epsilon, "delta": delta, "runs": runs}

    def summary(self, account: Account) -> dict[str, Any]:
        """In plain values. What is left is counted in runs like the last."""
        trainings = [charge for charge in self.charges if charge.cost.kind == "training"]
        metrics = {f"metrics:{charge.id}" for charge in trainings[-1:]}
        last = [*trainings[-1:], *(each for each in self.charges if each.fingerprint in metrics)]
        budget = self.budgets[-1][1]
        return {
            "budget": budget and budget._asdict(),
            "declared": account.budget and account.budget._asdict(),
            "rules": [rule.kind for rule in self.limit.rules] if self.limit else [],
            "converted": self.is_converted,
            "spent": self.spend.model_dump(),
            "left": self.left([charge.cost for charge in last]),
            "charges": [_plain(charge) for charge in self.charges],
            "budgets": [
                {"declared": when, "budget": each and each._asdict()} for when, each in self.budgets
            ],
        }


def _plain(charge: Charge) -> dict[str, Any]:
    is_private = bool(charge.cost.mechanisms)
    return {
        "id": charge.id,
        "created": charge.created,
        "experiment": charge.experiment,
        "kind": charge.cost.kind,
        "epsilon": charge.cost.epsilon if is_private else None,
        "delta": charge.cost.delta if is_private else None,
        "finished": charge.result is not None,
    }
