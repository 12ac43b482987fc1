"""Read images and labels from NumPy's archive of arrays, never through pickle."""

import re
import zipfile

import numpy as np

from dplib.data.images.batch import Batch, as_pixels
from dplib.data.images.config import ImageFormat
from dplib.data.images.entries import Entry, check_unpacked_size
from dplib.errors import InputError

_IMAGES = "images|image|x|pixels|data|arr_0"
_LABELS = "labels|label|y|targets|target|arr_1"


def read_npz(entry: Entry, format: ImageFormat) -> Batch:
    images, labels = read_arrays(entry)
    return Batch(entry.path, as_pixels(images, format, entry.name), labels)


def read_arrays(entry: Entry) -> tuple[np.ndarray, np.ndarray | None]:
    """The arrays under the usual names or, for a path like `all.npz/train`, those of that part."""
    stream = entry.open()
    with zipfile.ZipFile(stream) as archive:
        check_unpacked_size(archive, entry.name)
    with np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
        images, labels = (_find(arrays, names, entry) for names in (_IMAGES, _LABELS))
    if images is None:
        part = f" for {entry.inner!r}" if entry.inner else ""
        raise InputError(
            f"{entry.name}: has no array of images{part}. Call it `images` or `x`; for names like "
            "`x_train` or `train_images`, add /train to the file's path."
        )
    if labels is not None and labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return images, labels


def _find(arrays: np.lib.npyio.NpzFile, names: str, entry: Entry) -> np.ndarray | None:
    part = re.escape(entry.inner or "")
    for name in names.split("|"):
        pattern = f"{name}_{part}|{part}_{name}" if part else name
        for key in arrays.files:
            if re.fullmatch(pattern, key, re.IGNORECASE):
                try:
                    return arrays[key]
                except ValueError:
                    raise InputError(
                        f"{entry.name}: the array {key!r} is damaged, or holds Python objects, as "
                        "images of several sizes do. Save it again as numbers or plain strings."
                    ) from None
    return None
