"""Train under a reservation, so that a training that dies is continued and not paid for again.

A checkpoint is written whole, then named in the ledger by its hash, and only the one named there
is ever continued. So a reservation has a single line of descent, whatever files lie around. The
steps after the last checkpoint are lost unseen, and taken again with new noise.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import safetensors.torch
import torch

from dplib.errors import InputError
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import LeaseError, Ledger
from dplib.training.diagnostics import History
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes

FORMAT_VERSION = 1

_LEAST_INTERVAL = 1.0  # seconds between checkpoints
_MOST_OVERHEAD = 0.02  # the share of the time that checkpoints may take


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of a ledger's reservations, which its store keeps."""

    ledger: Ledger

    def train(
        self,
        trainer: Trainer,
        leased: Charge,
        weights_now: Callable[[], bytes],
        progress: bool,
        watch: Callable[[History], None] = lambda history: None,
    ) -> bytes:
        """Finish the training, close its reservation, and only then give out the weights.

        A reservation that was closed, but whose model never arrived, gives that same model again.
        """
        latest, store = leased.checkpoint, self.ledger.store
        if latest:
            if (content := store.read_checkpoint(leased.id, latest)) is None:
                raise LeaseError(leased.experiment)  # whose new holder has saved a later one
            state = safetensors.torch.load(content)
            if state.pop("format_version") > FORMAT_VERSION:
                raise InputError("the checkpoint was written by a newer dplib; upgrade dplib")
            trainer.load_state_dict(state)
        due = time.monotonic() + _LEAST_INTERVAL

        def save(weights: bytes | None = None) -> None:
            nonlocal latest, due
            began = time.monotonic()
            content = to_bytes(
                trainer.state_dict() | {"format_version": torch.tensor(FORMAT_VERSION)}
            )
            digest = sha256(content).hexdigest()
            store.write_checkpoint(leased.id, digest, content)
            self.ledger.save(leased, digest, sha256(weights).hexdigest() if weights else None)
            if latest and latest != digest:
                store.remove_checkpoints(leased.id, latest)
            now = time.monotonic()
            latest, due = digest, now + max(_LEAST_INTERVAL, (now - began) / _MOST_OVERHEAD)

        def after_step() -> None:
            watch(trainer.history)
            if time.monotonic() >= due:
                save()

        trainer.run(progress, after_step)
        weights = weights_now()
        save(weights)
        return weights
