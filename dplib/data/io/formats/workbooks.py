"""Read the sheets of an Excel or OpenDocument workbook, each by way of CSV."""

import copy
import csv
import io
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from itertools import islice
from typing import Any

from dplib.data.io.files import Source
from dplib.data.io.formats.delimited import MAX_TITLE_LINES, open_delimited
from dplib.data.io.table import ColumnSpec, Dialect, Table, float_text
from dplib.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_WORKBOOK_BYTES = 1_000_000_000
# Excel holds 24:00 as the number 1, which is also its first day.
_END_OF_DAY = date(1900, 1, 1)
_MAX_MEMORY = 500_000_000  # in which a small workbook must open
# calamine allocates the whole rectangle around a sheet's cells, and aborts if that fails.
_TRIAL = f"""
import contextlib, io, resource, sys
from python_calamine import CalamineError, CalamineWorkbook
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with contextlib.suppress(ValueError):  # the system may not have this limit, or have a lower one
    resource.setrlimit(resource.RLIMIT_DATA, ({_MAX_MEMORY}, {_MAX_MEMORY}))
with contextlib.suppress(CalamineError):
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
    for index, about in enumerate(workbook.sheets_metadata):
        if "WorkSheet" in str(about.typ) and "Hidden" not in str(about.visible):
            workbook.get_sheet_by_index(index)
"""


def open_workbook(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    """Sheets that lack a column of the spec are skipped and counted, unless all lack one."""
    if source.suffix == ".xls" and source.head and "\0" not in source.head:
        return  # portals give this ending to delimited text and to HTML
    content = source.stream.read(MAX_WORKBOOK_BYTES + 1)
    size = len(content)
    if zipfile.is_zipfile(io.BytesIO(content)):
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist())
    if max(size, len(content)) > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{source.name}: the workbook unpacks to over {MAX_WORKBOOK_BYTES // 10**6:,} MB. "
            "Save its sheets as CSV."
        )
    source.allowance.check(size, "bytes")
    allowance = copy.deepcopy(source.allowance)  # for the CSV, whose cells count only once
    if source.allowance.is_small and not _opens_cheaply(content):
        raise InputError(
            f"{source.name}: the workbook needs over {_MAX_MEMORY // 10**6} MB of memory. Remove "
            "any stray cell far below or beside a table, or save the sheets as CSV."
        )
    sheets = dict(_sheets_as_csv(content, source, dialect.decimal))

    def fewest_absent(text: str) -> int:
        head = islice(csv.reader(io.StringIO(text)), MAX_TITLE_LINES + 1)
        return min(len(spec.absent_from(row)) for row in head)

    lacking = {number: fewest_absent(text) for number, text in sheets.items() if text}
    if not lacking:
        raise InputError(f"{source.name}: every visible sheet is empty. Export it again.")
    # With no complete sheet, the nearest is opened, so that the error names the absent columns.
    chosen = [n for n in lacking if not lacking[n]] or [min(lacking, key=lacking.__getitem__)]
    counts["skipped_sheets"] += len(sheets) - len(chosen)
    for number in chosen:
        stream = io.BytesIO(sheets[number].encode())
        sheet = Source(f"{source.name}, sheet {number}", ".csv", stream, allowance, "utf-8")
        yield from open_delimited(sheet, spec, dialect._replace(quoted=True), counts)


def _opens_cheaply(content: bytes) -> bool:
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=content, capture_output=True)
    return trial.returncode >= 0  # any failure but an abort will recur, and be explained, here


def _sheets_as_csv(
    content: bytes, source: Source, decimal: str | None
) -> Iterator[tuple[int, str]]:
    """The number and the rows of each sheet that holds something. A hidden one has no rows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for index, about in enumerate(workbook.sheets_metadata):
            if about.typ != SheetTypeEnum.WorkSheet:
                continue
            if about.visible != SheetVisibleEnum.Visible:
                yield index + 1, ""
            elif (sheet := workbook.get_sheet_by_index(index)).end:
                source.allowance.check(sheet.end[0], "rows")
                source.allowance.add(sheet.end[0] * sheet.width, "cells")
                text = io.StringIO()
                rows = ([_as_text(cell, decimal) for cell in row] for row in sheet.iter_rows())
                for written in map(csv.writer(text, lineterminator="\n").writerow, rows):
                    source.allowance.add(written, "bytes")
                yield index + 1, text.getvalue()
        return
    except CalamineError:
        pass  # its text may quote the content
    raise InputError(
        f"{source.name}: the workbook is corrupt, has a password, or has a sheet that spans over "
        "100 million cells. Save it again, or save it as CSV."
    )


def _as_text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float):
        return float_text(cell, decimal)
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, datetime):
        return cell.isoformat(" ")
    return "24:00:00" if cell == _END_OF_DAY else str(cell)
