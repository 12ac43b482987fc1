"""Simulated towns: homes with people, heating, cars and solar panels, each in its own weather.

The rules are broad on purpose, so that a model which is pre-trained on them meets many kinds of
homes. No figure here is fitted to anyone's readings. Paid models start from these homes, so a
change to the rules or to the order of the draws needs a new name in their configs.

Shapes: H homes of a town, D days, T half hours of all the days. Power is in kW, and time in hours.
"""

import copy
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Owners = NDArray[np.bool_]

TOWN = 64  # homes that share their hours, their tariff and the odds of owning each device

_DAY = timedelta(days=1)
_SLOTS = 48  # homes are simulated by the half hour, so every frequency shows the same homes
_STEP = 24 / _SLOTS
_METER_STEPS = {0.001: 0.8, 0.01: 0.16, 0.1: 0.04}  # in kWh, with the share of the meters


class Homes(NamedTuple):
    """Readings and what drove them, each of shape (homes, steps)."""

    load: NDArray[np.float32]  # kWh per step
    temperature: NDArray[np.float32]  # the step's mean, in degrees Celsius
    sunshine: NDArray[np.float32]  # the step's mean, where 1 is a clear sky with the sun overhead
    holiday: NDArray[np.float32]  # 1 throughout a public holiday, and otherwise 0


