"""Charges a training from Python before its first step, and keeps its checkpoints in a folder.

As in the pipeline, the ledger names the one checkpoint that may be continued, so a copy of the
folder gives no second model. Without an account, a ledger in the folder does that.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel, ValidationError
from torch import Tensor

from dplib.errors import InputError
from dplib.files import write_file
from dplib.ledger.accounts import Account
from dplib.ledger.budget import Cost
from dplib.ledger.charges import Charge, Request
from dplib.ledger.file import LedgerFile
from dplib.ledger.ledger import Ledger
from dplib.ledger.store import RECORD, Database, Store
from dplib.privacy.statement import Statement
from dplib.training.checkpoints import Checkpoints

_NOTE = "training.json"
_ANEW = "name a new folder in `checkpoint`, which trains and pays again"


class _Note(BaseModel):
    """What a checkpoint folder says of its training."""

    format_version: Literal[1] = 1
    key: str  # by which the ledger finds the charge
    ledger: str  # that ledger's id


@dataclass(frozen=True)
class _FolderStore(LedgerFile):
    """Checkpoints beside `path`, with the tables of another store."""

    tables: Store

    def __str__(self) -> str:
        return str(self.tables)

    def transaction(self, commit: bool = True) -> AbstractContextManager[Database]:  # type: ignore[override]
        return self.tables.transaction(commit)


@dataclass(frozen=True)
class Reservation:
    """The right to one training. `leased` is its charge, which this process holds."""

    ledger: Ledger
    account: Account
    leased: Charge

    def stated(self, statement: Statement) -> Statement:
        """The statement under the charge's id, with what the account had spent before."""
        ledger, account, budget = self.ledger, self.account, self.account.budget
        spent = ledger.spent_before(self.leased, account, budget) if budget else None
        return statement.model_copy(update={"id": self.leased.id, "spent_before": spent})

    def checkpoints(self, state: Callable[[], dict[str, Tensor]]) -> Checkpoints:
        return Checkpoints(self.ledger, self.leased, state)

    def close(self, weights: bytes) -> None:
        """Record the finished weights of a training that has no checkpoints."""
        self.ledger.save(self.leased, "", sha256(weights).hexdigest())


def charge(ledger: Ledger, account: Account, source: str, cost: Cost) -> Reservation:
    """Pay for a training that cannot be continued."""
    key = uuid4().hex
    leased = ledger.reserve(account, Request(source, frozenset({key}), key, cost))
    return Reservation(ledger, account, leased)


class CheckpointFolder:
    """A folder that belongs to one training.

    Attributes:
        begun: The training's charge, if an earlier call has made it.
    """

    def __init__(
        self, folder: str | os.PathLike[str], opened: tuple[Ledger, Account] | None
    ) -> None:
        self._folder = Path(folder).expanduser().absolute()
        own = LedgerFile(self._folder / "ledger.db")
        if opened:
            ledger, self._account = opened
            self._ledger = ledger.with_store(_FolderStore(own.path, ledger.store))
        else:
            names = frozenset({"checkpoint"})
            self._ledger, self._account = Ledger(own), Account("this", names, names, None, RECORD)
        self._note = self._read_note()
        self.begun = self._note and self._ledger.latest(self._account, {self._note.key})
        if self._note and self._note.ledger != self._ledger.identity():
            raise self._of_another_account()
        if self._note and not self.begun and self._ledger.knows_key(self._note.key):
            raise self._of_another_account()

    def reserve(self, source: str, fingerprint: str, cost: Cost) -> Reservation:
        """Take over the folder's training, or pay for one if it has none."""
        if begun := self.begun:
            if (begun.fingerprint, begun.cost) != (fingerprint, cost):
                raise InputError(
                    f"{self._folder} holds a training with other settings, data or frozen weights; "
                    f"to continue it, make the same call with the same seed, or else {_ANEW}"
                )
            saved = begun.checkpoint and self._ledger.store.read_checkpoint(
                begun.id, begun.checkpoint
            )
            # A callback has seen the steps up to there, so they are never taken again for nothing.
            if begun.checkpoint and not (saved and sha256(saved).hexdigest() == begun.checkpoint):
                raise InputError(
                    f"{self._folder} lacks the latest checkpoint of its training; name the folder "
                    f"that has it, or else {_ANEW}"
                )
        if not (note := self._note):
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                note = _Note(key=uuid4().hex, ledger=self._ledger.identity(create=True))
                write_file(self._folder / _NOTE, note.model_dump_json().encode())
            except OSError as error:
                raise InputError(
                    f"{self._folder} cannot be written ({error.strerror}); name another folder"
                ) from None
        request = Request(source, frozenset({note.key}), fingerprint, cost)
        return Reservation(
            self._ledger, self._account, self._ledger.reserve(self._account, request)
        )

    def _read_note(self) -> _Note | None:
        if self._folder.is_file():
            raise InputError(f"{self._folder} is a file; name a folder in `checkpoint`")
        path = self._folder / _NOTE
        try:
            return _Note.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError:
            raise InputError(f"{path} is damaged, or is not this dplib's; {_ANEW}") from None

    def _of_another_account(self) -> InputError:
        return InputError(
            f"the training in {self._folder} was begun with another `account` or ledger; go back "
            f"to that, or else {_ANEW}"
        )
