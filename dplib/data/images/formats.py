"""Decode pictures, .npz arrays, IDX and CIFAR files into batches of pixels of one shape."""

import base64
import io
import math
import pickle
import re
import struct
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dplib.data.images.config import ImageFormat
from dplib.data.images.entries import (
    MAX_BYTES,
    Cite,
    Entry,
    check_unpacked_size,
    locate,
    too_large,
    walk,
    without_packing,
)
from dplib.data.io.files import find_packed, unreadable
from dplib.errors import InputError

PICTURES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif")
# These hold images, which must not be skipped like a stray note.
_UNSUPPORTED = re.compile(r"\.(bmp|gif|tiff?|webp|hei[cf]|avif|p[bgp]m|dcm|nii|npy|zip|tar|tgz|7z)")
MAX_PICTURE_BYTES = 2**26
PICTURE_FORMATS = ("PNG", "JPEG")
IDX_IMAGES = re.compile(r"(.*)images(.*idx)[34](.*)")
IDX_LABELS = re.compile(r".*labels.*idx1.*")
_UNSIGNED_BYTES = b"\0\0\x08"
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CHW = (3, 32, 32)
_MAX_CIFAR_BYTES = 2**28
_OF_AN_ARRAY = re.compile(r"numpy(\._?core\.\w+)?\.(ndarray|dtype|_reconstruct|_frombuffer)")
_NPZ_IMAGES = "images|image|x|pixels|data|arr_0"
_NPZ_LABELS = "labels|label|y|targets|target|arr_1"


@dataclass(frozen=True)
class Batch:
    """Pixels in the declared shape, with the labels as the file has them."""

    path: PurePath
    pixels: np.ndarray  # (N, C * H * W) uint8
    labels: np.ndarray | None
    is_picture: bool = False

    @property
    def names(self) -> list[PurePath]:
        """A picture has its file's name, and an image in an array its number too, from 0."""
        if self.is_picture:
            return [self.path]
        return [self.path / str(number) for number in range(len(self.pixels))]


def read_batches(
    path: str | Path, key: str, format: ImageFormat, counts: Counter[str], cite: Cite = str
) -> list[Batch]:
    """The images of each file, in the order of the files' names."""
    files, inner = locate(path, key)
    batches: dict[PurePath, Batch] = {}
    idx_labels: dict[PurePath, np.ndarray] = {}
    size = 0
    for entry in walk(with_idx_labels(files), inner, cite):
        if entry.plain in batches:
            raise InputError(
                f"{cite(entry.plain)}: is there twice, perhaps packed and unpacked. Remove one, "
                f"or name the other alone in {key}."
            )
        with naming(entry.name):
            if IDX_LABELS.fullmatch(entry.plain.name):
                idx_labels[entry.plain] = _read_idx(entry)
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
            batches[name] = replace(batch, labels=idx_labels.get(_idx_labels_of(name)))
    return [batches[name] for name in sorted(batches)]


def read_cell(cell: Any, place: str, format: ImageFormat) -> np.ndarray:
    """One row of pixels, from an array, a Pillow image, or a picture's bytes, perhaps in base64."""
    with suppress(ValueError, TypeError, OSError):
        cell = _as_content(cell)
    if isinstance(cell, np.ndarray):
        return _as_pixels(cell[None], format, place)
    if not isinstance(cell, bytes):
        raise InputError(
            f"{place}: is no image. Give an array of pixels, or the bytes of a PNG or JPEG file, "
            "which JSON writes in base64. A file's name is not read."
        )
    with naming(place):
        return _read_picture(Entry(PurePath(), place, io.BytesIO(cell)), format, Counter()).pixels


def _as_content(cell: Any) -> Any:
    if isinstance(cell, Image.Image):
        cell.save(content := io.BytesIO(), "PNG", exif=cell.getexif())
        return content.getvalue()
    if isinstance(cell, str):
        return base64.b64decode("".join(cell.split()), validate=True)
    if isinstance(cell, np.ndarray) and cell.dtype == object:  # as Arrow gives nested lists
        return np.array([*map(_as_content, cell)])
    return np.asarray(cell) if isinstance(cell, list) or hasattr(cell, "__array__") else cell


def is_image(path: PurePath) -> bool:
    """Whether a file's name, without the ending of its compression, is that of images."""
    is_array = IDX_IMAGES.fullmatch(path.name) or CIFAR_BATCH.fullmatch(path.name)
    return bool(is_array) or path.suffix.lower() in (*PICTURES, ".npz")


def _read(entry: Entry, format: ImageFormat, counts: Counter[str]) -> Batch | None:
    name, suffix = entry.plain.name, entry.plain.suffix.lower()
    if suffix in PICTURES:
        return _read_picture(entry, format, counts)
    if suffix == ".npz":
        images, labels = read_arrays(entry)
        return Batch(entry.path, _as_pixels(images, format, entry.name), labels)
    if IDX_IMAGES.fullmatch(name):
        return Batch(entry.path, _as_pixels(_read_idx(entry), format, entry.name), None)
    if CIFAR_BATCH.fullmatch(name):
        return _read_cifar(entry, format)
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


