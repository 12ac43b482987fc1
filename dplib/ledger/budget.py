"""What several runs on the same people cost together, each chosen after seeing the last.

Accounting all their steps at once would be tighter, but holds only for runs fixed in advance. Two
filters hold for runs chosen as one goes: adding epsilons and deltas (Rogers et al. 2016), and
adding Renyi divergences at one order fixed beforehand (Feldman and Zrnic 2021).

The rule "either" admits a history that passes one of them whole, each within its own part of delta.
A prefix of a history that passes a filter passes it too, so every transcript is one that the first
or the second filter alone would have let through, with the same probability. Split any event
accordingly, and the two parts of delta add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dplib.errors import InputError
from dplib.privacy.accounting import renyi_divergence, round_up
from dplib.privacy.statement import (
    CHECK,
    Gaussian,
    Laplace,
    Spend,
    exact_sum,
    is_for_schema,
    is_held_out,
    threshold_delta,
    total_epsilon,
)

# Tenths of delta under "either". A schema's thresholds have a delta of their own, which adding
# counts in its part, and for which the Renyi filter has the last tenth.
_RENYI_TENTHS, _ADDING_TENTHS, _THRESHOLD_TENTHS = 5, 4, 1
_ORDERS = [*(n / 10 for n in range(11, 200)), *range(20, 1025)]
MOST_RUNS = 1_000_000  # beyond which nobody needs the count


class BudgetError(InputError):
    """A run was refused because it would overspend. Nothing was charged."""


class ThresholdError(BudgetError):
    """A vote needs a delta of its own, which a Renyi filter alone never has."""


@dataclass(frozen=True)
class Cost:
    """The price of a training, or of its metrics. Without privacy there is no finite price."""

    mechanisms: tuple[Gaussian | Laplace, ...] = ()  # several, where the noise falls in stages
    epsilon: float = 0.0
    delta: float = 0.0

    @classmethod
    def of_training(cls, mechanisms: Sequence[Gaussian], delta: float) -> "Cost":
        """The price of a training, stated at `delta`."""
        return cls(tuple(mechanisms), total_epsilon(mechanisms, delta).epsilon, delta)

    @classmethod
    def of_metrics(cls, epsilon: float) -> "Cost":
        """The price of publishing a model's metrics."""
        return cls((Laplace(epsilon=epsilon),), epsilon)

    @classmethod
    def of_check(cls, purpose: str, noise_multiplier: float, delta: float) -> "Cost":
        """The price of one noised sum over the held-out units."""
        sum_of_all = {"sample_rate": 1, "steps": 1, "clip_norm": 1, "statistic": CHECK + purpose}
        return cls.of_training([Gaussian(noise_multiplier=noise_multiplier, **sum_of_all)], delta)

    @property
    def kind(self) -> Literal["training", "metrics", "schema", "check", "non-private"]:
        if not self.mechanisms:
            return "non-private"
        if is_for_schema(self.mechanisms[0]):
            return "schema"
        if is_held_out(self.mechanisms[0]):
            return "check"
        return "training" if isinstance(self.mechanisms[0], Gaussian) else "metrics"

    @property
    def scores(self) -> "Cost | None":
        """The part of a training that reads the held-out units: the scores of its search."""
        entries = [e for e in self.mechanisms if isinstance(e, Gaussian) and is_held_out(e)]
        if self.kind != "training" or not entries:
            return None
        return Cost.of_training(entries, _tenths(self.delta, 1))

    def divergence(self, order: float) -> float:
        """The Renyi DP of the mechanisms."""
        return sum(
            renyi_divergence(each.cost, order)
            if isinstance(each, Gaussian)
            else min(each.epsilon, order * each.epsilon**2 / 2)  # true of any pure mechanism
            for each in self.mechanisms
        )


class Budget(NamedTuple):
    """What all runs may spend together. With `renyi_order`, it asks for a Renyi filter alone."""

    epsilon: float
    delta: float
    renyi_order: float | None = None

    @property
    def best_order(self) -> float:
        """The order that leaves the most room for Gaussian runs, whose divergence it scales."""
        delta = _tenths(self.delta, _RENYI_TENTHS)
        return float(max(_ORDERS, key=lambda a: (self.epsilon - _conversion(a, delta)) / a))


class Composition(NamedTuple):
    """How an account's runs add up. Under "adding", `order` is the one that converting gives."""

    kind: Literal["adding", "renyi", "either"]
    order: float

    @classmethod
    def for_first(cls, budget: Budget, cost: Cost) -> "Composition":
        """Choose the rule of a new account. No run has been seen, so it may suit the first."""
        if budget.renyi_order:
            return cls("renyi", budget.renyi_order)
        rules = cls("either", budget.best_order), cls("adding", budget.best_order)
        if cost.kind == "schema":  # which tells nothing of the trainings to come
            return rules[0]
        # Adding alone has all of delta, which a run that asks for most of the budget needs.
        return max(rules, key=lambda rule: Limit(*budget[:2], (rule,)).runs_that_fit([], [cost]))


