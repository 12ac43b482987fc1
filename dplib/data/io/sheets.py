"""Hold a file's wanted cells by column, as clean text, and point at one without quoting it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from dplib.data.ids import EXACT_FLOATS, Roster
from dplib.data.io.columns import MAX_TEXT_CHARACTERS, Rows, Wanted
from dplib.data.io.formats import Dialect, each_table
from dplib.data.io.numbering import is_named_for_rows, numbers_rows
from dplib.data.io.parse_cache import PADDING
from dplib.errors import InputError
from dplib.params.fields import fold

NO_UNIT = "the unit's id is empty. Each record must say whose it is: fill it in, or remove it."
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class CellError(Exception):
    """What is wrong with a cell, before it is known where the cell is."""


@dataclass(frozen=True)
class Sheet:
    """One file's records. A column is known by its position among the wanted ones."""

    file: str
    wanted: Wanted
    rows: Rows
    records: list[tuple[int, list[Any]]]

    def cells(self, position: int) -> list[Any]:
        return [cells[position] for _, cells in self.records]

    def all_columns(self) -> Iterator[tuple[str, list[Any]]]:
        """The folded name and the cells of each of the file's columns, if it was wanted `whole`."""
        for position, name in enumerate(self.rows.names, len(self.wanted.columns)):
            yield fold(name), self.cells(position)

    def any_column(self, name: str) -> pl.Series:
        """A column of a `whole` sheet, with "" where it is empty or the file has no such column."""
        found = (cells for folded, cells in self.all_columns() if folded == fold(name))
        cells = next(found, [None] * len(self.records))
        return pl.Series(name, map(loose_text, cells), pl.String).str.normalize("NFC")

    def text(self, position: int) -> pl.Series:
        """A column, trimmed, and "" where it is empty."""
        texts: list[str] = []
        try:
            for cell in self.cells(position):
                texts.append(as_text(cell))
        except CellError as error:
            raise InputError(f"{self.place(len(texts), position)}: {error}") from None
        # An accent may be typed as one character or as two.
        return pl.Series(texts, dtype=pl.String).str.normalize("NFC")

    def units(self, position: int, roster: Roster, strict: bool = True) -> pl.Series:
        """Each record's unit, null if it is nobody's and "" if its id is empty."""
        ids, name = self.text(position), self.wanted.columns[position][1]
        if is_named_for_rows(name) and numbers_rows(ids):
            raise InputError(
                f"{self.file}, column {name!r}: only numbers the rows, so removing one would give "
                "the others new ids. Name a column of lasting ids in `unit`, or remove that key. "
                "If these numbers never change, rename the column."
            )
        self.enrol(ids, name, roster, strict)
        return roster.units(ids)

    def enrol(self, ids: pl.Series, column: str, roster: Roster, strict: bool = True) -> None:
        """Add a column's ids to the roster. If `strict`, one that is nobody's needs its key."""
        lines = pl.Series([number for number, _ in self.records], dtype=pl.Int64)
        start = f"{self.file}, {self.rows.counted_in}"

        def place(line: int) -> str:
            return f"{start} {line}, column {column!r}"

        if strict:
            roster.refuse_nobodies(ids, lines, place)
        roster.add(ids, lines, place, self.file)

    def owned(self, roster: Roster, counts: Counter[str], strict: bool = True) -> Self:
        """With each id replaced by its unit, and without the records that are nobody's."""
        if "unit" not in self.wanted.keys:
            return self
        at = self.wanted.keys.index("unit")
        units = self.units(at, roster, strict)
        counts["unowned_rows"] += units.null_count()
        records = [
            (number, [*cells[:at], unit, *cells[at + 1 :]])
            for (number, cells), unit in zip(self.records, units, strict=True)
            if unit is not None
        ]
        return replace(self, records=records)

    def filled_ids(self, position: int) -> pl.Series:
        ids = self.text(position)
        self.refuse(ids == "", position, NO_UNIT)
        return ids

    def line(self, row: int) -> str:
        return f"{self.file}, {self.rows.counted_in} {self.records[row][0]}"

    def place(self, row: int, position: int) -> str:
        return f"{self.line(row)}, column {self.wanted.columns[position][1]!r}"

    def refuse(
        self, is_wrong: pl.Series, position: int, problem: str, **remedies: list[str]
    ) -> None:
        """Stop at the first wrong cell of a column, if it has one."""
        if is_wrong.any():
            raise InputError(f"{self.place(is_wrong.arg_true()[0], position)}: {problem}", remedies)


def read_sheets(
    files: list[Path], wanted: Wanted, spelling: Dialect, counts: Counter[str]
) -> Iterator[Sheet]:
    for name, rows in each_table(files, wanted, spelling, counts):
        yield Sheet(name, wanted, rows, [*rows.numbered])


def loose_text(cell: Any) -> str:
    """For a column that no key names, and that may hold anything."""
    with suppress(CellError):
        return as_text(cell)
    return ascii(cell)


def as_text(cell: Any) -> str:
    """A cell of any format as trimmed text, or a `CellError`."""
    if isinstance(cell, list | dict):
        raise CellError("holds a list or an object. Write one value there; only `target` may list.")
    if isinstance(cell, float) and not abs(cell) >= EXACT_FLOATS:  # a rounded id keeps its point
        # pandas writes NaN for an empty cell, and turns whole-number ids into floats.
        cell = None if math.isnan(cell) else str(cell).removesuffix(".0")
    text = "" if cell is None else str(cell).strip().strip(PADDING)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise CellError(f"has over {MAX_TEXT_CHARACTERS:,} characters. Shorten it, or remove it.")
    if not text.isascii() and _HALF_A_CHARACTER.search(text):
        raise CellError("has half of a \\u escape pair, as a cut emoji leaves. Remove that half.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
