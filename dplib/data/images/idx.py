"""Read MNIST's format, in which the labels are a file of their own."""

import math
import re
import struct
from pathlib import Path, PurePath

import numpy as np

from dplib.data.images.entries import MAX_BYTES, Entry, too_large, without_packing
from dplib.data.io.files import find_packed

IMAGES = re.compile(r"(.*)images(.*idx)[34](.*)")
LABELS = re.compile(r".*labels.*idx1.*")
_UNSIGNED_BYTES = b"\0\0\x08"


def labels_of(images: PurePath) -> PurePath:
    """Where the labels of a file of images are, if neither is compressed."""
    return images.with_name(IMAGES.sub(r"\1labels\g<2>1\3", without_packing(images).name))


def with_labels(files: list[Path]) -> list[Path]:
    """Add the labels beside each file of images, for a path that names only the latter."""
    wanted = {labels_of(file) for file in files if IMAGES.fullmatch(file.name)}
    absent = wanted.difference(map(without_packing, files))
    found = (find_packed(labels.name, Path(labels.parent)) for labels in sorted(absent))
    return [*files, *filter(None, found)]


def read_idx(entry: Entry) -> np.ndarray:
    """An array of bytes. Any other content is a `ValueError`."""
    stream = entry.open()
    magic, rank = struct.unpack("3sB", stream.read(4))
    if magic != _UNSIGNED_BYTES or not rank:
        raise ValueError
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    if math.prod(shape) > MAX_BYTES:
        raise too_large(entry.name)
    return np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8).reshape(shape)
