"""Find the erased units in tables, in the names of files, and among images.

Tables are opened by the readers of `ingest`, so an id is found wherever it would be read.
"""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import polars as pl

from dplib.data.erased import ErasedUnits
from dplib.data.ids import are_only_totals
from dplib.data.images.entries import without_packing
from dplib.data.images.formats import PICTURES, is_image
from dplib.data.images.reader import name_parts, row_of
from dplib.data.io.allowance import Allowance
from dplib.data.io.code_books import seems_code_book
from dplib.data.io.files import Source, is_data, unpack
from dplib.data.io.formats.arff import ArffTable
from dplib.data.io.formats.delimited import MAX_TITLE_LINES, DelimitedTable
from dplib.data.io.formats.json_objects import JsonTable
from dplib.data.io.formats.nem12 import Nem12Table
from dplib.data.io.formats.parquet import TypedTable
from dplib.data.io.reader import open_source
from dplib.data.io.table import ColumnSpec, Dialect, Table, find_column, loose_text
from dplib.data.series.config import SeriesFormat
from dplib.data.series.header import SeriesSpec
from dplib.data.series.readings import as_names
from dplib.data.series.unit_files import id_of_file, names_of_owner
from dplib.erasure.binary_files import copy_parquet, workbook_without
from dplib.erasure.edits import Cut, DataFile, Finder, Part, Write, parts_of
from dplib.erasure.text_files import TextCopy
from dplib.errors import InputError
from dplib.params.fields import fold

_BUFFER_BYTES = 65_536
_ROWS_AT_ONCE = 100_000
_EXCEL = (".xlsx", ".xlsm")


@dataclass
class _Found:
    """What one table holds of the erased units."""

    removed: int = 0
    kept: int = 0
    edges: list[int] = field(default_factory=list)  # the rows at which cutting starts and stops
    columns: list[int] = field(default_factory=list)  # where each unit has a column
    is_mixed: bool = False  # whether a later header has another column in the place of the ids


