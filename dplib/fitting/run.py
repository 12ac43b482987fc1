"""What `fit` and `PrivateLoop` both do around the private steps: check, state, charge, release."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.evaluation.diagnostics import threshold_warnings
from dplib.fitting.accounts import open_account
from dplib.fitting.between_steps import ModelWatch
from dplib.fitting.data import read_data
from dplib.fitting.reservation import Reservation, charge
from dplib.fitting.settings import Settings
from dplib.ledger.budget import Cost
from dplib.optim.scheduled import Updater
from dplib.params.training import Training
from dplib.privacy.clipping.bound.spectral import paused_power_iteration
from dplib.privacy.statement import NOT_COVERED, PUBLIC_RECORDS, Statement, chained, check_delta
from dplib.release.folder import WEIGHTS, not_finite
from dplib.release.lineage import lineage_of, training_of
from dplib.release.loading import Release
from dplib.training.distributed.process_group import ProcessGroup
from dplib.training.trainer import Trainer
from dplib.training.weights import to_bytes, weights_bytes

logger = logging.getLogger(__name__)

# By a statement's id, hashes of its rows and of their units. They are private, so never stored.
_GROUPINGS: dict[str, tuple[bytes, bytes]] = {}


class _NoRelease(Release):
    """A model that was trained without privacy. Its statement is None."""

    def save(self, folder: Any) -> NoReturn:
        raise InputError(
            "this model was trained with `private=False`, so it has no statement and may give its "
            "data away; train a new model without that argument"
        )


class Run:
    """One training from Python. The constructor runs every check, and charges nothing.

    `source` names the caller, and `arguments` are those of its call.
    """

    def __init__(
        self,
        source: str,
        arguments: Mapping[str, Any],
        updater: Callable[[nn.Module, Training], Updater],
        group: ProcessGroup,
    ) -> None:
        self.source, self.group, self.model = source, group, arguments["model"]
        keys = ("units", "collate_fn", "stand_in", "ragged")
        self.data = data = read_data(
            self.model, arguments["loss_fn"], arguments["data"], **{k: arguments[k] for k in keys}
        )
        group.assert_same("data", data.contents())
        self.settings = settings = Settings.of(source, arguments, len(data.records.unit_ids))
        has_units, unit_name = arguments["units"] is not None, arguments["unit_name"]
        self.unit = unit_name or ("unit" if has_units else "record")
        self._unrelated, public = arguments["unrelated"], arguments.get("public_data")
        public = None if public is None else data.public_records(public)
        if privacy := settings.privacy:
            check_delta(privacy.delta, settings.population, settings.plan.entries)
        self.cost = Cost.of_training(settings.plan.entries, privacy.delta) if privacy else Cost()
        self.trainer = Trainer(
            data.objective, settings.plan, settings.runtime, None, public, group, updater
        )
        _check_start(self.model)
        is_charged = arguments["account"] is not None and group.is_main
        self.account = (
            open_account(arguments["account"], has_units, unit_name) if is_charged else None
        )
        self.statement: Statement | None = None
        self.reservation: Reservation | None = None
        self.watch, self._has_noted_losses = ModelWatch(self.model), False

    def state(self, resumed: str | None = None) -> None:
        """Write the statement. The weights may have begun the `resumed` training already."""
        if not (privacy := self.settings.privacy):
            return
        plan = self.settings.plan
        alone = Statement.of(
            plan.entries,
            privacy.delta,
            unit=self.unit,
            population=self.settings.population,
            not_covered=(*NOT_COVERED, *[PUBLIC_RECORDS] * (plan.rule == "dp_lac")),
            **plan.facts(),
        )
        earlier = [each for each in lineage_of(self.model) if each.id != resumed]
        self.statement = statement = chained(alone, earlier, self._unrelated)
        self.group.assert_same(
            "earlier trainings of the model", [statement.epsilon, statement.delta]
        )
        self._grouping = rows, units = self.data.grouping()
        for each in statement.ancestors:
            their_rows, their_units = _GROUPINGS.get(each.id, (None, None))
            if their_rows == rows and their_units != units:
                raise InputError(
                    "these weights were trained on the same rows with other `units`, and that "
                    "cost is unknown for these; pass the same `units`, or build a new model"
                )
        self.warn([*plan.warnings(), *_chain_warnings(statement)])

    @contextmanager
    def training(self, reservation: Reservation | None = None) -> Iterator[Callable[[], None]]:
        """Charge the account, unless there is a `reservation`, and tag the weights with their cost.

        It yields what to call when the caller may copy the weights.
        """
        if self.account and not reservation:
            reservation = charge(*self.account, self.source, self.cost)
        self.reservation = reservation
        if self.statement:
            self.statement = reservation.stated(self.statement) if reservation else self.statement
            _GROUPINGS[self.statement.id] = self._grouping
        self.model.zero_grad()  # an earlier gradient may have had no noise
        # How many passes the caller makes may depend on the rows, so those must leave no trace.
        with (
            paused_power_iteration(self.model),
            training_of(self.model, self.statement) as note_values,
        ):
            yield note_values

    def take_losses(self) -> Tensor:
        """The exact, finite losses of the units since the last call. Nothing else is kept."""
        pieces, self.trainer.history.pieces = self.trainer.history.pieces, {}
        losses = torch.cat(pieces.get("loss", [torch.zeros(0)]))
        if not (self._has_noted_losses or losses.isfinite().all()):
            self._has_noted_losses = True
            logger.warning(  # a warning of Python's could be made an error, which would stop it
                "Some unit's loss is not finite, so it counts as zero, and is left out of the mean "
                "loss. Look for missing values in the data, or lower the learning rate."
            )
        return losses[losses.isfinite()]

    def release(self, weights: bytes | None = None) -> Release:
        """Close the reservation, unless a checkpoint did so with these `weights`."""
        unclosed = self.reservation if weights is None else None
        weights = weights or weights_bytes(self.model)
        if broken := not_finite(weights):
            raise InputError(
                f"the training left {broken[0]!r} not finite, so there is no release; build a new "
                "model, and lower `learning_rate`"
            )
        if unclosed:  # only now, since a loop's caller may go back to earlier, finite weights
            unclosed.close(weights)
        if not self.statement:
            return _NoRelease(self.model, cast(Statement, None))
        if self.group.is_main:  # no other has a record of the clip norm
            self.warn(threshold_warnings(self.trainer.threshold.record()))
        statement = self.statement
        known = {each.id for each in (*statement.links(), *statement.unrelated)}
        # A second loop, or a callback, may have trained the same weights meanwhile.
        if more := [each for each in lineage_of(self.model) if each.id not in known]:
            earlier = [*statement.ancestors, *statement.unrelated, *more]
            statement = chained(statement.links()[-1], earlier, self._unrelated)
        files = {WEIGHTS: sha256(weights).hexdigest()}
        return Release(self.model, statement.model_copy(update={"files": files}))

    def warn(self, messages: list[str]) -> None:
        """Show warnings once among the processes, at the line of the caller's caller."""
        for message in messages if self.group.is_main else ():
            warnings.warn(message, stacklevel=4)


