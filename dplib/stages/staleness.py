"""Test, once a week and at the held-out units' cost, whether the model in service has got worse.

A first check after each training takes the units' mean loss. Each later one sums how far their
losses now lie above that. The days come from the calendar, and never from the data's arrival.
"""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from dplib import clock
from dplib.ledger.budget import Cost
from dplib.ledger.charges import Charge
from dplib.privacy.accounting import round_up
from dplib.results.service import StalenessCheck
from dplib.stages.held_out import UNIT_SPREAD, HeldOut, answer_of, noise_of

if TYPE_CHECKING:
    from dplib.privacy.checks import Floats, HeldOutSums

PURPOSE = "staleness"
_CHECKS = 200  # that half of the held-out budget pays for: three years, and eight first checks
_FIRST_CHECK = 6  # later ones that the first is worth, since its error is in all of them
_LEAST_NOISE = 0.01  # for each held-out unit. With many units, checks need no more precision
_DEVIATIONS, _DRIFT = 3.0, 0.01  # the rise that raises an alarm is beyond both


def mean_loss(sums: "HeldOutSums", losses: "Floats") -> dict[str, float]:
    """The first check. A unit with nothing to score has no say."""
    return sums.means({"loss": losses[losses >= 0]})


class Level(NamedTuple):
    """What the first check found, and its noise multiplier."""

    loss: float
    noise_multiplier: float

    def rise(self, sums: "HeldOutSums", losses: "Floats", units: float) -> StalenessCheck:
        """A later check, of about this many `units`."""
        bound = max(self.loss, 1 - self.loss)
        own_noise = self.noise_multiplier * math.sqrt(0.5) * math.hypot(1, 2 * self.loss - 1)
        chance = UNIT_SPREAD * math.sqrt(2 * units)
        deviation = math.hypot(bound * sums.noise_multiplier, own_noise, chance) / units
        return StalenessCheck(
            day=clock.today(),
            rise=sums.total(losses - self.loss, bound) / units,
            threshold=_DEVIATIONS * deviation + _DRIFT,
        )


@dataclass
class Staleness(HeldOut):
    """The checks of the last training's model, which is in service."""

    EVERY: ClassVar[timedelta] = timedelta(weeks=1)

    last: Charge
    since: date

    def results(self) -> list[StalenessCheck]:
        """The checks after the first."""
        return [StalenessCheck(**answer_of(each)) for each in self._made()[1:]]

    def next_day(self) -> date | None:
        """The day of the next check, or None if the budget has no room for it."""
        made = self._made()
        if not self._has_room(self._cost(is_first=not made)):
            return None
        if not made:
            return self.since
        weeks = (date.fromisoformat(made[-1].created[:10]) - self.since) // self.EVERY
        return self.since + (weeks + 1) * self.EVERY

    def is_due(self) -> bool:
        """Whether to check today. After an alarm there is nothing more to find out."""
        day = self.next_day()
        return bool(day and day <= clock.today() and not any(c.is_alarm for c in self.results()))

    def check(self) -> None:
        """Make the check that is due."""
        if not (opened := self.opened(self.last)):
            return
        made, losses = self._made(), self.losses(*opened)
        week = (clock.today() - self.since) // self.EVERY if made else "first"
        fingerprint, cost = f"{PURPOSE}:{self.last.id}:{week}", self._cost(is_first=not made)
        if not made:
            self.draw(fingerprint, cost, lambda sums: mean_loss(sums, losses))
            return
        first = Level(answer_of(made[0])["loss"], noise_of(made[0].cost))
        rise = partial(first.rise, losses=losses, units=self.dataset.held_out_units)
        self.draw(fingerprint, cost, lambda sums: rise(sums).model_dump(mode="json"))

    def _made(self) -> list[Charge]:
        return self.ledger.checks(PURPOSE, self.last.id)

    def _cost(self, is_first: bool) -> Cost:
        return self._priced(self._noise / math.sqrt(_FIRST_CHECK if is_first else 1))

    def _priced(self, noise: float) -> Cost:
        assert self.account.budget
        delta = float(f"{self.account.budget.delta / (5 * _CHECKS):.3g}")
        return Cost.of_check(PURPOSE, round_up(noise, digits=3), delta)

    @cached_property
    def _noise(self) -> float:
        """The least noise at which the checks last as long as planned."""
        limit, (low, high) = self.ledger.balance(self.account).limit, (1.0, 1e5)
        assert limit
        while high > 1.01 * low:
            middle = math.sqrt(low * high)
            fits = limit.runs_that_fit([], [self._priced(middle)]) >= 2 * _CHECKS
            low, high = (low, middle) if fits else (middle, high)
        return max(high, _LEAST_NOISE * self.dataset.held_out_units)

    def _has_room(self, cost: Cost) -> bool:
        """Checks take at most half, so that each later model can still be gated and compared."""
        balance = self.ledger.balance(self.account)
        assert balance.limit
        for paid in balance.paid_by(is_held_out=True):
            own = [cost, *(c for c in paid if _is_own(c))]
            if not (balance.limit.admits([*paid, cost]) and balance.limit.admits(2 * own)):
                return False
        return True


def _is_own(cost: Cost) -> bool:
    return cost.kind == "check" and str(cost.mechanisms[0].statistic).endswith(PURPOSE)
