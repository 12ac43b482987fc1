"""Data sets of texts: read, check and mark them."""

from dplib.data.text.reading import READER, read_inputs, read_text, validate_text

__all__ = ["READER", "read_inputs", "read_text", "validate_text"]