@dataclass(frozen=True)
class _Filter:
    """One of the two filters, with its part of delta. Without an `order`, costs are added."""

    epsilon: float
    delta: float
    order: float | None = None
    for_thresholds: float = 0.0  # a Renyi filter's further delta

    def total(self, costs: Sequence[Cost]) -> tuple[float, float]:
        if not (self.order and costs):
            return exact_sum([c.epsilon for c in costs]), exact_sum([c.delta for c in costs])
        epsilon = sum(c.divergence(self.order) for c in costs) + _conversion(self.order, self.delta)
        return round_up(max(epsilon, 0.0), digits=5), exact_sum([self.delta, _thresholds(costs)])

    @property
    def most_delta(self) -> float:
        return exact_sum([self.delta, self.for_thresholds])

    def admits(self, costs: Sequence[Cost]) -> bool:
        epsilon, delta = self.total(costs)
        return epsilon <= self.epsilon and delta <= self.most_delta

    def runs_that_fit(self, earlier: Sequence[Cost], run: Sequence[Cost]) -> int:
        if self.order:
            used, each = (sum(c.divergence(self.order) for c in cs) for cs in (earlier, run))
            rooms = [(self.epsilon - _conversion(self.order, self.delta) - used, each)]
            rooms += [(exact_sum([self.for_thresholds, -_thresholds(earlier)]), _thresholds(run))]
        else:
            sums = zip(
                (self.epsilon, self.delta), self.total(earlier), self.total(run), strict=True
            )
            rooms = [(exact_sum([whole, -used]), each) for whole, used, each in sums]
        if min(room for room, _ in rooms) < 0:
            return 0
        # The nudge is for quotients like 0.3 / 0.1, which floats put just under 3.
        return int(min(MOST_RUNS, *(room / each + 1e-9 for room, each in rooms if each), math.inf))


@dataclass(frozen=True)
class Limit:
    """A budget with its rules. Accounts that were merged keep theirs, and each has to hold."""

    epsilon: float
    delta: float
    rules: tuple[Composition, ...]

    def admits(self, costs: Sequence[Cost]) -> bool:
        """Whether this whole history is within the budget."""
        costs = _private(costs)
        return all(any(each.admits(costs) for each in self._filters(r)) for r in self.rules)

    def admit(
        self, earlier: Sequence[Cost], cost: Cost, metrics_epsilon: float | None = None
    ) -> None:
        """Refuse `cost` unless it fits beside `earlier`, saying what is left and what would fit.

        A `metrics_epsilon` is charged later, but there must be room for it now.
        """
        if _thresholds([cost]) and any(rule.kind == "renyi" for rule in self.rules):
            raise ThresholdError(
                "a budget with `renyi_order` gives all its delta to the Renyi filter, and has none "
                "for the votes on classes, categories and ranges. Nothing was charged."
            )
        metrics = [Cost.of_metrics(metrics_epsilon)] if metrics_epsilon else []
        if cost.mechanisms and not self.admits([*earlier, cost]):
            spent, after = self.total(earlier), self.total([*earlier, cost])
            beside = (
                f" That leaves room for metrics_epsilon {metrics_epsilon:g}." if metrics else ""
            )
            fitting = self._what_fits(_private([*earlier, *metrics]), cost)
            advice = fitting + beside if fitting else "No more of this would fit."
            raise BudgetError(
                f"this would cost epsilon {cost.epsilon:g} and delta {cost.delta:g}, and bring the "
                f"total to epsilon {after.epsilon:g} and delta {after.delta:g}, over the budget of "
                f"epsilon {self.epsilon:g} and delta {self.delta:g}. Left: epsilon "
                "{:g} and delta {:g}. ".format(*self.left(spent))
                + f"{advice} Nothing was charged."
            )
        for later in metrics:
            self.admit([*earlier, cost], later)

    def total(self, costs: Sequence[Cost]) -> Spend:
        """Return the running total. It is for display, since only the limit is a guarantee."""
        private = _private(costs)

        def lowest(rule: Composition) -> tuple[float, float]:
            totals = [(each.total(private), each.most_delta) for each in self._filters(rule)]
            return min(totals, key=lambda each: (each[0][1] > each[1], each[0]))[0]

        epsilon, delta = max(map(lowest, self.rules))
        return plain_total(costs).model_copy(update={"epsilon": epsilon, "delta": delta})

    def left(self, spend: Spend) -> tuple[float, float]:
        """The epsilon and the delta that remain."""
        epsilon = exact_sum([self.epsilon, -spend.epsilon])
        return max(epsilon, 0.0), max(exact_sum([self.delta, -spend.delta]), 0.0)

    def runs_that_fit(self, earlier: Sequence[Cost], run: Sequence[Cost]) -> int:
        """How many more times all the costs of `run` would be admitted."""
        earlier = _private(earlier)
        return min(
            max(each.runs_that_fit(earlier, run) for each in self._filters(rule))
            for rule in self.rules
        )

    def _filters(self, rule: Composition) -> list[_Filter]:
        if rule.kind == "either":
            return [
                _Filter(self.epsilon, _tenths(self.delta, _ADDING_TENTHS)),
                _Filter(
                    self.epsilon,
                    _tenths(self.delta, _RENYI_TENTHS),
                    rule.order,
                    _tenths(self.delta, _THRESHOLD_TENTHS),
                ),
            ]
        return [_Filter(self.epsilon, self.delta, rule.order if rule.kind == "renyi" else None)]

    def largest(self, earlier: Sequence[Cost], cost: Cost, runs: int = 1) -> Cost | None:
        """The most of `cost` that some filter has room for `runs` times, under every rule."""
        earlier, offers = _private(earlier), []
        for each in (each for rule in self.rules for each in self._filters(rule)):
            offer = (_renyi_offer if each.order else _adding_offer)(each, earlier, cost, runs)
            if offer and self.admits([*earlier, *[offer] * runs]):
                offers.append(offer)
        return max(offers, key=lambda offer: offer.epsilon, default=None)

    def _what_fits(self, earlier: list[Cost], cost: Cost) -> str | None:
        if cost.kind in ("schema", "check") or not (best := self.largest(earlier, cost)):
            return None
        if cost.kind == "metrics":
            return f"A metrics_epsilon of up to {best.epsilon:g} would fit."
        return f"`privacy: {{epsilon: {best.epsilon:g}, delta: {best.delta:g}}}` would fit."


