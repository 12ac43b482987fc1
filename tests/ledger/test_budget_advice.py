"""What a refusal says would fit does fit, with the metrics that follow it, and no more does."""

import re

import pytest

from dplib.ledger.budget import BudgetError, Cost, Limit
from dplib.privacy.statement import Gaussian


def training(steps, epsilon=2.0):
    noise = Gaussian(sample_rate=0.05, noise_multiplier=2.0, steps=steps, clip_norm=1.0)
    return Cost((noise,), epsilon, 1e-6)


def refusal(limit, *request):
    with pytest.raises(BudgetError) as error:
        limit.admit([training(100)], *request)
    return str(error.value)


@pytest.mark.parametrize("metrics_epsilon", [None, 0.5])
def test_the_steps_that_a_renyi_filter_offers_are_the_most_that_fit(metrics_epsilon):
    limit = Limit(5, 1e-5, renyi_order=6)
    message = refusal(limit, training(10_000), metrics_epsilon)
    steps = int(re.search(r"up to (\d+) steps would fit", message)[1])
    limit.admit([training(100)], training(steps), metrics_epsilon)
    refusal(limit, training(steps + 1), metrics_epsilon)


def test_the_epsilon_that_is_offered_leaves_room_for_the_metrics():
    limit = Limit(5, 1e-5)
    assert "{epsilon: 2.5, delta: 1e-06}` would fit" in refusal(limit, training(100, 4.0), 0.5)
    limit.admit([training(100)], training(100, 2.5), 0.5)
    assert "No more of this would fit" in refusal(limit, training(100, 4.0), 3.0)
    assert "metrics_epsilon of up to 0.25 would fit" in refusal(limit, training(100, 2.75), 0.5)
