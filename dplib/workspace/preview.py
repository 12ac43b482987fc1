"""What the next run would train and be charged, experiment by experiment. It changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

from dplib.errors import InputError
from dplib.params.gates import check_names
from dplib.params.loading import Params
from dplib.privacy.budget import BudgetError, Cost, total
from dplib.privacy.ledger import Account, Charge, Ledger, Request
from dplib.privacy.statement import exact_sum
from dplib.workspace.accounts import account_of, open_ledger
from dplib.workspace.dependencies import training_settings
from dplib.workspace.stored import Stored

if TYPE_CHECKING:
    from dplib.training.planning import Plan
    from dplib.training.workload import Workload


@dataclass
class Preview:
    """One experiment. What could not be worked out before a refusal is left empty."""

    name: str
    state: Literal["new", "unfinished", "trained", "refused"] = "new"
    run: dict[str, Any] | None = None  # the facts of run.json
    metrics_epsilon: float | None = None  # of its published metrics, paid already or not
    charges: list[Cost] = field(default_factory=list)
    left: tuple[float, float] | None = None  # epsilon and delta; public data has no budget
    refusal: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def epsilon(self) -> float | None:
        """What its statement would say."""
        training = self.run["epsilon"] if self.run else None
        return None if training is None else exact_sum([training, self.metrics_epsilon or 0])


@dataclass
class _Trial:
    """An account's charges, and those that the run would add."""

    past: list[Charge]
    costs: list[Cost]
    for_whole_units: bool

    def add(self, account: Account, costs: list[Cost], metrics_epsilon: float | None) -> None:
        """Take all the `costs` or, as the ledger would refuse them, none."""
        trains = any(cost.kind == "training" for cost in costs)
        if account.limit:
            for repeat, cost in enumerate(costs):
                account.check_unit(cost, self.for_whole_units)
                try:
                    account.limit.admit([*self.costs, *costs[:repeat]], cost, metrics_epsilon)
                except BudgetError as error:
                    room = f"the budget has room for {repeat} of its `repeats`. After those, "
                    raise BudgetError(f"{room if repeat else ''}{error}") from None
        self.costs += costs
        self.for_whole_units |= trains and not account.per_record


def preview(params: Params) -> list[Preview]:
    """Each experiment in the order of params.yaml, given that those before it ran."""
    with TemporaryDirectory(prefix="dplib-") as scratch:
        return [*_in_turn(params, open_ledger(), Stored(params, Path(scratch)))]


def _in_turn(params: Params, ledger: Ledger, stored: Stored) -> Iterator[Preview]:
    trials: dict[frozenset[str], _Trial] = {}
    for name, experiment in params.experiments.items():
        account = account_of(params, experiment.dataset)
        if account.marks not in trials:
            past = ledger.balance(account).charges
            whole = any(each.is_for_whole_units for each in past)
            trials[account.marks] = _Trial(past, [each.cost for each in past], whole)
        trial, found = trials[account.marks], Preview(name)
        before = len(trial.costs)
        try:
            _try(found, stored, ledger, account, trial)
        except InputError as error:
            found.state, found.refusal = "refused", str(error)
        found.charges = [cost for cost in trial.costs[before:] if cost.mechanisms]
        found.left = (
            account.limit.left(total(trial.costs, account.limit)) if account.limit else None
        )
        yield found


def _try(found: Preview, stored: Stored, ledger: Ledger, account: Account, trial: _Trial) -> None:
    experiment = stored.params.experiments[found.name]
    if experiment.privacy and not experiment.paired:
        found.metrics_epsilon = experiment.release.metrics_epsilon
    if run := stored.run(found.name):
        found.state, found.run, released = "trained", run, run["id"]
    else:
        training = _Training(stored, found.name)
        found.run, found.warnings = training.facts(), training.plan.warnings()
        continued = training.reservations(ledger, account, trial.past)
        released = continued[0] and continued[0].id
        if any(continued):
            found.state = "unfinished"
        trial.add(account, [training.cost] * continued.count(None), found.metrics_epsilon)
    if not found.metrics_epsilon:
        return
    if paid := _latest(ledger, account, f"metrics:{released}"):
        found.metrics_epsilon = paid.cost.epsilon  # they stay as they were published
    else:
        trial.add(account, [Cost.of_metrics(found.metrics_epsilon)], None)


def _latest(ledger: Ledger, account: Account, fingerprint: str) -> Charge | None:
    """The charge that the ledger would offer to continue."""
    offered: list[Charge] = []

    def note(charge: Charge) -> bool:
        offered.append(charge)
        return True

    ledger.rehearse(account, [Request("", fingerprint, Cost())], note)
    return next(iter(offered), None)


class _Training:
    """A training that is yet to finish. Its imports wait, since a trained one needs no torch."""

    def __init__(self, stored: Stored, name: str) -> None:
        from dplib.workloads import workload_of
        from dplib.workspace.planning import charged, plan_of

        self.stored, self.name, self.experiment = stored, name, stored.params.experiments[name]
        self.dataset = stored.params.datasets[self.experiment.dataset]
        self.workload: Workload[Any] = workload_of(self.dataset, self.experiment)
        measured = self.workload.metric_names(self.dataset, self.experiment.evaluation)
        check_names(self.experiment.require, measured)
        self.plan: Plan = plan_of(self.dataset, self.experiment, self.workload, self._count_units)
        self.cost, _ = charged(self.experiment, self.plan)

    def facts(self) -> dict[str, Any]:
        from dplib.workspace.planning import run_facts

        return run_facts(self.dataset, self.experiment, self.workload, self.plan)

    def reservations(
        self, ledger: Ledger, account: Account, past: list[Charge]
    ) -> list[Charge | None]:
        """For each repeat, the paid reservation that it would continue."""
        from dplib.training.checkpoints import Checkpoints
        from dplib.workspace.planning import fingerprints

        own = (each for each in past if each.experiment == self.name)
        unfinished = {each.id for each in own if Checkpoints(ledger).can_continue(each)}
        if not unfinished:  # as is usual, and then no model has to be built
            return [None] * self.experiment.repeats
        settings = training_settings(self.stored.params, self.name)
        digest, weights = self.stored.digest(self.name), self.workload.weights(self._model)
        latest = (
            _latest(ledger, account, fingerprint)
            for fingerprint in fingerprints(self.name, settings, self.plan, digest, weights)
        )
        return [each if each and each.id in unfinished else None for each in latest]

    def _count_units(self) -> int:
        table = self.stored.training_side(self.experiment.dataset)
        return len(self.workload.objective(self._model, table).records.unit_ids)

    @cached_property
    def _model(self) -> Any:
        from dplib.release.loading import public_weights

        if not (start := self.experiment.init_from):
            return self.workload.build()
        initial = public_weights(Path(start), self.workload.config())
        return self.workload.starting_from(initial).trained(initial)
