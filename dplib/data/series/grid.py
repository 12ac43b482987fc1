"""Put one unit's readings on the calendar grid. Nothing here ever sees a second unit.

Times are microseconds since the epoch, and NaN is a missing value. Sums are taken in sorted
order, so the result does not depend on the order of the rows.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from dplib.data.series.config import SeriesFormat
from dplib.data.series.timestamps import repeated_times, share_repeated
from dplib.params.fields import format_duration

MAX_GAP_YEARS = 5
# A grid may always have this many steps; beyond it, only so many for each row.
FREE_STEPS, MAX_STEPS_PER_ROW = 100_000, 100
_MINUTE = 60_000_000
_DAY = 24 * 60 * _MINUTE
_YEAR = 366 * _DAY
# Fewer equal gaps than this may be chance: a sparse unit, not a slow meter.
_CONVINCING_GAPS = 8
_LEAST_BRIDGED = 6 * 60 * _MINUTE
_CONVINCING_RISES = 20


class UnitError(Exception):
    """A unit breaks a rule at some time. The caller finds the line; the text quotes nothing."""

    def __init__(self, message: str, time: int) -> None:
        super().__init__(message)
        self.time = time


@dataclass(frozen=True)
class Grid:
    """The series of one unit, or of one of its meters."""

    first_step: int  # in steps since the epoch
    values: np.ndarray  # (channels, steps)
    seems_coarse: bool  # no two rows are within one step, but they are too few to be sure
    conflicted: list[int]  # the channels in which some time has differing readings
    # (covariates, steps). A register's last row begins a step that only these have.
    covariates: np.ndarray

    @property
    def steps(self) -> int:
        return self.values.shape[1]

    def stacked(self) -> np.ndarray:
        """The values, and under them the covariates."""
        if not len(self.covariates):
            return self.values
        return np.concatenate([padded(self.values, self.covariates.shape[1]), self.covariates])


def padded(rows: np.ndarray, steps: int) -> np.ndarray:
    """Rows that go on with missing values, up to so many steps."""
    return np.pad(rows, ((0, 0), (0, steps - rows.shape[1])), constant_values=np.nan)


def microseconds(duration: timedelta) -> int:
    return duration // timedelta(microseconds=1)


def too_coarse(format: SeriesFormat) -> str:
    return (
        f"readings are further apart than `frequency` ({format_duration(format.frequency)}). "
        "Set `frequency` to their interval or more; if they are merely sparse, set `interval`."
    )


def longest_bridged(usual_gap: float) -> int:
    """The longest gap over which a register is interpolated by default. A longer is an outage."""
    return max(_LEAST_BRIDGED, int(4 * usual_gap))


def place_on_grid(
    times: np.ndarray,
    channels: np.ndarray,
    format: SeriesFormat,
    counts: Counter[str],
    covariates: tuple[str, ...] = (),
) -> Grid:
    """Clean and resample one meter's rows, which are given in order of time.

    The `channels` are those of `values`, and then the `covariates`. A covariate is never carried
    into another step, so it reaches no further than a reading in its row does.
    """
    step, first_time = microseconds(format.frequency), int(times[0])
    gaps = _gaps(times)
    refuse_stray_dates(times, gaps, step)
    exact_times = times
    if (times // _MINUTE * _MINUTE != times).any() and _is_slow(gaps, format):
        # A meter's clock drifts: 00:59:58 belongs to the hour that starts at 01:00.
        times = (times + _MINUTE // 2) // _MINUTE * _MINUTE
        gaps = _gaps(times)
    if bridged := _bridged_gap(times, gaps, format):
        times, interval = exact_times, None
        counts["interpolated_series"] += 1
    else:
        interval = _interval(gaps, format, first_time)
        counts["unknown_intervals"] += interval is None and format.has_sums
        counts["late_starts"] += bool(interval and _starts_late(times, interval))
    if times is not exact_times:
        counts["rounded_times"] += int(np.count_nonzero(times != exact_times))
    twins = repeated_times(times, format)

    # An interval that ends at 01:00 lies in the hour before, as does a register's last reading.
    shift = int(format.time_marks == "end")
    span = [times[0], times[-1], *(twin for _, twin in twins)]
    first_step = int((min(span) - shift) // step)
    last_step = max(first_step, (max(span) - shift - format.cumulative) // step)
    grid = np.full((len(format.values), last_step - first_step + 1), np.nan)
    known = np.full((len(covariates), (max(span) - shift) // step - first_step + 1), np.nan)

    def fill(row: np.ndarray, values: np.ndarray, rules: SeriesFormat, counts: Counter[str]) -> int:
        at, readings = drop_missing(times, values, rules, counts)
        at, readings, shared = share_repeated(at, readings, twins, rules.cumulative)
        counts["repeated_times"] += shared
        at, readings, conflicts = merge_repeats(at, readings, counts)
        at = at - (first_step * step + shift)
        if bridged and rules.cumulative:
            _interpolate(row, at, readings, bridged, rules, counts)
        else:
            _resample(row, at, readings, interval, rules, counts)
        return conflicts

    conflicted = []
    for channel, name in enumerate(format.values):
        if fill(grid[channel], channels[channel], format.of_column(name), counts):
            conflicted.append(channel)
    for row, values, name in zip(known, channels[len(grid) :], covariates, strict=False):
        fill(row, values, format.of_column(name), Counter())  # the counts are those of readings
    seems_coarse = not (bridged or interval) and gaps.size > 0 and gaps.min() > step
    return Grid(first_step, grid, seems_coarse, conflicted, known)


def _starts_late(times: np.ndarray, interval: int) -> bool:
    """Whether times run like 00:15 to 24:00, also where they have been converted to UTC."""
    first, hour = int(times[0]), 60 * _MINUTE
    has_whole_days = (times[-1] - first + interval) % _DAY == 0
    return bool(first % _DAY == interval or (first % hour == interval and has_whole_days))


def _bridged_gap(times: np.ndarray, gaps: np.ndarray, format: SeriesFormat) -> int | None:
    """The longest gap over which to interpolate this unit, if it is a register that needs it."""
    if format.interpolate:
        return microseconds(format.interpolate)
    step = microseconds(format.frequency)
    if not format.cumulative or len(gaps) < _CONVINCING_GAPS:
        return None
    lengths, tallies = np.unique(gaps, return_counts=True)
    usual = lengths[tallies.argmax()]
    keeps_a_rhythm = usual >= 5 * _MINUTE and np.mean(gaps % min(usual, step) == 0) >= 0.8
    # A meter with a rhythm keeps its gaps, however many, and one that is too slow is refused.
    if keeps_a_rhythm and (usual > step or step % usual == 0):
        return None
    firsts = times[np.unique(times // step, return_index=True)[1]]
    if 2 * np.count_nonzero(np.diff(firsts) == step) >= len(firsts) - 1:
        return None
    if format.interval and not format.unit:
        # In a single series, one day's times must not decide how the other days are read.
        raise UnitError(
            "the register is read at irregular times, so most steps have no reading at their "
            "ends. Give the longest gap to interpolate over, like `interpolate: 6h`.",
            int(times[0]),
        )
    return longest_bridged(float(np.median(gaps)))


def _interpolate(
    row: np.ndarray,
    times: np.ndarray,
    readings: np.ndarray,
    longest: int,
    format: SeriesFormat,
    counts: Counter[str],
) -> None:
    """Fill a register's `row` from its level at the ends of each step, between two readings."""
    if times.size:
        ends = np.arange(len(row) + 1) * microseconds(format.frequency)
        before, after = np.searchsorted(times, ends, "right") - 1, np.searchsorted(times, ends)
        is_inside = (before >= 0) & (after < len(times))
        before, after = before.clip(min=0), after.clip(max=len(times) - 1)
        is_known = is_inside & (times[after] - times[before] <= longest)
        faults = _faults_before(readings, format.keeps_negatives)
        whole, is_sound = is_known[:-1] & is_known[1:], faults[after[1:]] == faults[before[:-1]]
        # Each level comes from its two neighbours alone, to the last bit.
        share = (ends - times[before]) / np.maximum(times[after] - times[before], 1)
        gains = np.diff(readings[before] + share * (readings[after] - readings[before]))
        gains = gains if format.keeps_negatives else gains.clip(min=0)  # of rounding errors
        np.copyto(row, gains, where=whole & is_sound)
        counts["register_faults"] += int(np.count_nonzero(whole & ~is_sound))
        counts["partial_steps"] += int(np.count_nonzero(~whole))


