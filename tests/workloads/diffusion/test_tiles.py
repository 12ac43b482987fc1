"""A span of time meets at most one tile: from the raw readings to the steps, and on to windows."""

from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pytest

from dplib.data.series.config import SeriesFormat
from dplib.data.series.grid import place_on_grid
from dplib.privacy.mechanism import SpacedGaussian
from dplib.privacy.stream import SecretStream
from dplib.workloads.diffusion.records import Tiles, reach

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
MINUTE = 60_000_000  # as the grid counts
START = datetime(2023, 10, 27)  # London's clocks go back at 01:00 UTC two days later
FIRST_HOUR = (START - datetime(1970, 1, 1)) // HOUR


def spacing_of(length, steps):
    tiles = Tiles(span_hours=24, reach=steps, start=START, end=START + 4 * DAY)
    return tiles.spacing(length, HOUR)


def mechanism_of(spacing):
    sizes = {"sample_rate": 1, "expected_batch_size": spacing.tiles, "steps": 1}
    return SpacedGaussian(**sizes, clip_norm=1, noise_multiplier=1, spacing=spacing)


def batches_of(spacing):
    """The starts of a step's windows, at every offset."""
    mechanism, ids = mechanism_of(spacing), np.array(spacing.starts)
    drawn = (mechanism.sample(ids, SecretStream(b"%d" % key)) for key in range(12 * spacing.apart))
    batches = {tuple(ids[each]) for each in drawn}
    assert len(batches) == spacing.apart
    return batches


def most_met(spacing, length, steps):
    spans = [{*range(at, at + steps)} for at in range(FIRST_HOUR - steps, FIRST_HOUR + 100)]
    return max(
        sum(not span.isdisjoint(range(start, start + length)) for start in batch)
        for batch in batches_of(spacing)
        for span in spans
    )


@pytest.mark.parametrize(("length", "steps"), [(1, 2), (8, 2), (5, 9), (28, 25)])
def test_a_span_meets_one_tile_at_most_and_two_if_the_gap_is_shorter(length, steps):
    spacing = spacing_of(length, steps)
    assert most_met(spacing, length, steps) == 1
    assert most_met(spacing._replace(apart=spacing.apart - 1), length, steps) == 2


def test_the_offsets_share_out_every_window_of_the_period():
    spacing = spacing_of(8, 3)
    batches = batches_of(spacing)
    assert sorted(sum(batches, ())) == [*range(FIRST_HOUR, FIRST_HOUR + 96 - 8 + 1)]
    assert np.mean([*map(len, batches)]) == pytest.approx(spacing.tiles)


def test_windows_that_are_not_those_of_the_period_are_never_sampled():
    spacing = spacing_of(8, 3)
    with pytest.raises(RuntimeError, match="declared period"):
        mechanism_of(spacing).sample(np.array(spacing.starts[1:]), SecretStream())


def steps_changed(format, times, values, span=DAY):
    """From the first step to the last that ingest changes, for the worst place of a span."""
    before = place_on_grid(times, values[None], format, Counter()).values[0]
    worst = 0
    for first in times[times < times[0] + 3 * 1440 * MINUTE]:
        inside = (times >= first) & (times < first + span // timedelta(microseconds=1))
        other = np.where(inside, values + 1000 + np.arange(len(times)), values)
        after = place_on_grid(times, other[None], format, Counter()).values[0]
        changed = np.flatnonzero(~np.isclose(before, after, rtol=0, atol=0, equal_nan=True))
        worst = max(worst, changed[-1] - changed[0] + 1)
    return worst


def readings(days=5):
    times = FIRST_HOUR * 60 * MINUTE + np.arange(days * 48) * 30 * MINUTE
    return times, 1.0 + np.arange(len(times))


def format_of(**keys):
    return SeriesFormat(time="t", values="v", interval="30min", **keys)


@pytest.mark.parametrize(
    "keys",
    [{}, {"aggregate": "mean"}, {"time_marks": "end"}, {"frequency": "6h"}, {"frequency": "1d"}],
    ids=str,
)
@pytest.mark.parametrize("span", [DAY, 29 * HOUR], ids=str)
def test_the_reach_of_a_span_is_what_ingest_changes(keys, span):
    format = format_of(**keys)
    assert steps_changed(format, *readings(), span) == reach(span, format)


def test_the_reach_allows_for_a_register_whose_clock_is_uneven():
    format, (times, values) = format_of(cumulative=True, negative="keep"), readings()
    times = times + np.arange(len(times)) // 48 * -MINUTE + 20 * MINUTE
    assert steps_changed(format, times, values) == reach(DAY, format) == 26


def test_the_reach_allows_for_a_register_that_is_interpolated():
    format = format_of(cumulative=True, negative="keep", interpolate="6h")
    times, values = (each[..., ::11] for each in readings(days=12))
    assert 26 < steps_changed(format, times, values) <= reach(DAY, format)


def test_the_reach_allows_for_the_hour_that_the_clock_repeats():
    format, (times, values) = format_of(timezone="Europe/London"), readings()
    # As the reader has them: both readings of a repeated time are at its first instant.
    is_second = times // (60 * MINUTE) == FIRST_HOUR + 49
    times = np.sort(times - is_second * 60 * MINUTE)
    assert 25 < steps_changed(format, times, values) <= reach(DAY, format)


def test_masking_the_falls_of_a_register_has_no_bounded_reach():
    """Which is why a single series may not ask for it."""
    assert steps_changed(format_of(cumulative=True), *readings(days=40)) > 20 * 24