@dataclass(frozen=True, eq=False)
class TableFinder(Finder):
    """For files with a column of ids, or with a column for each unit."""

    spec: ColumnSpec  # whose first column is that of the ids, if there is one
    dialect: Dialect
    erased: ErasedUnits
    is_strict: bool = True  # whether a file without the columns is an error
    header: ColumnSpec | None = None  # further columns, which tell the header from a title

    def find(self, part: Part) -> Cut | None:
        """A cut that removes nothing still says how much the part holds."""
        if part.is_folder or not is_data(part.name.relative_to(part.file.name)):
            return None
        counts: Counter[str] = Counter()
        try:
            tables = [(table, self._search(table)) for table in self.tables(part, counts)]
        except InputError:
            if self.is_strict and not self._is_code_book(part):
                raise
            return None
        found = [each for _, each in tables]
        removed, kept = sum(each.removed for each in found), sum(each.kept for each in found)
        counted_in = "column" if self._is_wide else "row"
        if any(each.is_mixed for each in found):
            return Cut(removed, kept, counted_in)
        if isinstance(tables[0][0], DelimitedTable) and tables[0][0].file != str(part.name):
            is_whole = not (kept or counts["skipped_sheets"])  # of a workbook
            can_copy = removed and all(each.kept for each in found)
            write = self._workbook_writer(part) if can_copy else None
            return Cut(removed, 0 if is_whole else max(kept, 1), counted_in, write)
        return Cut(removed, kept, counted_in, self._writer(*tables[0]))

    def tables(self, part: Part, counts: Counter[str]) -> Iterator[Table]:
        with part.open() as stream:
            source = self._source(part, stream)
            for table in open_source(source, self.header or self.spec, self.dialect, counts):
                table.spec = self.spec  # an earlier export may lack one of the further columns
                yield table

    def digest_of_rest(self, part: Part) -> str:
        """With a column for each unit, a cut rewrites every row, and `find` reads none of them."""
        if not (isinstance(self.spec, SeriesSpec) and self._is_wide):
            return ""
        sha = sha256()
        for table in self.tables(part, Counter()):
            layout, gone = self.spec.layout(table), {*self._search(table).columns}
            names = [name.strip() for name in table.names]
            kept = [str(at) for at in layout.used if at not in gone]
            for cells, _ in table.batches(layout.used, layout.column):
                text = pl.all().cast(pl.String).str.strip_chars().fill_null("")
                cells = cells.select(map(str, layout.used)).select(text)
                time = names[layout.time[0]]
                headers = cells.filter(pl.col(str(layout.time[0])) == time).rows() if time else []
                if any(row != tuple(names[at] for at in layout.used) for row in headers):
                    raise InputError("it has a second header with other columns")
                rest = cells.select(kept).filter(pl.any_horizontal(pl.all() != ""))
                sha.update(rest.write_csv(include_header=False).encode())
        return sha.hexdigest()

    @property
    def _is_wide(self) -> bool:
        return isinstance(self.spec, SeriesSpec) and self.spec.format.is_wide

    def _source(self, part: Part, stream: Any) -> Source:
        buffered, allowance = io.BufferedReader(stream, _BUFFER_BYTES), Allowance(part.file.path)
        allowance.file = part.file.name
        source = unpack(str(part.name), buffered, part.size, self.dialect.encoding, allowance)
        is_on_disk = source.stream is buffered and part.name == part.file.name
        return replace(source, path=part.file.path) if is_on_disk else source

    def _is_code_book(self, part: Part) -> bool:
        with suppress(InputError), part.open() as stream:
            return seems_code_book(self._source(part, stream), self.spec)
        return False

    def _search(self, table: Table) -> _Found:
        found = _Found()
        if isinstance(self.spec, SeriesSpec) and (layout := self.spec.layout(table)).ids:
            columns = [*pl.Series(layout.values).filter(self.erased.among(pl.Series(layout.ids)))]
            return _Found(len(columns), len(layout.ids) - len(columns), columns=columns)
        for lines, ids in self._ids(table):
            is_erased = self.erased.among(ids).to_numpy()
            was_erased = np.append(len(found.edges) % 2 == 1, is_erased[:-1])
            found.edges += lines.filter(is_erased != was_erased).to_list()
            found.removed += int(is_erased.sum())
            others, rows = ids.filter(~is_erased).drop_nulls().value_counts()
            folded = pl.Series(map(fold, others), dtype=pl.String)
            is_name = folded == fold(self.spec.names[0])
            if isinstance(table, DelimitedTable) and table.has_header:
                names = [*map(fold, (self.header or self.spec).names[1:])]
                found.is_mixed |= folded.is_in(names).any()
            found.kept += int(rows.filter(~(is_name | are_only_totals(others))).sum())
        return found

    def _ids(self, table: Table) -> Iterator[tuple[pl.Series, pl.Series]]:
        """The numbers and the ids of the rows, some at a time. A row with no data has null."""
        if isinstance(self.spec, SeriesSpec):  # which is too large to hold in memory
            layout = self.spec.layout(table)
            for cells, _ in table.batches(layout.used, layout.column):
                ids, times = (as_names(cells[str(at)]) for at in (layout.unit, layout.time[0]))
                if cells.height:
                    unnamed = pl.select(pl.when(times.is_not_null()).then(pl.lit(""))).to_series()
                    yield cells["line"], ids.fill_null(unnamed).alias("id")
            return
        rows = table.rows()
        while some := [*islice(rows, _ROWS_AT_ONCE)]:
            ids = pl.Series("id", [loose_text(cells[0]) for _, cells in some], pl.String)
            yield pl.Series([number for number, _ in some]), ids

    def _writer(self, table: Table, found: _Found) -> Write | None:
        edges, names = found.edges, [table.names[position] for position in found.columns]
        if isinstance(table, TypedTable):
            return partial(copy_parquet, edges=edges, columns=names)
        if isinstance(table, DelimitedTable) and names:
            shape = (found.columns, table.separator, len(table.title))
            return self._as_text(TextCopy.without_columns, *shape)
        if isinstance(table, JsonTable) and names:
            return self._as_text(TextCopy.without_json_keys, names)
        if isinstance(table, JsonTable) and table.counted_in == "record":
            return self._as_text(TextCopy.without_json_records, edges)
        if isinstance(table, DelimitedTable | JsonTable):
            return self._as_text(TextCopy.without_lines, edges)
        if isinstance(table, Nem12Table):
            return self._as_text(TextCopy.without_nem12_meters, self.erased)
        if isinstance(table, ArffTable) and not self._is_wide:
            column = find_column(self.spec.names[0], table.names, table.file)
            return self._as_text(TextCopy.without_arff_rows, edges, self.erased, column)
        return None

    def _as_text(self, method: Callable[..., None], *arguments: Any) -> Write:
        def write(source: IO[bytes], target: IO[bytes]) -> None:
            with TextCopy(source, target, self.dialect.encoding) as text:
                method(text, *arguments)

        return write

    def _workbook_writer(self, part: Part) -> Write | None:
        if without_packing(part.name).suffix.lower() not in _EXCEL:
            return None
        with part.open() as stream:
            content = workbook_without(self._source(part, stream).read(), self._search_sheet)
        return None if content is None else lambda _, target: target.write(content)

    def _search_sheet(self, rows: list[list[Any]]) -> tuple[set[int], set[int]]:
        """Any sheet with the column of ids is searched, even one that is hidden or is not read."""
        head = [[*map(loose_text, row)] for row in rows[: MAX_TITLE_LINES + 1]]
        absent = [len((self.header or self.spec).absent_from(names)) for names in head]
        for number in sorted(range(len(head)), key=absent.__getitem__):  # likeliest header first
            names = head[number]
            if self._is_wide and not self.spec.absent_from(names):
                return set(), set(self.erased.among(pl.Series(names)).arg_true())
            if not self._is_wide and fold(self.spec.names[0]) in map(fold, names):
                column = find_column(self.spec.names[0], names, "a sheet")
                ids = pl.Series([loose_text(each[column]) for each in rows])
                return {at for at in self.erased.among(ids).arg_true() if at > number}, set()
        return set(), set()


