"""Known inputs, such as the weather: those that all units share, and those of each unit."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

COVARIATE_COLUMNS = r"^covariate_\d+$"
_METADATA_KEY = "dplib:covariates"


class Track(NamedTuple):
    """One covariate on consecutive steps, which are counted from 1970-01-01."""

    first_step: int
    values: Floats  # NaN where it is unknown

    def at(self, steps: Integers) -> Floats:
        """Its values at any steps, with NaN outside its own."""
        within = steps - self.first_step
        is_inside = (within >= 0) & (within < len(self.values))
        return np.where(is_inside, self.values.take(within, mode="clip"), np.float32("nan"))

    def over(self, other: "Track") -> "Track":
        """Its own values, and the other's where it has none."""
        first = min(self.first_step, other.first_step)
        steps = np.arange(first, max(each.first_step + len(each.values) for each in (self, other)))
        own = self.at(steps)
        return Track(first, np.where(np.isnan(own), other.at(steps), own))


@dataclass(frozen=True)
class Timeline:
    """What the side files say. It depends on no unit, not even in its first and last step.

    It travels in the metadata of each Parquet file of readings, so that whatever has the file, such
    as DVC's cache or a remote worker, also has the covariates.
    """

    count: int  # of all covariates, the units' own included
    tracks: dict[int, Track]  # by the covariate's number

    def as_metadata(self) -> dict[str, str]:
        tracks = {
            number: [first, b64encode(zlib.compress(values.astype("<f4").tobytes())).decode()]
            for number, (first, values) in self.tracks.items()
        }
        return {_METADATA_KEY: json.dumps([self.count, tracks])}

    @classmethod
    def stored_in(cls, file: Path) -> Self | None:
        if not (stored := pl.read_parquet_metadata(file).get(_METADATA_KEY)):
            return None
        count, packed = json.loads(stored)
        tracks = {
            int(number): Track(first, np.frombuffer(zlib.decompress(b64decode(values)), "<f4"))
            for number, (first, values) in packed.items()
        }
        return cls(count, tracks)


@dataclass(frozen=True)
class Covariates:
    """The covariates of a panel. Where a side file and a unit both have a value, the file's counts.

    Nothing here changes when the panel keeps fewer units or steps.
    """

    shared: Timeline | None = None
    own: Floats = field(default_factory=lambda: np.empty((0, 0), np.float32))  # beside `values`
    own_numbers: list[int] = field(default_factory=list)  # of the columns of `own`
    unit_starts: Integers = field(default_factory=lambda: np.empty(0, np.int64))  # rows of `own`

    @property
    def count(self) -> int:
        return self.shared.count if self.shared else len(self.own_numbers)

    def windows(self, starts: Integers, offsets: Integers, rows: Integers, length: int) -> Floats:
        """(rows, covariates, length) windows, with NaN where nothing is known.

        Args:
            starts: The first step of each window.
            offsets: Any row of `own` that belongs to the window's unit.
            rows: The row of `own` at which the window begins. It may lie outside the unit's rows.
            length: The steps of a window.
        """
        windows = np.full((len(starts), self.count, length), np.nan, np.float32)
        if self.own_numbers:
            bounds = np.append(self.unit_starts, len(self.own))
            units = np.searchsorted(bounds, offsets, "right")[:, None] - 1
            at = rows[:, None] + np.arange(length)
            is_own = (at >= bounds[units]) & (at < bounds[units + 1])
            own = self.own[np.where(is_own, at, 0)]
            own[~is_own] = np.nan
            windows[:, self.own_numbers] = own.transpose(0, 2, 1)
        for number, track in self.shared.tracks.items() if self.shared else ():
            shared = track.at(starts[:, None] + np.arange(length))
            np.copyto(windows[:, number], shared, where=~np.isnan(shared))
        return windows


def own_columns(columns: Iterable[str]) -> list[int]:
    """The numbers of the covariates that a table of series has columns for."""
    return [int(name.partition("_")[2]) for name in columns if name.startswith("covariate_")]
