"""Propose a data set of images: their size from the first, and their labels from all."""

import io
import struct
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
import polars as pl
from PIL import ExifTags, Image

from dplib.data.images.config import ImageDataset, ImageFormat
from dplib.data.images.entries import Entry, locate, walk
from dplib.data.images.formats import (
    CIFAR_BATCH,
    IDX_IMAGES,
    IDX_LABELS,
    MAX_PICTURE_BYTES,
    PICTURE_FORMATS,
    PICTURES,
    is_image,
    naming,
    read_arrays,
    read_batches,
    with_idx_labels,
)
from dplib.data.images.reader import READER
from dplib.data.proposal.draft import Draft, Proposer
from dplib.data.proposal.preview import Column, peek
from dplib.data.proposal.roles import owners_of, read_columns, record_votes, set_classes
from dplib.data.proposal.units import find_unit, warn_of_no_unit
from dplib.data.proposal.votes import SchemaVotes
from dplib.errors import InputError
from dplib.params.fields import fold, parse

_JUDGED_FILES = 50
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl")


class ImageProposer(Proposer):
    dataset_name = "images"
    path_keys = (*Proposer.path_keys, "labels")

    def claim_files(self, path: str) -> str | None:
        """Over half of the first files must be images, so a logo beside a table is no claim."""
        entries = islice(walk(*locate(path, "--data"), cite=lambda _: path), _JUDGED_FILES)
        found = [is_image(x.plain) for x in entries if not IDX_LABELS.fullmatch(x.plain.name)]
        if 2 * sum(found) > len(found) or (any(found) and Path(path).suffix == ".npz"):
            return "the files are images; any train and test folders are pooled"
        return None

    def propose(self, draft: Draft) -> None:
        files, inner = locate(draft.path, "--data")
        for entry in walk(files, inner, cite=lambda _: draft.path):
            if is_image(entry.plain):
                with naming(draft.path):
                    draft.fact(
                        "shape", _shape(entry), "height, width and any colours, of the first"
                    )
                break
        else:
            raise InputError(f"{draft.path}: holds no PNG, JPEG, IDX, CIFAR or .npz images.")
        if tables := [str(file) for file in files if _is_table_of_labels(file)]:
            draft.guess("labels", tables[0], "this table has the columns file and label")
        unit, label = _from_table(draft) if draft.get("labels") else _from_files(draft)
        if not draft.get("unit"):
            remedy = "give a table of file, label and person in `labels`, and its column in `unit`"
            warn_of_no_unit(draft, "image", remedy)
        who = "units" if draft.get("unit") else "images"
        if not draft.payer:
            draft.size(draft.trial()["units"] if draft.get("labels") else len(label.cells), who)
            return
        if draft.get("labels"):
            draft.identity()  # which settles the keys that say how ids are read
        votes, _ = record_votes(draft, owners_of(draft, unit, len(label.cells)), label)
        _vote_on_colours(draft, votes, is_picture=entry.plain.suffix.lower() in PICTURES)
        votes.settle_classes()
        votes.settle_population(who)

    def files(self, key: str, path: str) -> tuple[list[Path], str]:
        if key in ("labels", "group_path"):
            return super().files(key, path)
        files, inner = locate(path, f"`{key}`")
        return with_idx_labels([file for file in files if file.suffix != ".dvc"]), inner or ""


PROPOSER = ImageProposer()


def _is_table_of_labels(file: Path) -> bool:
    with suppress(InputError):
        if file.suffix.lower() in _TABLES:
            return {"file", "label"} <= {*map(fold, peek(str(file), None).names)}
    return False


def _vote_on_colours(draft: Draft, votes: SchemaVotes, is_picture: bool) -> None:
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
        votes.ask_choice(
            "colours", ["colour", "grey"], ["grey" if g else "colour" for g in are_grey]
        )
        # Colour loses nothing of a grey picture, so a vote that misses needs no confirming.
        shape = [*shape[:2], *([3] if votes.answers["colours"] == "colour" else [])]
    draft.paid_fact("shape", shape, "height, width and any colours")


def _from_table(draft: Draft) -> tuple[Column | None, Column]:
    """The table's columns of units and of labels."""
    path = draft.get("labels")
    columns = draft.reading(lambda: read_columns(path, peek(path, draft.get("encoding")), draft))
    others = [each for each in columns if fold(each.name) not in ("file", "label")]
    unit = find_unit(draft, others)
    cells = next((each.cells for each in columns if fold(each.name) == "label"), None)
    if cells is None:
        raise InputError(f"{path}: has no column `label`. Add it, or correct `labels`.")
    set_classes(draft, cells, unit)
    return unit, Column("label", cells)


def _from_files(draft: Draft) -> tuple[None, Column]:
    format = parse(ImageFormat, {"shape": draft.get("shape"), "classes": [0, 1]}, draft.path)
    batches = read_batches(draft.path, "--data", format, Counter())
    labels = [batch.labels.astype(str) for batch in batches if batch.labels is not None]
    if len(labels) < len(batches) or len(np.unique(np.concatenate(labels))) < 2:
        raise InputError(
            f"{draft.path}: the images have no labels, or all have the same. Put each class in a "
            "folder of its own, or name a table with the columns file and label: --set labels=FILE"
        )
    set_classes(draft, cells := pl.Series(np.concatenate(labels).ravel()))
    return None, Column("label", cells)


def _shape(entry: Entry) -> list[int]:
    name = entry.plain.name
    if CIFAR_BATCH.fullmatch(name):
        return [32, 32, 3]
    if IDX_IMAGES.fullmatch(name):
        stream = entry.open()
        rank = stream.read(4)[3]
        return [*struct.unpack(f">{rank}I", stream.read(4 * rank))[1:]]
    if entry.plain.suffix.lower() == ".npz":
        shape = [*read_arrays(entry)[0].shape[1:]]
        if len(shape) == 1:  # a row for each image
            return [round(shape[0] ** 0.5)] * 2
        return [*shape[1:], shape[0]] if len(shape) == 3 and shape[2] not in (1, 3) else shape
    image = Image.open(io.BytesIO(entry.read(MAX_PICTURE_BYTES)), formats=PICTURE_FORMATS)
    is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    is_grey = Image.getmodebase(image.mode) == "L"
    return [*(image.size if is_turned else image.size[::-1]), *([] if is_grey else [3])]
