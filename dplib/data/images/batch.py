"""The images of one file, whatever its format."""

from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from dplib.data.images.config import ImageFormat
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
