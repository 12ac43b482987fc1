"""Propose a data set of images: their size from the first, and their labels from all."""

import io
import struct
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl
from PIL import ExifTags, Image

from dplib.data.images import cifar, idx
from dplib.data.images.config import ImageDataset, ImageFormat
from dplib.data.images.decoding import FORMATS, MAX_FILE_BYTES, read_arrays
from dplib.data.images.entries import Entry, locate, walk
from dplib.data.images.formats import PICTURES, is_image, naming, read_batches
from dplib.data.images.reader import READER
from dplib.data.io.column_profile import Column
from dplib.data.io.peek import peek
from dplib.data.proposal.draft import Draft, Line
from dplib.data.proposal.records import owners_of, poll_of_records, read_columns, set_classes
from dplib.data.proposal.units import find_unit, warn_of_no_unit
from dplib.errors import InputError
from dplib.params.fields import fold, parse

if TYPE_CHECKING:
    from dplib.data.proposal.votes import ColumnVotes

_JUDGED_FILES = 50
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl")
_LARGEST_SCATTERED = 64 * 64  # pixels; the features are five times as many


def holds_images(path: str) -> bool:
    """Whether at least half of the first files do. A logo beside a table does not count."""
    entries = islice(walk(*locate(path, "--data"), cite=lambda _: path), _JUDGED_FILES)
    kinds = [is_image(each.plain) for each in entries if not idx.LABELS.fullmatch(each.plain.name)]
    return 2 * sum(kinds) > len(kinds) or (any(kinds) and Path(path).suffix == ".npz")


def propose_images(draft: Draft) -> None:
    draft.guess("kind", "images", "the files are images; any train and test folders are pooled")
    files, inner = locate(draft.path, "--data")
    for entry in walk(files, inner, cite=lambda _: draft.path):
        if is_image(entry.plain):
            with naming(draft.path):
                draft.fact("shape", _shape(entry), "height, width and any colours, of the first")
            break
    else:
        raise InputError(f"{draft.path}: holds no PNG, JPEG, IDX, CIFAR or .npz images.")
    if tables := [str(file) for file in files if _is_table_of_labels(file)]:
        draft.guess("labels", tables[0], "this table has the columns file and label")
    count, unit, label = _from_table(draft) if draft.get("labels") else _from_files(draft)
    if not draft.get("unit"):
        remedy = "give a table of file, label and person in `labels`, and its column in `unit`"
        warn_of_no_unit(draft, "image", remedy)
    who = "units" if draft.get("unit") else "images"
    if draft.payer:
        poll = poll_of_records(draft, owners_of(draft, unit, len(label.cells)), label)
        _vote_on_colours(draft, poll, is_picture=entry.plain.suffix.lower() in PICTURES)
        poll.settle(who)
    else:
        draft.size(count, who)
    draft.experiment["workload"] = Line("classification", "")
    height, width, *_ = draft.get("shape")
    if height * width <= _LARGEST_SCATTERED:
        draft.experiment["model"] = Line({"name": "scattering"}, "few weights, and no outside data")
    else:
        model = {"name": "pretrained", "backbone": "microsoft/resnet-18"}
        draft.experiment["model"] = Line(model, "frozen, and downloaded at first use")
    draft.experiment["evaluation"] = Line({"robustness": {"records": 0}}, "attacks are slow")


def _is_table_of_labels(file: Path) -> bool:
    with suppress(InputError):
        if file.suffix.lower() in _TABLES:
            return {"file", "label"} <= {*map(fold, peek(str(file), None).names)}
    return False


def _vote_on_colours(draft: Draft, poll: "ColumnVotes", is_picture: bool) -> None:
    """All images have one height and width, or are refused. But pictures may differ in colour."""
    from dplib.privacy.votes import one_row_each

    if "shape" in draft.given:
        return
    shape = draft.get("shape")
    if is_picture:
        dataset = draft.settings(shape=[*shape[:2], 3], test_path=None, public_path=None)
        images = READER.read(cast(ImageDataset, dataset))[0]
        channels = images["pixels"].to_numpy().reshape(len(images), 3, -1)
        are_grey = [
            (channels[row] == channels[row, 0]).all()
            for row in one_row_each(images["unit"].to_list())
        ]
        poll.ask_choice(
            "colours", ["colour", "grey"], ["grey" if g else "colour" for g in are_grey]
        )
        # Colour loses nothing of a grey picture, so a vote that misses needs no confirming.
        shape = [*shape[:2], *([3] if poll.answers["colours"] == "colour" else [])]
    draft.paid_fact("shape", shape, "height, width and any colours")


def _from_table(draft: Draft) -> tuple[int, Column | None, Column]:
    """The number of units, and the table's columns of units and of labels."""
    path = draft.get("labels")
    columns = draft.reading(lambda: read_columns(path, peek(path, draft.get("encoding")), draft))
    others = [each for each in columns if fold(each.name) not in ("file", "label")]
    unit = find_unit(draft, others, [each for each in others if each.looks_like_ids])
    cells = next((each.cells for each in columns if fold(each.name) == "label"), None)
    if cells is None:
        raise InputError(f"{path}: has no column `label`. Add it, or correct `labels`.")
    set_classes(draft, cells, unit.cells if unit else None)
    return int(draft.trial()["units"]), unit, Column("label", cells)


def _from_files(draft: Draft) -> tuple[int, None, Column]:
    format = parse(ImageFormat, {"shape": draft.get("shape"), "classes": [0, 1]}, draft.path)
    batches = read_batches(draft.path, "--data", format, Counter())
    labels = [batch.labels.astype(str) for batch in batches if batch.labels is not None]
    if len(labels) < len(batches) or len(np.unique(np.concatenate(labels))) < 2:
        raise InputError(
            f"{draft.path}: the images have no labels, or all have the same. Put each class in a "
            "folder of its own, or name a table with the columns file and label: --set labels=FILE"
        )
    set_classes(draft, cells := pl.Series(np.concatenate(labels).ravel()))
    return len(cells), None, Column("label", cells)


def _shape(entry: Entry) -> list[int]:
    name = entry.plain.name
    if cifar.BATCH.fullmatch(name):
        return [32, 32, 3]
    if idx.IMAGES.fullmatch(name):
        stream = entry.open()
        rank = stream.read(4)[3]
        return [*struct.unpack(f">{rank}I", stream.read(4 * rank))[1:]]
    if entry.plain.suffix.lower() == ".npz":
        shape = [*read_arrays(entry)[0].shape[1:]]
        if len(shape) == 1:  # a row for each image
            return [round(shape[0] ** 0.5)] * 2
        return [*shape[1:], shape[0]] if len(shape) == 3 and shape[2] not in (1, 3) else shape
    image = Image.open(io.BytesIO(entry.read(MAX_FILE_BYTES)), formats=FORMATS)
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    is_grey = Image.getmodebase(image.mode) == "L"
    return [*(image.size if is_turned else image.size[::-1]), *([] if is_grey else [3])]
