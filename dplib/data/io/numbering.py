"""Know a column that numbers the rows. Removing one row changes it in all the later ones."""

import re

import polars as pl

from dplib.params.fields import fold

_ROW_NUMBER = r"(?i)^(?:row ?)?([0-9]{1,18})(?:[.,]0+)?$"
# Names, once folded, that no lasting key has.
_SURE_NAME = re.compile(r"|unnamed:0(\.\d+)?|(index)?level0|index|idx|row(id|no|nr|num|number)?")
_FEWEST_ROWS = 10
_LATEST_START = 2  # a spreadsheet's first row below its header


def is_named_for_rows(name: str) -> bool:
    """Whether the name says that a column numbers the rows, and not the people."""
    return bool(_SURE_NAME.fullmatch(fold(name)))


def numbers_rows(cells: pl.Series) -> bool:
    """Whether the cells are 1 to n, or start at 0 or 2, in any order."""
    if len(cells) < _FEWEST_ROWS or not re.match(_ROW_NUMBER, cells[0]):
        return False
    numbers = cells.str.extract(_ROW_NUMBER).cast(pl.Int64).sort()
    if numbers.has_nulls() or numbers[0] > _LATEST_START:
        return False
    return bool((numbers.diff().drop_nulls() == 1).all())
