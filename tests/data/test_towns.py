from datetime import timedelta

import numpy as np
import pytest

from dplib.data.simulated.towns import TOWN, simulate_homes

HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def homes():
    return simulate_homes(10 * TOWN, 28, HOUR, seed=0)


def by_day(series):
    return series.reshape(len(series), -1, 24)


def correlations(first, second):
    first, second = (each - each.mean(1, keepdims=True) for each in (first, second))
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return (first * second).sum(1) / np.maximum(lengths, 1e-9)


@pytest.mark.parametrize("minutes", [1, 15, 20, 45, 60])
def test_every_frequency_shows_the_same_days(minutes):
    fine = simulate_homes(5, 3, timedelta(minutes=minutes), seed=1, net=True)
    daily = simulate_homes(5, 3, timedelta(days=1), seed=1, net=True)
    assert {each.shape for each in fine} == {(5, 3 * 1440 // minutes)}
    np.testing.assert_allclose(fine.load.reshape(5, 3, -1).sum(2), daily.load, atol=0.003)
    for name in ("temperature", "sunshine", "holiday"):
        means = getattr(fine, name).reshape(5, 3, -1).mean(2)
        np.testing.assert_allclose(means, getattr(daily, name), atol=1e-3)


def test_a_frequency_must_divide_a_day():
    with pytest.raises(ValueError, match="divide a day"):
        simulate_homes(1, 1, timedelta(hours=7), seed=0)


def test_a_home_depends_only_on_the_seed_and_its_number():
    few = simulate_homes(3, 7, HOUR, seed=1).load
    np.testing.assert_array_equal(few, simulate_homes(TOWN + 1, 7, HOUR, seed=1).load[:3])
    assert not np.allclose(few, simulate_homes(3, 7, HOUR, seed=2).load)


def test_only_net_load_is_negative_and_only_in_sunshine(homes):
    net = simulate_homes(len(homes.load), 28, HOUR, seed=0, net=True).load
    assert homes.load.min() == 0
    assert 0.01 < (net < 0).any(1).mean() < 0.3
    assert (homes.sunshine[net < 0] > 0).all()


def test_the_load_has_the_shapes_of_homes(homes):
    assert np.isfinite(homes).all()
    typical = np.median(by_day(homes.load), (0, 1))
    assert 17 <= typical.argmax() <= 21
    assert 1 <= typical.argmin() <= 5
    assert 5 < np.median(by_day(homes.load).sum(2)) < 16
    np.testing.assert_allclose(homes.load * 1000, np.rint(homes.load * 1000), atol=0.01)


def test_each_home_has_its_own_weather_with_a_daily_cycle(homes):
    assert 13 <= by_day(homes.temperature).mean((0, 1)).argmax() <= 16
    assert (by_day(homes.sunshine)[:, :, 0] == 0).all()
    days = by_day(homes.temperature).mean(2)
    assert abs(correlations(days[1:], days[:-1]).mean()) < 0.1
    assert correlations(days[:, 1:], days[:, :-1]).mean() > 0.6


def test_some_homes_heat_in_the_cold_and_some_cool_in_the_heat(homes):
    temperature = by_day(homes.temperature).mean(2)
    follows = correlations(by_day(homes.load).sum(2), temperature)
    cold, hot = temperature.mean(1) < 8, temperature.mean(1) > 20
    assert (follows[cold] < -0.6).mean() > 0.1 > 5 * (follows[cold] > 0.6).mean()
    assert (follows[hot] > 0.6).mean() > 0.1 > 5 * (follows[hot] < -0.6).mean()


def test_homes_wake_later_on_holidays_and_at_weekends(homes):
    days, is_holiday = by_day(homes.load), by_day(homes.holiday)[:, :, 0] == 1
    lateness = np.log((days[:, :, 10:13].mean(2) + 0.05) / (days[:, :, 6:8].mean(2) + 0.05))
    is_weekend = np.broadcast_to(np.arange(28) % 7 >= 5, is_holiday.shape)
    working = lateness[~is_weekend & ~is_holiday].mean()
    assert lateness[is_weekend].mean() > working + 0.1
    assert lateness[is_holiday & ~is_weekend].mean() > working + 0.1
