"""Read rows from CSV and TSV, and from the `input||target` lines of E2E's prefix-tuning edition."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from dplib.data.io.cells import find_header
from dplib.data.io.columns import MAX_TEXT_CHARACTERS, Rows, Wanted
from dplib.data.io.headerless import find_first_row
from dplib.data.io.parse_cache import PADDING
from dplib.data.io.quoting import is_quoted
from dplib.errors import InputError

_NumberedCells = Iterator[tuple[int, list[str]]]


def read_delimited(
    text: str, file: str, suffix: str, wanted: Wanted, quoted: bool | None, counts: Counter[str]
) -> Rows:
    """The rows below the header, or below any title. `quoted` is the key of that name."""
    names, separator, title_lines = find_header(io.StringIO(text), wanted.absent_from, file)
    has_header = not wanted.layouts or 2 * len(wanted.absent_from(names)) < len(wanted.columns)
    if not has_header:
        names, separator, title_lines = find_first_row(text, wanted.layouts, file)
    positions = wanted.locate(names, file)
    counts["skipped_rows"] += title_lines
    table, header_line = text.split("\n", title_lines)[-1], title_lines + 1
    may_be_unquoted = separator == "\t"
    if len(names) == 1:
        # A lone column shows no separator, and its commas belong to its texts.
        separator, may_be_unquoted = "\t", suffix != ".csv"
    if quoted:
        lines = _split_quoted(table, separator, header_line, file, lambda _: False)
    elif quoted is None and (
        not may_be_unquoted or is_quoted(table, len(names), file, header_line)
    ):
        in_a_row = range(max(*positions, 1), len(names))  # a row may leave its last cells out
        suspect = partial(_could_be_rows, in_a_row=in_a_row, has_authors="unit" in wanted.keys)
        lines = _split_quoted(table, separator, header_line, file, suspect)
    else:
        lines = _split_plain(table, separator, header_line)
    if has_header:
        next(lines)
    else:
        lines = _whole_rows(lines, len(names), file)
    records = _records(lines, names, [*positions, *wanted.rest(names)], file, counts)
    return Rows("line", records, separator, table, names)


def read_pairs(text: str, file: str, wanted: Wanted, counts: Counter[str]) -> Rows:
    """Lines of `input||target`, under the names that E2E's CSV files use."""
    names = ["mr", "ref"]
    lines = _split_plain(text, "||", 1)
    positions = [*wanted.locate(names, file), *wanted.rest(names)]
    return Rows("line", _records(lines, names, positions, file, counts), names=names)


def _split_plain(table: str, separator: str, first_line: int) -> _NumberedCells:
    for number, line in enumerate(table.removesuffix("\n").split("\n"), first_line):
        yield number, line.split(separator) if line.strip(PADDING) else []


def _split_quoted(
    table: str, separator: str, first_line: int, file: str, suspect: Callable[[list[int]], bool]
) -> _NumberedCells:
    """`suspect` judges a record of several lines by the number of separators in each."""
    reader = csv.reader(io.StringIO(table), delimiter=separator, skipinitialspace=True, strict=True)
    written, start = table.split("\n"), first_line
    try:
        for cells in reader:
            # Two stray quotes make one cell of the rows between them, which may be other units'.
            spanned = [*filter(str.strip, written[start - first_line : reader.line_num])]
            if len(spanned) > 1 and suspect([line.count(separator) for line in spanned]):
                raise InputError(
                    f"{file}, line {start}: a quote opens a cell over several lines, which "
                    "could be rows. Set `quoted: true` if it is one cell, or "
                    "`quoted: false` if quotes are part of the text.",
                    {"quoted": ["true", "false"]},
                )
            yield start, cells
            start = first_line + reader.line_num
        return
    except csv.Error as error:
        too_long = "field limit" in str(error)
    if too_long:
        raise InputError(
            f"{file}, line {start}: a cell has over {MAX_TEXT_CHARACTERS:,} characters. Shorten "
            "it or, if it opens a quote, close that."
        )
    raise InputError(
        f"{file}, line {start}: a quoted cell is not closed where it should be. Close the quote "
        "and double any inside the cell or, if quotes are part of the text, set `quoted: false`.",
        {"quoted": ["false"]},
    )


def _could_be_rows(separators: list[int], in_a_row: range, has_authors: bool) -> bool:
    """With authors one such line is enough, since it may be another author's."""
    if has_authors:
        return min(separators[0], max(separators[1:])) >= in_a_row.start
    return all(count in in_a_row for count in separators)


def _whole_rows(lines: _NumberedCells, width: int, file: str) -> _NumberedCells:
    """With no header to vouch for the layout, a row may not leave its last cells out."""
    for number, cells in lines:
        filled = [bool(cell.strip(PADDING)) for cell in cells]
        if any(filled[width:]) or (any(filled) and len(cells) < width):
            raise InputError(
                f"{file}, line {number}: has {len(cells)} cells, but should have {width}. Check "
                "`columns`, and put quotes around cells that hold the separator."
            )
        yield number, cells


def _records(
    lines: _NumberedCells, names: list[str], positions: list[int], file: str, counts: Counter[str]
) -> _NumberedCells:
    width, header = len(names), [name.strip(PADDING) for name in names]
    for number, written in lines:
        cells = [cell.strip(PADDING) for cell in written]
        if any(cells[width:]):
            raise InputError(
                f"{file}, line {number}: has {len(cells)} cells, but the header has {width}. "
                "Put quotes around cells that hold the separator."
            )
        # Files joined end to end repeat their header. With a lone column, `""` is an empty text.
        is_filler = not cells if width == 1 else not any(cells) or cells == header
        if is_filler:
            counts["skipped_rows"] += 1
        else:
            yield number, [cells[at] if at < len(cells) else "" for at in positions]