def _as_pixels(images: np.ndarray, format: ImageFormat, name: str) -> np.ndarray:
    """A row of bytes for each image. The scale follows the type, and never the other images."""
    channels, height, width = format.chw
    grey = [(height, width), (height * width,)] if channels == 1 else []
    if images.shape[1:] == (height, width, channels):
        images = images.transpose(0, 3, 1, 2)
    elif images.shape[1:] not in (format.chw, *grey):
        raise _wrong_size(name, images.shape[1:], format)
    greatest = {"u": 255, "i": 255, "f": 1}.get(images.dtype.kind)
    if not (greatest and images.min(initial=0) >= 0 and images.max(initial=0) <= greatest):
        raise InputError(
            f"{name}: pixels should be whole numbers from 0 to 255, or floats from 0 to 1. Scale "
            "them, or save them as uint8."
        )
    if greatest == 1:
        images = np.rint(images * 255)
    return images.astype(np.uint8, copy=False).reshape(len(images), channels * height * width)


def _wrong_size(name: str, found: tuple[int, ...], format: ImageFormat) -> InputError:
    return InputError(
        f"{name}: an image there has the shape {[*found]}, and `shape` is {[*format.shape]}, "
        "height first. Bring all images to one size, or correct `shape`."
    )


def _read_picture(entry: Entry, format: ImageFormat, counts: Counter[str]) -> Batch:
    """The picture as a viewer shows it, in 8 bits and the declared channels."""
    content, (channels, height, width) = entry.read(MAX_PICTURE_BYTES), format.chw
    with warnings.catch_warnings(action="ignore"):  # about sizes and EXIF data, handled here
        Image.open(
            io.BytesIO(content), formats=PICTURE_FORMATS
        ).verify()  # decoding skips the checksums
        image: Image.Image = Image.open(io.BytesIO(content), formats=PICTURE_FORMATS)
        # Before any decoding, so that a huge picture is refused at once.
        if sorted(image.size) != sorted((width, height)):
            raise _wrong_size(entry.name, image.size[::-1], format)
        if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
            image = ImageOps.exif_transpose(image)
            counts["turned_images"] += 1
    if image.size != (width, height):
        raise _wrong_size(entry.name, image.size[::-1], format)
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode or image.has_transparency_data:
        image = _flatten(image).convert(mode)
        counts["converted_images"] += 1
    pixels = _as_pixels(np.asarray(image)[None], format, entry.name)
    return Batch(entry.path, pixels, np.array([entry.path.parent.name]), is_picture=True)


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def read_arrays(entry: Entry) -> tuple[np.ndarray, np.ndarray | None]:
    """The arrays under the usual names or, for a path like `all.npz/train`, those of that part."""
    stream = entry.open()
    with zipfile.ZipFile(stream) as archive:
        check_unpacked_size(archive, entry.name)
    with np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
        images, labels = (_find_array(arrays, names, entry) for names in (_NPZ_IMAGES, _NPZ_LABELS))
    if images is None:
        part = f" for {entry.inner!r}" if entry.inner else ""
        raise InputError(
            f"{entry.name}: has no array of images{part}. Call it `images` or `x`; for names like "
            "`x_train` or `train_images`, add /train to the file's path."
        )
    if labels is not None and labels.shape[1:] == (1,):
        labels = labels[:, 0]
    return images, labels


def _find_array(arrays: np.lib.npyio.NpzFile, names: str, entry: Entry) -> np.ndarray | None:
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


def _idx_labels_of(images: PurePath) -> PurePath:
    """Where the labels of a file of images are, if neither is compressed."""
    return images.with_name(IDX_IMAGES.sub(r"\1labels\g<2>1\3", without_packing(images).name))


def with_idx_labels(files: list[Path]) -> list[Path]:
    """Add the labels beside each file of images, for a path that names only the latter."""
    wanted = {_idx_labels_of(file) for file in files if IDX_IMAGES.fullmatch(file.name)}
    absent = wanted.difference(map(without_packing, files))
    found = (find_packed(labels.name, Path(labels.parent)) for labels in sorted(absent))
    return [*files, *filter(None, found)]


def _read_idx(entry: Entry) -> np.ndarray:
    """An array of bytes in MNIST's format. Any other content is a `ValueError`."""
    stream = entry.open()
    magic, rank = struct.unpack("3sB", stream.read(4))
    if magic != _UNSIGNED_BYTES or not rank:
        raise ValueError
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    if math.prod(shape) > MAX_BYTES:
        raise too_large(entry.name)
    return np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8).reshape(shape)


class _Note:
    """Notes what NumPy would have been given. Its own classes can be made to read any memory."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Runs nothing that a pickle names."""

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


def _read_cifar(entry: Entry, format: ImageFormat) -> Batch:
    """A CIFAR-10 batch, pickled or binary. Any other content raises whatever it trips over."""
    content = entry.read(_MAX_CIFAR_BYTES)
    if entry.plain.suffix == ".bin":
        rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + np.prod(_CHW))
        labels, images = rows[:, 0], rows[:, 1:]
    else:
        pickled = _Unpickler(content, entry.name).load()
        fields = {_as_bytes(key): value for key, value in pickled.items()}
        labels, images = np.fromiter(fields[b"labels"], np.int64), _as_array(fields[b"data"])
    return Batch(entry.path, _as_pixels(images.reshape(-1, *_CHW), format, entry.name), labels)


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
