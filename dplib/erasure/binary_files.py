"""Copy a Parquet file or an Excel workbook without some of its rows or columns."""

import io
import json
import re
import shutil
import zipfile
from collections.abc import Callable, Collection, Sequence
from html import unescape
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

# From a sheet's rows to the numbers of the rows and of the columns that go, counted from 0.
SheetSearch = Callable[[list[list[Any]]], tuple[Collection[int], Collection[int]]]

_POLARS_ENUM = b"_PL_ENUM"  # starts the key under which polars lists a column's categories
# These parts keep copies of cells, or refer to cells that would be gone.
_DERIVED_PART = re.compile(r"(?i)pivot|chart|comment|calcChain|externalLink|thumbnail")
_ROW = re.compile(r'<row\b[^>]*?\br="(\d+)"[^>]*?(?:/>|>.*?</row>)', re.DOTALL)
_CELL = re.compile(r'<c\b[^>]*?\br="([A-Z]+)\d+"[^>]*?(?:/>|>.*?</c>)', re.DOTALL)
_SHARED_CELL = re.compile(r'<c\b[^>]*\bt="s"[^>]*>\s*<v>(\d+)</v>')
_SHARED_STRING = re.compile(r"<si\s*/>|<si>.*?</si>", re.DOTALL)
_STRINGS = "xl/sharedStrings.xml"


def copy_parquet(
    source: IO[bytes], target: IO[bytes], edges: Sequence[int], columns: Collection[str]
) -> None:
    """Copy a row group at a time, with the same types and compression."""
    with TemporaryFile() as unpacked:  # Parquet is read from its end
        shutil.copyfileobj(source, unpacked)
        file, first = pq.ParquetFile(unpacked), 1
        schema = _without_columns(file.schema_arrow, columns)
        codec = file.metadata.row_group(0).column(0).compression
        int96 = [column.path for column in file.schema if column.physical_type == "INT96"]
        _check_int96(unpacked, int96)
        options = {
            "compression": {"UNCOMPRESSED": "none", "LZ4_RAW": "lz4"}.get(codec, codec),
            "use_deprecated_int96_timestamps": bool(int96),
        }
        with pq.ParquetWriter(target, schema, **options) as writer:
            for number in range(file.num_row_groups):
                group = file.read_row_group(number).select(schema.names)
                rows, first = np.arange(first, first + group.num_rows), first + group.num_rows
                group = group.filter(np.searchsorted(edges, rows, side="right") % 2 == 0)
                if group.num_rows:
                    cells = [*map(_without_unused_categories, group.columns)]
                    writer.write_table(pa.Table.from_arrays(cells, schema=schema))


def _check_int96(source: IO[bytes], columns: list[str]) -> None:
    """Arrow reads such times as nanoseconds, which turns a date like 9999-12-31 into another."""
    exact, coarse = (
        pq.ParquetFile(source, coerce_int96_timestamp_unit=unit) for unit in ("ns", "us")
    )
    for column in columns:
        times, expected = (file.read([column]).column(0) for file in (exact, coarse))
        if pa.types.is_timestamp(times.type):
            times = pc.floor_temporal(times, unit="microsecond")
        if not times.cast(expected.type, safe=False).equals(expected):
            raise ValueError("a time lies outside the years that Arrow can copy")


def _without_columns(schema: Any, columns: Collection[str]) -> Any:
    """pandas lists the names of the columns in the metadata, and polars their categories."""
    metadata = dict(schema.metadata or {})
    if columns and b"pandas" in metadata:
        pandas = json.loads(metadata[b"pandas"])
        pandas["columns"] = [each for each in pandas["columns"] if each["name"] not in columns]
        metadata[b"pandas"] = json.dumps(pandas).encode()
    fields = [
        field.remove_metadata()
        if any(key.startswith(_POLARS_ENUM) for key in field.metadata or ())
        else field
        for field in schema
        if field.name not in columns
    ]
    return pa.schema(fields, metadata or None)