def _resample(
    row: np.ndarray,
    times: np.ndarray,
    readings: np.ndarray,
    interval: int | None,
    format: SeriesFormat,
    counts: Counter[str],
) -> None:
    """Fill one channel's `row`, from `times` that count from its start."""
    step = microseconds(format.frequency)
    steps = times // step
    sizes = np.bincount(steps, minlength=len(row))[: len(row)]
    filled = int(np.count_nonzero(sizes))
    counts["empty_steps"] += len(row) - filled
    if format.cumulative:
        whole, gain, is_sound = _gains(times, readings, step, interval, format.keeps_negatives)
        row[whole[is_sound]] = gain[is_sound]
        counts["partial_steps"] += filled - len(whole)
        counts["register_faults"] += int(np.count_nonzero(~is_sound))
        return
    totals = np.bincount(steps, weights=readings, minlength=len(row))
    if format.aggregate == "mean":
        np.divide(totals, sizes, out=row, where=sizes > 0)
        return
    whole = _whole_steps(times, steps, sizes, step, interval)
    np.copyto(row, totals, where=whole)
    counts["partial_steps"] += filled - int(np.count_nonzero(whole))
    counts["rising_series"] += int(_seems_cumulative(readings))


def _gaps(times: np.ndarray) -> np.ndarray:
    gaps = np.diff(times)
    return gaps if gaps.all() else gaps[gaps > 0]


