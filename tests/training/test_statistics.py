"""Statistics that are summed over every unit before a training, and paid for with it."""

import math

import dp_accounting
import pytest
import torch
from dp_accounting.pld import PLDAccountant
from torch import nn

from dplib.params.training import Privacy, Runtime, Training
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.statement import total_epsilon
from dplib.privacy.stream import SecretStream
from dplib.training.checkpoints import load_state_dict, state_dict
from dplib.training.objective import Objective, Statistic, TensorRecords
from dplib.training.planning import plan_training
from dplib.training.trainer import Trainer

TRAINING, SHARES = Training(steps=40, batch_size=25), {"level": 0.15, "profile": 0.1}


def independent_epsilon(entries, delta):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for each in entries:
        noised = dp_accounting.GaussianDpEvent(each.noise_multiplier)
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(each.sample_rate, noised), each.steps
        )
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("noise", [{"epsilon": 3}, {"noise_multiplier": 1.0}])
def test_the_epsilon_counts_the_statistics_as_dp_accounting_does(noise):
    plan = plan_training(Privacy(**noise, delta=1e-6), TRAINING, 100, statistics=SHARES)
    assert [each.statistic for each in plan.entries] == [None, *SHARES]
    stated, expected = total_epsilon(plan.entries, 1e-6)[0], independent_epsilon(plan.entries, 1e-6)
    assert expected - 2e-3 <= stated <= expected * 1.02 + 0.01
    assert stated > total_epsilon(plan.mechanism.entries, 1e-6).epsilon
    if "epsilon" in noise:
        assert 0.99 * noise["epsilon"] < stated <= noise["epsilon"]


def test_without_privacy_a_statistic_is_exact_and_has_no_entry():
    plan = plan_training(None, TRAINING, 100, statistics=SHARES)
    assert plan.entries == ()
    assert (
        plan.statistics[next(iter(SHARES))]
        .privatize_vectors("level", torch.full((8, 1), 0.5), SecretStream())
        .item()
        == 4
    )


@pytest.mark.parametrize("extreme", [3.0, 1e30, 1e300, math.inf, math.nan])
def test_one_unit_moves_a_statistic_by_at_most_one(extreme):
    others = torch.rand(20, 5, dtype=torch.float64)
    totals = [
        GaussianSum(1, 2.0).privatize_vectors("level", rows, SecretStream(b"same"))
        for rows in (others, torch.cat([others, torch.full_like(others[:1], extreme)]))
    ]
    assert (totals[1] - totals[0]).norm() <= 1 + 1e-9


def test_a_statistic_gets_the_noise_of_its_entry():
    total = GaussianSum(1, 7.0)
    noise = total.privatize_vectors("level", torch.zeros(3, 20_000), SecretStream(b"noise"))
    entry = total.entry("level")
    assert noise.std() == pytest.approx(entry.noise_multiplier * entry.clip_norm, rel=0.03)


def trainer(taken):
    records = TensorRecords({"x": torch.ones(100, 2)}, None)
    statistics = {name: Statistic(lambda: torch.zeros(100, 3), taken.append) for name in SHARES}
    objective = Objective(
        nn.Linear(2, 1), lambda model, rows: model(rows["x"])[:, 0], records, statistics=statistics
    )
    privacy = Privacy(noise_multiplier=1, delta=1e-6)
    return Trainer(objective, plan_training(privacy, TRAINING, 100, statistics=SHARES), Runtime())


def test_each_statistic_has_noise_of_its_own_and_keeps_it_when_a_training_resumes():
    before, after = [], []
    first, second = trainer(before), trainer(after)
    first.step()
    load_state_dict(second, state_dict(first))
    second.run()
    assert not torch.allclose(*(total / total.norm() for total in before))
    assert torch.equal(torch.stack(before), torch.stack(after))
