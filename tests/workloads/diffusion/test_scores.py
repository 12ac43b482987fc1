"""Baselines and metrics, against slow and obvious versions."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

from dplib.workloads.diffusion import baselines
from dplib.workloads.diffusion.metrics import crps, quantile, sample_errors
from dplib.workloads.diffusion.windows import TASK_SHARES, WindowShape, hidden_positions, hide_steps

SHAPE = WindowShape(channels=2, period=8, context=29, horizon=8)  # not whole periods


@pytest.mark.parametrize("task", TASK_SHARES)
def test_simple_baselines_equal_plain_loops(task):
    torch.manual_seed(0)
    windows = torch.rand(12, 2, SHAPE.length).where(
        torch.rand(12, 2, SHAPE.length) > 0.3, torch.nan
    )
    positions = hidden_positions(task, SHAPE, torch.rand(12, SHAPE.length))
    batch = hide_steps(windows, torch.zeros(12).long(), positions)
    methods = (baselines.seasonal_naive, baselines.mean_profile, baselines.interpolation)
    actual = torch.stack([method(batch, SHAPE.period) for method in methods], 3)
    for row, channel, hidden in np.ndindex(12, 2, 8):
        step, series = int(positions[row, hidden]), windows[row, channel].numpy()
        seen = [
            s for s in range(SHAPE.length) if s not in positions[row] and series[s] == series[s]
        ]
        same_time = [s for s in seen if (s - step) % 8 == 0]
        nearest = [s for s in same_time if s < step][-1:] or same_time[:1] or seen
        expected = [series[nearest].mean(), series[same_time or seen].mean()]
        expected.append(np.interp(step, seen, series[seen]))
        assert actual[row, channel, hidden].tolist() == pytest.approx(expected, rel=1e-5)


def test_ridge_finds_a_rule_that_lies_in_its_features():
    torch.manual_seed(0)
    level = torch.randn(600, 2, SHAPE.length).cumsum(2)  # the best guess is the last reading
    positions = hidden_positions("forecast", SHAPE, torch.rand(300, SHAPE.length))
    train, test = (
        hide_steps(half, torch.zeros(300).long(), positions) for half in level.split(300)
    )
    ridge = baselines.Ridge(train, 8, torch.ones(2, 1))(test)
    others = (baselines.interpolation(test, 8), baselines.mean_profile(test, 8))
    fitted, best, profile = ((each - test["target"]).square().mean() for each in (ridge, *others))
    assert fitted < 1.2 * best < 0.5 * profile


def test_fair_crps_of_few_normal_samples_is_the_closed_form():
    torch.manual_seed(0)
    scores = crps(torch.randn(200_000, 4), torch.full((200_000,), 0.7), fair=True)
    exact = 0.7 * (2 * norm.cdf(0.7) - 1) + 2 * norm.pdf(0.7) - np.pi**-0.5
    assert scores.mean() == pytest.approx(exact, abs=0.003)


def test_an_ensembles_crps_is_the_integral_and_leaves_out_missing_members():
    members, grid = np.array([0.2, 1.5, 0.9]), np.linspace(-1, 3, 400_001)
    integral = np.trapezoid(((grid[:, None] >= members).mean(1) - (grid >= 1.1)) ** 2, grid)
    samples = torch.tensor([0.2, torch.nan, 1.5, 0.9])
    assert crps(samples, torch.tensor(1.1), fair=False) == pytest.approx(integral, abs=1e-4)


def test_the_interval_of_a_right_model_covers_nine_in_ten():
    torch.manual_seed(0)
    samples, truth = torch.randn(50_000, 24), torch.randn(50_000)
    assert sample_errors(0 * truth, samples, truth)["coverage"].mean() == pytest.approx(
        0.9, abs=0.012
    )
    expected = np.quantile(samples[:9], 0.05, axis=1, method="weibull")
    assert quantile(samples[:9], 0.05).tolist() == pytest.approx(expected, rel=1e-5)
