"""Weeks, the paid statistics and the measures, against closed forms and slow obvious versions."""

import math
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

from dplib.data.series.panel import Panel
from dplib.workloads.synthesis import measures
from dplib.workloads.synthesis.evaluation import Evaluator
from dplib.workloads.synthesis.features import STYLE, style_of
from dplib.workloads.synthesis.population import Population
from dplib.workloads.synthesis.results import ERRORS
from dplib.workloads.synthesis.weeks import PanelWeeks, Weeks

HOUR = timedelta(hours=1)


def town(homes=400, weeks=3, level=0.4, spread=0.6, seed=0):
    """Log-normal levels that last, under one daily wave."""
    random = torch.Generator().manual_seed(seed)
    levels = level * (spread * torch.randn(homes, 1, 1, 1, generator=random)).exp()
    wave = 1 + 0.5 * torch.sin(torch.arange(24) * 2 * math.pi / 24)
    return Weeks.made(levels * wave * (0.5 + torch.rand(homes, weeks, 7, 24, generator=random)))


def measured(weeks, cap=50.0, change=lambda total: total):
    population = Population(24, cap, has_texture=True)
    for statistic in population.statistics(weeks.capped(cap)).values():
        rows = statistic.by_unit().double()
        assert rows.norm(dim=1).max() <= 1 + 1e-6  # so the clipping that follows biases nothing
        statistic.take(change(rows.sum(0)))
    return population


def test_weeks_run_from_monday_and_need_most_of_their_readings():
    friday = datetime(2024, 1, 5, 13)
    times = [friday + HOUR * step for step in range(24 * 29)]
    values = [None if 15 <= t.day <= 16 or t == datetime(2024, 1, 22) else t.day for t in times]
    table = pl.DataFrame({"unit": "a", "time": times, "value_0": values})
    [weeks] = PanelWeeks.of(Panel.from_table(table, HOUR), 24).pieces()
    # The week of the 15th lacks two days, and that of the 29th is not over.
    assert weeks.loads[:, :, 1].tolist() == [[*range(8, 15)], [*range(22, 29)]]
    assert (~weeks.observed).nonzero().tolist() == [[1, 0, 0]]
    assert weeks.loads[1, 0, 0] == np.mean(range(23, 29))


@pytest.mark.parametrize(("level", "spread"), [(0.4, 0.6), (2.0, 0.9), (0.01, 0.4)])
def test_exact_statistics_give_back_the_levels_and_the_profile(level, spread):
    weeks = town(4000, 2, level, spread)
    population = measured(weeks)
    drawn = population.draw_levels(torch.randn(2000), torch.randn(2000))
    assert stats.kstest(drawn, stats.lognorm(spread, scale=level).cdf).statistic < 0.04
    assert abs(drawn.mean() / weeks.levels.mean() - 1) < 0.05
    profile = weeks.loads.mean((0, 1))
    assert (population.usual() - profile / profile.mean()).abs().mean() < 0.04


@pytest.mark.parametrize("noise", [-1e30, -1e3, 0, 1e3, 1e30])
def test_any_noise_leaves_a_population_that_can_be_drawn_from(noise):
    def drowned(total):
        return noise * torch.randn(total.shape, generator=torch.Generator().manual_seed(1)).double()

    population = measured(town(20), change=drowned)
    levels = population.draw_levels(torch.randn(20), torch.randn(20))
    loads = population.metered(population.fit(town(20, 1).loads, levels))
    assert ((loads >= 0) & (loads <= 50)).all()


def test_a_population_that_uses_a_tenth_more_is_a_tenth_away_by_every_measure():
    real = town()
    errors = measures.errors(Weeks.made(1.1 * real.loads[:, None]), real)
    assert errors == pytest.approx({each.key: 0.1 for each in ERRORS}, abs=1e-5)


