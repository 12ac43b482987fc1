"""Noised votes against their closed forms, and against another accountant."""

import math
from collections import Counter

import dp_accounting
import numpy as np
import pytest
from scipy import stats

from dplib.errors import InputError
from dplib.ledger.budget import Composition, Cost, Limit
from dplib.privacy.statement import Gaussian, Laplace, total_epsilon
from dplib.privacy.votes import Histograms, noisy_count, one_row_each


def test_each_count_has_the_noise_of_all_the_questions_together():
    counter, listed = Histograms("schema: x", 3.0, 4), [str(n) for n in range(2000)]
    counts = counter.count({str(q): ["0"] * 500 for q in range(4)}, listed)
    noise = np.array([[each[answer] for answer in listed[1:]] for each in counts.values()])
    assert stats.kstest(noise.ravel(), "norm", (0, 6)).pvalue > 1e-5
    assert stats.kstest(noise.ravel(), "norm", (0, 5.2)).pvalue < 1e-5
    assert abs(np.corrcoef(noise)[0, 1]) < 0.12
    assert all(abs(each["0"] - 500) < 36 for each in counts.values())


@pytest.mark.parametrize("voters", [1, 8, 14])
def test_an_unlisted_answer_is_shown_as_often_as_the_formula_says(voters):
    """At so large a delta, even one unit's answer is shown now and then."""
    counter = Histograms("schema: x", 3.0, 2, delta=0.1)
    ballot = [str(n) for n in range(4000)] * voters
    shown = len(counter.count({"a": ballot, "b": []})["a"])
    chance = stats.norm.sf(1 + 3 * math.sqrt(2) * stats.norm.isf(0.05), voters, 3 * math.sqrt(2))
    assert stats.binomtest(shown, 4000, chance).pvalue > 1e-6
    assert voters > 1 or chance == pytest.approx(0.1 / 2)


def test_without_a_delta_no_unlisted_answer_is_shown():
    assert [*Histograms("schema: x", 1.0, 1).count({"a": ["x"] * 9999}, ["y"])["a"]] == ["y"]


def test_a_unit_votes_once_with_any_of_its_rows():
    units = ["many"] * 3 + ["one"] + ["many"]
    picks = Counter(tuple(one_row_each(units)) for _ in range(400))
    assert picks.keys() == {(row, 3) for row in (0, 1, 2, 4)}
    assert stats.chisquare([*picks.values()]).pvalue > 1e-6


def test_the_population_has_the_laplace_noise_of_its_entry():
    noise = np.array([noisy_count(100, Laplace(epsilon=0.1)) for _ in range(3000)]) - 100
    assert noise.std() == pytest.approx(stats.dlaplace(0.1).std(), rel=0.12)


SCHEMA = (
    Laplace(epsilon=0.1, statistic="schema: population"),
    Histograms("schema: x", 5, 1, 4e-7).entry,
)


def test_the_thresholds_delta_comes_out_of_the_stated_one():
    steps = Gaussian(sample_rate=0.1, noise_multiplier=2, steps=100, clip_norm=1)
    reference = dp_accounting.pld.PLDAccountant()
    reference.compose(dp_accounting.GaussianDpEvent(5))
    reference.compose(
        dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(2)), 100
    )
    excess = total_epsilon([steps, *SCHEMA], 5e-7).epsilon - 0.1 - reference.get_epsilon(1e-7)
    assert 0 <= excess < 0.03
    with pytest.raises(InputError, match="thresholds"):
        total_epsilon([steps, *SCHEMA], 4e-7)


@pytest.mark.parametrize(("kind", "fitting"), [("either", 2), ("renyi", 0)])
def test_a_renyi_filter_has_only_a_tenth_of_delta_for_thresholds(kind, fitting):
    limit, cost = (
        Limit(10, 1e-5, (Composition(kind, 3.5),)),
        Cost(SCHEMA, 11, 5e-7),
    )  # too dear to add
    assert [limit.admits([cost] * n) for n in (fitting, fitting + 1)] == [True, False]
    assert limit.runs_that_fit([], [cost]) == fitting
