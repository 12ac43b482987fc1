"""Decode a picture or an .npz file into a batch of pixels in the declared shape."""

import io
import re
import warnings
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dplib.data.images.config import ImageFormat
from dplib.data.images.entries import Entry, check_unpacked_size
from dplib.errors import InputError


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


def as_pixels(images: np.ndarray, format: ImageFormat, name: str) -> np.ndarray:
    """A row of bytes for each image. The scale follows the type, and never the other images."""
    channels, height, width = format.chw
    grey = [(height, width), (height * width,)] if channels == 1 else []
    if images.shape[1:] == (height, width, channels):
        images = images.transpose(0, 3, 1, 2)
    elif images.shape[1:] not in (format.chw, *grey):
        raise wrong_size(name, images.shape[1:], format)
    greatest = {"u": 255, "i": 255, "f": 1}.get(images.dtype.kind)
    if not (greatest and images.min(initial=0) >= 0 and images.max(initial=0) <= greatest):
        raise InputError(
            f"{name}: pixels should be whole numbers from 0 to 255, or floats from 0 to 1. Scale "
            "them, or save them as uint8."
        )
    if greatest == 1:
        images = np.rint(images * 255)
    return images.astype(np.uint8, copy=False).reshape(len(images), channels * height * width)


def wrong_size(name: str, found: tuple[int, ...], format: ImageFormat) -> InputError:
    return InputError(
        f"{name}: an image there has the shape {[*found]}, and `shape` is {[*format.shape]}, "
        "height first. Bring all images to one size, or correct `shape`."
    )


MAX_FILE_BYTES = 2**26
FORMATS = ("PNG", "JPEG")


def read_picture(entry: Entry, format: ImageFormat, counts: Counter[str]) -> Batch:
    """The picture as a viewer shows it, in 8 bits and the declared channels."""
    content, (channels, height, width) = entry.read(MAX_FILE_BYTES), format.chw
    with warnings.catch_warnings(action="ignore"):  # about sizes and EXIF data, handled here
        Image.open(io.BytesIO(content), formats=FORMATS).verify()  # decoding skips the checksums
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        # Before any decoding, so that a huge picture is refused at once.
        if sorted(image.size) != sorted((width, height)):
            raise wrong_size(entry.name, image.size[::-1], format)
        if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
            image = ImageOps.exif_transpose(image)
            counts["turned_images"] += 1
    if image.size != (width, height):
        raise wrong_size(entry.name, image.size[::-1], format)
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode or image.has_transparency_data:
        image = _flatten(image).convert(mode)
        counts["converted_images"] += 1
    pixels = as_pixels(np.asarray(image)[None], format, entry.name)
    return Batch(entry.path, pixels, np.array([entry.path.parent.name]), is_picture=True)


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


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