def test_autocorrelation_is_numpys():
    week = town(1, 1).loads
    centred = (week - week.mean()).flatten().double().numpy()
    expected = np.correlate(centred, centred, "full")[167:] / (centred @ centred)
    for lag in (1, 24):
        assert measures.autocorrelation(week, lag).item() == pytest.approx(expected[lag], abs=1e-6)


def test_the_classifier_sees_a_gross_error_in_a_few_homes():
    assert measures.classifier_auc(town(10, 2, level=40), town(10, 2), 0).value > 0.95


def test_the_classifier_tells_populations_apart_and_not_homes():
    real = town(150, 4, seed=1)
    assert measures.classifier_auc(town(150, 4), real, 0).value == pytest.approx(0.5, abs=0.1)
    an_hour_late = Weeks.made(town(150, 4).loads.roll(1, 2).view(150, 4, 7, 24))
    assert measures.classifier_auc(an_hour_late, real, 0).value > 0.95


def test_the_curves_follow_the_quantiles_and_are_nobodys_readings():
    readings = torch.rand(40, 2, 7, 24, generator=torch.Generator().manual_seed(0))
    weeks = Weeks.made(readings.round(decimals=3))
    curves, exact = dict(measures.curves(weeks)), measures.profiles(weeks)
    drawn = np.array([curves[name] for name in measures.QUANTILES])
    assert drawn == pytest.approx(np.stack([exact[name] for name in measures.QUANTILES]), abs=0.015)
    assert (abs(drawn - drawn.round(3)) < 1e-6).mean() < 0.25  # a tenth end in 0 by chance


def test_a_few_real_homes_have_no_curves():
    assert [*Evaluator(town(homes=5), town(homes=4, seed=1), seed=0).real_curves] == ["train"]


@pytest.mark.filterwarnings("error")
def test_an_empty_batch_passes_without_a_word():
    assert style_of(torch.zeros(0, 7, 24)).shape == (0, STYLE)


@pytest.mark.parametrize("power", [0.75, 1.3])
def test_a_crowd_that_is_too_flat_or_too_peaked_gets_the_real_peaks(power):
    real, other = town(), town(weeks=1, seed=1)
    levels, before = real.levels[::3], other.loads**power
    before = before * (levels / before.mean((1, 2)))[:, None, None]
    after = measured(real).fit(before, levels)
    errors = [measures.errors(Weeks.made(each[:, None]), real) for each in (before, after)]
    assert errors[0]["peak_error"] > 0.1
    assert errors[1]["peak_error"] < 0.03


def rounded(weeks, step):
    return replace(weeks, loads=((weeks.loads.double() / step).round() * step).float())


@pytest.mark.parametrize(("level", "step"), [(0.4, 0.001), (0.4, 0.1), (400, 1), (3, 0.01)])
def test_homes_are_rounded_as_the_real_meters_are_and_keep_their_totals(level, step):
    population = measured(rounded(town(level=level), step), cap=100 * level)
    loads = town(20, 1, level, seed=1).loads
    counts = population.metered(loads).double() / step
    assert (counts - counts.round()).abs().max() < 0.01
    assert (counts.round() % 10 != 0).any()
    assert (counts.sum((1, 2)) - loads.double().sum((1, 2)) / step).abs().max() < 0.51


@pytest.mark.parametrize("coarse_homes", [0, 150])
def test_homes_are_not_rounded_unless_most_meters_are(coarse_homes):
    real, loads = town(weeks=1), town(20, 1, seed=1).loads
    real.loads[:coarse_homes] = rounded(real, 0.1).loads[:coarse_homes]
    assert measured(real).metered(loads).equal(loads)


@pytest.mark.parametrize("carried", [0, 0.2])
def test_a_crowd_that_is_too_rough_gets_the_real_autocorrelation(carried):
    real, rough = town(weeks=1), town(weeks=1, seed=1).loads
    real = replace(real, loads=(1 - carried) * real.loads + carried * real.loads.roll(1, 2))
    found = measures.autocorrelation(measured(real).fit(rough, real.levels), 1).mean()
    assert abs(found - measures.autocorrelation(real.loads, 1).mean()) < 0.02
