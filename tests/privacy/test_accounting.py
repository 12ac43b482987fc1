import math
import random
from importlib import import_module

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import norm

from dplib.errors import InputError
from dplib.privacy.accounting import GaussianSteps, account, attack_ceiling, calibrate, strength

# Sample rate, noise, steps, delta, and epsilon by dp-accounting's PLD on a grid of 1e-4.
ORDINARY = [
    (0.01, 1, 1000, 1e-5, 1.8282),
    (256 / 60000, 1.1, 14063, 1e-5, 2.3818),
    (0.08192, 3, 2500, 1e-5, 6.5789),
    (0.025, 0.8, 400, 1e-5, 5.2878),
    (0.001, 0.8, 100_000, 1e-6, 2.9151),
    (0.01, 4, 100_000, 1e-5, 3.4071),
    (1, 1, 1, 1e-5, 4.3772),
    (1, 10, 100, 1e-5, 4.3772),
    (0.001, 20, 100, 1e-5, 0.0011),
]
# The same, then Opacus's RDP. PLD cannot reach delta 1e-16, so that row has the one for 1e-12.
EXTREME = [
    (0.01, 1, 1000, 1e-12, 3.9196, 4.3535),
    (0.01, 1, 1000, 1e-16, 3.9196, 5.5911),
    (0.01, 0.3, 1000, 1e-5, 69.816, 79.055),
    (0.01, 0.05, 100, 1e-5, 1464.0, 17046),
    (1, 0.3, 1000, 1e-5, 6004.1, 6222.9),
    (0.1, 0.5, 100_000, 1e-5, 6427.2, 7065.4),
]


@pytest.mark.parametrize(("rate", "noise", "steps", "delta", "reference"), ORDINARY)
def test_epsilon_is_tight_and_never_below_pld(rate, noise, steps, delta, reference):
    epsilon = account([GaussianSteps(rate, noise, steps)], delta).epsilon
    assert reference <= epsilon <= reference + 0.02


@pytest.mark.parametrize(("rate", "noise", "steps", "delta", "least", "rdp"), EXTREME)
def test_settings_that_break_prv_still_get_a_bound(rate, noise, steps, delta, least, rdp):
    assert least <= account([GaussianSteps(rate, noise, steps)], delta).epsilon <= rdp * 1.0002


@pytest.mark.parametrize("seed", range(8))
def test_several_mechanisms_lie_just_above_an_optimistic_pld(seed):
    draw = random.Random(seed)
    mechanisms = [
        GaussianSteps(draw.choice([0.003, 0.05, 0.4, 1]), draw.uniform(1, 6), draw.randint(1, 60))
        for _ in range(draw.randint(1, 3))
    ]
    composed = pld.identity(1e-4, pessimistic_estimate=False)
    for each in mechanisms:
        one = pld.from_gaussian_mechanism(
            each.noise_multiplier,
            sampling_prob=each.sample_rate,
            pessimistic_estimate=False,
            use_connect_dots=False,
        )
        composed = composed.compose(one.self_compose(each.steps))
    least = composed.get_epsilon_for_delta(1e-6)
    assert least <= account(mechanisms, 1e-6).epsilon <= least + 0.04


@pytest.mark.parametrize(("module", "name"), [("rdp", "RDPAccountant"), ("prv", "PRVAccountant")])
def test_the_accountants_loaded_alone_give_the_very_figures_of_opacus(module, name):
    import opacus.accountants

    accountants = import_module(f"dplib.privacy.accountants.{module}")
    for history in ([(2.0, 0.05, 30)], [(2.0, 0.05, 7), (2.0, 0.04, 7), (1.5, 0.05, 7)]):
        ours, theirs = getattr(accountants, name)(), getattr(opacus.accountants, name)()
        ours.history = theirs.history = history
        assert type(ours) is not type(theirs)
        assert ours.get_epsilon(1e-6) == theirs.get_epsilon(1e-6)


def test_without_sampling_epsilon_solves_the_gaussian_curve():
    epsilon, accountant = account([GaussianSteps(1, 4, 9)], 1e-5)
    mu = 3 / 4
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert accountant == "gaussian"
    assert 0.999e-5 < delta <= 1e-5


@pytest.mark.parametrize(
    ("target", "rate", "steps"), [(3, 0.16, 200), (0.05, 0.01, 50), (4, 1, 1), (300, 0.1, 100)]
)
def test_calibration_gives_the_least_noise_that_meets_the_target(target, rate, steps):
    noise = calibrate(target, 1e-6, rate, steps)
    assert account([GaussianSteps(rate, noise, steps)], 1e-6).epsilon <= target
    assert account([GaussianSteps(rate, noise * 0.99, steps)], 1e-6).epsilon > target


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0, -1])
def test_each_setting_is_refused_outside_its_range(bad):
    for attempt in (
        lambda: GaussianSteps(bad, 1, 1),
        lambda: GaussianSteps(0.1, bad, 1),
        lambda: GaussianSteps(0.1, 1, bad),
        lambda: account([GaussianSteps(0.1, 1, 1)], bad),
        lambda: calibrate(bad, 1e-5, 0.1, 1),
    ):
        with pytest.raises(InputError):
            attempt()


def test_large_epsilons_are_marked():
    assert [*map(strength, (10, 10.1, 100.1))] == ["moderate", "weak", "no meaningful guarantee"]


def test_the_attack_ceiling_is_met_by_randomised_response():
    wrong = 1 / (1 + math.e)
    assert attack_ceiling(wrong, 1, 0) == pytest.approx(1 - wrong)
    assert attack_ceiling(0.01, 1, 1e-3) == pytest.approx(0.01 * math.e + 1e-3)
    assert attack_ceiling(0.01, 1e6, 0) == 1
