"""Make a class rare, or its features weak, to study what privacy then costs it."""

import math

import numpy as np
import polars as pl
from PIL import Image

from dplib.data.images.config import ImageDataset
from dplib.data.records.table import joined
from dplib.data.splits import unit_id
from dplib.errors import InputError


def alter(splits: dict[str, pl.DataFrame], dataset: ImageDataset) -> dict[str, pl.DataFrame]:
    """Apply `keep` to the training split, and `padding` and `rotation` to train and test."""
    if dataset.keep:
        splits = splits | {"train": _thin(splits["train"], dataset)}
    if dataset.padding or dataset.rotation:
        splits = splits | {name: _redraw(splits[name], dataset) for name in ("train", "test")}
    return splits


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
