"""Readings over time, as the stages see them."""

from typing import Any

import polars as pl

from dplib.data.kinds import Reader
from dplib.data.marks import file_marks, series_marks, stretch_marks, week_marks
from dplib.data.public import id_marks
from dplib.data.schema import validate_series
from dplib.data.series import add_public, read_own_series, read_series, summarize
from dplib.data.splits import digest, part_public, split_series
from dplib.errors import InputError
from dplib.params.datasets import SeriesDataset


class SeriesReader(Reader[SeriesDataset]):
    def ingest(self, dataset: SeriesDataset) -> tuple[pl.DataFrame, dict[str, int]]:
        table, rules = read_own_series(dataset)
        summary = summarize(table)
        size = {key: summary[key] for key in ("units", "rows", "missing")}
        return add_public(table, dataset), size | rules.as_dict()

    def inspect(self, dataset: SeriesDataset, path: str | None) -> dict[str, Any]:
        # Another file, such as one to forecast, need not have the group columns.
        table, rules = read_series(path, dataset.format) if path else read_own_series(dataset)
        return summarize(table) | rules.as_dict()

    def split(self, dataset: SeriesDataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        own, public = part_public(table)
        validate_series(own, dataset.format)
        sides = dict(zip(("train", "test"), split_series(own, dataset), strict=True))
        if dataset.public_path:
            try:
                validate_series(public, dataset.format)
            except InputError as error:
                raise InputError(f"In `public_path`: {error}") from None
            sides["public"] = public
        return sides

    def digest(self, side: pl.DataFrame) -> str:
        return digest(side)

    def marks(self, dataset: SeriesDataset, table: pl.DataFrame) -> list[str]:
        return series_marks(dataset.path, part_public(table)[0])

    def every_mark(self, dataset: SeriesDataset, rows: pl.DataFrame) -> set[str]:
        stretches = stretch_marks(rows, dataset.frequency)
        return {*week_marks(rows), *stretches, *id_marks(dataset.unit, rows)}

    def public_marks(self, dataset: SeriesDataset, path: str, table: pl.DataFrame) -> set[str]:
        return {*file_marks(path), *self.every_mark(dataset, part_public(table)[1])}


READER = SeriesReader()