def simulate_homes(
    homes: int, days: int, frequency: timedelta, seed: int, *, net: bool = False, cold: float = 0.0
) -> Homes:
    """Simulate homes from a Monday at 00:00. With `net`, exported solar power is negative load.

    `cold` is the share of the towns that heat by electricity, in a cold season that is changing.
    Each run of TOWN homes has its own random stream, so asking for more homes leaves the first
    ones as they were.
    """
    if frequency <= timedelta(0) or _DAY % frequency:
        raise ValueError(f"frequency is {frequency}; it should divide a day evenly")
    period = _DAY // frequency
    found = np.empty((len(Homes._fields), homes, days * period), np.float32)
    for first in range(0, homes, TOWN):
        rng = np.random.default_rng([seed, first // TOWN])
        town = _Town(rng, days, is_cold=bool(cold and rng.random() < cold))
        drivers = (town.temperature, town.sunshine, _all_day(town.holiday))
        series = [
            town.readings(period, net),
            *(_resampled(each, town.days, period) for each in drivers),
        ]
        for rows, each in zip(found, series, strict=True):
            rows[first : first + TOWN] = each[: homes - first, period:]
    return Homes(*found)


class _Town:
    """One town's draws. It begins a day early, so that Sunday's loads run on into Monday."""

    def __init__(self, rng: np.random.Generator, days: int, is_cold: bool = False) -> None:
        self.rng, self.days, self.is_cold = rng, days + 1, is_cold
        self.each, self.daily = (TOWN, 1), (TOWN, self.days)
        self.weekday = (np.arange(self.days) - 1) % 7
        self.slots = self.days * _SLOTS
        self.clock = _single(np.tile((np.arange(_SLOTS) + 0.5) * _STEP, self.days))
        self.size = self._lognormal(0, 0.55)
        self.off_peak = 0.5 * np.round(rng.normal(0, 2) + self._normal(0, 1))
        self.temperature, self.sunshine = self._weather()
        if is_cold:
            self.temperature = self.temperature + self._changing_season()
        self.holiday = self._spells(0.025, 1.4)
        self.is_free = (self.weekday >= 5) | (self.holiday > 0)
        self.present = self._presence()
        self.wake, self.dinner, self.active = self._routine()

    def readings(self, period: int, net: bool) -> Floats:
        """(H, steps) in kWh, as meters that count in whole units of their resolution show it."""
        rng = self.rng
        use, is_shop = self._living() + self._appliances(), self._owns(0.06)
        use[is_shop] = 0
        self._add(use, is_shop, _Town._shop)
        power = self._standby() + use + self._timers()
        is_heated = np.zeros(TOWN, bool)
        for share, heating in (
            (0.22, _Town._heat_pump),
            (0.08, _Town._storage_heating),
            (0.08, _Town._direct_heating),
            (0.3, _Town._spare_heater),
        ):
            owners = self._owns(3 * share if self.is_cold else share) & ~is_heated
            self._add(power, owners, heating)
            is_heated |= owners
        for share, device in ((0.35, _Town._cooling), (0.25, _Town._boiler), (0.1, _Town._car)):
            self._add(power, self._owns(share), device)
        solar = self._owns(0.08)[:, None] * self._lognormal(1.2, 0.5) * self.sunshine
        resolution = rng.choice([*_METER_STEPS], self.each, p=[*_METER_STEPS.values()])

        parts = math.lcm(period, _SLOTS) // _SLOTS if period > _SLOTS else 1
        if parts > 1:  # what is switched on and off fills only some of its half hour
            shares = rng.lognormal(0, 0.7, (*power.shape, parts))
            shares /= shares.mean(2, keepdims=True)
            switched = np.minimum(use, 1.0)[:, :, None]
            power = (power[:, :, None] + switched * (shares - 1)).reshape(TOWN, -1)
        power = power - solar.repeat(parts, 1)
        energy = _resampled(power if net else power.clip(min=0), self.days, period) * 24 / period
        return np.diff(np.rint(energy.cumsum(1, float) / resolution), prepend=0) * resolution

    def _weather(self) -> tuple[Floats, Floats]:
        """(H, T) temperature and sunshine, at a place and in a season of each home's own."""
        midday = np.arange(self.days) + 0.5
        summer = -np.cos(2 * np.pi * (midday / 365 + self._uniform(0, 1)))
        latitude = np.radians(self._uniform(33, 60))
        tilt = _all_day(np.radians(23.4) * summer)
        noon = np.cos(2 * np.pi * (self.clock - 12.5) / 24)
        height = np.sin(latitude) * np.sin(tilt) + np.cos(latitude) * np.cos(tilt) * noon
        clear = self._normal(0, 0.6) + 1.3 * _gliding(self._drift(self.days, 1.5))
        clear = 0.12 + 0.88 / (1 + np.exp(-1.5 * clear - self._drift(self.slots, 3)))

        climate = 35 - 0.55 * np.degrees(latitude) + self._normal(0, 2)
        spells = self._uniform(1.5, 4) * self._drift(self.days, 3)
        spells += self._uniform(0.5, 3) * self._drift(self.days, 15)
        mean = _gliding(climate + self._uniform(5, 13) * summer + spells)
        swing = self._uniform(2.5, 7) * _lagged(clear, 6) * (1 + 0.6 * tilt)
        cycle = swing * np.cos(2 * np.pi * (self.clock - 15) / 24)
        return mean + cycle + 0.7 * self._drift(self.slots, 12), height.clip(min=0) * clear

    def _changing_season(self) -> Floats:
        """(H, T) degrees that make each home's weather cold, and getting colder or warmer."""
        weeks = (np.arange(self.days) - self.days / 2) / 7
        trend = (self._normal(0, 1.8) * weeks).clip(-9, 9)
        return _gliding(trend + self._normal(6, 3)) - self.temperature.mean(1, keepdims=True)

    def _presence(self) -> Floats:
        """(H, D): 0 on the days of a trip, and while a home stands empty."""
        rng = self.rng
        trips = self._spells(self._lognormal(-4.8, 1), 4)
        empty = self._spells(0.001, 50)
        away = self.is_free & (rng.random(self.daily) < 0.4 * self._uniform(0, 1) ** 8)
        return (1 - trips) * (1 - empty) * ~away

    def _routine(self) -> tuple[Floats, Floats, Floats]:
        """The (H, D) hours of waking and of dinner, and (H, T) whether someone is up and in."""
        rng = self.rng
        late = rng.normal(0, 0.6) + 0.7 * rng.standard_t(4, self.each).clip(-4, 8)
        late = late + 1.2 * self._changes(0.005)
        loose = self._lognormal(-0.5, 0.5)

        def about(hour: float, spread: float) -> Floats:
            usual = hour + late + self._normal(0, spread)
            return usual + loose * rng.standard_t(5, self.daily).clip(-5, 5)

        wake = about(7, 0.6) + self.is_free * self._uniform(0.2, 2.6)
        bed = about(23.2, 0.8) + np.roll(self.is_free, -1, 1) * self._uniform(0, 0.8)
        works = rng.random((TOWN, 7))[:, self.weekday] < rng.beta(0.6, 0.45, self.each)
        works &= ~self.is_free
        odds = np.where(works, 0.92, self._uniform(0.1, 0.6))
        goes_out = rng.random(self.daily) < odds
        leaves = np.where(
            works,
            wake + self._uniform(0.7, 2.2),
            wake + rng.uniform(2, 9, self.daily),
        )
        returns = np.where(works, about(17.5, 1.2), leaves + rng.lognormal(1.1, 0.5, self.daily))
        returns = returns + (rng.random(self.daily) < 0.08) * rng.uniform(1, 6, self.daily)
        out = self._running(leaves, np.minimum(returns, bed) - leaves, goes_out * self.present)
        up = self._running(wake, bed - wake, self.present)
        active = (up - out * self._uniform(0.6, 1.3).clip(max=1)).clip(0, 1)
        return wake, np.maximum(about(18.5, 1), goes_out * returns.clip(max=22) + 0.3), active

    def _standby(self) -> Floats:
        """What is always plugged in, what was left on for a while, and fridges that cycle."""
        rng, slots = self.rng, self.slots
        base = 0.055 * self.size * self._lognormal(0, 0.75)
        base = base * np.exp(0.35 * _all_day(self._changes(0.015)))
        base *= 1 - self._uniform(0, 0.5) * _all_day(1 - self.present)
        base *= np.exp(self._lognormal(-2.7, 0.7) * self._drift(slots, 16))
        for _ in range(2):
            hours = rng.lognormal(2.3, 0.9, self.daily)
            is_left = self.present * (rng.random(self.daily) < rng.beta(1, 2.5, self.each))
            power = self.size * self._lognormal(-3.6, 0.7) * rng.lognormal(0, 0.5, self.daily)
            base += self._running(rng.uniform(8, 24, self.daily), hours, is_left * power)
        for share in (0.96, 0.35):
            duty = self._uniform(0.2, 0.55) * (1 + 0.25 * self.active)
            power = self._chance(share) * self._lognormal(-2.5, 0.4)
            base += power * self._cycling(duty, self._lognormal(0.2, 0.5))
        return base

    def _living(self) -> Floats:
        """Lights and screens, which follow who is in and how dark it is."""
        slots = self.slots
        level = self._uniform(0.05, 0.3) * self._drift(self.days, 3)
        level = np.exp(level + 0.35 * self._changes(0.012))
        hour = (self.clock[:_SLOTS] - self._normal(20, 1.3) + 12) % 24 - 12
        evening = np.exp(-0.5 * (hour / self._uniform(1.8, 3.5)) ** 2)
        dark = 1 / (1 + 12 * self.sunshine)
        wanted = self._uniform(0.2, 0.8) + self._uniform(0.1, 0.7) * dark
        wanted += self._uniform(0.3, 1.6) * np.tile(evening, self.days)
        mood = np.exp(self._uniform(0.25, 0.75) * self._drift(slots, 4))
        power = 0.11 * self.size * self._lognormal(0, 0.55)
        return power * _all_day(level) * self.active * wanted * mood

    def _appliances(self) -> Floats:
        """Cooking, showers and washing, on the days that each home favours, and kettles."""
        rng, any_time = self.rng, self.wake + 14 * self.rng.random((3, *self.daily))
        chores = [  # the start, and the typical days of a week, hours and power
            (self.wake + self._uniform(0, 1), 4.5, 0.15, 1.6),
            (self.wake + rng.normal(5, 1, self.daily), 1.5, 0.35, 1.3),
            (self.dinner, 4.0, 0.55, 1.2),
            (self.dinner + self._uniform(1, 4), 1.5, 0.7, 0.8),
            (any_time[0], 2.5, 1.0, 0.55),
            (any_time[1], 1.0, 1.1, 1.0),
            (any_time[2], 3.0, 2.5, 0.12),
        ]
        chances = self._lognormal(-2, 0.6) * self.active
        starts = rng.random(chances.shape, np.float32) < chances
        load = np.zeros_like(chances)
        load[starts] = rng.exponential(0.2, starts.sum())
        for start, days, hours, power in chores:
            odds = days / 7 * self._lognormal(-0.2, 0.7) * np.sqrt(self.size)
            odds = odds * rng.lognormal(0, 0.35, (self.each[0], 7))[:, self.weekday]
            odds = odds * (1 + self.is_free * self._uniform(0, 2) * (days < 3))
            is_done = rng.random(self.daily) < odds * np.exp(0.5 * self._changes(0.006))
            kilowatts = power * self._lognormal(0, 0.4) * rng.lognormal(0, 0.3, self.daily)
            lasts = hours * self._lognormal(0, 0.3) * rng.lognormal(0, 0.4, self.daily)
            load += self._running(start, lasts, is_done * self.present * kilowatts)
        return load * np.sqrt(self.size)

    def _shop(self) -> Floats:
        """Fixed opening hours, with days off and public holidays."""
        rng = self.rng
        is_open = self.weekday < rng.choice([5, 6, 7], self.each)
        is_open = is_open & (self.holiday * self._chance(0.8) == 0)
        opens = self._normal(8.3, 1.3) + rng.normal(0, 0.15, self.daily)
        hours = self._uniform(7, 14) * (1 - (self.weekday >= 5) * self._uniform(0, 0.4))
        power = self._lognormal(0.2, 0.8) * np.exp(0.2 * self._changes(0.01))
        trade = self._running(opens, hours + rng.normal(0, 0.3, self.daily), is_open * power)
        return trade * np.exp(self._uniform(0.05, 0.3) * self._drift(self.slots, 4))

    def _timers(self) -> Floats:
        """Pumps and lights that keep to the clock, whoever is in."""
        rng, load = self.rng, np.zeros_like(self.active)
        pump = self._chance(0.5) * self._lognormal(-2.5, 0.4)
        other = self._chance(0.2) * self.size * self._lognormal(-2, 1)
        for start, hours, power in (
            (self._normal(6.3, 0.8), self._uniform(1, 3.5), pump),
            (self._normal(17, 1.3), self._uniform(3, 7), pump),
            (self._uniform(0, 24), self._lognormal(1, 0.8).clip(max=20), other),
        ):
            load += self._running(start, hours, power * rng.lognormal(0, 0.15, self.daily))
        return load

    def _heat_needed(self) -> Floats:
        """What keeps the building warm. It follows the cold with a lag."""
        slow = self._uniform(0.2, 0.9)
        felt = slow * _lagged(self.temperature, 60) + (1 - slow) * _lagged(self.temperature, 6)
        felt += self._uniform(0, 12) * _lagged(self.sunshine, 6)
        thermostat = self._normal(15.5, 1.8) + 1.5 * self._changes(0.01)
        thermostat = thermostat - self._uniform(0, 10) * (1 - self.present)
        loss = self._lognormal(-2, 0.4) * np.sqrt(self.size)  # kW for each degree
        loss = loss * np.exp(self._uniform(0.03, 0.2) * self._drift(self.days, 2))
        return _all_day(loss) * (_all_day(thermostat) - felt).clip(min=0)

    def _spare_heater(self) -> Floats:
        """A home that is heated by another fuel may still plug in a heater now and then."""
        is_used = self._drift(self.slots, 4) > self._uniform(0, 2)
        return is_used * self.active * self._heat_needed().clip(max=2)

    def _direct_heating(self) -> Floats:
        """Radiators on thermostats, which some homes turn down at night and when they are out."""
        need = 0.7 * self._heat_needed()
        rating = need.max(1, keepdims=True) + 0.5
        duty = need / rating * (1 - self._uniform(0, 1) * (1 - self.active))
        return rating * self._cycling(duty, self._lognormal(-0.3, 0.6))

    def _heat_pump(self) -> Floats:
        """It is less efficient in the cold, and catches up after the hours that the grid blocks."""
        rng, need = self.rng, self._heat_needed()
        power = 1.4 * need / (3 + 0.07 * self.temperature).clip(1.5, 5)
        power *= 1 - self._running(22, 7.5, self._uniform(-0.3, 0.6).clip(min=0))
        is_blocked = self._chance(0.5)
        is_working_day = (self.weekday < 5) | self._chance(0.6)
        factor = np.ones_like(need)
        for hour, share in ((11, 0.9), (17.5, 0.6), (self._uniform(0, 24), 0.3)):
            start, hours = hour + self.off_peak, rng.choice([1, 1.5, 2], self.each)
            blocks = is_blocked * is_working_day * self._chance(share)
            factor *= 1 - self._running(start, hours, 1.0 * blocks).clip(max=1)
            factor *= 1 + self._running(start + hours, hours, 0.6 * blocks)
        rating = power.mean(1, keepdims=True) * self._uniform(1.3, 2.5) + 0.6
        cycled = rating * self._cycling(power * factor / rating, self._lognormal(0.4, 0.5))
        modulated = power * factor * np.exp(0.2 * self._drift(self.slots, 2))
        return np.where(self._chance(0.6), cycled * (factor > 0.01), modulated)

    def _storage_heating(self) -> Floats:
        """Bricks are charged in the off-peak hours, for as long as yesterday's cold calls for."""
        need = self._heat_needed()
        energy = 0.7 * 24 * np.roll(need.reshape(*self.daily, -1).mean(2), 1, 1)
        power = self._uniform(1, 1.8) * energy.mean(1, keepdims=True) / 7 + 1
        hours, load = energy / power, np.zeros_like(need)
        for longer in (0.6, 1, 1.4):  # the rooms' heaters are full one after another
            load += self._running(self.off_peak, (longer * hours).clip(max=8), power / 3)
        return load

    def _cooling(self) -> Floats:
        """Air conditioning, of which more runs while someone is in."""
        felt = _lagged(self.temperature + 5 * self.sunshine, 4)
        need = self._lognormal(-1.7, 0.5) * (felt - self._normal(21, 2)).clip(min=0)
        need *= _all_day(self.present) * (1 - self._uniform(0, 1) * (1 - self.active))
        return need * np.exp(0.25 * self._drift(self.slots, 2))

    def _boiler(self) -> Floats:
        """A timer reheats the water that was drawn, once or twice a day."""
        rng = self.rng
        start = np.where(self._chance(0.65), self.off_peak, self._uniform(0, 24))
        start = start + rng.choice([0, 0.02, 0.3], self.each) * rng.standard_normal(self.daily)
        drawn = rng.lognormal(0, self._uniform(0.1, 0.5), self.daily) * self.present
        energy = self._lognormal(1.2, 0.45) * np.sqrt(self.size) * (0.2 + 0.8 * drawn)
        power = self._uniform(1.5, 4)
        again = self._chance(0.35) * self._uniform(0.2, 0.5)
        second = self._running(start + self._uniform(10, 16), again * energy / power, power)
        return self._running(start, (1 - again) * energy / power, power) + second

    def _car(self) -> Floats:
        """It is charged on some days: on coming home, or in the off-peak hours."""
        rng = self.rng
        start = np.where(self._chance(0.4), 24 + self.off_peak, self.dinner - 0.5)
        power, odds = rng.choice([2.3, 3.7, 7.4, 11], self.each), self._uniform(0.15, 0.8)
        energy = (5 / odds * rng.lognormal(0, 0.5, self.daily)).clip(max=60)
        is_owned = self._changes(0.006) >= 0
        is_charged = is_owned * self.present * (rng.random(self.daily) < odds)
        return self._running(start, (energy / power).clip(max=14), is_charged * power)

    def _uniform(self, low: float, high: float) -> Floats:
        """(H, 1): a trait of each home, as are the results of the next three methods."""
        return _single(self.rng.uniform(low, high, self.each))

    def _normal(self, mean: float, spread: float) -> Floats:
        return _single(self.rng.normal(mean, spread, self.each))

    def _lognormal(self, mean: float, spread: float) -> Floats:
        return np.exp(self._normal(mean, spread))

    def _chance(self, share: float) -> Owners:
        return self.rng.random(self.each) < share

    def _owns(self, share: float) -> Owners:
        """(H,): true of this share of all homes, but of few in most towns and of most in some."""
        return self.rng.random(TOWN) < self.rng.beta(1.5 * share, 1.5 * (1 - share))

    def _add(self, power: Floats, owners: Owners, device: Callable[["_Town"], Floats]) -> None:
        """Add a device's load, which is simulated for its owners alone."""
        if count := int(owners.sum()):
            part = copy.copy(self)
            vars(part).update({k: v[owners] for k, v in vars(self).items() if np.ndim(v) == 2})
            part.each, part.daily = (count, 1), (count, self.days)
            power[owners] += device(part)

    def _drift(self, length: int, memory: float) -> Floats:
        """(H, length) standard normal noise, whose correlation fades over `memory` steps."""
        from scipy.signal import lfilter

        kept, noise = (
            math.exp(-1 / memory),
            self.rng.standard_normal((self.each[0], length), np.float32),
        )
        noise[:, 1:] *= math.sqrt(1 - kept**2)
        return lfilter(_single([1]), _single([1, -kept]), noise)

    def _changes(self, rate: float) -> Floats:
        """(H, D) standard normal values that last, and are drawn anew at this rate a day."""
        eras = (self.rng.random(self.daily) < rate).cumsum(1)
        return np.take_along_axis(self.rng.standard_normal((len(eras), self.days + 1)), eras, 1)

    def _spells(self, rate: float | Floats, days: float) -> Floats:
        """(H, D): 1 in spells of this mean length, which begin at `rate` a day."""
        before = math.ceil(3 * days)  # a spell may be under way on the first day
        shape, day = (TOWN, before + self.days), np.arange(before + self.days)
        ends = (self.rng.random(shape) < rate) * (day + self.rng.geometric(1 / days, shape))
        return (np.maximum.accumulate(ends, 1) > day)[:, before:].astype(float)

    def _cycling(self, duty: Floats, hours: Floats) -> Floats:
        """(H, T): the share of each slot for which a thermostat is on, in cycles of some hours."""
        pace = _STEP / hours * (0.6 + 0.8 * self.rng.random(duty.shape, np.float32))
        ends, duty = self._uniform(0, 1) + pace.cumsum(1, float), duty.clip(0, 1)
        ends = _single(ends - np.floor(ends))

        def on_until(cycles: Floats) -> Floats:
            whole = np.floor(cycles)
            return whole * duty + np.minimum(cycles - whole, duty)

        return ((on_until(ends) - on_until(ends - pace)) / pace).clip(0, 1)

    def _running(self, start: Floats | float, hours: Floats | float, power: Floats) -> Floats:
        """(H, T): the mean power of what runs once a day. Arguments broadcast to (H, D)."""
        homes, slots = self.each[0], self.slots
        begins = np.broadcast_to(24 * np.arange(self.days) + start, self.daily)
        edges = np.stack([begins, begins + np.maximum(hours, 0)])
        late, slot = np.modf((edges / _STEP).clip(0, slots))
        places = slot.astype(int) + (slots + 2) * np.arange(homes)[:, None]
        jumps = np.array([1.0, -1.0])[:, None, None] * power
        switches = np.zeros((homes, slots + 2))
        np.add.at(switches.ravel(), places.ravel(), (jumps * (1 - late)).ravel())
        np.add.at(switches.ravel(), places.ravel() + 1, (jumps * late).ravel())
        return _single(switches.cumsum(1, out=switches)[:, :slots]).clip(min=0)


def _single(values: Any) -> Floats:
    """Series by the half hour are held in single precision, which halves the time they take."""
    return np.asarray(values, np.float32)


def _all_day(daily: Floats) -> Floats:
    return _single(daily).repeat(_SLOTS, 1)


def _gliding(daily: Floats) -> Floats:
    """(H, T) values that move from each day's value to the next day's, with no jump."""
    passed = _single(np.tile(np.arange(_SLOTS) / _SLOTS, daily.shape[1]))
    return _all_day(daily) + _all_day(np.diff(daily, append=daily[:, -1:])) * passed


def _lagged(series: Floats, slots: float) -> Floats:
    """The series' exponential moving average, which starts from the first day's mean."""
    from scipy.signal import lfilter

    kept, first = math.exp(-1 / slots), series[:, :_SLOTS].mean(1, keepdims=True)
    return lfilter(_single([1 - kept]), _single([1, -kept]), series, zi=kept * first)[0]


def _resampled(series: Floats, days: int, period: int) -> Floats:
    """The series' means over `period` steps of each day."""
    given = series.shape[1] // days
    common = math.lcm(given, period)
    parts = series.repeat(common // given, 1) if common > given else series
    width = common // period
    return (parts.reshape(-1, width) @ np.full(width, 1 / width, parts.dtype)).reshape(TOWN, -1)
