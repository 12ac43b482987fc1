"""A sign of life from the flow to a GPU worker, which passes through the ledger's store.

A worker that sees it change knows that it has the flow's own ledger, and no copy, and that somebody
still waits for the model. Otherwise it would spend budget on settings that may be long out of date.
"""

import time
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from dplib.ledger.store import Store

HEARTBEAT = 3  # seconds between signs of life, in either direction


@dataclass(frozen=True)
class Beacon:
    """Kept like a checkpoint, under a name that no charge has."""

    store: Store
    name: str = field(default_factory=lambda: f"beacon-{uuid4().hex}")

    def flash(self) -> None:
        self.store.write_checkpoint(self.name, "latest", uuid4().bytes)

    def read(self) -> bytes | None:
        return self.store.read_checkpoint(self.name, "latest")

    def put_out(self) -> None:
        self.store.remove_checkpoints(self.name)


@dataclass
class Silence:
    """How long a value has stayed the same, by this host's clock alone."""

    value: Any
    since: float = field(default_factory=time.monotonic)

    def after(self, value: Any) -> float:
        """The seconds of silence, given the value now."""
        if value != self.value:
            self.value, self.since = value, time.monotonic()
        return time.monotonic() - self.since
