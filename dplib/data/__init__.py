"""Reading, checking and splitting data; the generated samples; the recipes' public files."""

from collections.abc import Mapping
from typing import Any

Split = Any  # what a kind's `Reader.open` gives: a table of records, or a `SeriesSplit`
Splits = Mapping[str, Split]  # "train", "test" and perhaps "public"
