"""Read labelled images into one table, as the stages and `dplib predict` see them."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator
from hashlib import file_digest, sha256
from pathlib import PurePath

import numpy as np
import polars as pl
from PIL import Image

from dplib.data.groups import group_column
from dplib.data.hashes import true_path
from dplib.data.identity import lowest_hashes
from dplib.data.ids import Roster
from dplib.data.images.config import ImageDataset, ImageFormat
from dplib.data.images.entries import Cite, locate
from dplib.data.images.formats import Batch, read_batches, read_cell
from dplib.data.io.files import find_files
from dplib.data.io.frames import FRAME, Data
from dplib.data.io.reader import NO_UNIT, FileRecords, read_records
from dplib.data.io.table import ColumnSpec, Dialect, loose_text
from dplib.data.quality import IMAGE_COUNTS
from dplib.data.records import RecordReader, joined
from dplib.data.schema import ColumnSchema, label_column, validate_records
from dplib.data.splits import unit_id
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

_DISTINCTIVE_EDGES = 20  # strangers have blank or nearly blank images too
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, in 65,536ths
_UNDECLARED = "is not one of `classes`. Correct it, or declare it there"


class ImageReader(RecordReader[ImageDataset]):
    """Gives `pixels`, an array of bytes with the channel first, and `label`."""

    quality = IMAGE_COUNTS

    def read_files(
        self, dataset: ImageDataset, key: str, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        path, named = getattr(dataset, key), f"`{key}`"
        if dataset.labels and key != "public_path":
            listed = _LabelTable(dataset.labels, dataset, roster)
            cite, trained = listed.citing(path, named), []
            batches = read_batches(path, named, dataset, counts, cite)
            if key == "test_path":  # train/1.png and test/1.png must not share a row
                trained = read_batches(dataset.path, "`path`", dataset, Counter())
            labels = listed.rows_of(_names(batches), _names(trained), cite)
            # The files of `test_path` are read last, and take rows of the same table.
            if key == "path":
                counts["unused_labels"] += listed.table.height
            counts["unused_labels"] -= labels.height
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

    def read_to_score(
        self, dataset: ImageDataset, counts: Counter[str], roster: Roster
    ) -> pl.DataFrame:
        locate(dataset.path, "the file's name")
        return self.read_files(dataset, "path", counts, roster)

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


def read_images(path: Data, format: ImageFormat) -> pl.DataFrame:
    """The `name` and the `pixels` of each image, by file name and then in the file's own order."""
    if isinstance(path, pl.DataFrame):
        return _read_frame(path, format)
    batches = read_batches(path, "the file's name", format, Counter())
    names = [name.as_posix() for name in _names(batches)]
    return pl.DataFrame([pl.Series("name", names), _pixels(batches)])


def _read_frame(frame: pl.DataFrame, format: ImageFormat) -> pl.DataFrame:
    """Without a column of names, an image goes by its number, from 0, as one in an array does."""
    columns = {fold(name): frame[name] for name in frame.columns}
    if (images := frame.to_series() if frame.width == 1 else columns.get("image")) is None:
        raise InputError(f"{FRAME}: no column 'image'. Put one image in each row of that column.")
    pixels = [
        read_cell(cell, f"{FRAME}, row {row}, column {images.name!r}", format)
        for row, cell in enumerate(images.to_list(), 1)
    ]
    has_names = "name" in columns and frame.width > 1
    names = map(loose_text, columns["name"] if has_names else range(frame.height))
    return pl.DataFrame({"name": [*names], "pixels": np.concatenate(pixels)})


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


def own_labels(batches: list[Batch], classes: tuple[str, ...], skips: bool = False) -> pl.DataFrame:
    """The labels that came with the images. In an array, a number may count the classes from 0."""
    by_name = _by_name(classes)
    is_numbered = all(name.lstrip("-").isdigit() for name in by_name)
    in_arrays = by_name if is_numbered else {str(i): i for i in range(len(classes))} | by_name
    indices = [
        _indices(batch, by_name if batch.is_picture else in_arrays, skips) for batch in batches
    ]
    return pl.DataFrame({"label": pl.Series(np.concatenate(indices)).replace(-1, None)})


