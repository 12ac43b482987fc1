"""A charge, as it is asked for and as the ledger keeps it."""

import json
from dataclasses import dataclass

from pydantic import TypeAdapter

from dplib.ledger.budget import Cost
from dplib.ledger.store import Database, Row, select
from dplib.privacy.statement import Mechanism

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
    # What the cost leaves out: the id of a training that it starts from; public records' marks.
    sources: frozenset[str] = frozenset()
    replaces: frozenset[str] = frozenset()  # the ids of paid models that are no longer wanted


@dataclass(frozen=True)
class Charge:
    """One training, or one publication of metrics."""

    id: str
    created: str
    experiment: str
    fingerprint: str
    cost: Cost
    declared: frozenset[str]
    unit: str | None  # None for a named one whose name was not kept
    lease: str | None
    checkpoint: str | None  # the SHA-256 of the one checkpoint that may be continued
    result: str | None  # the SHA-256 of the finished weights, or the noised metrics


def read_charges(database: Database, condition: str, *values: str) -> list[Charge]:
    """Those that meet a condition in SQL, oldest first."""
    query = f"SELECT * FROM charges WHERE {condition} ORDER BY number"
    return [_charge(row) for row in select(database, query, *values)]


def _charge(row: Row) -> Charge:
    texts = ("id", "created", "experiment", "fingerprint", "unit", "lease", "checkpoint", "result")
    return Charge(
        cost=Cost(MECHANISMS.validate_json(row["mechanisms"]), row["epsilon"], row["delta"]),
        declared=frozenset(json.loads(row["declared"])),
        **{key: row[key] for key in texts},
    )
