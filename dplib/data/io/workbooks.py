"""Turn the sheets of an Excel or OpenDocument workbook into CSV, which every reader knows."""

import csv
import io
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import Any

from dplib.data.ids import EXACT_FLOATS
from dplib.errors import InputError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Excel holds 24:00 as the number 1, which is also its first day.
_END_OF_DAY = date(1900, 1, 1)


def sheets_as_csv(content: bytes, name: str, decimal: str | None) -> Iterator[tuple[int, str]]:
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
                text = io.StringIO()
                rows = ([_as_text(cell, decimal) for cell in row] for row in sheet.iter_rows())
                csv.writer(text, lineterminator="\n").writerows(rows)
                yield index + 1, text.getvalue()
        return
    except CalamineError:
        pass  # its text may quote the content
    raise InputError(
        f"{name}: the workbook is corrupt, has a password, or has a sheet that spans over 100 "
        "million cells. Save it again, or save it as CSV."
    )


def _as_text(cell: Any, decimal: str | None) -> str:
    if isinstance(cell, float):
        # A true number takes the declared mark, so that it reads as itself beside typed ones.
        # One that may have lost digits keeps its point, by which a rounded id is known.
        whole = f"{cell:.1f}" if abs(cell) >= EXACT_FLOATS else f"{cell:z.0f}"
        number = whole if cell.is_integer() else repr(cell)
        return number.replace(".", ",") if decimal == "comma" else number
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, datetime):
        return cell.isoformat(" ")
    return "24:00:00" if cell == _END_OF_DAY else str(cell)
