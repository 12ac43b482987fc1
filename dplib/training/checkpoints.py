"""Train under a reservation, so that a training that dies is continued and not paid for again.

A checkpoint is written whole, then named in the ledger by its hash, and only the one named there
is ever continued. So a reservation has a single line of descent, whatever files lie around. The
steps after the last checkpoint are lost unseen, and taken again with new noise.
"""

import time
from collections.abc import Callable
from hashlib import sha256

import safetensors.torch
import torch
from torch import Tensor

from dplib.errors import InputError
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import LeaseError, Ledger
from dplib.optim.optimizers import prefixed, section
from dplib.privacy.clipping.bound.spectral import singular_vectors
from dplib.training.diagnostics import History
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes

FORMAT_VERSION = 1

_LEAST_INTERVAL = 1.0  # seconds between checkpoints
_MOST_OVERHEAD = 0.02  # the share of the time that checkpoints may take


def state_dict(trainer: Trainer) -> dict[str, Tensor]:
    """Return everything that is needed to continue a training, as one flat table.

    The stream is left out. A new process has a new key, so a step that is taken again never meets
    the noise that it had before.
    """
    with trainer.in_float32():
        state = prefixed("updater", trainer.optimizer.state_dict())
        vectors = singular_vectors(trainer.model)
        state |= prefixed("spectral", {name: each.clone() for name, each in vectors.items()})
    state |= prefixed("threshold", trainer.threshold.state_dict())
    state |= prefixed("live", trainer.freezing.live)
    state |= prefixed("history", trainer.history.columns())
    state |= prefixed("blocks", trainer.block_history.totals)
    state |= prefixed("statistics", trainer.totals)
    return state | {"steps_taken": torch.tensor(trainer.steps_taken)}


def load_state_dict(trainer: Trainer, state: dict[str, Tensor]) -> None:
    """Have a new trainer continue from a `state_dict`."""
    trainer.steps_taken = int(state["steps_taken"])
    trainer.threshold.load_state_dict(section(state, "threshold"))
    trainer.freezing.live = {k: x.to(trainer.device) for k, x in section(state, "live").items()}
    trainer.history.pieces = {name: [x] for name, x in section(state, "history").items()}
    for name, total in trainer.block_history.totals.items():
        total.copy_(state[f"blocks/{name}"])
    trainer.totals.update(section(state, "statistics"))  # they are noised once, and never again
    with trainer.in_float32():
        trainer.optimizer.load_state_dict(section(state, "updater"))
        for name, vector in section(state, "spectral").items():
            trainer.model.get_buffer(name).copy_(vector)
        for name, statistic in trainer.statistics.items():
            if name in trainer.totals:  # a closing one is only in the last checkpoint
                statistic.take(trainer.totals[name])


class Checkpoints:
    """The checkpoints of one leased reservation. `state` gives what each is to hold."""

    def __init__(
        self, ledger: Ledger, leased: Charge, state: Callable[[], dict[str, Tensor]]
    ) -> None:
        self._ledger, self._leased, self._state = ledger, leased, state
        self._latest, self._due = leased.checkpoint, time.monotonic() + _LEAST_INTERVAL

    def load(self) -> dict[str, Tensor] | None:
        """Return the state to continue from, if there is one."""
        if not self._latest:
            return None
        if (content := self._ledger.store.read_checkpoint(self._leased.id, self._latest)) is None:
            raise LeaseError(self._leased.experiment)  # the new holder has saved a later one
        state = safetensors.torch.load(content)
        if state.pop("format_version") > FORMAT_VERSION:
            raise InputError("the checkpoint was written by a newer dplib; upgrade dplib")
        return state

    def save(self, weights: bytes | None = None) -> None:
        """Write a checkpoint. With the final `weights`, close the reservation."""
        began, leased, store = time.monotonic(), self._leased, self._ledger.store
        content = to_bytes(self._state() | {"format_version": torch.tensor(FORMAT_VERSION)})
        digest = sha256(content).hexdigest()
        store.write_checkpoint(leased.id, digest, content)
        self._ledger.save(leased, digest, sha256(weights).hexdigest() if weights else None)
        if self._latest and self._latest != digest:
            store.remove_checkpoints(leased.id, self._latest)
        now = time.monotonic()
        self._latest, self._due = digest, now + max(_LEAST_INTERVAL, (now - began) / _MOST_OVERHEAD)

    def save_if_due(self) -> None:
        """Write a checkpoint, unless the last one is recent."""
        if time.monotonic() >= self._due:
            self.save()

    def finish(
        self, trainer: Trainer, weights_now: Callable[[], bytes], watch: Callable[[History], None]
    ) -> bytes:
        """Take the remaining steps, close the reservation, and only then return the weights."""

        def after_step() -> None:
            watch(trainer.history)
            self.save_if_due()

        trainer.run(progress=True, after_step=after_step)
        trainer.close()
        weights = weights_now()
        self.save(weights)
        return weights


def train_reserved(
    ledger: Ledger,
    trainer: Trainer,
    leased: Charge,
    weights_now: Callable[[], bytes],
    watch: Callable[[History], None],
) -> bytes:
    """Finish the training from its last checkpoint, and return the weights.

    A reservation that was closed, but whose model never arrived, gives that same model again.
    """
    checkpoints = Checkpoints(ledger, leased, lambda: state_dict(trainer))
    if state := checkpoints.load():
        load_state_dict(trainer, state)
    return checkpoints.finish(trainer, weights_now, watch)
