"""Decode a PNG or JPEG file, whose folder is its label."""

import io
import warnings
from collections import Counter

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dplib.data.images.batch import Batch, as_pixels, wrong_size
from dplib.data.images.config import ImageFormat
from dplib.data.images.entries import Entry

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
