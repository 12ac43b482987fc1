"""The columns that the settings name, and the table that every format gives them in."""

import difflib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import islice
from typing import Any, NamedTuple, Self

import polars as pl

from dplib.data.ids import EXACT_FLOATS
from dplib.data.io.files import without_library_errors
from dplib.data.io.parse_cache import PADDING
from dplib.errors import InputError
from dplib.params.datasets import fold_label
from dplib.params.fields import fold

MAX_COLUMNS = 50_000
SEPARATORS = ",;\t|"
# Up to three words and a digit: what a column is called, and a text or an id rarely is.
_NAME = re.compile(r"[^\W\d]{1,30}([ .-][^\W\d]{1,30}){0,2} ?\d?[^\W\d]{0,30}")
MAX_CELL_CHARACTERS = 100_000
_BATCH_CELLS, _FEWEST_BATCH_ROWS = 1_000_000, 200
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")

Row = tuple[int, list[Any]]  # the number of a line or record, and its cells
DescribeColumn = Callable[[int], str]  # how an error names the column at a position


def headerless_columns(
    columns: tuple[str, ...] | None, *spare: str | None
) -> tuple[tuple[str, ...], ...]:
    """The columns that a file without a header may have: all, or all but the `spare` ones."""
    fewer = tuple(name for name in columns or () if name not in spare)
    return tuple(dict.fromkeys(names for names in (columns, fewer) if names))


@dataclass(frozen=True)
class ColumnSpec:
    """The columns to read, each with the key that names it. The inputs come first."""

    columns: tuple[tuple[str, str], ...] = ()
    headerless: tuple[tuple[str, ...], ...] = ()  # the columns of a file without a header, if any
    whole: bool = False  # whether all of a record's cells are to follow the named ones
    other_classes: str = "refuse"  # or "skip", for the records whose label is not declared
    where: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the rows to read

    def plus(self, key: str, columns: Iterable[str]) -> Self:
        """With further columns that one key names."""
        return replace(self, columns=(*self.columns, *((key, column) for column in columns)))

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.columns]

    @property
    def names(self) -> list[str]:
        return [name for _, name in self.columns]

    def absent_from(self, names: list[str]) -> list[tuple[str, str]]:
        """The (key, column) pairs that a candidate header lacks."""
        present = {fold(name) for name in names}
        return [(key, column) for key, column in self.columns if fold(column) not in present]

    def needed_cells(self, names: list[str]) -> int:
        """How many cells a whole row has. A header may end in separators that the rows lack."""
        return max((at for at, name in enumerate(names, 1) if name.strip(PADDING)), default=0)

    def locate(self, names: list[str], file: str) -> list[int]:
        """Each column's position in a header, or an error that says which are missing."""
        if self.absent_from(names):
            raise InputError(f"{file}: {self._explain_absence(names)}")
        return [find_column(column, names, file) for _, column in self.columns]

    def _explain_absence(self, names: list[str]) -> str:
        absent = self.absent_from(names)
        problem = "no column " + " or ".join(f"{column!r} (`{key}`)" for key, column in absent)
        # With no column found, the separator is unknown, and the row may well be a record.
        is_header = len(absent) < len(self.columns)
        parts = (part.strip(' "') for name in names for part in re.split(f"[{SEPARATORS}]", name))
        words = {fold(part): part for part in parts if _NAME.fullmatch(part)}
        taken = {*map(fold, self.names)}
        spare = {folded: word for folded, word in words.items() if folded not in taken}
        cutoff = 0.6 if is_header else 0.8
        if near := difflib.get_close_matches(fold(absent[0][1]), spare, n=1, cutoff=cutoff):
            return f"{problem}. Did you mean {spare[near[0]]!r}?"
        if is_header and spare and all(_NAME.fullmatch(name.strip() or "_") for name in names):
            return f"{problem}. Choose from {', '.join([*spare.values()][:30])}."
        return f"{problem}. Set the key to a name in the file's header, or add a header row."


def find_column(column: str, names: list[str], file: str) -> int:
    """The position of a column that the header has: by its exact name, or else its folded one."""
    exact = [i for i, name in enumerate(names) if name.strip() == column.strip()]
    found = exact or [i for i, name in enumerate(names) if fold(name) == fold(column)]
    if len(found) > 1:
        raise InputError(f"{file}: {len(found)} columns are named {column!r}. Rename all but one.")
    return found[0]


