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
        for name, statistic in trainer.statistics.items():
            statistic.take(trainer.totals[name])


def train_reserved(
    ledger: Ledger,
    trainer: Trainer,
    leased: Charge,
    weights_now: Callable[[], bytes],
    watch: Callable[[History], None],
) -> bytes:
    """Finish the training, close its reservation, and only then return the weights.

    A reservation that was closed, but whose model never arrived, gives that same model again.
    """
    latest, store = leased.checkpoint, ledger.store
    if latest:
        if (content := store.read_checkpoint(leased.id, latest)) is None:
            raise LeaseError(leased.experiment)  # the new holder has saved a later one
        state = safetensors.torch.load(content)
        if state.pop("format_version") > FORMAT_VERSION:
            raise InputError("the checkpoint was written by a newer dplib; upgrade dplib")
        load_state_dict(trainer, state)
    due = time.monotonic() + _LEAST_INTERVAL

    def save(weights: bytes | None = None) -> None:
        nonlocal latest, due
        began = time.monotonic()
        content = to_bytes(state_dict(trainer) | {"format_version": torch.tensor(FORMAT_VERSION)})
        digest = sha256(content).hexdigest()
        store.write_checkpoint(leased.id, digest, content)
        ledger.save(leased, digest, sha256(weights).hexdigest() if weights else None)
        if latest and latest != digest:
            store.remove_checkpoints(leased.id, latest)
        now = time.monotonic()
        latest, due = digest, now + max(_LEAST_INTERVAL, (now - began) / _MOST_OVERHEAD)

    def after_step() -> None:
        watch(trainer.history)
        if time.monotonic() >= due:
            save()

    trainer.run(progress=True, after_step=after_step)
    weights = weights_now()
    save(weights)
    return weights
