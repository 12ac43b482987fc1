"""Bound what a file may expand to by its size on disk, so that a small file is never expensive."""

from collections import Counter
from pathlib import Path

from dplib.errors import InputError

SMALL_FILE_BYTES = 10_000_000
# How many of each a small file may always expand to, and how many for each of its bytes.
SMALL_LIMITS = {"bytes": (32_000_000, 100), "rows": (200_000, 2), "cells": (4_000_000, 25)}
MAX_PACKING = 500  # of any other file, in bytes for each of its bytes


class Allowance:
    """What one file has expanded to so far, with all its members or sheets."""

    def __init__(self, file: Path) -> None:
        self.file, self.size = file, file.stat().st_size
        self.is_small = self.size < SMALL_FILE_BYTES
        self._used: Counter[str] = Counter()

    def add(self, amount: int, what: str) -> None:
        self._used[what] += amount
        self.check(self._used[what], what)

    def add_rows(self, rows: int, width: int = 1) -> None:
        self.add(rows, "rows")
        self.add(rows * width, "cells")

    def check(self, amount: int, what: str) -> None:
        if self.is_small:
            free, per_byte = SMALL_LIMITS[what]
            limit = max(free, per_byte * self.size)
        else:
            limit = MAX_PACKING * self.size if what == "bytes" else amount
        if amount > limit:
            raise InputError(
                f"{self.file}: unpacks to over {limit:,} {what}, which is too many for its size. "
                "Remove any empty rows, and stray cells far from the table. If the size is right, "
                "unpack the file yourself, or save it as plain CSV."
            )
