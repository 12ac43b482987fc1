"""Preview a table for `dplib init`, before any settings name its columns.

The file is opened as ingest opens it. Only the header and the separator of delimited text have to
be guessed from the rows, and ingest then finds them again from the names that were proposed.
"""

import csv
import io
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice, zip_longest

from dplib.data.io.column_profile import Column
from dplib.data.io.columns import SEPARATORS, ColumnSpec, refuse_too_wide
from dplib.data.io.files import find_files, open_sources
from dplib.data.io.formats.delimited import MAX_TITLE_LINES, DelimitedTable, PairsTable
from dplib.data.io.parse_cache import PADDING
from dplib.data.io.reader import open_source
from dplib.data.io.table import Dialect, Table, loose_text
from dplib.errors import InputError

ROWS, _CELLS, _CHARACTERS = 20_000, 500_000, 4_000_000
_JUDGED_ROWS, _JUDGED_COLUMNS = 300, 40
_Rows = list[list[str]]


@dataclass(frozen=True)
class Peek:
    """A table's first rows. Without a header the names are made up, and never a record's."""

    names: list[str]
    cells: list[list[str]]  # by column
    has_header: bool = True
    is_doubtful: bool = False  # the header may yet be a record, and is not to be shown
    is_keyed: bool = False  # each record names its own cells, so any one may add a name


def peek(path: str, encoding: str | None, has_header: bool | None = None) -> Peek:
    """Preview the largest file under `path` and, of a workbook, the longest sheet."""
    file = max(find_files(path, "--data"), key=lambda each: each.stat().st_size)
    with closing(open_sources(file, encoding)) as sources:
        tables = open_source(next(sources), ColumnSpec(whole=True), Dialect(encoding), Counter())
        found = [_peek(table, has_header) for table in tables]
    longest = max(found, key=lambda each: len(each.cells[0]) if each.cells else 0)
    if not (longest.cells and longest.cells[0]):
        raise InputError(
            f"{file}: has no rows of two or more cells, with commas, semicolons, tabs or bars "
            "between them. Export it again, as CSV with a header."
        )
    return longest


def _peek(table: Table, has_header: bool | None) -> Peek:
    if isinstance(table, DelimitedTable) and not isinstance(table, PairsTable):
        return _delimited(table.sample(_CHARACTERS), table.file, has_header)
    width = len(table.names)
    head = islice(table.rows(), ROWS if table.is_keyed else _most_rows(width))
    rows = [[*map(loose_text, cells)] for _, cells in head]
    return Peek(table.names, _by_column(rows, width), is_keyed=table.is_keyed)


def _most_rows(width: int) -> int:
    return min(ROWS, _CELLS // max(width, 1) + _JUDGED_ROWS)


def _delimited(text: str, file: str, has_header: bool | None) -> Peek:
    # The comma comes last, since decimal commas can also give every row as many cells.
    ways = [*((each, csv.QUOTE_MINIMAL) for each in reversed(SEPARATORS)), ("\t", csv.QUOTE_NONE)]
    way = max(ways, key=lambda way: _evenness(_split(text, way, _JUDGED_ROWS)))
    head = _split(text, way, _JUDGED_ROWS)
    if _evenness(head) < 0.3:
        return Peek([], [])
    width = _usual_width(head)
    refuse_too_wide(range(width), file)
    rows = _split(text, way, _most_rows(width))
    at = None if has_header is False else _header_row(head, width)
    if at is None and has_header:
        at = next(number for number, row in enumerate(head) if len(row) == width)
    if at is None:
        names = [f"column_{number}" for number in range(1, width + 1)]
        return Peek(names, _by_column([row for row in rows if len(row) >= width], width), False)
    names = rows[at]
    cells = _by_column([row for row in rows[at + 1 :] if row != names], len(names))
    columns = Column.all_of(names[:_JUDGED_COLUMNS], cells[:_JUDGED_COLUMNS])
    return Peek(names, cells, is_doubtful=not has_header and _may_be_a_record(columns))


def _may_be_a_record(columns: list[Column]) -> bool:
    """Whether the names could be cells. A short text or a rare label is no proof of a header."""
    if any(each.name in each.filled for each in columns if not each.is_typed):
        return True
    if any(each.is_named_like_its_cells for each in columns):
        return True
    if any(each.has_usual_name for each in columns):
        return False
    measures = [each for each in columns if each.is_typed and not each.looks_like_ids]
    votes = [each.resembles(each.name) for each in measures]  # an id may be a word among numbers
    return any(votes) or False not in votes


def _split(text: str, way: tuple[str, int], most: int) -> _Rows:
    separator, quoting = way
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
    )
    rows: _Rows = []
    with suppress(csv.Error):  # the reader proper will say where
        trimmed = ([cell.strip(PADDING) for cell in row] for row in reader)
        for row in islice(filter(any, trimmed), most):
            rows.append(row)
    return rows


def _usual_width(rows: _Rows) -> int:
    return Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0][0]


def _evenness(rows: _Rows) -> float:
    """The share of the rows that have the usual number of cells, if that is several."""
    if not rows or (width := _usual_width(rows)) == 1:
        return 0
    return sum(len(row) == width for row in rows) / len(rows)


def _by_column(rows: _Rows, width: int) -> list[list[str]]:
    columns = zip_longest(range(width), *rows, fillvalue="")
    return [[*map(str, column[1:])] for column in islice(columns, width)]


def _header_row(rows: _Rows, width: int) -> int | None:
    """The row that is unlike those below it, and names their columns. Titles do not."""
    later = _by_column(rows[min(len(rows) // 2, MAX_TITLE_LINES) :], min(width, _JUDGED_COLUMNS))
    columns = Column.all_of([""] * len(later), later)
    used = [at for at, column in enumerate(columns) if len(column.filled)]
    found, records = None, 0
    for at, row in enumerate(rows[: MAX_TITLE_LINES + 1]):
        cells = row + [""] * width
        # pandas leaves its index unnamed.
        is_full = all(cells[each] for each in used[1:]) and any(cells[1:])
        votes = [column.resembles(cell) for cell, column in zip(cells, columns, strict=False)]
        if is_full and (_is_header(votes, columns) if found is None else not any(votes)):
            found = at  # or a line like "Customer,Smith", which a later one will replace
            if not any(each.is_typed for each in columns):
                break
        elif (records := records + (is_full and not _is_header(votes, columns))) > 2:
            break
    return found


def _is_header(votes: list[bool | None], columns: list[Column]) -> bool:
    """`votes` says for each cell of a row whether it resembles its column."""
    if times := [vote for vote, column in zip(votes, columns, strict=True) if column.is_time]:
        return not any(times)  # the other names may be numbers: ids, or hours
    return votes.count(True) < max(votes.count(False), 1)