def _is_slow(gaps: np.ndarray, format: SeriesFormat) -> bool:
    if format.interval:
        return microseconds(format.interval) >= 4 * _MINUTE
    return gaps.size > 0 and bool(np.median(gaps) >= 4 * _MINUTE)


def refuse_stray_dates(times: np.ndarray, gaps: np.ndarray, step: int) -> None:
    """Refuse a date that would stretch the grid. `gaps` lie between the distinct `times`."""
    steps, rows = (times[-1] - times[0]) // step, len(gaps) + 1
    if gaps.max(initial=0) > MAX_GAP_YEARS * _YEAR:
        rule = f"is over {MAX_GAP_YEARS} years away from the rest of its unit's rows"
    elif steps > max(FREE_STEPS, MAX_STEPS_PER_ROW * rows):
        rule = f"stretches its unit to over {FREE_STEPS:,} steps, nearly all of them empty"
    else:
        return
    # The stray is on the side of the gap that has fewer rows.
    widest = int(np.diff(times).argmax())
    stray = widest if widest + 1 < len(times) / 2 else widest + 1
    raise UnitError(f"the date {rule}. Correct it, or remove the row.", int(times[stray]))


def _interval(gaps: np.ndarray, format: SeriesFormat, time: int) -> int | None:
    """The declared interval, or else the commonest gap between rows that divides a step."""
    if format.interval:
        return microseconds(format.interval)
    if not gaps.size:
        return None
    step = microseconds(format.frequency)
    lengths, tallies = np.unique(gaps, return_counts=True)
    if tallies.max() >= _CONVINCING_GAPS:
        usual = lengths[tallies.argmax()]
        if usual > step:
            raise UnitError(f"this unit's {too_coarse(format)}", time)
        if usual >= _DAY and format.timezone:
            raise UnitError("daily readings have no clock to convert. Remove `timezone`.", time)
        if step % usual and format.has_sums:
            raise UnitError(
                "this unit's readings cannot be summed, since their interval does not divide "
                f"`frequency` ({format_duration(format.frequency)}). Set it to a multiple of "
                "theirs; if their times are merely inexact, set `interval`.",
                time,
            )
    divides = step % lengths == 0
    return int(lengths[divides][tallies[divides].argmax()]) if divides.any() else None


