"""Find the first row of delimited text that has no header, given the names of its columns."""

import csv
from contextlib import suppress
from itertools import product

from dplib.data.io.cells import MAX_TITLE_LINES, SEPARATORS
from dplib.data.io.parse_cache import PADDING
from dplib.errors import InputError


def find_first_row(
    text: str, layouts: tuple[tuple[str, ...], ...], file: str
) -> tuple[list[str], str, int]:
    """The columns' names, the separator, and the number of lines above the first row."""
    head = text.split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
    lines = {number: line for number, line in enumerate(head) if line.strip(PADDING)}

    def fit(choice: tuple[tuple[str, ...], str]) -> float:
        names, separator = choice
        fitting = sum(_fits(_cells(line, separator), len(names)) for line in lines.values())
        return min(fitting, len(lines) / 2)  # of those that fit most lines, the first

    # The comma comes last, since decimal commas can also give the right number of cells.
    names, separator = best = max(product(layouts, reversed(SEPARATORS)), key=fit)
    if not fit(best):
        raise InputError(
            f"{file}: has neither a header nor rows of {len(names)} cells. List all the file's "
            "columns in `columns`, in order, or add a header row."
        )
    rows = (at for at, line in lines.items() if not _is_title(_cells(line, separator), len(names)))
    return [*names], separator, next(rows, 0)


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [cell.strip(PADDING) for cell in cells]
    return [line]


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and cells[width:] in ([], [""])  # a row may end in a separator


def _is_title(cells: list[str], width: int) -> bool:
    """A spreadsheet pads a title with empty cells. A line that is nearly a row is a broken row."""
    is_padded = width > 2 and not any(cells[1:]) and any(map(str.isalpha, cells[0]))
    return is_padded or 2 * len(cells) <= width
