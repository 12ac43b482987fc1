from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from dplib.privacy import statistics
from dplib.privacy.statistics import clipped_totals, discrete_laplace, noisy_means

CAPS = {"rmse": 2.0, "coverage": 1.0}


def test_the_sampler_has_the_discrete_laplace_law():
    draws = np.array([discrete_laplace(Fraction(5, 2)) for _ in range(30_000)])
    observed = np.bincount(draws.clip(-8, 8) + 8)

    def fits(scale):
        expected = np.diff([0, *stats.dlaplace(1 / scale).cdf(np.arange(-8, 8)), 1]) * len(draws)
        return stats.chisquare(observed, expected).pvalue > 1e-6  # the draws cannot be seeded

    assert [fits(scale) for scale in (2.2, 2.5, 2.8)] == [False, True, False]


@pytest.mark.parametrize("extreme", [1e30, -1e30, np.nan, np.inf, 0.0])
def test_the_noise_covers_the_most_that_one_unit_can_do(extreme, monkeypatch):
    scales = []
    monkeypatch.setattr(statistics, "discrete_laplace", lambda scale: scales.append(scale) or 0)
    values = {name: np.linspace(0, 1, 50) for name in CAPS}
    more = {name: np.append(each, extreme) for name, each in values.items()}
    (count, totals), (new_count, new_totals) = (clipped_totals(v, CAPS) for v in (values, more))
    moves = [new_count - count, *(abs(new_totals[name] - totals[name]) for name in CAPS)]
    noisy_means(more, CAPS, epsilon=0.5)
    assert sum(move / scale for move, scale in zip(moves, scales, strict=True)) == Fraction(1, 2)


def test_noisy_means_centre_on_the_clipped_mean_and_keep_to_their_margin():
    values = {"rmse": np.tile([0.5, 9.0], 200), "coverage": np.full(400, 0.7)}
    runs = [noisy_means(values, CAPS, epsilon=1.0)["rmse"] for _ in range(1000)]
    errors = np.array([run.value - 1.25 for run in runs])
    assert abs(errors.mean()) < 0.003
    assert 0.9 < (abs(errors) < [run.margin for run in runs]).mean() < 0.99