def drop_missing(
    times: np.ndarray, values: np.ndarray, format: SeriesFormat, counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray]:
    # Models compute in float32, where a larger number is infinite.
    present = np.abs(values) <= np.finfo(np.float32).max
    counts["readings"] += len(values)
    counts["empty_cells"] += int(np.count_nonzero(~present))
    if not format.keeps_negatives:
        negative = present & (values < 0)
        counts["negatives"] += int(np.count_nonzero(negative))
        present &= ~negative
    return (times, values) if present.all() else (times[present], values[present])


def merge_repeats(
    times: np.ndarray, values: np.ndarray, counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray, int]:
    """Leave at each time the mean of the distinct readings, and count the times with several."""
    new_time = np.append(True, times[1:] != times[:-1])
    if new_time.all():
        return times, values, 0
    values = values[np.lexsort((values, times))]
    distinct = new_time | np.append(True, values[1:] != values[:-1])
    which = np.cumsum(new_time[distinct]) - 1
    sizes = np.bincount(which)
    counts["duplicates"] += int(np.count_nonzero(~distinct))
    conflicts = int(np.count_nonzero(sizes > 1))
    counts["conflicts"] += conflicts
    return times[new_time], np.bincount(which, weights=values[distinct]) / sizes, conflicts


def _whole_steps(
    times: np.ndarray, steps: np.ndarray, sizes: np.ndarray, step: int, interval: int | None
) -> np.ndarray:
    """Mark the steps in which every interval holds the same number of readings, at least one.

    That number is above one where a meter ran faster for a while.
    """
    if interval is None or not times.size:
        return np.zeros(len(sizes), dtype=bool)
    moves_on = np.diff(times // interval) > 0
    if moves_on.all():
        return sizes == step // interval
    starts = np.flatnonzero(np.append(True, moves_on))
    per_interval = np.diff(starts, append=len(times))
    has_share = per_interval * (step // interval) == sizes[steps[starts]]
    return np.bincount(steps[starts][has_share], minlength=len(sizes)) == step // interval


def _seems_cumulative(readings: np.ndarray) -> bool:
    """Whether readings rise often and never fall, which amounts used do not."""
    earlier, later = readings[:-1], readings[1:]
    return not (later < earlier).any() and int((later > earlier).sum()) >= _CONVINCING_RISES


def _gains(
    times: np.ndarray, readings: np.ndarray, step: int, interval: int | None, may_fall: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A register's steps with a reading at both ends, the gain of each, and whether it is sound.

    Readings that are missing in between do not matter. A longer gap is never spread over steps.
    """
    steps, firsts = np.unique(times // step, return_index=True)
    start, end = firsts[:-1], firsts[1:]
    whole = (times[end] - times[start] == step) & (times[start] % step < (interval or 1))
    faults = _faults_before(readings, may_fall)
    gain, is_sound = readings[end] - readings[start], faults[end] == faults[start]
    return steps[:-1][whole], gain[whole], is_sound[whole]


def _faults_before(readings: np.ndarray, may_fall: bool) -> np.ndarray:
    """For each of a register's readings, how many falls and leaps precede it."""
    faults = np.zeros(len(readings), dtype=np.int64)
    if not may_fall:
        # A dial that drops to zero for a while leaps back; read backwards, so does a spike.
        faulty = _falls_and_leaps(readings) | _falls_and_leaps(-readings[::-1])[::-1]
        faults[1:] = np.cumsum(faulty)
    return faults


def _falls_and_leaps(readings: np.ndarray) -> np.ndarray:
    """Mark each change that is a fall, or that regains the level before the latest fall."""
    before, after = readings[:-1], readings[1:]
    falls = after < before
    latest = np.maximum.accumulate(np.where(falls, np.arange(len(falls)), -1))
    level = np.where(latest >= 0, before[latest], np.inf)
    return falls | ((before < level) & (after >= level))
