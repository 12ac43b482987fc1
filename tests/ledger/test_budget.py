"""The filters against another accountant, and what a refusal says would fit."""

import random
import re
from functools import cache

import dp_accounting
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

from dplib.ledger.budget import Budget, BudgetError, Composition, Cost, Limit, publishable_total
from dplib.privacy.accounting import GaussianSteps, calibrate, renyi_divergence
from dplib.privacy.statement import Gaussian, Laplace

BUDGET = Budget(10, 1e-5)
EITHER, ADDING = (
    Limit(10, 1e-5, (Composition(kind, BUDGET.best_order),)) for kind in ("either", "adding")
)


def with_noise(noise, rate, steps, delta=1e-6):
    entry = Gaussian(sample_rate=rate, noise_multiplier=noise, steps=steps, clip_norm=1.0)
    return Cost.of_training([entry], delta)


@cache
def run(epsilon, rate=0.32, steps=200, delta=1e-6):
    return with_noise(calibrate(epsilon, delta, rate, steps), rate, steps, delta)


def admitted(limit, cost):
    """By asking again and again, as users do."""
    history = []
    while limit.admits([*history, cost]):
        history.append(cost)
    return len(history)


@pytest.mark.parametrize(
    ("rate", "steps", "threes"), [(1, 300, 8), (0.32, 200, 8), (0.01, 3000, 8), (0.016, 200, 16)]
)
def test_a_budget_of_ten_lasts_for_eight_runs_of_three_or_more(rate, steps, threes):
    cost = run(3, rate, steps)
    assert Composition.for_first(BUDGET, cost) == Composition("either", 3.5)
    assert (admitted(ADDING, cost), admitted(EITHER, cost)) == (3, threes)
    assert [EITHER.runs_that_fit([cost] * n, [cost]) for n in (0, 1, threes)] == [
        threes,
        threes - 1,
        0,
    ]


def test_a_run_of_eight_fits_though_the_renyi_filter_alone_refuses_it():
    cost = run(8, 0.027, 100)
    assert not Limit(10, 1e-5, (Composition("renyi", 3.5),)).admits([cost])
    assert Composition.for_first(BUDGET, cost).kind == "either"
    assert EITHER.admits([cost, run(2)])


def test_a_history_that_passes_only_if_it_is_cut_between_the_rules_is_refused():
    first, rest = [run(8, 0.027, 100)], [run(3)] * 5
    assert EITHER.admits(first)
    assert EITHER.admits(rest)
    assert not EITHER.admits(first + rest[:1])


def test_a_first_run_may_take_the_whole_budget():
    cost = run(10, delta=1e-5)
    assert not EITHER.admits([cost])
    assert Limit(10, 1e-5, (Composition.for_first(BUDGET, cost),)).admits([cost])


@pytest.mark.parametrize("seed", range(6))
def test_another_accountant_finds_any_admitted_history_within_the_budget(seed):
    draw = random.Random(seed)
    budget = Budget(draw.choice([1, 4, 10]), draw.choice([1e-5, 1e-7]))
    history, limit = [], Limit(*budget[:2], (Composition("either", budget.best_order),))
    for _ in range(25):  # refusals do not end it, so it fills the budget
        rate, steps = draw.choice([1, 0.3, 0.02]), draw.choice([1, 20, 200])
        noise = (0.9 + rate * steps**0.5 * draw.uniform(8, 40)) / min(budget.epsilon / 2, 1.5)
        entry = Gaussian(sample_rate=rate, noise_multiplier=noise, steps=steps, clip_norm=1.0)
        cost = Cost.of_training([entry], budget.delta / 20)
        cost = Cost.of_metrics(budget.epsilon / 20) if draw.random() < 0.15 else cost
        history += [cost] if limit.admits([*history, cost]) else []
    reference = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for entry in (entry for cost in history for entry in cost.mechanisms):
        if isinstance(entry, Laplace):
            reference.compose(dp_accounting.LaplaceDpEvent(1 / entry.epsilon))
        else:
            noise = dp_accounting.GaussianDpEvent(entry.noise_multiplier)
            step = dp_accounting.PoissonSampledDpEvent(entry.sample_rate, noise)
            reference.compose(step, entry.steps)
    epsilon = reference.get_epsilon(budget.delta)
    assert budget.epsilon / 5 < epsilon <= limit.total(history).epsilon <= budget.epsilon


@pytest.mark.parametrize("order", [3.4, 19.9, 43.5, 60.5, 300])
def test_a_divergence_is_never_under_its_integral(order):
    """At a large fractional order, Opacus's own is negative."""
    rate, noise, x = 0.5, 30.0, np.linspace(-600, 900, 60_001)
    ratio = np.logaddexp(np.log(1 - rate), np.log(rate) + (2 * x - 1) / (2 * noise**2))
    exact = logsumexp(norm.logpdf(x, 0, noise) + order * ratio, b=x[1] - x[0]) / (order - 1)
    assert exact * 0.999 < renyi_divergence(GaussianSteps(rate, noise, 1), order) < exact * 1.02


def refusal(limit, earlier, *request):
    with pytest.raises(BudgetError) as error:
        limit.admit(earlier, *request)
    return str(error.value)


@pytest.mark.parametrize("metrics_epsilon", [None, 0.5])
@pytest.mark.parametrize("kind", ["adding", "renyi", "either"])
def test_the_epsilon_that_is_offered_fits_and_little_more_does(kind, metrics_epsilon):
    limit, earlier = Limit(7, 1e-5, (Composition(kind, 4.4),)), [run(3)]
    message = refusal(limit, earlier, run(6.5), metrics_epsilon)
    offered = float(re.search(r"\{epsilon: ([\d.]+), delta: 1e-06\}` would fit", message)[1])
    limit.admit(earlier, run(offered), metrics_epsilon)
    refusal(limit, earlier, run(round(offered * 1.1, 2)), metrics_epsilon)


def test_metrics_that_would_not_fit_after_the_training_are_refused_with_what_would():
    limit, [first, second] = (
        Limit(5, 1e-5, ADDING.rules),
        [Cost(run(3).mechanisms, e, 1e-6) for e in (2, 2.75)],
    )
    assert "No more of this would fit" in refusal(limit, [first], run(4), 3.0)
    assert "metrics_epsilon of up to 0.25 would fit" in refusal(limit, [first], second, 0.5)


def test_a_release_states_the_plain_sum_of_earlier_runs_while_that_is_within_its_own_budget():
    assert publishable_total([run(3)] * 3, BUDGET).epsilon == pytest.approx(9, abs=0.02)
    seven = publishable_total([run(3)] * 7, BUDGET)
    assert (8.5 < seven.epsilon < 10, seven.delta, seven.runs) == (True, 5e-6, 7)
