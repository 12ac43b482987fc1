"""Hand each file behind a path to the reader of its format."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from dplib.data.images import cifar, idx
from dplib.data.images.config import ImageFormat
from dplib.data.images.decoding import Batch, as_pixels, read_npz, read_picture
from dplib.data.images.entries import MAX_BYTES, Cite, Entry, locate, too_large, walk
from dplib.data.io.files import unreadable
from dplib.errors import InputError

PICTURES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif")
# These hold images, which must not be skipped like a stray note.
_UNSUPPORTED = re.compile(r"\.(bmp|gif|tiff?|webp|hei[cf]|avif|p[bgp]m|dcm|nii|npy|zip|tar|tgz|7z)")


def read_batches(
    path: str | Path, key: str, format: ImageFormat, counts: Counter[str], cite: Cite = str
) -> list[Batch]:
    """The images of each file, in the order of the files' names."""
    files, inner = locate(path, key)
    batches: dict[PurePath, Batch] = {}
    idx_labels: dict[PurePath, np.ndarray] = {}
    size = 0
    for entry in walk(idx.with_labels(files), inner, cite):
        if entry.plain in batches:
            raise InputError(
                f"{cite(entry.plain)}: is there twice, perhaps packed and unpacked. Remove one, "
                f"or name the other alone in {key}."
            )
        with naming(entry.name):
            if idx.LABELS.fullmatch(entry.plain.name):
                idx_labels[entry.plain] = idx.read_idx(entry)
            elif batch := _read(entry, format, counts):
                batches[entry.plain], size = batch, size + batch.pixels.size
            else:
                counts["other_files"] += 1
        if size > MAX_BYTES:
            raise too_large(path)
    if not size:
        raise InputError(f"{path}: holds no PNG, JPEG, IDX, CIFAR or .npz images. Correct {key}.")
    counts["files"] += len(batches) + len(idx_labels)
    for name, batch in batches.items():
        if batch.labels is None:
            batches[name] = replace(batch, labels=idx_labels.get(idx.labels_of(name)))
    return [batches[name] for name in sorted(batches)]


def is_image(path: PurePath) -> bool:
    """Whether a file's name, without the ending of its compression, is that of images."""
    is_array = idx.IMAGES.fullmatch(path.name) or cifar.BATCH.fullmatch(path.name)
    return bool(is_array) or path.suffix.lower() in (*PICTURES, ".npz")


def _read(entry: Entry, format: ImageFormat, counts: Counter[str]) -> Batch | None:
    name, suffix = entry.plain.name, entry.plain.suffix.lower()
    if suffix in PICTURES:
        return read_picture(entry, format, counts)
    if suffix == ".npz":
        return read_npz(entry, format)
    if idx.IMAGES.fullmatch(name):
        return Batch(entry.path, as_pixels(idx.read_idx(entry), format, entry.name), None)
    if cifar.BATCH.fullmatch(name):
        return cifar.read_cifar(entry, format)
    if _UNSUPPORTED.fullmatch(suffix):
        raise InputError(
            f"{entry.name}: {suffix} files are not read here. Unpack it, or save it as PNG or .npz."
        )
    return None


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn any failure to decode into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name}: is far larger than `shape`. Scale it down.") from None
    except Exception as error:  # on damaged bytes, Pillow and pickle raise errors of any class
        raise unreadable(name, error) from None
