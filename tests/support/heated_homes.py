"""A village with electric heating in a cooling autumn. No pre-training has seen these rules.

Each building is a store of heat under an on-off thermostat, and all share one weather.
"""

import numpy as np


def heated_village(homes, days, seed):
    """(homes, hours) kWh from a Monday at midnight, and the (hours,) temperature."""
    rng, ticks = np.random.default_rng(seed), days * 24 * 6
    day = np.arange(ticks) / (24 * 6)
    fronts = sum(
        rng.uniform(0.8, 2) * np.sin(2 * np.pi * day / rng.uniform(*length) + rng.uniform(0, 7))
        for length in ((2.5, 4), (4, 7), (7, 12), (12, 30))
    )
    outside = 13 - 14 * day / days + fronts - 2.5 * np.cos(2 * np.pi * (day - 0.15))

    loss = rng.gamma(5, 0.045, homes) * (rng.random(homes) < 0.8)  # kW for each degree
    store, rating = loss * rng.uniform(15, 60, homes) + 1e-3, loss * rng.uniform(24, 40, homes)
    gain = np.where(rng.random(homes) < 0.8, 3.2, 1.0)  # a heat pump, or radiators
    wanted, at_night = rng.normal(20.5, 1, homes), rng.choice([0, 2, 4], homes)
    boils, people = rng.choice([-9, 1, 3, 22], homes), rng.gamma(4, 0.25, homes)
    inside, is_on, load = wanted.copy(), np.zeros(homes, bool), np.empty((ticks, homes))
    for tick, hour in enumerate(day % 1 * 24):
        target = wanted - at_night * (not 5 < hour < 22)
        is_on = (inside < target - 0.4) | (is_on & (inside < target + 0.4))
        heat = rating * is_on * (not 11 < hour < 12)  # the grid blocks an hour
        inside += (heat + loss * (outside[tick] + 3 - inside)) / store / 6
        busy = 0.3 + (6 < hour < 23) * 0.7 + (17 < hour < 21) * 0.9
        water = 3.0 * ((hour - boils) % 24 < 1.5) * (boils > 0) * (rng.random(homes) < 0.8)
        load[tick] = heat / gain + water + people * busy * rng.gamma(0.4, 0.9, homes)
    return load.reshape(-1, 6, homes).mean(1).T, outside.reshape(-1, 6).mean(1)
