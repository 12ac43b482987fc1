"""Join covariates to readings: find a table's side files, and say how much of it they cover."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from dplib.data.io.files import find_files
from dplib.data.io.frames import Data
from dplib.data.quality import COVARIATE
from dplib.data.series.config import SeriesDataset, SeriesFormat, SideFile
from dplib.data.series.covariates import Timeline
from dplib.data.series.grid import microseconds
from dplib.data.series.ingest import value_columns
from dplib.data.series.readings import covariate_column
from dplib.errors import InputError
from dplib.params.fields import fold


def own_timeline(dataset: SeriesDataset, counts: Mapping[str, int]) -> Timeline | None:
    """What a data set's side files say. `counts` are those of reading its `path`."""
    if not dataset.side_files:
        return None
    from dplib.data.series import side_files  # which loads the guesses of `dplib init`

    private = {file.resolve() for file in find_files(dataset.path)}
    for path in dataset.side_paths:
        if private.intersection(file.resolve() for file in find_files(path, "`covariates`")):
            raise InputError(
                f"{path} is in both `path` and `covariates`, but a file of covariates is public. "
                "Move it out of `path` or, for columns of the data, write "
                "`covariates: [temperature]`."
            )
    is_utc = bool(counts["offset_times"])
    return side_files.read_timeline(side_files.own_sources(dataset), dataset, is_utc)


def given_timeline(
    data: Data, given: Sequence[Any], format: SeriesFormat, counts: Mapping[str, int]
) -> Timeline | None:
    """What the files say that are given with a release, beside the `data` that it is applied to."""
    if given and not format.covariates:
        raise InputError("this release was trained without covariates; leave them out")
    if not (given or (format.covariates and format.is_wide)):
        return None
    from dplib.data.series import side_files

    sources = side_files.given_sources(given, format)
    if format.is_wide:  # whose rows of the future are no unit's, since all their cells are empty
        shared = {key: getattr(format, key) for key in SideFile.model_fields.keys() & dict(format)}
        whole = side_files.Source(SideFile(**shared), data)
        seen = side_files.preview(whole)
        filled = {fold(column.name) for column in seen.columns if column.distinct}
        if columns := tuple(name for name in format.covariate_names if fold(name) in filled):
            time = format.time if all(map(seen.has, format.time_columns)) else None
            keys = whole.keys.model_copy(update={"columns": columns, "time": time})
            sources.insert(0, whole._replace(keys=keys))
    return side_files.read_timeline(sources, format, bool(counts["offset_times"]))


class Coverage:
    """Counts, part by part, at how many of the steps with a reading each covariate is known."""

    def __init__(self, format: SeriesFormat, shared: Timeline | None) -> None:
        self._format, self._tracks = format, shared.tracks if shared else {}
        self._steps = 0
        self._known = dict.fromkeys(format.covariate_names, 0)
        self._ranges: dict[str, list[float]] = {name: [] for name in self._known}

    def add(self, part: pl.DataFrame) -> pl.DataFrame:
        """Count a part, and hand it on."""
        if not self._known:
            return part
        read = part.filter(pl.any_horizontal(pl.col(value_columns(part)).is_not_null()))
        steps = read["time"].dt.epoch("us").to_numpy() // microseconds(self._format.frequency)
        self._steps += len(steps)
        for number, name in enumerate(self._known):
            column = covariate_column(self._format, name)
            values = read[column].to_numpy() if column in read else np.full(len(steps), np.nan)
            if number in self._tracks:
                shared = self._tracks[number].at(steps)
                values = np.where(np.isnan(shared), values, shared)
            if len(values := values[~np.isnan(values)]):
                self._known[name] += len(values)
                self._ranges[name] += [float(values.min()), float(values.max())]
        return part

    @property
    def absent(self) -> list[str]:
        """The covariates that are known at no reading."""
        return [name for name, steps in self._known.items() if self._steps and not steps]

    def refuse_absent(self) -> None:
        """Refuse a data set from which a model could learn nothing about one of its covariates."""
        for name in self.absent:
            for file in (each for each in self._format.side_files if name in each.names):
                raise InputError(
                    f"{file.path}: has no {name!r} at the time of any reading. Give a file for the "
                    "period of the readings, or check its `time` and `date_order`."
                )
            raise InputError(
                f"Column {name!r} (`covariates`) has no value beside any reading. Fill it, or "
                "remove it from `covariates`."
            )

    def counts(self) -> dict[str, int]:
        """The quality counts, of which data without covariates has none."""
        known = {COVARIATE + name: steps for name, steps in self._known.items()}
        return {COVARIATE: self._steps} | known if known else {}

    def figures(self) -> dict[str, dict[str, Any]]:
        """For each covariate, its file, the share of the readings that have it, and its range."""
        files = {name: each.path for each in self._format.side_files for name in each.names}
        return {
            name: {
                "from": files.get(name) or "a column of the data",
                "known": round(steps / max(self._steps, 1), 4),
                "min": round(min(self._ranges[name]), 4) if steps else None,
                "max": round(max(self._ranges[name]), 4) if steps else None,
            }
            for name, steps in self._known.items()
        }
