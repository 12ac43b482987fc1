"""The one way to open a table, whatever its format, and to hold its records in memory."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, Self

import polars as pl

from dplib.data.ids import Roster
from dplib.data.io.code_books import without_code_books
from dplib.data.io.evidence import FormatEvidence
from dplib.data.io.files import Source, open_sources, without_library_errors
from dplib.data.io.formats.arff import open_arff
from dplib.data.io.formats.delimited import open_delimited
from dplib.data.io.formats.json_objects import open_json
from dplib.data.io.formats.nem12 import open_nem12
from dplib.data.io.formats.parquet import open_frame, open_parquet
from dplib.data.io.formats.unsupported import refuse_unsupported
from dplib.data.io.formats.workbooks import WORKBOOK_SUFFIXES, open_workbook
from dplib.data.io.formats.xml_documents import open_xml
from dplib.data.io.frames import Tables
from dplib.data.io.numbers import is_named_for_rows, numbers_rows, parse_numbers
from dplib.data.io.table import CellError, ColumnSpec, Dialect, Row, Table, as_text, loose_text
from dplib.errors import InputError
from dplib.params.fields import fold

Opener = Callable[[Source, ColumnSpec, Dialect, Counter[str]], Iterator[Table]]

# Each format's endings and its opener, which yields the file's tables. An opener with no endings
# sees every file. It may look at the file's start and yield none, which passes the file to the
# next one. A file that no opener takes is delimited text.
FORMATS: list[tuple[tuple[str, ...], Opener]] = [
    ((".parquet", ".pq"), open_parquet),
    ((".json", ".jsonl", ".ndjson"), open_json),
    (WORKBOOK_SUFFIXES, open_workbook),
    ((), refuse_unsupported),
    ((), open_xml),
    ((), open_nem12),
    ((), open_arff),
]
NO_UNIT = "the unit's id is empty. Each record must say whose it is: fill it in, or remove it."


def open_tables(
    files: Iterable[Path] | pl.DataFrame,
    spec: ColumnSpec,
    dialect: Dialect,
    counts: Counter[str],
    unpack: Callable[[Path, str | None], Iterator[Source]] = open_sources,
) -> Generator[Table, None, None]:
    """Open in turn each file, each member of an archive, and each sheet of a workbook.

    Args:
        files: The files, which may be compressed; or a frame in their place.
        spec: The columns to read. They also tell the header from any title above it.
        dialect: What the settings say of how the files are written.
        counts: The quality counts, to which the tables and the skipped rows and sheets are added.
        unpack: Opens a file in an encoding, and gives its members the names that errors use.

    Yields:
        Tables, each of which is closed when the next is asked for.
    """

    def in_files(paths: Iterable[Path]) -> Iterator[Table]:
        sources = (source for file in paths for source in unpack(file, dialect.encoding))
        try_opening = partial(open_source, spec=spec, dialect=dialect, counts=Counter())
        for source in without_code_books(sources, spec, try_opening, counts):
            yield from open_source(source, spec, dialect, counts)

    chosen = others = 0
    tables = (
        [open_frame(files, spec, dialect)] if isinstance(files, pl.DataFrame) else in_files(files)
    )
    for table in tables:
        counts["files"] += 1
        yield table
        chosen, others = chosen + table.chosen_rows, others + table.other_rows
    counts["other_rows"] += others
    if others and not chosen:
        raise InputError(
            f"{table.file}: `where` matches no row, here or in any other file. Correct its values "
            f"for {' and '.join(map(repr, spec.where))}, which must equal whole cells."
        )


def open_source(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    """The table of one unpacked file, or the tables of a workbook."""
    openers = [opener for suffixes, opener in FORMATS if source.suffix in suffixes or not suffixes]
    for opener in (*openers, open_delimited):
        table = None
        for table in without_library_errors(opener(source, spec, dialect, counts), source.name):
            yield table
        if table:
            return


@dataclass(frozen=True)
class FileRecords:
    """One table's records. A column is known by its position in the spec."""

    table: Table
    rows: list[Row]

    @property
    def file(self) -> str:
        return self.table.file

    @property
    def spec(self) -> ColumnSpec:
        return self.table.spec

    def cells(self, position: int) -> list[Any]:
        return [cells[position] for _, cells in self.rows]

    def all_columns(self) -> Iterator[tuple[str, list[Any]]]:
        """The folded name and the cells of each column of the table, if the spec is `whole`."""
        for position, name in enumerate(self.table.names, len(self.spec.columns)):
            yield fold(name), self.cells(position)

    def any_column(self, name: str) -> pl.Series:
        """Any column, if the spec is `whole`, with "" where it is empty or absent."""
        found = (cells for folded, cells in self.all_columns() if folded == fold(name))
        cells = next(found, [None] * len(self.rows))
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

    def numbers(self, position: int, decimal: str | None, evidence: FormatEvidence) -> pl.Series:
        """A column of numbers, null where one is missing or not finite."""
        # JSON and Parquet hold true numbers, to which no decimal mark applies.
        is_typed = pl.Series([type(cell) in (int, float, Decimal) for cell in self.cells(position)])
        text = self.text(position).replace("", None)
        place = partial(self.place, position=position)
        spelt = parse_numbers(text.clone().set(is_typed, None), place, decimal, evidence)
        numbers = text.cast(pl.Float64, strict=False).zip_with(is_typed, spelt)
        return numbers.set(~numbers.is_finite().fill_null(True), None)

    def units(self, position: int, roster: Roster, strict: bool = True) -> pl.Series:
        """Each record's unit, null if it is nobody's and "" if its id is empty."""
        ids, name = self.text(position), self.spec.columns[position][1]
        if is_named_for_rows(name) and numbers_rows(ids):
            raise InputError(
                f"{self.file}, column {name!r}: only numbers the rows, so removing one would give "
                "the others new ids. Name a column of lasting ids in `unit`, or remove that key. "
                "If these numbers never change, rename the column."
            )
        self.enroll_ids(ids, name, roster, strict)
        return roster.units(ids)

    def enroll_ids(self, ids: pl.Series, column: str, roster: Roster, strict: bool = True) -> None:
        """Add a column's ids to the roster. If `strict`, one that is nobody's needs its key."""
        lines = pl.Series([number for number, _ in self.rows], dtype=pl.Int64)
        start = f"{self.file}, {self.table.counted_in}"

        def place(line: int) -> str:
            return f"{start} {line}, column {column!r}"

        if strict:
            roster.refuse_nobodies(ids, lines, place)
        roster.add(ids, lines, place, self.file)

    def owned(self, roster: Roster, counts: Counter[str], strict: bool = True) -> Self:
        """With each id replaced by its unit, and without the records that are nobody's."""
        if "unit" not in self.spec.keys:
            return self
        at = self.spec.keys.index("unit")
        units = self.units(at, roster, strict)
        counts["unowned_rows"] += units.null_count()
        rows = [
            (number, [*cells[:at], unit, *cells[at + 1 :]])
            for (number, cells), unit in zip(self.rows, units, strict=True)
            if unit is not None
        ]
        return replace(self, rows=rows)

    def filled_ids(self, position: int) -> pl.Series:
        ids = self.text(position)
        self.refuse(ids == "", position, NO_UNIT)
        return ids

    def line(self, row: int) -> str:
        return f"{self.file}, {self.table.counted_in} {self.rows[row][0]}"

    def place(self, row: int, position: int) -> str:
        return f"{self.line(row)}, column {self.spec.columns[position][1]!r}"

    def refuse(
        self, is_wrong: pl.Series, position: int, problem: str, **remedies: list[str]
    ) -> None:
        """Stop at the first wrong cell of a column, if it has one."""
        if is_wrong.any():
            raise InputError(f"{self.place(is_wrong.arg_true()[0], position)}: {problem}", remedies)


def read_records(
    files: Tables, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[FileRecords]:
    """Read in turn each table of some files. `open_tables` explains the arguments."""
    for table in open_tables(files, spec, dialect, counts):
        yield FileRecords(table, [*table.rows()])