def check_call(model: object, loss_fn: object) -> None:
    """Refuse the first two arguments if they are of another kind, as when they are swapped."""
    if not isinstance(model, nn.Module):
        raise InputError(f"`model` is of type {type(model).__name__}; pass a `torch.nn.Module`")
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InputError(
            "DistributedDataParallel cannot share a private step; pass the model that it wraps to "
            "`fit`, which uses all the processes of torchrun itself"
        )
    if not callable(loss_fn) or isinstance(loss_fn, nn.modules.loss._Loss):
        raise InputError(
            "`loss_fn` should take the model and a batch, and return one loss for each row, like "
            '`lambda model, batch: cross_entropy(model(batch[0]), batch[1], reduction="none")`'
        )


def _check_start(model: nn.Module) -> None:
    """Refuse non-finite weights now, so that no privacy is spent on a model with no release."""
    for name, values in model.state_dict().items():
        suspect = not values.isfinite().all()
        if suspect and not_finite(to_bytes({name: values})):
            raise InputError(
                f"{name!r} is not finite, and such weights are never released; build a new model "
                "or, if it is a constant, register that buffer with `persistent=False`"
            )


def _chain_warnings(statement: Statement) -> list[str]:
    if not statement.own:
        return []
    return [
        f"these weights were trained before, so this call's epsilon of {statement.own.epsilon:g} "
        f"brings theirs to {statement.epsilon:g}, at delta {statement.delta:g}; to start afresh, "
        "build a new model"
    ]
