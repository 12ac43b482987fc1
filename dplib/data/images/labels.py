"""Give each image its class: from its file or folder, or from a table with its unit and groups."""

import unicodedata
from collections import Counter
from pathlib import PurePath

import numpy as np
import polars as pl

from dplib.data.groups import group_column
from dplib.data.ids import Roster
from dplib.data.images.config import ImageDataset
from dplib.data.images.entries import Cite, locate
from dplib.data.images.formats import Batch
from dplib.data.io.columns import ColumnSpec
from dplib.data.io.files import find_files
from dplib.data.io.records import NO_UNIT, FileRecords, read_records
from dplib.data.io.table import Dialect
from dplib.errors import InputError
from dplib.params.datasets import fold_label

_UNDECLARED = "is not one of `classes`. Correct it, or declare it there"


def own_labels(batches: list[Batch], classes: tuple[str, ...], skips: bool = False) -> pl.DataFrame:
    """The labels that came with the images. In an array, a number may count the classes from 0."""
    by_name = _by_name(classes)
    is_numbered = all(name.lstrip("-").isdigit() for name in by_name)
    in_arrays = by_name if is_numbered else {str(i): i for i in range(len(classes))} | by_name
    indices = [
        _indices(batch, by_name if batch.is_picture else in_arrays, skips) for batch in batches
    ]
    return pl.DataFrame({"label": pl.Series(np.concatenate(indices)).replace(-1, None)})


class LabelTable:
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
            if (first := self.rows.setdefault(_parts(file), number)) != number:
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
                if (row := _row_of(image, self.rows)) is not None:
                    return f"the file for {self.lines[row]}"
            file = next((each for each in (name, *name.parents) if each in numbers), None)
            if file is None:
                return f"a file of {path}"
            part = "" if file == name else "a part of "
            return f"{part}file {numbers[file]} of {path}, in the order of their names"

        return cite

    def rows_of(self, names: list[PurePath], others: list[PurePath], cite: Cite) -> pl.DataFrame:
        """Each image's row. No row may also fit one of the `others`."""
        taken = {row: name for name in others if (row := _row_of(name, self.rows)) is not None}
        order = []
        for name in names:
            if (row := _row_of(name, self.rows)) is None:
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


def _parts(name: str) -> tuple[str, ...]:
    # Windows has its own separator, and macOS its own way to write accents.
    return PurePath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


def _row_of(name: PurePath, rows: dict[tuple[str, ...], int]) -> int | None:
    """The row whose `file` is the longest end of the name, with or without its suffix."""
    whole, bare = _parts(str(name)), _parts(str(name.with_suffix("")))
    ends = (parts[start:] for start in range(len(whole)) for parts in (whole, bare))
    return next((rows[end] for end in ends if end in rows), None)
