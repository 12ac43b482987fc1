"""Hashes by which the ledger recognizes images under another path or another `shape`."""

from hashlib import file_digest, sha256

import numpy as np
import polars as pl

from dplib.data.identity import true_path
from dplib.data.images.entries import locate
from dplib.data.records.identity import lowest_hashes

_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, in 65,536ths


def image_file_hashes(path: str, most: int | None) -> list[str]:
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


def in_grey(rows: pl.DataFrame) -> pl.DataFrame:
    """Colour images, with the pixels that a grey `shape` would have read."""
    colour = rows["pixels"].to_numpy()
    grey = np.empty((len(colour), colour.shape[1] // 3), np.uint8)
    for number, image in enumerate(colour):
        grey[number] = (_LUMA @ image.reshape(3, -1) + 2**15) >> 16
    return rows.with_columns(pixels=pl.Series(grey))
