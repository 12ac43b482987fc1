"""Data sets of texts: read, check, split and mark them."""

from dplib.data.quality import TextQuality
from dplib.data.text.marks import text_marks
from dplib.data.text.reading import read_inputs, read_text
from dplib.data.text.schema import validate_text
from dplib.data.text.splits import digest_text, split_text
from dplib.data.text.table import summarize_text

__all__ = [
    "TextQuality",
    "digest_text",
    "read_inputs",
    "read_text",
    "split_text",
    "summarize_text",
    "text_marks",
    "validate_text",
]