def _without_unused_categories(column: Any) -> Any:
    """A categorical column keeps the values of rows that are gone."""
    if not pa.types.is_dictionary(column.type):
        return column
    cells = column.unify_dictionaries().combine_chunks()
    used = pc.unique(cells.indices).drop_null().sort()
    indices = pc.index_in(cells.indices, used).cast(cells.indices.type)
    return pa.DictionaryArray.from_arrays(
        indices, cells.dictionary.take(used), ordered=column.type.ordered
    )


def workbook_without(content: bytes, search: SheetSearch) -> bytes | None:
    """An .xlsx file with those cells emptied in every sheet, or None if more depends on them."""
    from python_calamine import CalamineWorkbook

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = archive.infolist()
        parts = {entry.filename: archive.read(entry) for entry in entries}
    sheets = _sheet_parts(parts)
    if not sheets or any(map(_DERIVED_PART.search, parts)):
        return None
    workbook, used = CalamineWorkbook.from_filelike(io.BytesIO(content)), set[int]()
    expected = {}
    for name, part in sheets.items():
        rows, columns = search(cells := _rows_of(workbook, name))
        expected[name] = _hash_of_cells(cells, rows, columns)
        xml = parts[part].decode()
        if re.search(r"<f[ >]", xml) or (columns and "<tablePart" in xml):
            return None
        parts[part] = (xml := _sheet_without(xml, rows, columns)).encode()
        used.update(map(int, _SHARED_CELL.findall(xml)))
    if _STRINGS in parts:  # cells refer to these by position, so an unused one is left empty
        numbers = iter(range(len(parts[_STRINGS])))
        parts[_STRINGS] = _SHARED_STRING.sub(
            lambda string: string[0] if next(numbers) in used else "<si><t/></si>",
            parts[_STRINGS].decode(),
        ).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for entry in entries:
            archive.writestr(entry, parts[entry.filename])
    # The patterns above know only the usual ways to write this XML.
    written = CalamineWorkbook.from_filelike(io.BytesIO(packed.getvalue()))
    is_faithful = all(_hash_of_cells(_rows_of(written, name)) == expected[name] for name in sheets)
    return packed.getvalue() if is_faithful else None


def _rows_of(workbook: Any, sheet: str) -> list[list[Any]]:
    rows: list[list[Any]] = workbook.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    return rows


def _hash_of_cells(
    cells: list[list[Any]], rows: Collection[int] = (), columns: Collection[int] = ()
) -> int:
    """A hash of each cell's place and value, but for those in these rows and columns."""
    kept = ((number, row) for number, row in enumerate(cells) if number not in rows)
    filled = ((n, at, cell) for n, row in kept for at, cell in enumerate(row) if cell != "")
    return sum(hash(repr(each)) for each in filled if each[1] not in columns)


def _sheet_parts(parts: dict[str, bytes]) -> dict[str, str]:
    """Each sheet's file in the archive, by the sheet's name. Empty if the layout is unusual."""

    def elements(part: str, tag: str) -> list[dict[str, str]]:
        found = re.findall(rf"<{tag}\s[^>]*>", parts.get(part, b"").decode())
        return [dict(re.findall(r'([\w:]+)="([^"]*)"', each)) for each in found]

    relations = elements("xl/_rels/workbook.xml.rels", "Relationship")
    targets = {each["Id"]: f"xl/{each['Target'].removeprefix('/xl/')}" for each in relations}
    sheets = elements("xl/workbook.xml", "sheet")
    found = {unescape(each["name"]): targets.get(each.get("r:id", ""), "") for each in sheets}
    return found if all(b"<sheetData" in parts.get(part, b"") for part in found.values()) else {}


def _sheet_without(xml: str, rows: Collection[int], columns: Collection[int]) -> str:
    def position(letters: str) -> int:
        return sum(26**at * (ord(letter) - 64) for at, letter in enumerate(reversed(letters))) - 1

    xml = _ROW.sub(lambda row: "" if int(row[1]) - 1 in rows else row[0], xml)
    return _CELL.sub(lambda cell: "" if position(cell[1]) in columns else cell[0], xml)
