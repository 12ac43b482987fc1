"""Work out what the next run would train and be charged, without changing anything."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dplib.errors import InputError
from dplib.ledger.accounts import Account
from dplib.ledger.budget import Cost
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.privacy.statement import exact_sum
from dplib.results.run import RunFacts
from dplib.stages.decision import Decision, Training
from dplib.stages.schema import paid_schema
from dplib.stages.stored import DvcLookup
from dplib.stages.trained import RUN, check_code, parse_run
from dplib.stages.unreadable import held_back
from dplib.workspace.accounts import account_of
from dplib.workspace.ledgers import open_ledger
from dplib.workspace.paths import RELEASES
from dplib.workspace.sources import check_links


@dataclass
class Preview:
    """What the next run would do for one experiment. A refusal may leave fields empty."""

    name: str
    state: Literal["new", "unfinished", "shared", "trained", "refused"] = "new"
    run: RunFacts | None = None
    models: list[str] = field(default_factory=list)  # the ids of the finished models it would get
    metrics_epsilon: float | None = None  # of its published metrics, paid already or not
    charges: list[Cost] = field(default_factory=list)
    left: dict[str, Any] | None = None  # epsilon, delta and runs; public data has no budget
    refusal: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def epsilon(self) -> float | None:
        """The epsilon that the experiment's statement would give."""
        training = self.run.epsilon if self.run else None
        return None if training is None else exact_sum([training, self.metrics_epsilon or 0])


def preview(stored: DvcLookup) -> list[Preview]:
    """Preview each experiment in the order of params.yaml, as if the earlier ones had run."""
    params, previews = stored.params, []
    check_links(params)
    scratch = open_ledger(params, stored.marks).dry_run()
    held = held_back(params, stored.unreadable(), stored.marks)
    real = {charge.id for charge in scratch.charges()}
    for name, experiment in params.experiments.items():
        account, found = account_of(params, experiment.dataset, stored.marks), Preview(name)
        training = Training(params, name, stored.training_split(experiment.dataset))
        before = scratch.balance(account).charges
        try:
            if name not in held and (schema := paid_schema(scratch, training.dataset, account)):
                training.schema = schema.cost.mechanisms
            if name in held:
                with suppress(InputError):
                    found.run = training.run
                raise InputError(held[name])
            released = _train(found, stored, training, scratch, account, real)
            _publish(found, training, scratch, account, released)
        except InputError as error:
            found.state, found.refusal = "refused", str(error)
        balance = scratch.balance(account)
        new = (charge.cost for charge in balance.charges[len(before) :])
        found.charges = [cost for cost in new if cost.mechanisms]
        found.left = balance.left(_one_more(found, training, scratch))
        previews.append(found)
    return previews


def _train(
    found: Preview,
    stored: DvcLookup,
    training: Training,
    scratch: Ledger,
    account: Account,
    real: set[str],
) -> str:
    """Dry-run the `train` stage, and return the id of the training that would be released."""
    name, experiment = found.name, training.experiment
    if experiment.privacy and not experiment.paired:
        found.metrics_epsilon = experiment.release.metrics_epsilon
    if runs := stored.runs(name):
        scratch.declare(account)
        found.state, found.run, found.models = "trained", runs[0], [run.id for run in runs]
        check_code(name, runs[0])
        return found.models[0]
    own_releases = {RELEASES / other for other in training.params.experiments if other != name}
    start = Path(experiment.init_from or "")
    decision = Decision(
        training,
        account,
        stored.digest(name),
        frozenset(stored.retrain.get(name, ())),
        stored.ingested,
        has_start=start.exists() or start not in own_releases,
    )
    known = {charge.id for charge in scratch.charges()}
    try:
        outcomes = decision.dry_run(scratch)
    except InputError:
        with suppress(InputError):
            found.run, found.models = training.run, decision.closed(scratch)
        raise
    runs = [parse_run(name, each[RUN]) for each in outcomes if not isinstance(each, Charge)]
    leased = {each.id for each in outcomes if isinstance(each, Charge)}
    found.models = decision.closed(scratch)
    if not leased:
        found.state, found.run = "trained", runs[0]
    else:
        found.run, found.warnings = training.run, training.plan.warnings()
        if leased & real:
            found.state = "unfinished"
        elif leased <= known and experiment.privacy:
            found.state = "shared"
    return outcomes[0].id if isinstance(outcomes[0], Charge) else runs[0].id


def _publish(
    found: Preview, training: Training, scratch: Ledger, account: Account, id: str
) -> None:
    if not (found.run and found.run.mechanism) or training.experiment.paired:
        return
    if (charge := scratch.find(id)) is None:
        raise InputError(
            f"the ledger {scratch} has not charged for its model; name the ledger that it was "
            f"trained under in DPLIB_LEDGER, or pay for a new one with `dplib retrain {found.name}`"
        )
    if found.metrics_epsilon:  # metrics that are published already stay as they are
        published = scratch.publish(account, charge, found.metrics_epsilon, dict)
        found.metrics_epsilon = published.cost.epsilon


def _one_more(found: Preview, training: Training, scratch: Ledger) -> list[Cost]:
    """Return the costs of one more model like this one."""
    if not (found.run and found.run.delta) or training.experiment.paired:
        return []
    if found.models and (paid := scratch.find(found.models[0])):  # this avoids loading torch
        cost = paid.cost
    else:
        cost = Cost.of_training(training.plan.entries, found.run.delta)
    return [cost, Cost.of_metrics(found.metrics_epsilon)] if found.metrics_epsilon else [cost]
