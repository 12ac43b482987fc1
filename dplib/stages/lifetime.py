"""How long a budget lasts at an experiment's pace, for `dplib plan`."""

import math
from collections.abc import Sequence
from datetime import date, timedelta

from dplib.ledger.budget import Cost
from dplib.ledger.charges import Balance
from dplib.privacy.accounting import round_up
from dplib.privacy.statement import total_epsilon
from dplib.results.run import Remainder
from dplib.results.service import Lifetime, Schedule, Wanted
from dplib.stages.planning import Training


def lifetime(training: Training, schedule: Schedule, left: Remainder) -> Lifetime | None:
    """None unless the calendar decides."""
    period = training.experiment.retraining(training.dataset)
    if not (isinstance(period, timedelta) and schedule.due and left.runs is not None):
        return None
    trainings = left.runs // training.experiment.repeats
    days = min(trainings * period.days, (date.max - schedule.due).days)
    until = schedule.due + timedelta(days=days)
    return Lifetime(period_days=period.days, trainings=trainings, until=until)


def wanted_epsilon(
    training: Training, balance: Balance, run: Sequence[Cost], wanted: timedelta
) -> Wanted:
    """The most that each training may cost. A new epsilon is a new setting, so one is at once."""
    period, limit = training.experiment.retraining(training.dataset), balance.limit
    assert isinstance(period, timedelta)
    assert limit
    trainings = math.ceil(wanted / period)
    runs, (cost, *metrics) = trainings * training.experiment.repeats, run
    found = Wanted(
        years=round(wanted.days / 365.25, 1),
        trainings=trainings,
        epsilon=None,
        delta=None,
        is_met=False,
    )
    paid = [[*each, *metrics * trainings] for each in balance.paid_by()]
    tightest = min(paid, key=lambda each: limit.runs_that_fit(each, [cost]))
    found.is_met = limit.runs_that_fit(tightest, [cost]) >= runs
    if not found.is_met and (offer := limit.largest(tightest, cost, runs)):
        found.epsilon, found.delta = offer.epsilon, offer.delta
        if training.schema and offer.mechanisms != cost.mechanisms:  # which `privacy` includes
            whole = total_epsilon([*offer.mechanisms, *training.schema], offer.delta).epsilon
            found.epsilon = -round_up(-0.98 * whole, digits=2)
    return found
