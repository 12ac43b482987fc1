"""Give each image its class: from its file or folder, or from a table with its unit and groups."""

import unicodedata
from collections import Counter
from pathlib import PurePath

import numpy as np
import polars as pl

from dplib.data.files import find_files
from dplib.data.groups import group_column
from dplib.data.images.batch import Batch
from dplib.data.rows.columns import Wanted
from dplib.data.rows.sheets import Sheet, read_sheets
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.images import ImageDataset

_UNDECLARED = "is not one of `classes`. Correct it, or declare it there"


def own_labels(batches: list[Batch], classes: tuple[str, ...]) -> pl.DataFrame:
    """The labels that came with the images. In an array, a number may count the classes from 0."""
    by_name = _by_name(classes)
    is_numbered = all(name.lstrip("-").isdigit() for name in by_name)
    in_arrays = by_name if is_numbered else {str(i): i for i in range(len(classes))} | by_name
    indices = [_indices(batch, by_name if batch.is_picture else in_arrays) for batch in batches]
    return pl.DataFrame({"label": np.concatenate(indices)})


def listed_labels(
    names: list[PurePath], others: list[PurePath], path: str, dataset: ImageDataset
) -> pl.DataFrame:
    """Each image's row in the table at `path`. No row may also fit one of the `others`."""
    columns = {"labels": ["file", "label"], "unit": filter(None, [dataset.unit])}
    wanted = Wanted(tuple((key, name) for key in columns for name in columns[key]))
    wanted = wanted.plus("group", dataset.inline_groups)
    sheets = read_sheets(find_files(path, "`labels`"), wanted, None, Counter())
    table = pl.concat(_read_sheet(sheet, dataset) for sheet in sheets)
    rows: dict[tuple[str, ...], int] = {}
    for number, (file, line) in enumerate(table.select("file", "line").iter_rows()):
        if (first := rows.setdefault(_parts(file), number)) != number:
            raise InputError(
                f"{line}: names the same image as {table['line'][first]}. Keep one row for each "
                "image, with its folder in `file` where names repeat."
            )
    taken = {row: name for name in others if (row := _row_of(name, rows)) is not None}
    order = []
    for name in names:
        if (row := _row_of(name, rows)) is None:
            raise InputError(f"{name}: has no row in {path}. Add one, or remove the image.")
        if taken.setdefault(row, name) != name:
            raise InputError(
                f"{table['line'][row]}: fits both {taken[row]} and {name}. Give each its own row, "
                "with its folder in `file`."
            )
        order.append(row)
    return table[order].drop("file", "line")


def _by_name(classes: tuple[str, ...]) -> dict[str, int]:
    return {fold_label(name): index for index, name in enumerate(classes)}


def _indices(batch: Batch, known: dict[str, int]) -> np.ndarray:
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
    if (indices < 0).any():
        if batch.is_picture:
            raise InputError(f"{batch.path}: its folder {_UNDECLARED}, or give the key `labels`.")
        raise InputError(f"{batch.path}: the label of image {indices.argmin()} {_UNDECLARED}.")
    return indices


def _read_sheet(sheet: Sheet, dataset: ImageDataset) -> pl.DataFrame:
    known = _by_name(dataset.classes)
    labels = pl.Series([known.get(fold_label(text)) for text in sheet.text(1)], dtype=pl.Int64)
    sheet.refuse(labels.is_null(), 1, f"the label {_UNDECLARED}.")
    lines = pl.Series(map(sheet.line, range(len(labels))), dtype=pl.String)
    columns = {"line": lines, "file": sheet.text(0), "label": labels}
    if dataset.unit:
        columns["unit"] = sheet.units(2)
    for position, name in enumerate(dataset.inline_groups, 2 + bool(dataset.unit)):
        columns[group_column(name)] = sheet.text(position)
    return pl.DataFrame(columns)


def _parts(name: str) -> tuple[str, ...]:
    # Windows has its own separator, and macOS its own way to write accents.
    return PurePath(unicodedata.normalize("NFC", name).replace("\\", "/")).parts


def _row_of(name: PurePath, rows: dict[tuple[str, ...], int]) -> int | None:
    """The row whose `file` is the longest end of the name, with or without its suffix."""
    whole, bare = _parts(str(name)), _parts(str(name.with_suffix("")))
    ends = (parts[start:] for start in range(len(whole)) for parts in (whole, bare))
    return next((rows[end] for end in ends if end in rows), None)
