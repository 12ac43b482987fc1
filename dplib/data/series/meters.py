"""Tell apart the meters of one unit, and add up their series. No meter's id is kept."""

from collections import Counter
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from dplib.data.ids import are_only_totals, are_rounded, are_totals, folded_ids, unquoted
from dplib.data.io.numbers import MISSING
from dplib.data.series.config import SeriesFormat
from dplib.data.series.grid import (
    FREE_STEPS,
    MAX_STEPS_PER_ROW,
    Grid,
    UnitError,
    microseconds,
    place_on_grid,
    refuse_stray_dates,
)

UNNAMED = 0  # the code of rows that name no meter
_COUNTS_OF_UNITS = ("late_starts", "unknown_intervals")


class Meter(NamedTuple):
    """One meter's rows, in order of time. Without the key `meter`, each unit has one meter."""

    code: int
    times: np.ndarray
    channels: np.ndarray  # (channels, times)


def meter_codes(ids: pl.Series, format: SeriesFormat) -> pl.Series:
    """A number for each id, or null if its rows are to be skipped.

    The number is a hash, so the order in which meters are added depends on no other row.
    """
    bare = unquoted(ids.fill_null(""))
    is_total = (are_only_totals if format.total_ids == "keep" else are_totals)(bare)
    is_unnamed = is_total | are_rounded(bare) | bare.str.to_lowercase().is_in(["", *MISSING])
    # A meter that two exports spell in two ways would otherwise be added to itself.
    names = bare if format.similar_ids == "different" else folded_ids(bare)
    hashes = (blake2b(name.encode(), digest_size=8).digest() for name in names)
    codes = pl.Series([int.from_bytes(each, signed=True) for each in hashes], dtype=pl.Int64)
    codes = codes.set(is_unnamed, UNNAMED)
    return codes.set(is_total, None) if format.total_ids == "skip" else codes


def split_meters(times: np.ndarray, columns: np.ndarray) -> list[Meter]:
    """Divide one unit's sorted rows, in which the last of the `columns` holds the codes' bits."""
    codes = columns[-1].view(np.int64)
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    return [
        Meter(code, times[rows], columns[:-1].take(rows, axis=1))
        for code, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=True)
    ]


def place_meters(
    meters: list[Meter], format: SeriesFormat, counts: Counter[str], covariates: tuple[str, ...]
) -> list[Grid]:
    """Clean and resample each of one unit's meters by itself."""
    if len(meters) == 1:
        return [place_on_grid(meters[0].times, meters[0].channels, format, counts, covariates)]
    step = microseconds(format.frequency)
    times = np.unique(np.concatenate([meter.times for meter in meters]))
    refuse_stray_dates(times, np.diff(times), step)
    steps = sum(int(meter.times[-1] - meter.times[0]) // step for meter in meters)
    if steps > max(FREE_STEPS, MAX_STEPS_PER_ROW * sum(len(each.times) for each in meters)):
        raise UnitError(
            f"this unit's meters have over {FREE_STEPS:,} steps, nearly all of them empty. Check "
            "`meter`, or raise `frequency`.",
            int(times[0]),
        )
    _refuse_unnamed_beside_named(meters)
    own: Counter[str] = Counter()
    grids = [place_on_grid(each.times, each.channels, format, own, covariates) for each in meters]
    for name in _COUNTS_OF_UNITS:
        own[name] = min(own[name], 1)
    counts.update(own)
    return grids


def _refuse_unnamed_beside_named(meters: list[Meter]) -> None:
    """Rows without a meter of their own may repeat, or sum, those of the meters beside them."""
    for times in (meter.times for meter in meters if meter.code == UNNAMED):
        for named in (meter.times for meter in meters if meter.code != UNNAMED):
            first = np.searchsorted(times, named[0])
            if first < len(times) and times[first] <= named[-1]:
                raise UnitError(
                    "a row of this unit and time has a `meter` that is empty, a rounded number or "
                    "a word for a total, so adding it to the other meters may count a reading "
                    "twice. Write the meter's id in full or, for totals, set `total_ids: skip`.",
                    int(times[first]),
                )


def add_up(meters: list[Meter], grids: list[Grid], counts: Counter[str]) -> Grid:
    """The sum of one unit's meters, each of which is in service from its first row to its last.

    A step is missing unless some meter is in service, and each that is has a value.
    """
    if len(grids) == 1:
        return grids[0]
    first = min(grid.first_step for grid in grids)
    steps = max(grid.first_step + grid.steps for grid in grids) - first
    total = np.zeros((len(grids[0].values), steps))
    has_value = np.zeros(total.shape, dtype=bool)
    for grid in grids:
        own = slice(grid.first_step - first, grid.first_step - first + grid.steps)
        total[:, own] += grid.values
        has_value[:, own] |= ~np.isnan(grid.values)
    total[~has_value] = np.nan
    total[:, [step - first for step in _handovers(meters, grids)]] = np.nan
    counts["added_meters"] += len(grids)
    counts["short_meters"] += sum(grid.steps < steps for grid in grids)
    counts["meter_gaps"] += int(np.count_nonzero(has_value & np.isnan(total)))
    seems_coarse = any(grid.seems_coarse for grid in grids)
    seems_coarse &= all(grid.seems_coarse or grid.steps == 1 for grid in grids)
    return Grid(first, total, seems_coarse, [], _mean_covariates(grids, first))


def _mean_covariates(grids: list[Grid], first: int) -> np.ndarray:
    """Two meters do not make it twice as warm, so each step has the mean of those that know."""
    steps = max(grid.first_step + grid.covariates.shape[1] for grid in grids) - first
    total, known = np.zeros((2, len(grids[0].covariates), steps))
    for grid in grids:
        own = slice(grid.first_step - first, grid.first_step - first + grid.covariates.shape[1])
        total[:, own] += np.nan_to_num(grid.covariates)
        known[:, own] += ~np.isnan(grid.covariates)
    return np.divide(total, known, out=np.full_like(total, np.nan), where=known > 0)


def _handovers(meters: list[Meter], grids: list[Grid]) -> list[int]:
    """The steps in which one meter ends and another then begins.

    Each has a mean power for its own part of the step, and their sum would be twice too large.
    """
    events = []
    for meter, grid in zip(meters, grids, strict=True):
        events.append((grid.first_step, meter.times[0], False))
        events.append((grid.first_step + grid.steps - 1, meter.times[-1], True))
    return [
        step
        for (step, _, is_end), (next_step, _, next_is_end) in pairwise(sorted(events))
        if step == next_step and is_end and not next_is_end
    ]
