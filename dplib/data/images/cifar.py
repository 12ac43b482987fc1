"""Read CIFAR-10's batches, pickled or binary, without running anything that a pickle names."""

import io
import pickle
import re
from typing import Any

import numpy as np

from dplib.data.images.config import ImageFormat
from dplib.data.images.decoding import Batch, as_pixels
from dplib.data.images.entries import Entry
from dplib.errors import InputError

BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CHW = (3, 32, 32)
_MAX_FILE_BYTES = 2**28
_OF_AN_ARRAY = re.compile(r"numpy(\._?core\.\w+)?\.(ndarray|dtype|_reconstruct|_frombuffer)")


class _Note:
    """Notes what NumPy would have been given. Its own classes can be made to read any memory."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, file: str) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")
        self.file = file

    def find_class(self, module: str, name: str) -> Any:
        if _OF_AN_ARRAY.fullmatch(f"{module}.{name}"):
            return _Note
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text
        raise InputError(
            f"{self.file}: the pickle holds more than plain arrays, and could run code. Use the "
            "publisher's file, or save the arrays as .npz."
        )


def read_cifar(entry: Entry, format: ImageFormat) -> Batch:
    """A batch in either form. Any other content raises whatever it trips over."""
    content = entry.read(_MAX_FILE_BYTES)
    if entry.plain.suffix == ".bin":
        rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + np.prod(_CHW))
        labels, images = rows[:, 0], rows[:, 1:]
    else:
        pickled = _Unpickler(content, entry.name).load()
        fields = {_as_bytes(key): value for key, value in pickled.items()}
        labels, images = np.fromiter(fields[b"labels"], np.int64), _as_array(fields[b"data"])
    return Batch(entry.path, as_pixels(images.reshape(-1, *_CHW), format, entry.name), labels)


def _as_array(note: _Note) -> np.ndarray:
    if note.state:
        _, shape, dtype, is_fortran, content = note.state
    else:
        content, dtype, shape, order = note.arguments
        is_fortran = order == "F"
    if dtype.arguments[0] != "u1":
        raise ValueError
    values = np.frombuffer(_as_bytes(content), np.uint8)
    return values.reshape(shape, order="F" if is_fortran else "C")


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode("latin1") if isinstance(text, str) else text
