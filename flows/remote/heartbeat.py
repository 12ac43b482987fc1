"""The heartbeat that a flow sends to a GPU worker through the ledger, and a watchdog for it.

A worker that sees the heartbeat change knows that it has the flow's own ledger and not a copy, and
that the flow still waits for the model. Otherwise it could spend budget on outdated settings.
"""

import time
from dataclasses import dataclass, field
from uuid import uuid4

from dplib.ledger.ledger import Ledger

INTERVAL = 3  # seconds between beats, in either direction


@dataclass(frozen=True)
class Heartbeat:
    """A value in the ledger that changes at each beat."""

    ledger: Ledger
    name: str = field(default_factory=lambda: f"heartbeat-{uuid4().hex}")

    def beat(self) -> None:
        self.ledger.write_heartbeat(self.name, uuid4().bytes)

    def read(self) -> bytes | None:
        return self.ledger.read_heartbeat(self.name)

    def clear(self) -> None:
        self.ledger.write_heartbeat(self.name, None)


@dataclass
class Watchdog:
    """Times how long a value stays the same. It uses only this host's clock."""

    value: object = None
    since: float = field(default_factory=time.monotonic)

    def silence(self, value: object = None) -> float:
        """Take the current value, and return the seconds since it last changed."""
        if value != self.value:
            self.value, self.since = value, time.monotonic()
        return time.monotonic() - self.since
