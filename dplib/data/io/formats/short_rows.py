"""Judge the rows of delimited text that have fewer cells than the header.

A row that lost a cell has its later cells under the wrong names, and looks like a row whose last,
empty cells were left off. So it is read only if the file shows that it is of the second kind.
One more unit can turn a result into an error, or back, and never into another result.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence

import numpy as np

from dplib.data.ids import is_summary
from dplib.errors import InputError

USUAL_SHARE, _FEWEST_USUAL = 0.1, 3
_WORD = re.compile(r"[^\W\d]{2}")
_DATE = re.compile(r"\d[-/.]\w+[-/.]\d|\d:\d\d|^\d{8}")
_NUMBER = re.compile(r"\s*[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?\s*", re.IGNORECASE)


class ShortRows:
    """How many rows stop after each number of cells, and the first of them that may be shifted."""

    def __init__(self, file: str, width: int, used: Iterable[int]) -> None:
        self.file, self.width, self.rows = file, width, 0
        self.counts: Counter[int] = Counter()
        self._lines: dict[int, int] = {}
        self._last_number = max(used, default=0)

    def note_numbers(self, whole_rows: Iterable[Sequence[str | None]]) -> None:
        """Find the last column that is read, or that holds numbers."""
        for row in whole_rows:
            for at in range(self._last_number + 1, self.width):
                if _NUMBER.fullmatch(row[at] or ""):
                    self._last_number = at

    def add(self, line: int, cells: list[str]) -> None:
        """A number cannot have come from a later column, if those hold only unused words."""
        self.counts[len(cells)] += 1
        if len(cells) <= self._last_number or not _NUMBER.fullmatch(cells[-1]):
            self._lines.setdefault(len(cells), line)

    def check(self) -> None:
        """Refuse the first doubtful row, unless many rows stop as early as it does."""
        enough = min(max(USUAL_SHARE * self.rows, _FEWEST_USUAL), self.rows)
        usual = min((n for n, rows in self.counts.items() if rows >= enough), default=self.width)
        if wrong := [(line, cells) for cells, line in self._lines.items() if cells < usual]:
            line, cells = min(wrong)
            raise InputError(
                f"{self.file}, line {line}: has {cells} cells, and should have {self.width}. Put "
                "back the missing cell, or a separator for an empty one. If the line is no row, or "
                "the file was cut short there, remove it."
            )


def is_series_note(cells: list[str], times: list[int], starts: Container[str]) -> bool:
    """Whether a short row is a title or a footer. `starts` are the first cells of whole rows."""
    has_time = len(cells) > 1 and any(_DATE.search(cells[at]) for at in times if at < len(cells))
    is_words = bool(_WORD.search(cells[0])) and not has_time and cells[0] not in starts
    return is_words or is_summary(cells[0]) or _is_rule(cells)


def is_footer(cells: list[str]) -> bool:
    """Whether a short row at the end of a file of records is a total or a remark."""
    return is_summary(cells[0]) or (len(cells) == 1 and " " in cells[0]) or _is_rule(cells)


def _is_rule(cells: list[str]) -> bool:
    """Whether a row is only marks, such as a line of dashes."""
    return not any(character.isalnum() for cell in cells for character in cell)


def cells_in_lines(block: bytes, separator: str) -> np.ndarray:
    """The number of cells in each line, where no quoted cell spans lines."""
    characters = np.frombuffer(block, np.uint8)
    parts = characters == ord(separator)
    if b'"' in block:
        parts &= ~np.bitwise_xor.accumulate(characters == ord('"'))
    starts = np.append(0, np.flatnonzero(characters[:-1] == ord("\n")) + 1)
    return np.add.reduceat(parts, starts, dtype=np.int32) + 1
