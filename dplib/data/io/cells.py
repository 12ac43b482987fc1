"""Stream the wanted columns of a text or Parquet file, in chunks of bounded size."""

import csv
import io
import itertools
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import polars as pl
import polars.selectors as cs

from dplib.data.io.files import (
    JSON_SUFFIXES,
    MAX_TITLE_LINES,
    PARQUET_SUFFIXES,
    READ_ERRORS,
    Source,
    undecodable,
    unreadable,
    unsupported,
)
from dplib.data.series.header import Layout, Wanted
from dplib.errors import InputError

CHUNK_CHARACTERS = 8_000_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_COLUMNS = 50_000
_CHUNK_CELLS, _FEWEST_ROWS = 1_000_000, 200
SEPARATORS = ",;\t|"
POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file: `line`, and each used column under its position in the header."""

    file: str
    layout: Layout
    cells: pl.DataFrame
    separator: str = ""  # none in Parquet
    text: str = ""  # the rows as written, unused columns included

    def column(self, position: int) -> pl.Series:
        return self.cells[str(position)]

    def place(self, row: int, position: int) -> str:
        """Point at a cell without quoting it."""
        return self.place_of_line(self.cells["line"][row], position)

    def place_of_line(self, line: int, position: int) -> str:
        counted_in = "line" if self.separator else "row"
        return f"{self.file}, {counted_in} {line}, {self.layout.column(position)}"


def read_chunks(source: Source, wanted: Wanted, counts: Counter[str]) -> Iterator[Chunk]:
    """Yield the rows below the header, with their cells as they are written."""
    if source.suffix in JSON_SUFFIXES:
        raise unsupported(source.name, source.suffix)
    read = _read_parquet if source.suffix in PARQUET_SUFFIXES else _read_text
    try:
        yield from read(source, wanted, counts)
        return
    except UnicodeError:
        problem = undecodable(source.name)
    except (*READ_ERRORS, *POLARS_ERRORS) as error:
        problem = unreadable(source.name, error)
    raise problem


def _locate(names: list[str], wanted: Wanted, file: str, counts: Counter[str]) -> Layout:
    refuse_too_wide(names, file)
    layout = wanted.locate(names, file)
    if layout.ids:
        counts["other_columns"] += len(names) - len(layout.used)
    return layout


def _read_parquet(source: Source, wanted: Wanted, counts: Counter[str]) -> Iterator[Chunk]:
    if source.path:
        yield from _scan_parquet(source.path, source.name, wanted, counts)
        return
    with NamedTemporaryFile() as unpacked:  # Parquet is read from its end
        shutil.copyfileobj(source.stream, unpacked)
        unpacked.flush()
        yield from _scan_parquet(Path(unpacked.name), source.name, wanted, counts)


def _scan_parquet(path: Path, file: str, wanted: Wanted, counts: Counter[str]) -> Iterator[Chunk]:
    table = pl.scan_parquet(path, glob=False)
    schema = table.collect_schema()
    layout, dtypes = _locate(schema.names(), wanted, file, counts), schema.dtypes()
    for position in layout.used:
        if dtypes[position].is_nested() or dtypes[position] == pl.Duration:
            raise InputError(
                f"{file}, {layout.column(position)}: holds lists, records or durations. "
                "Write a number, a time or a text in each cell."
            )
    table = table.select(pl.nth(position).alias(str(position)) for position in layout.used)
    table = table.with_columns((cs.categorical() | cs.enum() | cs.binary()).cast(pl.String))
    rows = max(_CHUNK_CELLS // len(layout.used), _FEWEST_ROWS)
    for cells in table.with_row_index("line", offset=1).collect_batches(chunk_size=rows):
        yield Chunk(file, layout, cells)


def _read_text(source: Source, wanted: Wanted, counts: Counter[str]) -> Iterator[Chunk]:
    with source.text() as text:
        names, separator, title_lines = find_header(text, wanted.absent_from, source.name)
        layout = _locate(names, wanted, source.name, counts)
        counts["skipped_rows"] += title_lines
        line = title_lines + 2
        while block := text.read(CHUNK_CHARACTERS):
            block += _read_line(text, source.name)
            if '"' in block:
                block += _rest_of_quoted_cell(block, text, source.name)
            written = block.encode()
            lines = int(np.count_nonzero(np.frombuffer(written, np.uint8) == ord("\n")))
            lines += not block.endswith("\n")
            cells = _split_quickly(written, lines, separator, layout)
            if cells is None:
                cells = _split_slowly(block, separator, layout, line, source.name)
            else:
                cells = cells.with_row_index("line", offset=line)
            yield Chunk(source.name, layout, cells, separator, block)
            line += lines


def _read_line(text: io.TextIOBase, file: str) -> str:
    line = text.readline(MAX_LINE_CHARACTERS)
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(
            f"{file}: a line has over {MAX_LINE_CHARACTERS:,} characters. Check that it is CSV."
        )
    return line


def _rest_of_quoted_cell(block: str, text: io.TextIOBase, file: str) -> str:
    rest, quotes = "", block.count('"')
    while quotes % 2 and len(rest) < MAX_LINE_CHARACTERS and (line := _read_line(text, file)):
        rest += line
        quotes += line.count('"')
    return rest


def find_header(
    text: io.TextIOBase, absent_from: Callable[[list[str]], Sized], file: str
) -> tuple[list[str], str, int]:
    """The first line that has every wanted column or, failing that, the nearest to it."""
    candidates = []
    for number in range(MAX_TITLE_LINES + 1):
        line = _read_line(text, file)
        if "\0" in line:
            raise undecodable(file)
        for separator in SEPARATORS if line.strip() else "":
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                refuse_too_wide(names, file)
                if not absent_from(names):
                    return names, separator, number
                candidates.append((names, separator, number))
    if not candidates:
        raise InputError(f"{file}: the file is empty. Export it again, or remove it.")
    return min(candidates, key=lambda candidate: len(absent_from(candidate[0])))


def refuse_too_wide(names: Sized, file: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{file}: has over {MAX_COLUMNS:,} columns. Divide it into several files.")


def _split_quickly(block: bytes, lines: int, separator: str, layout: Layout) -> pl.DataFrame | None:
    # One column more than the header has lets rows end in a separator.
    width = len(layout.names)
    with suppress(*POLARS_ERRORS):
        cells = pl.read_csv(
            block,
            has_header=False,
            separator=separator,
            quote_char='"' if b'"' in block else None,
            schema={str(position): pl.String for position in range(width + 1)},
            missing_columns="insert",
            raise_if_empty=False,
        )
        if cells.height == lines == cells[str(width)].null_count():
            return cells[[*map(str, layout.used)]]
    return None


def _split_slowly(block: str, separator: str, layout: Layout, line: int, file: str) -> pl.DataFrame:
    """For stray quotes, cells of several lines and ragged rows, where polars loses the line."""
    reader = csv.reader(io.StringIO(block), delimiter=separator, strict=True)
    width, used, start = len(layout.names), layout.used, line
    rows = []
    with suppress(csv.Error):
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                raise InputError(
                    f"{file}, line {start}: has {len(row)} cells, but the header has {width}. "
                    "Quote cells that hold the separator, such as numbers with a decimal comma."
                )
            if any(_swallows_rows(cell, separator, width) for cell in row):
                break
            row.extend(itertools.repeat("", width - len(row)))
            rows.append((start, *(row[position] for position in used)))
            start = line + reader.line_num
        else:
            schema = {"line": pl.UInt32, **{str(position): pl.String for position in used}}
            return pl.DataFrame(rows, schema=schema, orient="row")
    raise InputError(
        f"{file}, line {start}: a quoted cell is not closed where it should be. "
        "Close the quote, and double any quote inside the cell."
    )


def _swallows_rows(cell: str, separator: str, width: int) -> bool:
    """Two stray quotes make one cell of the rows between them, which may be other units'."""
    return "\n" in cell and any(part.count(separator) >= width - 1 for part in cell.split("\n")[1:])
