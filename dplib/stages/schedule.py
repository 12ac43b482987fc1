"""When an experiment on private data is trained again.

Whether private data has changed is itself private, so it never decides. A model stays until the
calendar, a paid check, `dplib retrain` or a changed setting replaces it. The `fingerprint` stage
passes that on to DVC, by giving `train` the digest of the data on which the model was trained.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, partial

from dplib import clock
from dplib.errors import InputError
from dplib.files import read_json
from dplib.ledger.accounts import Account
from dplib.ledger.budget import Cost
from dplib.ledger.charges import Charge
from dplib.ledger.ledger import Ledger
from dplib.params.experiments import DEFAULT_PERIOD
from dplib.params.fields import format_duration
from dplib.privacy.statement import Statement, exact_sum, is_too_large
from dplib.release.folder import read_statement, verify
from dplib.results.run import RunRecord
from dplib.results.service import Cause, Schedule
from dplib.stages.dependencies import training_digest, training_settings, with_replaced
from dplib.stages.paid import (
    given_key,
    has_earlier_defaults,
    is_replaced,
    paid_model,
    released_key,
    standing_keys,
)
from dplib.stages.staleness import Staleness
from dplib.stages.trained import KEPT, RUN, NamedExperiment, parse_run
from dplib.workspace.paths import RELEASES, out
from dplib.workspace.stamp import read_stamp


@dataclass
class Occasion:
    """What the `train` stage is told."""

    digest: str  # of the data that its model was, or will be, trained on
    replaced: list[str]  # the ids of the paid models that are no longer wanted
    schedule: Schedule | None = None
    parent: Statement | None = None  # of the release from which a warm start begins
    costs: list[Cost] = field(default_factory=list)  # of a training that the schedule calls for

    @property
    def dependency(self) -> str:
        """The contents of out/fingerprint/NAME/train.json."""
        return with_replaced(self.digest, self.replaced)


@dataclass
class Lineage(NamedExperiment):
    """The trainings that have had an experiment's present settings, on whatever data."""

    ledger: Ledger
    account: Account
    digests: Mapping[str, str]  # of the splits of the present data
    _found: dict[int, list[Charge]] = field(default_factory=dict)  # by repeat
    _stored: dict[str, RunRecord] = field(default_factory=dict)

    def adopt(self) -> None:
        """Count in a model whose settings were spelt otherwise, or were not kept."""
        settings = training_settings(self.params, self.name)
        for repeat in range(self.experiment.repeats):
            given = {given_key(settings, self._digest, repeat)}
            if not self._trainings(repeat) and (found := self.ledger.latest(self.account, given)):
                self._found[repeat] = [found]
            if not self._trainings(repeat):
                self._found[repeat] = self._earlier_trainings(repeat)
            for each in self._trainings(repeat)[-1:]:  # so that it outlasts a second change of name
                is_earlier = has_earlier_defaults(self.ledger, self.account, each)
                self.ledger.add_keys(each, self._keys(repeat, is_earlier))

    def occasion(self, asked: Sequence[str], promised: Sequence[Cost] = ()) -> Occasion:
        """Keep the last model, or call for a new one.

        `asked` has the ids that `dplib retrain` has replaced, and `promised` the costs of the
        other trainings on this account that have fallen due in this run.
        """
        policy, today = self.experiment.retraining(self.dataset), clock.today()
        name = policy if isinstance(policy, str) else format_duration(policy)
        if not (last := self.last):
            return Occasion(self._digest, [*asked], self._timetable(Schedule(policy=name), today))
        started = self._start_of(last)
        schedule = self._timetable(Schedule(policy=name), started, self.staleness())
        costs = self._costs_like(last)
        schedule.has_room = self._has_room([*promised, *costs])
        if cause := self._cause(last, schedule, asked):
            due = [] if cause == "asked" else [each.id for each in self._closed()]
            fresh = self._timetable(Schedule(policy=name, cause=cause), today)
            fresh.checks = schedule.checks
            fresh.has_room = self._has_room([*promised, *costs, *costs])
            replaced = [*dict.fromkeys([*asked, *due])]
            return Occasion(self._digest, replaced, fresh, self._parent(), costs)
        if not (run := self._run_of(last)):  # which `train` will say, if it was paid for
            return Occasion(self._digest, [*asked], schedule, self._parent())
        replaced = [*dict.fromkeys([*asked, *run.succeeds])]
        return Occasion(run.data_digest, replaced, schedule, run.parent)

    @cached_property
    def last(self) -> Charge | None:
        """The last finished training of the first repeat."""
        closed = [each for each in self._trainings(0) if each.result]
        if closed and not closed[-1].cost.mechanisms:  # the ledger keeps no model without privacy
            own = {run.id for run in self._runs_here()}
            closed = [each for each in closed if each.id in own]
        return closed[-1] if closed else None

    def staleness(self) -> Staleness | None:
        """The checks since the last training, if they are what decides on the next."""
        if not (self.last and self.experiment.retraining(self.dataset) == "stale"):
            return None
        was_released = self.ledger.latest(self.account, {released_key(self.last)})
        if not (was_released or self._in_service() == self.last):
            return None  # an earlier model serves, whose staleness has had its answer
        since = self._start_of(self.last)
        return Staleness(self.params, self.name, self.ledger, self.account, self.last, since)

    def _cause(self, last: Charge, schedule: Schedule, asked: Sequence[str]) -> Cause | None:
        if last.id in asked:
            return "asked"
        is_under_way = last.cost.mechanisms and not self._trainings(0)[-1].result
        if not (schedule.has_room or is_under_way):
            return None
        if any(check.is_alarm for check in schedule.checks):
            return "stale"
        is_due = schedule.due and schedule.due <= clock.today()
        return "period" if is_due or is_under_way else None

    def _timetable(
        self, schedule: Schedule, trained: date, checks: Staleness | None = None
    ) -> Schedule:
        policy, schedule.trained = self.experiment.retraining(self.dataset), trained
        if isinstance(policy, timedelta):
            schedule.due = trained + policy
        elif policy == "stale":
            schedule.checks = checks.results() if checks else []
            if checks:
                schedule.next_check = checks.next_day()
            elif schedule.cause or not self.last:  # the training is yet to come
                schedule.next_check = trained + Staleness.EVERY
            schedule.due = None if schedule.next_check else trained + DEFAULT_PERIOD
        return schedule

    def _start_of(self, charge: Charge) -> date:
        """When its period began. An upgrade makes no training due, so it starts them all anew."""
        days = [date.fromisoformat(charge.created[:10]), read_stamp().upgraded or date.min]
        if run := self._run_of(charge):  # which may have been finished long after it was charged
            days.append(datetime.fromtimestamp(run.ended, UTC).date())
        return max(days)

    def _costs_like(self, last: Charge) -> list[Cost]:
        epsilon = self.experiment.release.metrics_epsilon
        costs = [last.cost] * self.experiment.repeats
        return (
            [*costs, *([Cost.of_metrics(epsilon)] if epsilon else [])]
            if last.cost.mechanisms
            else []
        )

    def _has_room(self, costs: Sequence[Cost]) -> bool:
        balance = self.ledger.balance(self.account)
        paid = balance.paid_by()
        theirs = [each for each in costs if each.kind == "metrics"]
        if theirs := [*theirs, *filter(None, (each.scores for each in costs))]:
            held_out = ([*each, *theirs] for each in balance.paid_by(is_held_out=True))
            if balance.limit and not all(map(balance.limit.admits, held_out)):
                return False
        return not (costs and balance.limit) or all(
            balance.limit.admits([*each, *costs]) for each in paid
        )

    def _parent(self) -> Statement | None:
        """The release to start from, as long as the chain stays within the budget by adding."""
        charge, budget = self._in_service(), self.dataset.budget
        if not (self.experiment.warm_start and charge and budget and (run := self._run_of(charge))):
            return None
        with suppress(InputError):
            statement, _ = verify(RELEASES / self.name)
            *earlier, own = statement.links()
            is_whole = earlier == [*(run.parent.links() if run.parent else ())]
            is_whole &= {*charge.cost.mechanisms} <= {*own.mechanisms}
            delta = exact_sum([statement.delta, own.delta])
            fits = exact_sum([statement.epsilon, own.epsilon]) <= budget.epsilon
            fits &= delta <= budget.delta and not is_too_large(delta, self.dataset.population)
            return statement if is_whole and fits else None
        return None

    def _in_service(self) -> Charge | None:
        """The training in release/NAME, if it had these settings."""
        with suppress(InputError):
            released = read_statement(RELEASES / self.name).id
            return next((each for each in self._trainings(0) if each.id == released), None)
        return None

    def _closed(self) -> Iterator[Charge]:
        """The last finished training of each repeat."""
        for repeat in range(self.experiment.repeats):
            yield from [each for each in self._trainings(repeat) if each.result][-1:]

    def _run_of(self, charge: Charge) -> RunRecord | None:
        if run := next((each for each in self._runs_here() if each.id == charge.id), None):
            return run
        if charge.id not in self._stored and (model := paid_model(self.ledger, charge)):
            self._stored[charge.id] = parse_run(self.name, model[RUN])
        return self._stored.get(charge.id)

    def _runs_here(self) -> list[RunRecord]:
        files = (folder / self.name / RUN for folder in (out("train"), KEPT))
        return [parse_run(self.name, file.read_bytes()) for file in files if file.is_file()][:1]

    def _trainings(self, repeat: int) -> list[Charge]:
        if repeat not in self._found:
            # Spelling out the defaults loads SciPy, which a first run can do without.
            keys = frozenset() if self.ledger.has_no_keys(self.account) else self._keys(repeat)
            self._found[repeat] = self.ledger.trainings(self.account, keys)
        return self._found[repeat]

    def _earlier_trainings(self, repeat: int) -> list[Charge]:
        """Those of an earlier dplib whose settings came to what it would have made of these."""
        is_earlier = partial(has_earlier_defaults, self.ledger, self.account)
        # Further repeats belong with the first, which may be of the present defaults.
        fits_first = not repeat or any(map(is_earlier, self._trainings(0)[-1:]))
        if not fits_first or self.ledger.has_no_keys(self.account):
            return []
        keys = self._keys(repeat, is_earlier=True)
        found = [*filter(is_earlier, self.ledger.trainings(self.account, keys))]
        # Its successor lacks these keys, and may have been trained to leave someone out.
        return [] if found and is_replaced(self.ledger, self.account, found[-1]) else found

    def _keys(self, repeat: int, is_earlier: bool = False) -> frozenset[str]:
        return standing_keys(self.params, self.name, self._digest, repeat, is_earlier)

    @cached_property
    def _digest(self) -> str:
        return training_digest(self.params, self.name, self.digests)


def read_schedule(name: str) -> Schedule | None:
    """An experiment's schedule. One on public data has none, and follows its data."""
    file = out("schedule") / f"{name}.json"
    return Schedule.model_validate(read_json(file)) if file.is_file() else None
