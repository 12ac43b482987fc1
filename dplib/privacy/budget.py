"""What several runs on the same people cost together, each chosen after seeing the last.

Accounting all their steps at once would be tighter, but holds only for runs fixed in advance. Two
rules hold for runs chosen as one goes: adding epsilons and deltas (Rogers et al. 2016), and adding
Renyi divergences at one order fixed beforehand (Feldman and Zrnic 2021).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dplib.errors import InputError
from dplib.privacy.accounting import renyi_divergence, round_up
from dplib.privacy.statement import Gaussian, Laplace, Spend, exact_sum, total_epsilon


class BudgetError(InputError):
    """A run was refused because it would overspend. Nothing was charged."""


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

    @property
    def kind(self) -> Literal["training", "metrics", "non-private"]:
        if not self.mechanisms:
            return "non-private"
        return "training" if isinstance(self.mechanisms[0], Gaussian) else "metrics"

    def divergence(self, order: float) -> float:
        """The Renyi DP of the mechanisms."""
        return sum(
            renyi_divergence(each.cost, order)
            if isinstance(each, Gaussian)
            else min(each.epsilon, order * each.epsilon**2 / 2)  # true of any pure mechanism
            for each in self.mechanisms
        )


@dataclass(frozen=True)
class Limit:
    """A budget. With `renyi_order` it is a Renyi filter, and without it costs are added."""

    epsilon: float
    delta: float
    renyi_order: float | None = None

    def admit(
        self, earlier: Sequence[Cost], cost: Cost, metrics_epsilon: float | None = None
    ) -> None:
        """Refuse `cost` unless it fits beside `earlier`, saying what is left and what would fit.

        A `metrics_epsilon` is charged later, but there must be room for it now.
        """
        metrics = [Cost.of_metrics(metrics_epsilon)] if metrics_epsilon else []
        after = total([*earlier, cost], self)
        if cost.mechanisms and not (after.epsilon <= self.epsilon and after.delta <= self.delta):
            epsilon_left, delta_left = self.left(total(earlier, self))
            beside = (
                f" That leaves room for metrics_epsilon {metrics_epsilon:g}." if metrics else ""
            )
            fitting = self._what_fits([*earlier, *metrics], cost)
            advice = fitting + beside if fitting else "No more of this would fit."
            raise BudgetError(
                f"this would cost epsilon {cost.epsilon:g} and delta {cost.delta:g}, and bring the "
                f"total to epsilon {after.epsilon:g} and delta {after.delta:g}, over the budget of "
                f"epsilon {self.epsilon:g} and delta {self.delta:g}. Left: epsilon "
                f"{epsilon_left:g} and delta {delta_left:g}. {advice} Nothing was charged. "
                "Raising `budget` in params.yaml is allowed, and is recorded."
            )
        for later in metrics:
            self.admit([*earlier, cost], later)

    def left(self, spend: Spend) -> tuple[float, float]:
        """The epsilon and the delta that remain."""
        epsilon = exact_sum([self.epsilon, -spend.epsilon])
        return max(epsilon, 0.0), max(exact_sum([self.delta, -spend.delta]), 0.0)

    def _what_fits(self, earlier: Sequence[Cost], cost: Cost) -> str | None:
        epsilon, delta = self.left(total(earlier, self))
        if self.renyi_order and cost.kind == "training":
            # At one order, the divergence grows with the steps, but for that of paid statistics.
            stages = [e for e in cost.mechanisms if isinstance(e, Gaussian) and not e.statistic]
            growing = Cost(tuple(stages)).divergence(self.renyi_order)
            used = sum(each.divergence(self.renyi_order) for each in [*earlier, cost]) - growing
            room = self.epsilon - used - _conversion(self.renyi_order, self.delta)
            steps = int(sum(each.steps for each in stages) * room / growing)
            noise = stages[0].noise_multiplier
            surveyed = ", those of any histogram included" if stages[0].clip_norm is None else ""
            if steps > 0:
                return f"At noise_multiplier {noise:g}, up to {steps} steps would fit{surveyed}."
        elif epsilon > 0 and cost.kind == "metrics":
            return f"A metrics_epsilon of up to {epsilon:g} would fit."
        elif epsilon > 0 and delta > 0:
            fitting = f"epsilon: {min(epsilon, cost.epsilon):g}, delta: {min(delta, cost.delta):g}"
            return f"`privacy: {{{fitting}}}` would fit."
        return None


def total(costs: Sequence[Cost], limit: Limit | None) -> Spend:
    """The private runs' total under the rule of `limit`, and the count of each kind of run."""
    private = [cost for cost in costs if cost.mechanisms]
    if limit and limit.renyi_order and private:
        divergence = sum(cost.divergence(limit.renyi_order) for cost in private)
        epsilon = divergence + _conversion(limit.renyi_order, limit.delta)
        epsilon, delta = round_up(max(epsilon, 0.0), digits=5), limit.delta
    else:
        epsilon = exact_sum([cost.epsilon for cost in private])
        delta = exact_sum([cost.delta for cost in private])
    return Spend(
        epsilon=epsilon,
        delta=delta,
        runs=sum(cost.kind == "training" for cost in private),
        non_private_runs=len(costs) - len(private),
    )


def _conversion(order: float, delta: float) -> float:
    """What turns a Renyi divergence into an epsilon at `delta` (Balle et al. 2020, theorem 21)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)