def refuse_too_wide(names: Sized, file: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{file}: has over {MAX_COLUMNS:,} columns. Divide it into several files.")


class Dialect(NamedTuple):
    """The keys that say how a file is written."""

    encoding: str | None = None
    quoted: bool | None = None
    decimal: str | None = None
    interval: timedelta | None = None  # between readings


class Batch(NamedTuple):
    """Consecutive rows of a table."""

    cells: pl.DataFrame  # `line`, and each column under its position in the header
    text: str = ""  # the rows of delimited text as written, unused columns included


class Table(ABC):
    """A table whose header has been read. Its rows can be read once, by `rows` or by `batches`.

    A format implements `_rows`, and overrides `_batches` only where it has a faster way.
    """

    counted_in = "record"  # what an error calls a row: "record", "line" or "row"
    is_keyed = False  # whether each record names its own cells, so that any one may add a column
    has_header = True  # or else the settings declare its columns
    separator = ""  # of delimited text
    title: Sequence[str] = ()  # the lines above the header

    def __init__(self, file: str, names: list[str], spec: ColumnSpec, dialect: Dialect) -> None:
        refuse_too_wide(names, file)
        self.file, self.names, self.spec, self.dialect = file, names, spec, dialect
        self.chosen_rows = self.other_rows = 0  # what `where` has kept and skipped so far

    @property
    def text(self) -> str:
        """The whole of a delimited text as written, from its header on."""
        return ""

    def rows(self) -> Iterator[Row]:
        """The cells of the spec's columns, followed by all cells if the spec is `whole`."""
        every = range(len(self.names) if self.spec.whole else 0)
        positions = [*self.spec.locate(self.names, self.file), *every]
        read = self._chosen_rows if self.spec.where else self._rows
        return without_library_errors(read(positions), self.file)

    def batches(self, positions: list[int], describe: DescribeColumn) -> Iterator[Batch]:
        """Columns of single values, in batches of bounded size."""
        read = self._chosen_batches if self.spec.where else self._batches
        return without_library_errors(read(positions, describe), self.file)

    def _wanted_cells(self) -> dict[int, set[str]]:
        """The folded values that `where` lists, by the position of their column."""
        where = self.spec.where
        if absent := [name for name in where if fold(name) not in map(fold, self.names)]:
            raise InputError(
                f"{self.file}: no column {absent[0]!r} (`where`). Correct the name or, to read "
                "every row, set `where: {}`.",
                {"where": ["{}"]},
            )
        return {
            find_column(name, self.names, self.file): {*map(fold_label, where[name])}
            for name in where
        }

    def _chosen_rows(self, positions: list[int]) -> Iterator[Row]:
        wanted = self._wanted_cells()
        for number, cells in self._rows([*positions, *wanted]):
            pairs = zip(cells[len(positions) :], wanted.values(), strict=True)
            if all(fold_label(loose_text(cell)) in values for cell, values in pairs):
                self.chosen_rows += 1
                yield number, cells[: len(positions)]
            else:
                self.other_rows += 1

    def _chosen_batches(self, positions: list[int], describe: DescribeColumn) -> Iterator[Batch]:
        wanted = self._wanted_cells()
        for cells, text in self._batches(sorted({*positions, *wanted}), describe):
            chosen = cells
            for position, values in wanted.items():
                column = chosen[str(position)].cast(pl.String).fill_null("")
                found = [each for each in column.unique() if fold_label(loose_text(each)) in values]
                chosen = chosen.filter(column.is_in(found))
            self.chosen_rows += chosen.height
            self.other_rows += cells.height - chosen.height
            if chosen.height:
                yield Batch(chosen, text)

    @abstractmethod
    def _rows(self, positions: list[int]) -> Iterator[Row]:
        """Yield each row's cells at these positions, as the file has them."""

    def _batches(self, positions: list[int], describe: DescribeColumn) -> Iterator[Batch]:
        decimal = self.dialect.decimal

        def texts(number: int, cells: list[Any]) -> list[Any]:
            row: list[Any] = [number]
            try:
                for cell in cells:
                    is_float = isinstance(cell, float) and not math.isnan(cell)
                    row.append(float_text(cell, decimal) if is_float else as_text(cell))
            except CellError as error:
                place = f"{self.counted_in} {number}, {describe(positions[len(row) - 1])}"
                raise InputError(f"{self.file}, {place}: {error}") from None
            return row

        rows = (texts(*row) for row in self._rows(positions))
        while batch := [*islice(rows, batch_rows(len(positions)))]:
            yield Batch(text_frame(batch, positions))


def batch_rows(columns: int) -> int:
    return max(_BATCH_CELLS // max(columns, 1), _FEWEST_BATCH_ROWS)


def text_frame(rows: list[list[Any]], positions: list[int]) -> pl.DataFrame:
    """The cells of a batch, from rows that each have a number and then texts."""
    schema = {"line": pl.UInt32, **{str(position): pl.String for position in positions}}
    return pl.DataFrame(rows, schema=schema, orient="row")


class CellError(Exception):
    """What is wrong with a cell, before it is known where the cell is."""


def as_text(cell: Any) -> str:
    """A cell of any format as trimmed text, or a `CellError`."""
    if type(cell) is str and len(cell) < 100 and cell.isascii() and cell.isprintable():
        return cell.strip()  # as nearly all cells are
    if isinstance(cell, list | dict):
        raise CellError("holds a list or an object. Write one value there; only `target` may list.")
    if isinstance(cell, float) and not abs(cell) >= EXACT_FLOATS:  # a rounded id keeps its point
        # pandas writes NaN for an empty cell, and turns whole-number ids into floats.
        cell = None if math.isnan(cell) else str(cell).removesuffix(".0")
    text = "" if cell is None else str(cell).strip().strip(PADDING)
    if len(text) > MAX_CELL_CHARACTERS:
        raise CellError(f"has over {MAX_CELL_CHARACTERS:,} characters. Shorten it, or remove it.")
    if not text.isascii() and _HALF_A_CHARACTER.search(text):
        raise CellError("has half of a \\u escape pair, as a cut emoji leaves. Remove that half.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def loose_text(cell: Any) -> str:
    """A cell as text, without error, for a column that no key names and that may hold anything."""
    try:
        return as_text(cell)
    except CellError:
        return ascii(cell)


def float_text(cell: float, decimal: str | None) -> str:
    """A stored number with the declared decimal mark, so that it reads as itself beside texts."""
    # A number that may have lost digits keeps its point, by which a rounded id is known.
    whole = f"{cell:.1f}" if abs(cell) >= EXACT_FLOATS else f"{cell:z.0f}"
    number = whole if cell.is_integer() else repr(cell)
    return number.replace(".", ",") if decimal == "comma" else number
