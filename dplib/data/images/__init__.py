"""Data sets of labelled images: read, check and alter them by the rules in docs/images-data.md."""

from dplib.data.images.reader import READER, read_images

__all__ = ["READER", "read_images"]
