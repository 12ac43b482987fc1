"""Images, as the stages and `dplib predict` see them."""

import math
from collections import Counter
from collections.abc import Iterator
from hashlib import file_digest, sha256
from pathlib import Path, PurePath

import numpy as np
import polars as pl
from PIL import Image

from dplib.data.identity import lowest_hashes, true_path
from dplib.data.ids import Roster
from dplib.data.images.config import ImageDataset, ImageFormat
from dplib.data.images.entries import locate
from dplib.data.images.formats import Batch, read_batches
from dplib.data.images.labels import LabelTable, own_labels
from dplib.data.quality import ImageQuality
from dplib.data.records import RecordReader, joined
from dplib.data.schema import ColumnSchema, label_column, validate_records
from dplib.data.splits import unit_id
from dplib.errors import InputError

_DISTINCTIVE_EDGES = 20  # strangers have blank or nearly blank images too
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, in 65,536ths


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
        """In studies, `keep` makes a class rare, and `padding` or `rotation` its features weak."""
        splits = super().split_table(dataset, table)
        if dataset.keep:
            splits["train"] = _thin(splits["train"], dataset)
        if dataset.padding or dataset.rotation:
            splits |= {name: _redraw(splits[name], dataset) for name in ("train", "test")}
        return splits

    def is_distinctive(self, rows: pl.DataFrame) -> pl.Series:
        pixels = rows["pixels"].to_numpy()
        edges = [np.count_nonzero(image[1:] != image[:-1]) for image in pixels]
        return pl.Series(edges, dtype=pl.Int64) >= _DISTINCTIVE_EDGES

    def content_hashes(
        self, dataset: ImageDataset, rows: pl.DataFrame, has_units: bool, most: int | None
    ) -> Iterator[str]:
        yield from super().content_hashes(dataset, rows, has_units, most)
        if dataset.chw[0] == 3:  # another data set may read the same pictures as grey
            yield from super().content_hashes(dataset, _in_grey(rows), has_units, most)

    def file_hashes(self, path: str, most: int | None) -> list[str]:
        """Hashes of the files' paths, which may hold ids, and one of all their contents together.

        Strangers have a blank picture too, and one archive may hold several data sets.
        """
        files, inner = locate(path, "`path`")
        contents = []
        for file in files:
            with file.open("rb") as content:
                contents.append(file_digest(content, "sha256").hexdigest())
        together = sha256(f"{sorted(contents)}/{inner or ''}".encode()).hexdigest()
        names = (f"{true_path(file)}/{inner or ''}" for file in files)
        return [*lowest_hashes("file", names, most), f"content:{together}"]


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


def _in_grey(rows: pl.DataFrame) -> pl.DataFrame:
    """Colour images, with the pixels that a grey `shape` would have read."""
    colour = rows["pixels"].to_numpy()
    grey = np.empty((len(colour), colour.shape[1] // 3), np.uint8)
    for number, image in enumerate(colour):
        grey[number] = (_LUMA @ image.reshape(3, -1) + 2**15) >> 16
    return rows.with_columns(pixels=pl.Series(grey))


def _thin(train: pl.DataFrame, dataset: ImageDataset) -> pl.DataFrame:
    """By a hash of the image, so that a smaller share is a part of a larger one."""
    hashes = [unit_id(f"keep:{dataset.split.seed}:{key}") for key in joined(train, ["pixels"])]
    shares = np.array(dataset.kept_shares)[train["label"].to_numpy()]
    kept = train.filter(np.array(hashes) / 2**64 + 0.5 < shares)
    if kept.is_empty():
        raise InputError("`keep` leaves no record to train on. Raise it.")
    return kept


def _redraw(split: pl.DataFrame, dataset: ImageDataset) -> pl.DataFrame:
    _, height, width = dataset.chw
    across, down = (max(1, round(n * math.sqrt(1 - dataset.padding))) for n in (width, height))
    planes = split["pixels"].to_numpy().reshape(-1, height, width).copy()
    for plane in planes:
        image = Image.new("L", (width, height))
        shrunk = Image.fromarray(plane).resize((across, down), Image.Resampling.BILINEAR)
        image.paste(shrunk, ((width - across) // 2, (height - down) // 2))
        plane[:] = image.rotate(dataset.rotation, Image.Resampling.BILINEAR)
    return split.with_columns(pixels=pl.Series(planes.reshape(split.height, -1)))
