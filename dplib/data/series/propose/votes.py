"""Each series' vote on how readings come: how often, for how long, and whether they only rise."""

from datetime import timedelta

import numpy as np

from dplib.data.series.config import SeriesDataset, steps_per_period
from dplib.data.series.header import SeriesSpec
from dplib.data.series.ingest import scan_series
from dplib.params.fields import format_duration, parse_duration

_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)
_MINUTES = (timedelta(minutes=each) for each in range(1, 1441))

# The first of each is the default. A length is the least number of periods that a series has.
CHOICES = {
    "frequency": ["1h", *(format_duration(x) for x in _MINUTES if _HOUR % x and not _DAY % x)],
    "cumulative": ["no", "yes"],
    "negative": ["no", "yes"],
    "length": ["10", "8", "6", "4", "3", "1.75"],
}


def frequency_for(gap: timedelta) -> str:
    """What readings that come this often are resampled to."""
    return format_duration(gap if _HOUR % gap and not _DAY % gap else _HOUR)


def series_votes(dataset: SeriesDataset) -> dict[str, list[str | None]]:
    """For each of `CHOICES`, every unit's answer, from its own readings alone."""
    with scan_series(dataset.path, SeriesSpec(dataset.format)) as scan:
        votes = [_answers(times, values) for times, values in scan.readings()]
    return {question: [each.get(question) for each in votes] for question in CHOICES}


def _answers(times: np.ndarray, values: np.ndarray) -> dict[str, str]:
    """`times` are sorted microseconds, and `values` is (channels, times)."""
    seconds = np.diff(np.unique(times)) // 1_000_000
    if not seconds.any():
        return {}
    # To the minute, where a meter's clock may drift.
    gaps, counts = np.unique(
        np.where(seconds < 240, seconds, (seconds + 30) // 60 * 60), return_counts=True
    )
    gap = timedelta(seconds=max(int(gaps[counts.argmax()]), 1))
    frequency = frequency_for(gap)
    period = steps_per_period(parse_duration(frequency)) * parse_duration(frequency)
    periods = (timedelta(seconds=int(seconds.sum())) + gap) / period
    changes = np.diff(values)
    rises = ((changes > 0).sum(1) > 5 + 50 * (changes < 0).sum(1)).all()
    return {
        "frequency": frequency if frequency in CHOICES["frequency"] else "1h",
        "cumulative": "yes" if rises else "no",
        # A fault is rare, and a home with solar panels exports every sunny day.
        "negative": "yes" if (values < 0).mean() > 0.02 else "no",
        "length": next((each for each in CHOICES["length"] if periods >= float(each)), "1.75"),
    }
