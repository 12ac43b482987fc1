"""Tell the rows that hold no reading: empty ones, repeated headers, totals and notes."""

import re
from collections import Counter
from dataclasses import replace

import polars as pl

from dplib.data.ids import is_summary
from dplib.data.io.cells import Chunk
from dplib.data.io.parse_cache import PADDING
from dplib.errors import InputError
from dplib.params.fields import fold

# A row with another separator lands in one cell, and is no note.
_WHOLE_ROW = re.compile(r"[,;\t|]-?[\d.,]+$")


def without_filler(chunk: Chunk, is_untimed: pl.Series, counts: Counter[str]) -> Chunk:
    """Drop and count such rows. Any other row without a time stays, to be refused."""
    layout, dropped = chunk.layout, []
    header = {at: fold(layout.names[at].strip(PADDING)) for at in layout.used}
    text = pl.all().cast(pl.String).fill_null("").str.strip_chars(PADDING)
    untimed = chunk.cells.filter(is_untimed).select(map(str, header)).select(text)
    for row, written in zip(is_untimed.arg_true(), untimed.iter_rows(), strict=True):
        cells = dict(zip(header, written, strict=True))
        time = layout.time[0]
        if not any(written):
            counts["skipped_rows"] += 1
        elif header[time] and fold(cells[time]) == header[time]:  # files joined end to end
            if [*map(fold, written)] != [*header.values()]:
                raise InputError(
                    f"{chunk.place(row, time)}: a second header has other columns than the "
                    "first. Keep each table in a file of its own."
                )
            counts["skipped_rows"] += 1
        elif _is_note(cells, chunk):
            counts["note_rows"] += 1
        else:
            break
        dropped.append(row)
    is_kept = pl.repeat(True, chunk.cells.height, eager=True).scatter(dropped, False)
    return replace(chunk, cells=chunk.cells.filter(is_kept))


def _is_note(cells: dict[int, str], chunk: Chunk) -> bool:
    layout = chunk.layout
    labels = [cells[at] for at in (layout.unit, *layout.time) if at is not None]
    if any(map(is_summary, labels)):
        return True
    has_reading = any(re.match(r"\W*\d", cells[at]) for at in layout.values)
    return not has_reading and not any(map(_WHOLE_ROW.search, cells.values()))
