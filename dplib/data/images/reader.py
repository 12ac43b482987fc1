"""Images, as the stages and `dplib predict` see them."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
import polars as pl

from dplib.data.ids import Roster
from dplib.data.images.config import ImageDataset, ImageFormat
from dplib.data.images.decoding import Batch
from dplib.data.images.formats import read_batches
from dplib.data.images.identity import image_file_hashes, in_grey
from dplib.data.images.labels import LabelTable, own_labels
from dplib.data.images.studies import alter
from dplib.data.quality import ImageQuality
from dplib.data.records.reader import RecordReader
from dplib.data.schema import ColumnSchema, label_column, validate_records

_DISTINCTIVE_EDGES = 20  # strangers have blank or nearly blank images too


class ImageReader(RecordReader[ImageDataset]):
    """Gives `pixels`, an array of bytes with the channel first, and `label`."""

    quality = ImageQuality

    def read_files(
        self, dataset: ImageDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path, named = getattr(dataset, key), f"`{key}`"
        if dataset.labels and key != "public_path":
            listed = LabelTable(dataset.labels, dataset, roster)
            cite, trained = listed.citing(path, named), []
            batches = read_batches(path, named, dataset, counts, cite)
            if key == "test_path":  # train/1.png and test/1.png must not share a row
                trained = read_batches(dataset.path, "`path`", dataset, Counter())
            labels = listed.rows_of(_names(batches), _names(trained), cite)
        else:
            batches = read_batches(path, named, dataset, counts)
            labels = own_labels(batches, dataset.classes, dataset.other_classes == "skip")
        table = labels.insert_column(0, _pixels(batches))
        if "unit" in table.columns:
            counts["unowned_rows"] += table["unit"].null_count()
            table = table.drop_nulls("unit")
        counts["records"] += table.height
        counts["other_classes"] += table["label"].null_count()
        return table.drop_nulls("label")

    def validate(self, dataset: ImageDataset, table: pl.DataFrame) -> None:
        pixels = ColumnSchema(pl.Array(pl.UInt8, math.prod(dataset.chw)))
        content = {"pixels": pixels, "label": label_column(dataset.classes)}
        validate_records(table, content, bool(dataset.unit))

    def split_table(self, dataset: ImageDataset, table: pl.DataFrame) -> dict[str, pl.DataFrame]:
        return alter(super().split_table(dataset, table), dataset)

    def is_distinctive(self, rows: pl.DataFrame) -> pl.Series:
        pixels = rows["pixels"].to_numpy()
        edges = [np.count_nonzero(image[1:] != image[:-1]) for image in pixels]
        return pl.Series(edges, dtype=pl.Int64) >= _DISTINCTIVE_EDGES

    def content_hashes(
        self, dataset: ImageDataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterator[str]:
        yield from super().content_hashes(dataset, rows, has_units, most)
        if dataset.chw[0] == 3:  # another data set may read the same pictures as grey
            yield from super().content_hashes(dataset, in_grey(rows), has_units, most)

    def file_hashes(self, path: str, most: int | None) -> list[str]:
        return image_file_hashes(path, most)


READER = ImageReader()


def read_images(path: str | Path, format: ImageFormat) -> pl.DataFrame:
    """The `name` and the `pixels` of each image, by file name and then in the file's own order."""
    batches = read_batches(path, "the file's name", format, Counter())
    names = [name.as_posix() for name in _names(batches)]
    return pl.DataFrame([pl.Series("name", names), _pixels(batches)])


def _names(batches: list[Batch]) -> list[PurePath]:
    return [name for batch in batches for name in batch.names]


def _pixels(batches: list[Batch]) -> pl.Series:
    return pl.Series("pixels", np.concatenate([batch.pixels for batch in batches]))