class _LabelTable:
    """The table at `path`, with a row for each image. Its `unit` is null if it is nobody's."""

    def __init__(self, path: str, dataset: ImageDataset, roster: Roster) -> None:
        columns = {"labels": ["file", "label"], "unit": filter(None, [dataset.unit])}
        spec = ColumnSpec(tuple((key, name) for key in columns for name in columns[key]))
        spec = spec.plus("group", dataset.inline_groups)
        tables = read_records(
            find_files(path, "`labels`"), spec, Dialect(dataset.encoding), Counter()
        )
        self.path, self.has_ids = path, bool(dataset.unit)
        self.table = pl.concat(_read_records(records, dataset, roster) for records in tables)
        self.lines: list[str] = self.table["line"].to_list()
        self.rows: dict[tuple[str, ...], int] = {}
        for number, file in enumerate(self.table["file"]):
            if (first := self.rows.setdefault(name_parts(file), number)) != number:
                raise InputError(
                    f"{self.lines[number]}: names the same image as {self.lines[first]}. Keep one "
                    "row for each image, with its folder in `file` where names repeat."
                )

    def citing(self, path: str, key: str) -> Cite:
        """How errors name the files of `path`. With a unit, not by names, which may hold its id."""
        if not self.has_ids:
            return str
        numbers: dict[PurePath, int] = {file: n for n, file in enumerate(locate(path, key)[0], 1)}

        def cite(name: PurePath) -> str:
            for image in (name, name / "0"):  # an array goes by its first image
                if (row := row_of(image, self.rows)) is not None:
                    return f"the file for {self.lines[row]}"
            file = next((each for each in (name, *name.parents) if each in numbers), None)
            if file is None:
                return f"a file of {path}"
            part = "" if file == name else "a part of "
            return f"{part}file {numbers[file]} of {path}, in the order of their names"

        return cite

    def rows_of(self, names: list[PurePath], others: list[PurePath], cite: Cite) -> pl.DataFrame:
        """Each image's row. No row may also fit one of the `others`."""
        taken = {row: name for name in others if (row := row_of(name, self.rows)) is not None}
        order = []
        for name in names:
            if (row := row_of(name, self.rows)) is None:
                raise InputError(
                    f"{cite(name)}: has no row in {self.path}. Add one, or remove the image."
                )
            if taken.setdefault(row, name) != name:
                both = "two images" if self.has_ids else f"both {taken[row]} and {name}"
                raise InputError(
                    f"{self.lines[row]}: fits {both}. Give each its own row, with its folder in "
                    "`file`."
                )
            order.append(row)
        return self.table[order].drop("file", "line")


def _by_name(classes: tuple[str, ...]) -> dict[str, int]:
    return {fold_label(name): index for index, name in enumerate(classes)}


def _indices(batch: Batch, known: dict[str, int], skips: bool) -> np.ndarray:
    if batch.labels is None:
        raise InputError(
            f"{batch.path}: has no labels. Beside NAME-images-idx3-ubyte put "
            "NAME-labels-idx1-ubyte, in an .npz add the array `labels`, or give the key `labels`."
        )
    if batch.labels.shape != (len(batch.pixels),):
        raise InputError(
            f"{batch.path}: has {len(batch.pixels):,} images, and labels of the shape "
            f"{[*batch.labels.shape]}. Give one class for each image."
        )
    labels, inverse = np.unique(batch.labels.astype(str), return_inverse=True)
    indices = np.array([known.get(fold_label(label), -1) for label in labels], np.int64)[inverse]
    if (indices < 0).any() and not skips:
        if batch.is_picture:
            raise InputError(f"{batch.path}: its folder {_UNDECLARED}, or give the key `labels`.")
        raise InputError(f"{batch.path}: the label of image {indices.argmin()} {_UNDECLARED}.")
    return indices


def _read_records(records: FileRecords, dataset: ImageDataset, roster: Roster) -> pl.DataFrame:
    known = _by_name(dataset.classes)
    labels = pl.Series([known.get(fold_label(text)) for text in records.text(1)], dtype=pl.Int64)
    lines = pl.Series(map(records.line, range(len(labels))), dtype=pl.String)
    columns = {"line": lines, "file": records.text(0), "label": labels}
    is_undeclared = labels.is_null()
    if dataset.unit:
        columns["unit"] = units = records.units(2, roster)
        records.refuse(units == "", 2, NO_UNIT)
        is_undeclared &= units.is_not_null()
    if dataset.other_classes == "refuse":
        records.refuse(is_undeclared, 1, f"the label {_UNDECLARED}.")
    for position, name in enumerate(dataset.inline_groups, 2 + bool(dataset.unit)):
        columns[group_column(name)] = records.text(position)
    table = pl.DataFrame(columns)
    # Rows of totals name no image.
    return table.remove(pl.col("unit").is_null(), pl.col("file") == "") if dataset.unit else table


def name_parts(name: str) -> tuple[str, ...]:
    # Windows has its own separator, and macOS its own way to write accents.
    return PurePath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


def row_of(name: PurePath, rows: dict[tuple[str, ...], int]) -> int | None:
    """The row whose `file` is the longest end of the name, with or without its suffix."""
    whole, bare = name_parts(str(name)), name_parts(str(name.with_suffix("")))
    ends = (parts[start:] for start in range(len(whole)) for parts in (whole, bare))
    return next((rows[end] for end in ends if end in rows), None)