def plain_total(costs: Sequence[Cost]) -> Spend:
    """The private runs' epsilons and deltas added, and the count of each kind of run."""
    private = _private(costs)
    return Spend(
        epsilon=exact_sum([cost.epsilon for cost in private]),
        delta=exact_sum([cost.delta for cost in private]),
        runs=sum(cost.kind == "training" for cost in private),
        non_private_runs=len(costs) - len(private),
    )


def publishable_total(costs: Sequence[Cost], declared: Budget | None) -> Spend:
    """A total from these costs and this budget alone.

    An account's own rule and budget may come from other data that shares records with it, which is
    a private fact.
    """
    plain = plain_total(costs)
    if declared is None:
        return plain
    if declared.renyi_order:
        rule = Composition("renyi", declared.renyi_order)
    elif plain.epsilon <= declared.epsilon and plain.delta <= declared.delta:
        return plain
    else:
        rule = Composition("either", declared.best_order)
    return Limit(declared.epsilon, declared.delta, (rule,)).total(costs)


def _adding_offer(within: _Filter, earlier: list[Cost], cost: Cost, runs: int) -> Cost | None:
    spent = within.total(earlier)
    epsilon, delta = exact_sum([within.epsilon, -spent[0]]), exact_sum([within.delta, -spent[1]])
    if epsilon <= 0 or (cost.delta and delta <= 0):
        return None
    if runs > 1:
        epsilon, delta = _round_down(epsilon / runs), _round_down(delta / runs)
    if cost.kind == "metrics":
        return Cost.of_metrics(epsilon)
    return replace(cost, epsilon=min(epsilon, cost.epsilon), delta=min(delta, cost.delta))


def _renyi_offer(within: _Filter, earlier: list[Cost], cost: Cost, runs: int) -> Cost | None:
    """Return the same run with as much more noise as it needs to fit."""

    def noisier(factor: float) -> tuple[Gaussian | Laplace, ...]:
        return tuple(
            each.model_copy(update={"noise_multiplier": min(each.noise_multiplier * factor, 1e6)})
            if isinstance(each, Gaussian)
            else Laplace(epsilon=each.epsilon / factor)
            for each in cost.mechanisms
        )

    low, high = 1.0, 1000.0
    if not within.admits([*earlier, *[Cost(noisier(high))] * runs]):
        return None
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        fits = within.admits([*earlier, *[Cost(noisier(middle))] * runs])
        low, high = (low, middle) if fits else (middle, high)
    mechanisms = noisier(high)
    if isinstance(first := mechanisms[0], Laplace):
        return Cost.of_metrics(_round_down(first.epsilon))
    # With a margin, since calibrating to this epsilon finds the noise only roughly.
    epsilon = _round_down(0.97 * total_epsilon(mechanisms, cost.delta).epsilon)
    return Cost(mechanisms, epsilon, cost.delta) if epsilon else None


def _private(costs: Sequence[Cost]) -> list[Cost]:
    return [cost for cost in costs if cost.mechanisms]


def _thresholds(costs: Sequence[Cost]) -> float:
    return threshold_delta([entry for cost in costs for entry in cost.mechanisms])


def _tenths(delta: float, tenths: int) -> float:
    return float(f"{delta * tenths / 10:.12g}")


def _round_down(value: float) -> float:
    return -round_up(-value, digits=2)


def _conversion(order: float, delta: float) -> float:
    """What turns a Renyi divergence into an epsilon at `delta` (Balle et al. 2020, theorem 21)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)
