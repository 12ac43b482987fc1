"""Which of a data set's settings `dplib init` paid for, and which its holder has declared."""

import json
from collections.abc import Sequence

from dplib.ledger.accounts import Account
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.datasets import BaseDataset
from dplib.workspace.ledgers import id_rules

# Settings that describe the people in the data, and that a release shows.
_SHOWN = ("population", "classes", "numbers", "categories", "shape", "frequency")


def paid_schema(ledger: Ledger, dataset: BaseDataset, account: Account) -> Charge | None:
    """The charge that the data set's `paid_schema` names, if it has one."""
    if not dataset.paid_schema:
        return None
    return ledger.schema_for(account, dataset.paid_schema, id_rules(dataset))


def declared_keys(dataset: BaseDataset, schemas: Sequence[Charge]) -> tuple[str, ...]:
    """The keys that are set to anything but what the votes found."""
    answers = {k: v for charge in schemas for k, v in json.loads(charge.result or "{}").items()}
    given = dataset.model_dump(mode="json", include=set(_SHOWN), exclude_unset=True)

    def is_paid(key: str) -> bool:
        value = given[key]
        if key in ("numbers", "categories"):
            return all(
                each in (answers.get(f"column {n}") or {}).values() for n, each in value.items()
            )
        if key == "classes":
            return value == answers.get(f"classes of {getattr(dataset, 'label', 'label')}")
        if key == "shape":  # whose height and width are those of every image
            return bool(answers) and answers.get("colours") in (
                None,
                "colour" if value[2:] else "grey",
            )
        return bool(value == answers.get(key))

    return () if dataset.public else tuple(k for k in _SHOWN if given.get(k) and not is_paid(k))
