"""Which account of the ledger a data set of params.yaml draws on."""

import re
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from dplib.data.marks import WEAK, true_path
from dplib.errors import InputError
from dplib.files import read_json
from dplib.params.loading import Params
from dplib.privacy.budget import Limit
from dplib.privacy.ledger import Account, Ledger
from dplib.workspace.ledgers import named_ledger
from dplib.workspace.ledgers import open_ledger as open_ledger  # where stages find it
from dplib.workspace.paths import out

_DECLARED = ("name:", "path:", "file:")  # the marks that do not come from the readings
_ALL_WITHIN = re.compile(r"(/\*+)+/*$")  # a glob that means its whole folder


def account_of(params: Params, name: str) -> Account:
    """The account of a data set. Entries over the same data share it, under the tightest budget."""
    unmatched = {other: _marks(params, other) for other in params.datasets}
    marks, entries = unmatched.pop(name), [name]
    while same := [other for other in unmatched if unmatched[other] & marks]:
        marks = marks.union(*(unmatched.pop(other) for other in same))
        entries += same
    declared = frozenset(mark for mark in _marks(params, name) if mark.startswith(_DECLARED))
    budgets = [budget for each in entries if (budget := params.datasets[each].budget)]
    per_record = params.datasets[name].unit is None
    if not budgets:
        return Account(marks, declared, None, per_record)
    if len(budgets) < len(entries):
        raise InputError(
            f"the data sets {' and '.join(entries)} hold the same data, which cannot be both "
            "public and private; give each of them the `budget`"
        )
    if len({budget.renyi_order for budget in budgets}) > 1:
        raise InputError(
            f"the data sets {' and '.join(entries)} hold the same data, and so share a budget; "
            "give them the same `renyi_order`"
        )
    tightest = (min(each.epsilon for each in budgets), min(each.delta for each in budgets))
    return Account(marks, declared, Limit(*tightest, budgets[0].renyi_order), per_record)


def budget_summary(ledger: Ledger, account: Account) -> dict[str, Any]:
    """An account in plain values: its budget, what is spent and left, and each charge."""
    balance, limit = ledger.balance(account), account.limit
    left = (
        dict(zip(("epsilon", "delta"), limit.left(balance.spend), strict=True)) if limit else None
    )
    charges = []
    for charge in balance.charges:
        private = bool(charge.cost.mechanisms)
        charges.append(
            {
                "id": charge.id,
                "created": charge.created,
                "experiment": charge.experiment,
                "kind": charge.cost.kind,
                "epsilon": charge.cost.epsilon if private else None,
                "delta": charge.cost.delta if private else None,
                "finished": charge.result is not None,
            }
        )
    return {
        "budget": asdict(limit) if limit else None,
        "spent": balance.spend.model_dump(),
        "left": left,
        "charges": charges,
        "budgets": [
            {"declared": when, "budget": asdict(each) if each else None}
            for when, each in balance.budgets
        ],
    }


def usable_marks(marks: Collection[str]) -> set[str]:
    """Leave out the weak marks, unless the ledger has one from a version that relied on them."""
    strong = {mark for mark in marks if not mark.startswith(WEAK)}
    weak = {mark.removeprefix(WEAK) for mark in marks if mark.startswith(WEAK)}
    return strong | weak if weak and named_ledger().knows_as_private(weak) else strong


def _marks(params: Params, name: str) -> frozenset[str]:
    ingested = out("ingest", name) / "marks.json"
    found = read_json(ingested) if ingested.is_file() else []
    path = params.datasets[name].path  # which simulated data lacks
    # As written too, which is all that older ledgers have.
    spellings = [path, true_path(_ALL_WITHIN.sub("", path))] if path else []
    return frozenset(
        [f"name:{name}", *(f"path:{each}" for each in spellings), *usable_marks(found)]
    )