@dataclass(frozen=True, eq=False)
class NameFinder(Finder):
    """For series with a file or a folder for each unit."""

    format: SeriesFormat
    erased: ErasedUnits

    def owns(self, name: Path) -> bool:
        is_archive = name.suffix.lower() == ".zip"  # whose members may be several units'
        return not is_archive and self._is_erased(name, name)

    def find(self, part: Part) -> Cut | None:
        is_by_folder = self.format.layout == "folder-per-unit"
        name = part.name / "_" if part.is_folder and is_by_folder else part.name
        return Cut() if self._is_erased(name, part.file.name) else None

    def _is_erased(self, name: Path, file: Path) -> bool:
        # macOS keeps a file's attributes beside it, under its name after `._`.
        name = name.with_name(name.name.removeprefix("._") or "_")
        id = id_of_file(name.absolute(), file.absolute(), self.format)
        if is_erased := self.erased.has(*names_of_owner(id, self.format)):
            self.erased.seen.add(id)
        return is_erased


class ImageFinder(Finder):
    """For images, whose owners are in a table of labels."""

    def __init__(self, labels: Iterable[DataFile], table: TableFinder) -> None:
        """`table` reads the columns of the unit and of the file's name, in that order."""
        self._rows: dict[tuple[str, ...], int] = {}  # 1 for an erased unit's image, and else 0
        for part in (part for file in labels for part in parts_of(file)):
            if (cut := table.find(part)) is None:
                continue
            for each in table.tables(part, Counter()):
                rows = [[*map(loose_text, cells)] for _, cells in each.rows()]
                ids = pl.Series([id for id, _ in rows], dtype=pl.String)
                is_erased = table.erased.among(ids) if cut.removed else [False] * len(rows)
                for (_, image), flag in zip(rows, is_erased, strict=True):
                    self._rows[name_parts(image)] = int(flag)
        self._arrays: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
        for parts, flag in self._rows.items():
            if parts and parts[-1].isdigit():  # an array's name, and an image's number in it
                self._arrays[parts[:-1]][flag] += 1

    def owns(self, name: Path) -> bool:
        cut = self._cut(name)
        return bool(cut and not cut.kept)

    def find(self, part: Part) -> Cut | None:
        return None if part.is_folder else self._cut(part.name)

    def _cut(self, name: PurePath) -> Cut | None:
        plain = without_packing(name)
        if plain.suffix.lower() in PICTURES:
            return Cut() if row_of(name, self._rows) else None
        if not is_image(plain):
            return None
        # The labels know these images by their numbers, which removing one would change.
        ends = (name_parts(str(name))[start:] for start in range(len(name.parts) + 1))
        flags = next((self._arrays[end] for end in ends if end in self._arrays), Counter())
        return Cut(flags[1], flags[0], "image") if flags[1] else None


class CopyFinder(Finder):
    """For images without labels, where a stranger's picture may have the name of the unit's."""

    def __init__(self, labelled: Iterable[DataFile], images: ImageFinder) -> None:
        self._images = images
        parts = (part for file in labelled for part in parts_of(file))
        self._pictures = {_digest(part) for part in parts if images.find(part) == Cut()}

    def find(self, part: Part) -> Cut | None:
        is_copy = self._images.find(part) and _digest(part) in self._pictures
        return Cut() if is_copy else None


def _digest(part: Part) -> bytes:
    with part.open() as stream:
        return sha256(stream.read()).digest()
