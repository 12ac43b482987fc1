"""Which of a data set's settings `dplib init` paid for, and which its holder has declared."""

import json
from collections.abc import Sequence

from dplib.ledger.accounts import Account
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.datasets import BaseDataset
from dplib.workspace.ledgers import id_rules


def paid_schema(ledger: Ledger, dataset: BaseDataset, account: Account) -> Charge | None:
    """The charge that the data set's `paid_schema` names, if it has one."""
    if not dataset.paid_schema:
        return None
    return ledger.schema_for(account, dataset.paid_schema, id_rules(dataset))


def declared_keys(dataset: BaseDataset, schemas: Sequence[Charge]) -> tuple[str, ...]:
    """The keys that are set to anything but what the votes found."""
    answers = {k: v for charge in schemas for k, v in json.loads(charge.result or "{}").items()}
    keys = () if dataset.public else dataset.shown_keys
    given = dataset.model_dump(mode="json", include=set(keys), exclude_unset=True)
    return tuple(k for k in keys if given.get(k) and not dataset.is_as_voted(k, given[k], answers))
