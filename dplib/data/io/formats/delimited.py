"""Read CSV, TSV and the like, and the `input||target` lines of E2E's prefix-tuning edition.

The separator and the header are found from the columns that the settings name, and not from the
rows, so that one unit's rows never change how another's are read.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import polars as pl

from dplib.data.io.files import (
    POLARS_ERRORS,
    Source,
    join_blocks,
    undecodable,
    without_library_errors,
)
from dplib.data.io.formats.short_rows import (
    USUAL_SHARE,
    ShortRows,
    cells_in_lines,
    is_footer,
    is_series_note,
)
from dplib.data.io.parse_cache import PADDING
from dplib.data.io.table import (
    MAX_CELL_CHARACTERS,
    SEPARATORS,
    Batch,
    ColumnSpec,
    DescribeColumn,
    Dialect,
    Row,
    Table,
    refuse_too_wide,
    text_frame,
)
from dplib.errors import InputError
from dplib.params.fields import fold

MAX_TITLE_LINES = 50
MAX_LINE_CHARACTERS = 10_000_000
BLOCK_CHARACTERS = 8_000_000
_SAMPLED_ROWS = 200
_WRAPPED_CELL_OR_QUOTE = re.compile(r'(?<![^\t\n])"(?P<cell>(?:[^"]++|"")*+)"(?![^\t\n])|"')
_UNCLOSED = (
    "a quoted cell is not closed where it should be. Close the quote and double any inside the cell"
)
_COULD_BE_ROWS = (
    "a quote opens a cell over several lines, which could be rows. Set `quoted: true` if it is one "
    "cell, or `quoted: false` if quotes are part of the text."
)
_TOO_LONG = (
    f"a cell has over {MAX_CELL_CHARACTERS:,} characters. Shorten it or, if it opens a quote, "
    "close that."
)
_SET_QUOTED = (
    "Set `quoted: true` if quotes wrap cells, as spreadsheets and pandas write them, or "
    "`quoted: false` if they are part of the text, as in GLUE."
)


class _Header(NamedTuple):
    names: list[str]
    separator: str
    title_lines: int
    is_written: bool = True  # or else the names are declared, and the first row is a record


def open_delimited(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    with source.text() as stream:
        lines = _Lines(stream, source.name)
        may_be_pairs = source.suffix == ".txt" and "time" not in spec.keys
        if may_be_pairs and "||" in next(filter(str.strip, lines.head()), "")[:MAX_CELL_CHARACTERS]:
            header = _Header(["mr", "ref"], "||", 0, is_written=False)  # as in E2E's CSV files
            yield PairsTable(source, lines, header, spec, dialect, counts)
            return
        header = _find_header(lines, spec)
        if spec.headerless and 2 * len(spec.absent_from(header.names)) >= len(spec.columns):
            header = _find_first_row(lines, spec)
        counts["skipped_rows"] += header.title_lines
        yield DelimitedTable(source, lines, header, spec, dialect, counts)


class _Lines:
    """A text of lines of bounded length. Its first lines are kept, to look for the header."""

    def __init__(self, stream: io.TextIOBase, file: str) -> None:
        self.stream, self.file = stream, file
        self.kept: list[str] = []

    def head(self) -> Iterator[str]:
        """The lines that could be the header, read only as far as they are asked for."""
        yield from self.kept
        while len(self.kept) <= MAX_TITLE_LINES and (line := self._next()):
            self.kept.append(line)
            yield line

    def blocks(self, skipped: int, size: int | None = None) -> Iterator[str]:
        """Whole lines, after so many kept ones. A block does not end inside a quoted cell."""
        kept = "".join(self.kept[skipped:])
        while block := kept + self.stream.read(size or BLOCK_CHARACTERS):
            block, kept, rest = block + self._next(), "", ""
            quotes = block.count('"') if '"' in block else 0
            while quotes % 2 and len(rest) < 10 * MAX_CELL_CHARACTERS and (line := self._next()):
                rest += line
                quotes += line.count('"')
            yield block + rest

    def _next(self) -> str:
        line = self.stream.readline(MAX_LINE_CHARACTERS)
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self.file}: a line has over {MAX_LINE_CHARACTERS:,} characters. Check that it "
                "is CSV."
            )
        return line


class DelimitedTable(Table):
    """`rows` holds the text in memory, since any row may show how the file quotes its cells.

    `batches` streams the text, and always takes quotes to wrap cells.
    """

    counted_in = "line"
    _needs_every_cell = True  # in a file without a header

    def __init__(
        self,
        source: Source,
        lines: _Lines,
        header: _Header,
        spec: ColumnSpec,
        dialect: Dialect,
        counts: Counter[str],
    ) -> None:
        super().__init__(source.name, header.names, spec, dialect)
        self._lines, self._header, self._counts = lines, header, counts
        self.has_header, self._allowance = header.is_written, source.allowance
        self.title = lines.kept[: header.title_lines]
        # A lone column shows no separator, and its commas belong to its texts.
        is_lone = len(header.names) == 1
        self.separator = "\t" if is_lone else header.separator
        self._may_be_unquoted = source.suffix != ".csv" if is_lone else self.separator == "\t"

    @cached_property
    def text(self) -> str:
        return join_blocks(
            map(self._metered, self._lines.blocks(self._header.title_lines)), self.file
        )

    def _metered(self, block: str) -> str:
        self._allowance.add_rows(block.count("\n"), len(self.names))
        return block

    def sample(self, characters: int) -> str:
        """The first whole lines of the file, any title included."""
        blocks = without_library_errors(self._lines.blocks(0, characters), self.file)
        text = next(blocks)[:characters]
        return text.rpartition("\n")[0] if len(text) == characters else text

    def _rows(self, positions: list[int]) -> Iterator[Row]:
        width, header = len(self.names), [name.strip(PADDING) for name in self.names]
        named = positions[: len(self.spec.columns)]
        rows: list[Row] = []
        for number, written in islice(self._split(named), self.has_header, None):
            cells = [cell.strip(PADDING) for cell in written]
            self._check_width(number, cells)
            # Files joined end to end repeat their header. In a lone column, `""` is an empty text.
            if not cells if width == 1 else not any(cells) or cells == header:
                self._counts["skipped_rows"] += 1
            else:
                rows.append((number, cells))
        self._refuse_short_records(rows, positions)  # before a shifted cell causes another error
        rows.reverse()
        while rows:  # which frees each row's unused cells
            number, cells = rows.pop()
            yield number, [cells[at] if at < len(cells) else "" for at in positions]

    def _refuse_short_records(self, rows: list[Row], positions: list[int]) -> None:
        short, end = self._short_rows(positions), len(rows)
        is_cut = bool(rows) and len(rows[-1][1]) == 1 and not self.text.endswith("\n")
        while (
            end and not is_cut and len(last := rows[end - 1][1]) < short.width and is_footer(last)
        ):
            end -= 1
        if found := [row for row in rows[:end] if len(row[1]) < short.width]:
            short.rows = len(rows)
            short.note_numbers(cells for _, cells in rows if len(cells) >= short.width)
            for number, cells in found:
                short.add(number, cells)
            short.check()

    def _batches(self, positions: list[int], describe: DescribeColumn) -> Iterator[Batch]:
        above, short = self._header.title_lines + self.has_header, self._short_rows(positions)
        for block in self._lines.blocks(above):
            written = block.encode()
            ends = np.flatnonzero(np.frombuffer(written, np.uint8) == ord("\n"))
            ends = ends if block.endswith("\n") else np.append(ends, len(written))
            lines = len(ends)
            self._allowance.add_rows(lines, len(self.names))
            if (cells := self._split_with_polars(written, lines)) is not None:
                if short.width and self._may_lack_cells(written, ends, cells, short.width):
                    self._find_short_rows(written, cells, above + 1, short)
                cells = cells[[*map(str, positions)]].with_row_index("line", offset=above + 1)
            else:
                rows = [*self._split_quoted(block, above + 1, self._has_whole_row, False)]
                whole = [row for _, row in rows if row and len(row) >= short.width]
                starts = {row[0] for row in whole}
                short.note_numbers(whole[:_SAMPLED_ROWS])
                for number, row in rows:
                    self._check_width(number, row)
                    if len(row) < short.width and self._is_reading(row, starts):
                        short.add(number, row)
                used = (
                    (n, (row[at] if at < len(row) else "" for at in positions)) for n, row in rows
                )
                cells = text_frame([[number, *row] for number, row in used], positions)
            short.rows += cells.height
            yield Batch(cells, block)
            above += lines
        short.check()

    def _short_rows(self, positions: list[int]) -> ShortRows:
        """Without a header, `_check_width` judges each row alone."""
        width = self.spec.needed_cells(self.names) if self.has_header else 0
        return ShortRows(self.file, width, positions)

    def _may_lack_cells(
        self, block: bytes, ends: np.ndarray, cells: pl.DataFrame, width: int
    ) -> bool:
        """A few empty last cells are common, and their lines are quicker to count than all."""
        empty = np.flatnonzero(cells[str(width - 1)].is_null().to_numpy())
        if len(empty) > len(ends) / 50 or (len(empty) and b'"' in block):
            return True
        starts, separator = np.append(0, ends)[empty], self.separator.encode()
        lines = zip(starts.tolist(), ends[empty].tolist(), strict=True)
        return any(block.count(separator, start, end) < width - 1 for start, end in lines)

    def _find_short_rows(
        self, block: bytes, cells: pl.DataFrame, first_line: int, short: ShortRows
    ) -> None:
        """polars takes a cell that is left off for an empty one, so the separators are counted."""
        lengths = cells_in_lines(block, self.separator)
        if lengths.min() >= short.width:
            return
        is_blank = cells.select(pl.all_horizontal(pl.all().is_null())).to_series().to_numpy()
        if not (is_short := (lengths < short.width) & ~is_blank).any():
            return
        lines, whole = block.split(b"\n"), cells.filter(lengths >= short.width)
        starts = set(whole["0"].unique())
        short.note_numbers(whole.drop_nulls(str(short.width - 1)).head(_SAMPLED_ROWS).iter_rows())
        short.note_numbers(whole.head(_SAMPLED_ROWS).iter_rows())
        for length in np.unique(lengths[is_short]).tolist():
            found = np.flatnonzero(is_short & (lengths == length)).tolist()
            if len(found) > max(USUAL_SHARE * len(lengths), _SAMPLED_ROWS):  # too many to be slips
                short.counts[length] += len(found) - _SAMPLED_ROWS
                del found[_SAMPLED_ROWS:]
            for at in found:
                row = _split_line(lines[at].decode(), self.separator)
                if len(row) < short.width and self._is_reading(row, starts):
                    short.add(first_line + at, row)

    def _is_reading(self, row: list[str], starts: Container[str]) -> bool:
        is_filled = any(cell.strip(PADDING) for cell in row)
        return is_filled and not is_series_note(row, self._time_positions, starts)

    @cached_property
    def _time_positions(self) -> list[int]:
        times = {fold(name) for key, name in self.spec.columns if key == "time"}
        return [at for at, name in enumerate(self.names) if fold(name) in times] or [0]

    def _split_with_polars(self, block: bytes, lines: int) -> pl.DataFrame | None:
        """None for stray quotes, cells of several lines and long rows, where it loses the line."""
        width = len(self.names)
        with suppress(*POLARS_ERRORS):
            cells = pl.read_csv(
                block,
                has_header=False,
                separator=self.separator,
                quote_char='"' if b'"' in block else None,
                # One column more than the header has lets rows end in a separator.
                schema={str(position): pl.String for position in range(width + 1)},
                missing_columns="insert",
                raise_if_empty=False,
            )
            if cells.height == lines == cells[str(width)].null_count():
                return cells
        return None

    def _split(self, positions: list[int]) -> Iterator[Row]:
        """The rows of the whole text, from its header on, by the `quoted` key or the evidence."""
        first, quoted = self._header.title_lines + 1, self.dialect.quoted
        if quoted:
            return self._split_quoted(self.text, first, lambda *_: False, True)
        if quoted is None and (not self._may_be_unquoted or self._shows_quoting(first)):
            return self._split_quoted(self.text, first, partial(self._spans_rows, positions), True)
        return self._split_plain(first)

    def _split_plain(self, first_line: int) -> Iterator[Row]:
        for number, line in enumerate(self.text.removesuffix("\n").split("\n"), first_line):
            yield number, line.split(self.separator) if line.strip(PADDING) else []

    def _split_quoted(
        self,
        text: str,
        first_line: int,
        could_be_rows: Callable[[list[str], list[str]], bool],
        for_records: bool,
    ) -> Iterator[Row]:
        """Two stray quotes make one cell of the rows between them, which may be other units'.

        So `could_be_rows` judges each row of several lines, from its cells and its lines. Only
        records have the `quoted` key to overrule it, and only they skip spaces before a quote.
        """
        reader = csv.reader(
            io.StringIO(text), delimiter=self.separator, skipinitialspace=for_records, strict=True
        )
        lines, done = text.split("\n"), 0
        problem, choices = _UNCLOSED + ".", []
        if for_records:
            problem = f"{_UNCLOSED} or, if quotes are part of the text, set `quoted: false`."
            choices = ["false"]
        try:
            for cells in reader:
                end = reader.line_num
                if end > done + 1 and could_be_rows(cells, lines[done:end]):
                    if for_records:
                        problem, choices = _COULD_BE_ROWS, ["true", "false"]
                    break
                yield first_line + done, cells
                done = end
            else:
                return
        except csv.Error as error:
            if "field limit" in str(error):  # the csv module has one class for all its errors
                problem, choices = _TOO_LONG, []
        remedies = {"quoted": choices} if choices else {}
        raise InputError(f"{self.file}, line {first_line + done}: {problem}", remedies)

    def _has_whole_row(self, cells: list[str], lines: list[str]) -> bool:
        """Whether a later line of some cell has as many separators as a row."""
        later = (line for cell in cells for line in cell.split("\n")[1:])
        return any(line.count(self.separator) >= len(self.names) - 1 for line in later)

    def _spans_rows(self, positions: list[int], cells: list[str], lines: list[str]) -> bool:
        """Whether the lines could each be a row, which may leave out its last, unused cells."""
        in_a_row = range(max([*positions, 1]), len(self.names))
        separators = [line.count(self.separator) for line in lines if line.strip()]
        if len(separators) < 2:
            return False
        if "unit" in self.spec.keys:  # one such line is enough, since it may be another unit's
            return min(separators[0], max(separators[1:])) >= in_a_row.start
        return all(count in in_a_row for count in separators)

    def _check_width(self, number: int, cells: list[str]) -> None:
        """With no header to vouch for the columns, a row may not leave its last cells out."""
        width = len(self.names)
        is_long = len(cells) > width and any(map(str.strip, cells[width:]))
        if self._header.is_written or not self._needs_every_cell:
            if is_long:
                raise InputError(
                    f"{self.file}, line {number}: has {len(cells)} cells, but the header has "
                    f"{width}. Put quotes around cells that hold the separator, such as numbers "
                    "with a decimal comma."
                )
        elif is_long or (len(cells) < width and any(cells)):
            raise InputError(
                f"{self.file}, line {number}: has {len(cells)} cells, but should have {width}. "
                "Check `columns`, and put quotes around cells that hold the separator."
            )

    def _shows_quoting(self, first_line: int) -> bool:
        """Whether the quotes of a TSV wrap its cells, as pandas writes them, unlike GLUE.

        Evidence from any row counts for the file, but only when none contradicts it. So one more
        record can turn a result into an error, or back, and never into another result.
        """
        first: dict[str, int] = {}
        for match in _WRAPPED_CELL_OR_QUOTE.finditer(self.text):
            first.setdefault(_quote_evidence(match, len(self.names)), match.start())
        line = {kind: first_line + self.text.count("\n", 0, at) for kind, at in first.items()}
        if "wraps" in line and "literal" in line:
            raise InputError(
                f"{self.file}, line {line['literal']}: has a quote that is neither closed nor "
                f"doubled, but quotes wrap a cell in line {line['wraps']}. {_SET_QUOTED}",
                {"quoted": ["true", "false"]},
            )
        if line.keys() == {"either"}:
            raise InputError(
                f"{self.file}, line {line['either']}: the quotes around a cell are ambiguous. "
                f"{_SET_QUOTED}",
                {"quoted": ["true", "false"]},
            )
        return "wraps" in line


class PairsTable(DelimitedTable):
    """Lines of `input||target`, which are never quoted."""

    _needs_every_cell = False

    def _split(self, positions: list[int]) -> Iterator[Row]:
        return self._split_plain(1)


def _quote_evidence(match: re.Match[str], width: int) -> str:
    cell, text = match["cell"], match.string
    if cell is None:
        return "literal"  # a program that quotes would have doubled it
    if "\t" in cell or "\n" in cell:
        # Two stray quotes look like one long cell, but leave whole rows when taken literally.
        start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
        lines = text[start : end if end >= 0 else None].split("\n")
        whole_rows = all(line.count("\t") == width - 1 for line in lines if line.strip())
        return "either" if whole_rows else "wraps"
    in_header = text.rfind("\n", 0, match.start()) < 0
    return "wraps" if in_header or not cell or '""' in cell else "either"


def _split_line(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [line[:MAX_CELL_CHARACTERS]]


def _find_header(lines: _Lines, spec: ColumnSpec) -> _Header:
    """The first line that has every column of the spec or, failing that, the nearest to it."""
    nearest, fewest = None, 0
    for number, line in enumerate(lines.head()):
        if "\0" in line:
            raise undecodable(lines.file)
        for separator in SEPARATORS if line.strip() else "":
            header = _Header(_split_line(line, separator), separator, number)
            refuse_too_wide(header.names, lines.file)
            if not (absent := len(spec.absent_from(header.names))):
                return header
            if not nearest or absent < fewest:
                nearest, fewest = header, absent
    if not nearest:
        raise InputError(f"{lines.file}: the file is empty. Export it again, or remove it.")
    return nearest


def _find_first_row(lines: _Lines, spec: ColumnSpec) -> _Header:
    """For a file without a header, choose among the lists of columns that it may have."""
    filled = {number: line for number, line in enumerate(lines.head()) if line.strip(PADDING)}

    def split(separator: str) -> Iterator[tuple[int, list[str]]]:
        for number, line in filled.items():
            yield number, [cell.strip(PADDING) for cell in _split_line(line, separator)]

    def fit(choice: tuple[tuple[str, ...], str]) -> float:
        width = len(choice[0])
        # A row may end in a separator.
        fits = (len(row) >= width and row[width:] in ([], [""]) for _, row in split(choice[1]))
        return min(sum(fits), len(filled) / 2)  # of those that fit most lines, the first

    # The comma comes last, since decimal commas can also give the right number of cells.
    names, separator = best = max(product(spec.headerless, reversed(SEPARATORS)), key=fit)
    if not fit(best):
        raise InputError(
            f"{lines.file}: has neither a header nor rows of {len(names)} cells. List all the "
            "file's columns in `columns`, in order, or add a header row."
        )
    rows = (number for number, cells in split(separator) if not _is_title(cells, len(names)))
    return _Header([*names], separator, next(rows, 0), is_written=False)


def _is_title(cells: list[str], width: int) -> bool:
    """A spreadsheet pads a title with empty cells. A line that is nearly a row is a broken row."""
    is_padded = width > 2 and not any(cells[1:]) and any(map(str.isalpha, cells[0]))
    return is_padded or 2 * len(cells) <= width
